"""Measure how much more a plan errs on the backend that judges than on the one that steers."""

from typing import NamedTuple

import numpy as np

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.scoring import Scorer, Scores
from narrowcast.metrics.base import TINY, Array

_OPERATIONS, _FEWEST_SAMPLES, _MOST_SAMPLES = 1.5e10, 8, 32
"""The slow backend runs as many samples as this much arithmetic pays for, or else none."""
_USUAL = 1.25
"""An NPU's kernels round inside too, which adds about this much to an encoder's drift."""
_MISCOMPUTED = 8
"""Rounding does not explain so many times the drift."""


class Gap(NamedTuple):
    """The arrays have an entry for each constraint."""

    factors: Array
    """The drift is so many times as large."""
    excess: Array
    worst_samples: tuple[int, ...] = ()

    @property
    def is_a_fault(self) -> Array:
        return np.asarray(self.factors > _MISCOMPUTED)


def measure_gap(
    harness: Harness, scorer: Scorer, files: ModelFiles, steered: Scores, operations: float
) -> Gap:
    """Run the first steering samples on the judge, and compare their drifts."""
    factors, excesses = np.ones(len(harness.requirements)), np.zeros(len(harness.requirements))
    samples, worst = min(_OPERATIONS / operations, _MOST_SAMPLES), dict[int, int]()
    is_apart = harness.backend.steering is not harness.backend
    if is_apart and samples < _FEWEST_SAMPLES:
        factors[:] = _USUAL
    elif is_apart:
        batches = samples / len(harness.split.typical_batch(harness.split.subsets[0]).samples)
        judged = scorer.score(harness.deployed(files).load(), goes_on=lambda done: done < batches)
        for (index, output), own in judged.items():
            known = steered[index, output].drifts[: len(own.drifts)]
            excess = own.drifts - known
            clear = excess.mean() - excess.std() / np.sqrt(len(excess)) / 2
            if (factor := 1 + clear / (known.mean() + TINY)) > factors[index]:
                factors[index], excesses[index] = factor, clear
                worst[index] = int(own.samples[excess.argmax()])
    buckets = len(harness.split.buckets)
    return Gap(factors.repeat(buckets), excesses.repeat(buckets), tuple({*worst.values()}))
