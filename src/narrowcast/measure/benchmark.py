"""Time a whole model against the original, in turns."""

import math
import time
from itertools import zip_longest

import numpy as np

from narrowcast.backends.base import Opener
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.metrics.base import Array
from narrowcast.runtime.timing import Run, interleave, median_bounds
from narrowcast.search.evaluator import Timing

_SHARE_OF_JOB, _LEAST_SECONDS, _MOST_SECONDS = 0.04, 0.1, 20.0
"""Timing takes this share of the job's time so far, within these bounds in seconds."""
_MOST_SPELLS = 6
"""Timing is repeated while the speedup's interval is wide, or holds the user's limit."""
_QUIET = 0.2
_MOST_IN_A_ROW = 8
"""A repeated run is timed several times in a row, so that it finds the caches as it would."""


def benchmark(
    harness: Harness, original: ModelFiles, tuned: ModelFiles, gate: float | None = None
) -> Timing:
    backend = harness.backend
    sides = (original, backend.open_baseline), (tuned, backend.open_timed)
    phases = [_bind_phases(harness, files, opener) for files, opener in sides]
    seconds = min(max(_SHARE_OF_JOB * harness.clock.elapsed, _LEAST_SECONDS), _MOST_SECONDS)
    contenders = [runs for pair in zip(*phases, strict=True) for runs in pair]
    ms, started, worked = np.empty((0, len(phases[0]), 2)), time.monotonic(), time.thread_time()
    for _ in range(_MOST_SPELLS):
        ms = np.vstack(
            [ms, 1000 * interleave(contenders, seconds=seconds).reshape(-1, *ms.shape[1:])]
        )
        timing, taken = _summarise(ms), time.monotonic() - started
        is_undecided = timing.least_speedup < (gate or 0) < timing.most_speedup
        if (timing.is_settled and not is_undecided) or taken > _MOST_SECONDS:
            break
    # The calling thread computes or spins throughout a run on the CPU, unless it is put aside.
    waiting = 0 if harness.backend.gpu else 1 - (time.thread_time() - worked) / taken
    return timing._replace(waiting=max(waiting, 0))


def _summarise(ms: Array) -> Timing:
    """Reduce times of [rounds, phases, 2]. Medians do not add up, so phases get their shares."""
    fp32, own = ms.sum(1).T
    fp32_ms, speedup = float(np.median(fp32)), float(np.median(fp32 / own))
    # Other work interrupts long runs more surely than short ones, which no number of rounds
    # averages away. The least disturbed runs show it, and the interval takes them in.
    undisturbed = float(np.quantile(fp32, _QUIET) / np.quantile(own, _QUIET))
    low, high = median_bounds(fp32 / own)
    medians = np.median(ms, axis=0)
    by_phase = medians / medians.sum(0) * [fp32_ms, fp32_ms / speedup]
    bounds = min(low, undisturbed), max(high, undisturbed)
    return Timing(fp32_ms, speedup, *bounds, by_phase.T.tolist())


def _bind_phases(
    harness: Harness, files: ModelFiles, opener: Opener
) -> list[list[tuple[float, Run]]]:
    """Return the weighted runs of each phase, over all subsets."""
    runner = Runner(files, harness.workload, opener, stays_random=True)
    by_subset = []
    for subset in harness.split.subsets:
        own = []
        for graph, feed, repeats in runner.phases(harness.split.typical_batch(subset)):
            parts = runner.session(graph).bind_parts(runner.draft_feed(graph, feed))
            count = min(math.ceil(repeats), _MOST_IN_A_ROW)
            own.append([(subset.share * repeats * n / count, run) for n, run in parts] * count)
        by_subset.append(own)
    return [[run for own in phase if own for run in own] for phase in zip_longest(*by_subset)]
