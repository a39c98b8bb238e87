"""Metrics of how each query's candidates are ranked: nDCG, reciprocal rank and recall, at k.

A query is a group of samples that have one score each or, without groups, one row of scores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Metric, Pair, uneven_terms
from narrowcast.metrics.choice import EMBEDDING_NAMES
from narrowcast.metrics.classes import scores_misfit
from narrowcast.tasks.base import IGNORED_LABEL

USUAL_CUTOFF = 10
_QUERY, _TUNED, _FP32, _LABEL = range(4)
"""A sample's terms are a table with these columns, and a row for each candidate."""
_ERROR_FACTORS = np.linspace(-2, 2, 33)[1::2]
"""The stand-in scales the errors by each of these, whose mean size is 1."""
_KEPT_BEYOND_CUTOFF = 100
"""Of a long list, irrelevant candidates that both models rank lower than this are dropped."""


@dataclass(frozen=True)
class Ranked:
    """These are the candidates of all queries: query by query, and the best score first."""

    queries: Array
    ranks: Array
    gains: Array

    @classmethod
    def by(cls, scores: Array, queries: Array, gains: Array) -> "Ranked":
        """Of equal scores the less relevant comes first, so that rounding gains nothing by ties."""
        order = np.lexsort((gains, -scores, queries))
        queries = queries[order]
        return cls(queries, np.arange(len(order)) - queries.searchsorted(queries) + 1, gains[order])

    def totals(self, values: Array) -> Array:
        return np.bincount(self.queries, values)


def discounted_gain(ranked: Ranked, k: int) -> Array:
    """Return each query's DCG (Järvelin and Kekäläinen, 2002), with the labels as the gains."""
    return ranked.totals((ranked.ranks <= k) * ranked.gains / np.log2(ranked.ranks + 1))


def reciprocal_rank(ranked: Ranked, k: int) -> Array:
    hits = (ranked.ranks <= k) & (ranked.gains > 0)
    return np.maximum.reduceat(hits / ranked.ranks, np.flatnonzero(ranked.ranks == 1))


def recall(ranked: Ranked, k: int) -> Array:
    relevant = ranked.gains > 0
    found = ranked.totals(relevant & (ranked.ranks <= k))
    return np.asarray(found / np.maximum(ranked.totals(relevant), 1))


MEASURES: dict[str, Callable[[Ranked, int], Array]] = {
    "ndcg": discounted_gain,
    "mrr": reciprocal_rank,
    "recall": recall,
}


class Ranking(Metric):
    """The mean over queries of one of `MEASURES`. A query with no relevant candidate scores 0."""

    counts_labels = True

    def __init__(self, kind: str, k: int | None = None, *, labelled: bool = True) -> None:
        self.name = kind if k is None else f"{kind}@{k}"
        self._kind, self._given_k, self.k = kind, k, k or USUAL_CUTOFF
        self.needs_labels = labelled
        # Against labels, slight noise mends nearly as many rankings as it breaks.
        self.drift_power = 1.0 if labelled else 0.5

    def against_fp32(self) -> Metric:
        return Ranking(self._kind, self._given_k, labelled=False)

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        if EMBEDDING_NAMES.search(output.name):
            return "it ranks the scores of candidates, and this looks like an embedding"
        return scores_misfit(output)

    def terms(self, pair: Pair) -> Array:
        tuned, fp32 = _read_scores(pair)
        samples, lists, _ = fp32.shape
        labels = _read_labels(pair, fp32.shape) if self.needs_labels else np.zeros(fp32.shape)
        owners = pair.batch.samples if pair.batch.group_ids is None else pair.batch.group_ids
        queries = np.add.outer(owners, np.arange(lists) / lists)[..., None]
        tables = np.stack(np.broadcast_arrays(queries, tuned, fp32, labels), axis=-1)
        kept = np.isfinite(tables).all(-1) & (labels != IGNORED_LABEL)
        depth = self.k + _KEPT_BEYOND_CUTOFF
        kept &= (labels > 0) | _are_among_best(tuned, depth) | _are_among_best(fp32, depth)
        return uneven_terms([tables[sample][kept[sample]] for sample in range(samples)])

    def score(self, terms: Array) -> float:
        table, queries, gains = self._candidates(terms)
        return float(self._by_query(table[:, _TUNED], queries, gains).mean())

    def score_range(self, terms: Array) -> list[float]:
        """Return the scores of the worst order and of the best."""
        _, queries, gains = self._candidates(terms)
        return [float(self._by_query(each, queries, gains).mean()) for each in (-gains, gains)]

    def drift(self, pair: Pair) -> Array:
        tuned, fp32 = _read_scores(pair)
        errors = np.where(np.isfinite(fp32), tuned - fp32, 0)
        return np.asarray(np.square(errors).mean((1, 2)))

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        """Average each query's loss over errors like its own, of other sizes and either sign.

        Whether an error swaps two close candidates is luck, and so is whether the swap does harm.
        """
        table, queries, gains = self._candidates(terms)
        fp32, errors = table[:, _FP32], table[:, _TUNED] - table[:, _FP32]
        shaken = [self._by_query(fp32 + each * errors, queries, gains) for each in _ERROR_FACTORS]
        losses = np.mean(self._by_query(fp32, queries, gains) - shaken, axis=0)
        shares = losses[queries] / np.bincount(queries)[queries] * len(terms) / len(losses)
        owners = np.repeat(np.arange(len(terms)), [len(own) for own in terms])
        return np.bincount(owners, shares, len(terms))

    def _candidates(self, terms: Array) -> tuple[Array, Array, Array]:
        """Return the table of all candidates, their queries numbered from 0, and their gains."""
        table = np.concatenate(list(terms))
        queries = np.unique(table[:, _QUERY], return_inverse=True)[1]
        if self.needs_labels:
            return table, queries, table[:, _LABEL].clip(min=0)
        ranks = _shared_ranks(table[:, _FP32], queries)
        return table, queries, (ranks <= (1 if self._kind == "mrr" else self.k)) / ranks

    def _by_query(self, scores: Array, queries: Array, gains: Array) -> Array:
        if not len(scores):
            return np.zeros(1)
        measure = MEASURES[self._kind]
        values = measure(Ranked.by(scores, queries, gains), self.k)
        if self.needs_labels and self._kind != "ndcg":
            return values
        best = measure(Ranked.by(gains, queries, gains), self.k)
        return np.asarray(np.divide(values, best, out=np.zeros_like(best), where=best > 0))


def _read_scores(pair: Pair) -> tuple[Array, Array]:
    """Return both models' scores as [samples, lists, candidates], with NaN where there is none."""
    shape, samples = pair.as_run(pair.fp32).shape, len(pair.fp32)
    valid = True if pair.valid is None else pair.valid
    tuned, fp32 = (np.where(valid, each, np.nan).astype(float) for each in (pair.tuned, pair.fp32))
    is_grouped = pair.batch.group_ids is not None
    check_scores(shape, is_grouped=is_grouped)
    if is_grouped and shape[1:] == (2,):  # the scores of two classes: not relevant, and relevant
        tuned, fp32 = np.diff(tuned), np.diff(fp32)
    lists = 1 if is_grouped or samples > 1 else shape[0]
    return tuned.reshape(samples, lists, -1), fp32.reshape(samples, lists, -1)


def check_scores(shape: tuple[int, ...], *, is_grouped: bool) -> None:
    """Raise `DataError` unless an output of this shape can be ranked."""
    widths = [size for size in shape[1:] if size != 1]
    if len(widths) > 1:
        raise DataError(
            f"the output has {shape_text(shape[1:])} values for each row, but a ranking needs one "
            "score for each candidate: choose another output, or a slice of it"
        )
    if is_grouped and widths and shape[1:] != (2,):
        raise DataError(
            f"the output has {widths[0]} values for each row, but the rows of a group are ranked "
            "by one: slice it out, as in --output 'logits[:, 0]', or pass --group-column none if "
            "each row lists all of a query's candidates"
        )


def _read_labels(pair: Pair, shape: tuple[int, ...]) -> Array:
    """Return each candidate's relevance. A list may instead have the index of its relevant one."""
    labels = pair.batch.labels
    if labels is None or labels.dtype.kind not in "biuf":
        raise DataError("a ranking needs labels that are numbers: give 0 for what is not relevant")
    if labels.size == np.prod(shape):
        return labels.reshape(shape).astype(float)
    is_index = np.isin(labels, np.arange(shape[-1])).all() and pair.batch.group_ids is None
    if is_index and labels.size == shape[0] * shape[1]:
        return np.asarray(labels.reshape(*shape[:2], 1) == np.arange(shape[-1]), float)
    raise DataError(
        f"the output is {shape_text(pair.as_run(pair.fp32).shape)} but its labels are "
        f"{shape_text(labels.shape)}: give a relevance for each candidate, or for each row of "
        "scores the index of the relevant one"
    )


def _are_among_best(scores: Array, count: int) -> Array:
    if scores.shape[-1] <= count:
        return np.ones(scores.shape, bool)
    known = np.nan_to_num(scores, nan=-np.inf)
    return np.asarray(known >= np.partition(known, -count)[..., -count, None])


def _shared_ranks(scores: Array, queries: Array) -> Array:
    """Return each candidate's rank in its query, from 1. Equal scores share the best of theirs."""
    keys = queries * len(scores) + np.unique(-scores, return_inverse=True)[1]
    ordered = np.sort(keys)
    return np.asarray(ordered.searchsorted(keys) - ordered.searchsorted(queries * len(scores)) + 1)
