"""Measure how much more a plan errs on the backend that judges than on the one that steers."""

import numpy as np

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.scoring import Scorer, Scores
from narrowcast.metrics.base import TINY, Array

_OPERATIONS, _FEWEST_SAMPLES, _MOST_SAMPLES = 2e10, 8, 32
"""The slow backend runs as many samples as this much arithmetic pays for, or else none."""
_USUAL = 1.25
"""An NPU's kernels round inside too, which adds about this much to an encoder's drift."""


def measure_gap(
    harness: Harness, scorer: Scorer, files: ModelFiles, steered: Scores, operations: float
) -> Array:
    """Return a factor on each constraint's risk, from the first steering samples."""
    powers = np.array([each.metric.drift_power for each in harness.requirements])
    gaps, samples = np.ones(len(powers)), min(_OPERATIONS / operations, _MOST_SAMPLES)
    is_apart = harness.backend.steering is not harness.backend
    if is_apart and samples < _FEWEST_SAMPLES:
        gaps[:] = _USUAL
    elif is_apart:
        batches = samples / len(harness.split.typical_batch(harness.split.subsets[0]).samples)
        judged = scorer.score(harness.deployed(files).load(), goes_on=lambda done: done < batches)
        for (index, output), own in judged.items():
            known = steered[index, output].drifts[: len(own.drifts)]
            excess = own.drifts - known
            clear = excess.mean() - excess.std() / np.sqrt(len(excess)) / 2
            gaps[index] = max(gaps[index], 1 + clear / (known.mean() + TINY))
    return np.repeat(gaps**powers, len(harness.split.buckets))
