"""Top-1 and top-k accuracy."""

import numpy as np

from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import (
    HitRate,
    hit_terms,
    kept_margins,
    near_width,
    per_sample,
    read_labelled,
    scores_misfit,
    soft_hits,
)


class Accuracy(HitRate):
    """Share of rows whose label is among the `k` best classes."""

    needs_labels = True

    def __init__(self, k: int = 1) -> None:
        self.k, self.name = k, "accuracy" if k == 1 else f"top{k}"

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        if self.k == 1 or output.kind != "tensor":
            return None
        classes = output.shape[-1] if output.shape and len(output.shape) == 2 else None
        if isinstance(classes, int) and classes <= self.k:
            return f"with {classes} classes every label is among the best {self.k}"
        return scores_misfit(output)

    def terms(self, pair: Pair) -> Array:
        decisions, labels = read_labelled(pair)
        margins = decisions.margins(labels, rank=self.k)
        hits = decisions.choices(decisions.tuned) == labels if self.k == 1 else margins > 0
        return hit_terms(hits, margins, decisions.counted)

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        tuned, fp32 = kept_margins(terms), kept_margins(fp32_terms)
        width = near_width(fp32)
        losses = np.subtract(soft_hits(fp32, width), soft_hits(tuned, width))
        return per_sample(losses, fp32_terms[:, 1])
