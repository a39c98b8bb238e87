"""The few steering samples that probes run on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.batch import Batch
from narrowcast.measure.shapes import Scene, operations_per_sample
from narrowcast.metrics.base import Array
from narrowcast.pipeline.prepare import Study

FEW_PROBES = 40
"""About how many probes of real choices a job makes."""
_PASSES = 1.5
_FREE_OPERATIONS = 1e11
"""So little arithmetic takes no time worth saving."""
_MOST_SAMPLES = 32


@dataclass(frozen=True)
class ProbeBatch:
    batch: Batch
    bucket: int
    weight: float
    """Its share of the bucket."""

    def spread(self, drifts: Array, buckets: int) -> Array:
        """Its part of the drift of every requirement and bucket."""
        table = np.zeros((len(drifts), buckets))
        table[:, self.bucket] = self.weight * drifts
        return table.ravel()


def choose_probe_samples(study: Study, scenes: Sequence[Scene], probes: int) -> list[ProbeBatch]:
    """As many as let `probes` probes cost about one and a half passes over the data."""
    free = _FREE_OPERATIONS / operations_per_sample(scenes, study.ops)
    each = max(_PASSES * len(study.dataset), free) / max(probes, 1) / len(study.strata)
    count = min(math.ceil(each), _MOST_SAMPLES)
    chosen = []
    for stratum in study.strata:
        samples = stratum.steering[-count:]  # these did not calibrate
        share = stratum.share * len(study.dataset) / len(study.buckets[stratum.bucket].samples)
        for number, batch in enumerate(study.batches(samples)):
            weight = share * len(batch.samples) / len(samples)
            chosen.append((number, ProbeBatch(batch, stratum.bucket, weight)))
    return [probe for _, probe in sorted(chosen, key=lambda pair: pair[0])]
