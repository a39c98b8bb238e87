"""Time a whole model against the original, in turns."""

import math
import time
from itertools import zip_longest

import numpy as np

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.metrics.base import Array
from narrowcast.runtime.timing import Run, interleave, median_floor
from narrowcast.search.loop import Timing

_SHARE_OF_JOB, _LEAST_SECONDS, _MOST_SECONDS = 0.04, 0.1, 20.0
"""Timing takes this share of the job's time so far, within these bounds in seconds."""
_SETTLED, _MOST_SPELLS = 1.05, 5
"""On a busy machine, timing is repeated until the speedup is this close to its lower bound."""
_MOST_IN_A_ROW = 8
"""A repeated run is timed several times in a row, so that it finds the caches as it would."""


def benchmark(harness: Harness, original: ModelFiles, tuned: ModelFiles) -> Timing:
    phases = [_bind_phases(harness, files) for files in (original, tuned)]
    seconds = min(max(_SHARE_OF_JOB * harness.clock.elapsed, _LEAST_SECONDS), _MOST_SECONDS)
    contenders = [runs for pair in zip(*phases, strict=True) for runs in pair]
    ms, deadline = np.empty((0, len(phases[0]), 2)), time.monotonic() + _MOST_SECONDS
    for _ in range(_MOST_SPELLS):
        ms = np.vstack(
            [ms, 1000 * interleave(contenders, seconds=seconds).reshape(-1, *ms.shape[1:])]
        )
        timing = _summarise(ms)
        if timing.least_speedup * _SETTLED > timing.speedup or time.monotonic() > deadline:
            break
    return timing


def _summarise(ms: Array) -> Timing:
    """Reduce times of [rounds, phases, 2]. Medians do not add up, so phases get their shares."""
    fp32, own = ms.sum(1).T
    fp32_ms, speedup = float(np.median(fp32)), float(np.median(fp32 / own))
    medians = np.median(ms, axis=0)
    by_phase = medians / medians.sum(0) * [fp32_ms, fp32_ms / speedup]
    return Timing(fp32_ms, speedup, median_floor(fp32 / own), by_phase.T.tolist())


def _bind_phases(harness: Harness, files: ModelFiles) -> list[list[tuple[float, Run]]]:
    """Return the weighted runs of each phase, over all groups of samples."""
    runner, by_group = Runner(files, harness.workload, harness.runtime.for_timing), []
    for group in harness.split.groups:
        own = []
        for graph, feed, repeats in runner.phases(harness.split.typical_batch(group)):
            run = runner.session(graph).bind(runner.draft_feed(graph, feed))
            count = min(math.ceil(repeats), _MOST_IN_A_ROW)
            own.append([(group.share * repeats / count, run)] * count)
        by_group.append(own)
    return [[run for own in phase if own for run in own] for phase in zip_longest(*by_group)]
