"""Time whole models against the original, in turns."""

from collections.abc import Sequence

import numpy as np

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.runtime.timing import Run, interleave, median_floor
from narrowcast.search.loop import Timing

_SHARE_OF_JOB, _LEAST_SECONDS, _MOST_SECONDS = 0.04, 0.1, 20.0
"""Timing takes this share of the job's time so far, within these bounds in seconds."""


def benchmark(harness: Harness, original: ModelFiles, others: Sequence[ModelFiles]) -> list[Timing]:
    batches = [(group.share, harness.split.typical_batch(group)) for group in harness.split.groups]

    def bind(files: ModelFiles) -> list[tuple[float, Run]]:
        runner = Runner(files, harness.workload, harness.runtime.for_timing)
        return [
            (share * repeats, runner.session(graph).bind(runner.draft_feed(graph, feed)))
            for share, batch in batches
            for graph, feed, repeats in runner.phases(batch)
        ]

    seconds = min(max(_SHARE_OF_JOB * harness.clock.elapsed, _LEAST_SECONDS), _MOST_SECONDS)
    fp32, *columns = interleave([bind(files) for files in (original, *others)], seconds=seconds).T
    return [
        Timing(1000 * float(np.median(fp32)), float(np.median(ratios)), median_floor(ratios))
        for ratios in (fp32 / times for times in columns)
    ]
