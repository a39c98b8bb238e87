"""Scores outputs the way a job does: through a requirement, a batch at a time."""

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.metrics.choice import LabelForm
from narrowcast.metrics.resolve import resolve_requirements
from narrowcast.spec import Spec
from tests.data.helpers import signature, tokens, value


def requirement_for(
    name, outputs, *, labelled=False, output=None, producer=None, group_column=None
):
    declared = [
        value(key, ["batch", *array.shape[1:]], array.dtype.name, producer=producer)
        for key, array in outputs.items()
    ]
    model = signature(*tokens("input_ids"), outputs=declared)
    spec, labels = Spec(metric=name, output=output), LabelForm() if labelled else None
    return resolve_requirements(spec, model, labels=labels, group_column=group_column)[0][0]


class Scoring:
    def __init__(
        self, name, fp32, labels=None, *, batch_size=7, ids=None, real=None, groups=None, **options
    ):
        options["group_column"] = None if groups is None else "query_id"
        self.fp32 = self._named(fp32)
        self.requirement = requirement_for(name, self.fp32, labelled=labels is not None, **options)
        self.metric = self.requirement.metric
        count = len(next(iter(self.fp32.values())))
        self.batches = []
        for start in range(0, count, batch_size):
            rows = list(range(count))[start : start + batch_size]
            own_labels, own_ids, own_real, own_groups = (
                None if a is None else a[rows] for a in (labels, ids, real, groups)
            )
            self.batches.append(
                Batch(
                    {"input_ids": own_ids}, tuple(rows), own_labels, own_real, group_ids=own_groups
                )
            )

    def pairs(self, tuned):
        for batch in self.batches:
            sides = (
                {key: array[list(batch.samples)] for key, array in outputs.items()}
                for outputs in (self._named(tuned), self.fp32)
            )
            yield from self.requirement.pairs(*sides, batch).values()

    def terms(self, tuned):
        return np.concatenate([self.metric.terms(pair) for pair in self.pairs(tuned)])

    def drifts(self, tuned):
        return np.concatenate([self.metric.drift(pair) for pair in self.pairs(tuned)])

    def score(self, tuned):
        return self.metric.score(self.terms(tuned))

    def stand_in(self, tuned):
        return self.metric.stand_in(self.terms(tuned), self.terms(self.fp32), self.drifts(tuned))

    @staticmethod
    def _named(outputs):
        return outputs if isinstance(outputs, dict) else {"y": outputs}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
