"""Metrics for outputs in which each value decides one tag, as a multi-label classifier's do."""

from dataclasses import replace

import numpy as np

from narrowcast.errors import DataError
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import Decisions, scores_misfit
from narrowcast.metrics.overlap import F1, RareIou
from narrowcast.metrics.regression import read_numbers

_SURE = 1e-4
"""Nearer to 1 than this, a probability in float32 says little about its logit."""


class TagF1(F1):
    """F1 over all tags of all samples together."""

    name = "tag_f1"

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        return scores_misfit(output)

    def decisions(self, pair: Pair) -> Decisions:
        return read_tags(pair)

    def labelled(self, pair: Pair) -> tuple[Decisions, Array]:
        _, labels, counted = read_numbers(pair, labelled=True)
        if (others := labels[counted & (labels != 0) & (labels != 1)]).size:
            raise DataError(
                f"a label is {others[0]:g} but tag_f1 needs 0 or 1 for each tag: "
                "choose a metric for numbers, such as rmse"
            )
        return replace(read_tags(pair), counted=counted), np.asarray(labels == 1, np.int64)


class TagIou(RareIou):
    """Of the tags that either model gives, the share that both do."""

    name = "tag_iou"

    def __init__(self) -> None:
        super().__init__([1], read_tags)

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        return scores_misfit(output)


def read_tags(pair: Pair) -> Decisions:
    """Read each value as a choice of two classes: a probability from 0.5, or a logit from 0."""
    tuned, fp32 = pair.flat()
    if fp32.min(initial=0) >= 0 and fp32.max(initial=0) <= 1:
        chances = (each.clip(_SURE, 1 - _SURE) for each in (tuned, fp32))
        tuned, fp32 = (np.log(each / (1 - each)) for each in chances)
    counted = np.broadcast_to(True if pair.valid is None else pair.valid, pair.fp32.shape)
    tuned, fp32 = (np.stack([np.zeros_like(each), each], axis=-1) for each in (tuned, fp32))
    return Decisions(tuned, fp32, counted.reshape(fp32.shape[:2]))
