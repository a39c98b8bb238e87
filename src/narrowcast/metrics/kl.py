"""Divergence from fp32's class probabilities."""

import numpy as np

from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Metric, Pair, ratio_of_sums
from narrowcast.metrics.classes import read_decisions, scores_misfit
from narrowcast.metrics.softmax import divergence


class KlDivergence(Metric):
    """Mean over rows of KL(fp32 ‖ tuned), in nats. It reads logits or probabilities."""

    name = "kl"
    higher_is_better = False
    always_absolute = True

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        return scores_misfit(output)

    def terms(self, pair: Pair) -> Array:
        decisions = read_decisions(pair)
        counted, classes = decisions.counted, decisions.fp32.shape[-1]
        by_row = divergence(
            decisions.fp32.reshape(-1, classes), decisions.tuned.reshape(-1, classes)
        )
        return np.stack([(by_row.reshape(counted.shape) * counted).sum(1), counted.sum(1)], axis=1)

    def score(self, terms: Array) -> float:
        return ratio_of_sums(terms, empty=0.0)

    def drift(self, pair: Pair) -> Array:
        total, count = self.terms(pair).T
        return np.asarray(total / np.maximum(count, 1))
