"""F1 and mean IoU: for each class, how far the rows chosen overlap the rows labelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.metrics.agreement import flip_chances
from narrowcast.metrics.base import Array, Metric, Pair, uneven_terms
from narrowcast.metrics.classes import (
    Decisions,
    LabelCounting,
    near_width,
    read_labelled,
    soft_hits,
    thin,
)
from narrowcast.tasks.base import IGNORED_LABEL

_KEPT_ROWS = 1024
_VOID_PIXEL = 255


@dataclass(frozen=True, slots=True)
class _Sample:
    counts: Array
    """A row for each class that occurs: the class, its hits, and its choices plus its labels."""
    close_ups: Array
    """For evenly spaced rows: the label, its best rival, the margin, and the rows it stands for."""
    is_binary: bool


class Overlap(LabelCounting):
    needs_labels = True
    ignored_label = IGNORED_LABEL

    def by_class(self, hits: Array, totals: Array) -> Array:
        """Each class's score, where `totals` counts its choices plus its labels."""
        return np.asarray(hits / (totals - hits))

    def weights(self, classes: Array, unions: Array, is_binary: bool) -> Array:
        """Each class's weight in the score, up to a factor."""
        return np.ones(len(classes))

    def labelled(self, pair: Pair) -> tuple[Decisions, Array]:
        return read_labelled(pair, ignored=self.ignored_label)

    def terms(self, pair: Pair) -> Array:
        if self.needs_labels:
            decisions, labels = self.labelled(pair)
        else:
            decisions = self.decisions(pair)
            labels = decisions.choices(decisions.fp32)
        return uneven_terms([_sample(decisions, labels, at) for at in range(len(labels))])

    def score(self, terms: Array) -> float:
        _, hits, totals, weights = self._totals(terms)
        return float(weights @ self.by_class(hits, totals)) if weights.any() else 1.0

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        """Each row's chance of turning wrong, times what one wrong row costs the score."""
        classes, hits, totals, weights = self._totals(fp32_terms)
        tuned, fp32 = (np.concatenate([s.close_ups for s in each]) for each in (terms, fp32_terms))
        if not len(fp32):
            return np.zeros(len(terms))
        # Most margins of a class that does not count lie far from the decisions that do.
        width = near_width(fp32[_look_up(classes, weights, fp32[:, 0]) > 0, 2])
        if self.needs_labels:
            chances = soft_hits(fp32[:, 2], width) - soft_hits(tuned[:, 2], width)
        else:
            chances = flip_chances(tuned[:, 2], fp32[:, 2], width)
        now = self.by_class(hits, totals)
        missing = weights * (
            now - self.by_class(np.maximum(hits - 1, 0), np.maximum(totals - 1, 1))
        )
        mistaking = weights * (now - self.by_class(hits, totals + 1))
        costs = _look_up(classes, missing, fp32[:, 0]) + _look_up(classes, mistaking, fp32[:, 1])
        owners = np.repeat(np.arange(len(terms)), [len(sample.close_ups) for sample in terms])
        return np.bincount(owners, chances * costs * fp32[:, 3], len(terms)) * len(terms)

    def witnesses(self, fp32_terms: Array) -> Array:
        classes, _, _, weights = self._totals(fp32_terms)
        scored = set(classes[weights > 0].tolist())
        return np.array([not scored.isdisjoint(each.counts[:, 0].tolist()) for each in fp32_terms])

    def _totals(self, terms: Array) -> tuple[Array, Array, Array, Array]:
        counts = np.concatenate([sample.counts for sample in terms])
        classes, places = np.unique(counts[:, 0], return_inverse=True)
        hits, totals = (np.bincount(places, column) for column in counts[:, 1:].T)
        weights = self.weights(classes, totals - hits, all(s.is_binary for s in terms))
        return classes, hits, totals, weights / (weights.sum() or 1)


class F1(Overlap):
    """Of class 1 where there are two classes; else the mean over the classes that occur."""

    name = "f1"

    def by_class(self, hits: Array, totals: Array) -> Array:
        return np.asarray(2 * hits / totals)

    def weights(self, classes: Array, unions: Array, is_binary: bool) -> Array:
        return np.asarray((classes == 1) | (not is_binary), float)


class MeanIou(Overlap):
    """Intersection over union of all samples together, averaged over the classes that occur."""

    name = "miou"
    ignored_label = _VOID_PIXEL

    def __init__(self, *, labelled: bool = True) -> None:
        self.needs_labels, self.drift_power = labelled, 1.0 if labelled else 0.5

    def against_fp32(self) -> Metric:
        return MeanIou(labelled=False)


class RareIou(Overlap):
    """Of the rows where either model chooses a rare class, the share where both choose alike."""

    name = "rare_iou"
    needs_labels = False
    drift_power = 0.5

    def __init__(self, rare: Sequence[int], decisions: Callable[[Pair], Decisions]) -> None:
        """`decisions` reads an output's classes, as the metric that this one guards does."""
        self._rare, self._decisions = rare, decisions

    def decisions(self, pair: Pair) -> Decisions:
        return self._decisions(pair)

    def weights(self, classes: Array, unions: Array, is_binary: bool) -> Array:
        return np.where(np.isin(classes, self._rare), unions, 0)


def _sample(decisions: Decisions, labels: Array, at: int) -> _Sample:
    rows = np.flatnonzero(decisions.counted[at])
    true, chosen = labels[at][rows], decisions.choices(decisions.tuned[at])[rows]
    classes, totals = np.unique(np.concatenate([true, chosen]).astype(np.int64), return_counts=True)
    hits = np.bincount(np.searchsorted(classes, true[true == chosen]), minlength=len(classes))
    kept = thin(rows, _KEPT_ROWS)
    own, scores = labels[at][kept], decisions.tuned[at][kept]
    if decisions.has_scores:
        others = np.where(np.arange(scores.shape[-1]) == own[:, None], -np.inf, scores)
        rivals = others.argmax(-1)
        margins = scores[np.arange(len(kept)), own].astype(np.float64) - others.max(-1)
        is_binary = scores.shape[-1] == 2
    else:
        is_binary = bool(np.isin(classes, (0, 1)).all())
        rivals = 1 - own if is_binary else scores
        margins = np.where(scores == own, 1.0, -1.0)
    shares = np.full(len(kept), len(rows) / max(len(kept), 1))
    counts = np.stack([classes, hits, totals], axis=1)
    return _Sample(counts, np.stack([own, rivals, margins, shares], axis=1), is_binary)


def _look_up(classes: Array, values: Array, wanted: Array) -> Array:
    """Zero for a class that never occurs."""
    places = np.searchsorted(classes, wanted).clip(max=len(classes) - 1)
    return np.where(classes[places] == wanted, values[places], 0)
