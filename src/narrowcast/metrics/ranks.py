"""Metrics of how well scores are ordered. Each sample's terms are a table of its rows."""

from typing import Literal

import numpy as np

from narrowcast.errors import DataError
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Metric, Pair, uneven_terms
from narrowcast.metrics.classes import OfLogits, read_labelled, scores_misfit, thin
from narrowcast.metrics.regression import mean_squared_change, read_numbers

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
KEPT_ROWS = 1024
"""Of a sample with more rows, such as an image's pixels, evenly spaced ones are ranked."""


class Spearman(Metric):
    """Rank correlation between the output's values and the labels, over all samples."""

    name = "spearman"

    def __init__(self, *, labelled: bool = True) -> None:
        self.needs_labels = labelled

    def against_fp32(self) -> Metric:
        return Spearman(labelled=False)

    def terms(self, pair: Pair) -> Array:
        values, truth, counted = read_numbers(pair, labelled=self.needs_labels)
        return _rows_by_sample(values[..., None], truth[..., None], counted)

    def score(self, terms: Array) -> float:
        rows = np.concatenate(list(terms))
        ours, true = (_ranks(column) - (len(rows) + 1) / 2 for column in rows.T)
        spread = np.sqrt((ours @ ours) * (true @ true))
        return float(ours @ true / spread) if spread else float(np.array_equal(ours, true))

    def drift(self, pair: Pair) -> Array:
        return mean_squared_change(pair)


class Auc(OfLogits):
    """Area under the ROC curve. With more than two classes, the mean of each against the rest."""

    name = "auc"
    needs_labels = True

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        return scores_misfit(output)

    def terms(self, pair: Pair) -> Array:
        if _has_label_per_score(pair):
            values, truth, counted = read_numbers(pair, labelled=True)
            if not np.isin(truth, (0, 1)).all():
                raise DataError("auc needs labels of 0 or 1: choose spearman for graded labels")
            shape = len(values), -1, pair.fp32.shape[-1]
            whole_rows = np.asarray(counted.reshape(shape).all(-1))
            return _rows_by_sample(values.reshape(shape), truth.reshape(shape), whole_rows)
        decisions, labels = read_labelled(pair)
        logits = decisions.tuned.astype(np.float64)
        if logits.shape[-1] == 2:
            scores, truth = np.diff(logits), labels[..., None]
        else:
            scores = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
            truth = labels[..., None] == np.arange(logits.shape[-1])
        return _rows_by_sample(scores, truth, decisions.counted)

    def score(self, terms: Array) -> float:
        scores, truth = np.split(np.concatenate(list(terms)), 2, axis=1)
        areas = []
        for column, positive in zip(scores.T, truth.T > 0, strict=True):
            positives, negatives = column[positive], np.sort(column[~positive])
            if len(positives) and len(negatives):
                beaten = sum(np.searchsorted(negatives, positives, side).sum() for side in _SIDES)
                areas.append(beaten / (2 * len(positives) * len(negatives)))
        return float(np.mean(areas)) if areas else float("nan")


def _ranks(values: Array) -> Array:
    """From 1, with the mean rank for ties."""
    ordered = np.sort(values)
    return np.asarray((sum(np.searchsorted(ordered, values, side) for side in _SIDES) + 1) / 2)


def _has_label_per_score(pair: Pair) -> bool:
    """One-hot labels, or several labels for a sample."""
    labels, shape = pair.batch.labels, pair.as_run(pair.fp32).shape
    return labels is not None and len(shape) == 2 and shape[1] > 1 and labels.size == pair.fp32.size


def _rows_by_sample(scores: Array, truth: Array, counted: Array) -> Array:
    rows = np.concatenate([scores, truth], axis=-1)
    return uneven_terms(
        [thin(own[keep], KEPT_ROWS) for own, keep in zip(rows, counted, strict=True)]
    )
