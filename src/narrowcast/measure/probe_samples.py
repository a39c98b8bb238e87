"""Choose the few steering samples that probes run on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.data.split import Split
from narrowcast.metrics.base import Array

_PASSES = 1.5
"""All probes together may cost this many runs over the data."""
_FREE_OPERATIONS = 1e11
"""Probes may always use this many operations: it is quick, and a tiny model needs the samples."""
_MOST_OPERATIONS = 1.5e13
"""This is four minutes of one core. Each of a large model's samples has many tokens to tell by."""
_MOST_SAMPLES = 32


@dataclass(frozen=True)
class ProbeBatch:
    batch: Batch
    weights: Array
    """This holds, for each bucket, the share of it that this batch stands for."""

    def weigh(self, drifts: Array) -> Array:
        """Turn a drift for each requirement into this batch's part of each constraint's drift."""
        return np.where(self.weights > 0, np.outer(drifts, self.weights), 0).ravel()


def samples_per_probe(split: Split, operations: float, probes: int) -> float:
    """Return how many samples, at `operations` each, keep all probes to about 1.5 passes."""
    total = min(max(_PASSES * split.size * operations, _FREE_OPERATIONS), _MOST_OPERATIONS)
    return total / operations / max(probes, 1)


def choose_probe_batches(split: Split, operations: float, probes: int) -> list[ProbeBatch]:
    affordable = samples_per_probe(split, operations, probes)
    count = min(math.ceil(affordable / len(split.subsets)), _MOST_SAMPLES)
    chosen = []
    for subset in split.subsets:
        samples = subset.steering[-count:]  # calibration takes the first ones
        share = subset.share * split.size / len(split.buckets[subset.bucket].samples)
        for number, batch in enumerate(split.batches(samples)):
            weights = np.zeros(len(split.buckets))
            weights[subset.bucket] = share * len(batch.samples) / len(samples)
            chosen.append((number, ProbeBatch(batch, weights)))
    return [probe for _, probe in sorted(chosen, key=lambda pair: pair[0])]


def further_probe_batches(split: Split) -> Iterator[ProbeBatch]:
    """Yield the steering samples in calibration's order, each batch with its share of a bucket."""
    buckets = {sample: subset.bucket for subset in split.subsets for sample in subset.steering}
    for batch in split.in_turns([subset.steering for subset in split.subsets]):
        weights = np.zeros(len(split.buckets))
        weights[buckets[batch.samples[0]]] = len(batch.samples) / _MOST_SAMPLES
        yield ProbeBatch(batch, weights)
