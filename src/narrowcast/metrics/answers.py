"""Whether a model points at the right span of a context, as SQuAD's exact match asks."""

from collections.abc import Sequence

import numpy as np

from narrowcast.data.batch import Batch, Outputs
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.accuracy import Accuracy
from narrowcast.metrics.agreement import Agreement
from narrowcast.metrics.base import Array, Metric, Pair
from narrowcast.metrics.classes import HitRate, hit_terms, text_positions
from narrowcast.metrics.pairing import make_pair
from narrowcast.metrics.selection import Selection

_LONGEST_ANSWER = 15
"""This many tokens is the default of Transformers' pipeline."""
_NO_MARGIN = 1e3


class AnswerMatch(HitRate):
    """Share of questions whose likeliest span is a right one. The first token means no answer."""

    name = "answer_match"

    def __init__(self, *, labelled: bool = True) -> None:
        self.needs_labels, self.drift_power = labelled, 1.0 if labelled else 0.5

    def against_fp32(self) -> Metric:
        return AnswerMatch(labelled=False)

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        fits = len(_ends([value.name for value in model.outputs])) == 2
        return None if fits else 'it reads two outputs named like "start_logits" and "end_logits"'

    def reads(self, outputs: Sequence[str], named: str | None) -> Sequence[str]:
        return _ends(outputs)

    def own_pairs(
        self, tuned: Outputs, fp32: Outputs, batch: Batch, output: str | None
    ) -> dict[str, Pair]:
        """The pair holds [samples, questions, 2, tokens], and is valid where an answer may lie."""
        names, samples = _ends(list(fp32)), len(batch.samples)
        pairs = [make_pair(tuned[n], fp32[n], batch, Selection(n, n), None) for n in names]
        shape = samples, -1, 1, pairs[0].fp32.shape[-1]
        found = np.concatenate([each.tuned.reshape(shape) for each in pairs], axis=2)
        expected = np.concatenate([each.fp32.reshape(shape) for each in pairs], axis=2)
        valid = _context(batch, expected[:, :, 0].shape)[:, :, None]
        return {", ".join(names): Pair(found * valid, expected * valid, batch, valid)}

    def terms(self, pair: Pair) -> Array:
        tuned = _span_scores(pair.tuned, pair)
        if self.needs_labels:
            is_right, counted = _labelled_spans(pair, tuned.shape)
        else:
            is_right = _span_scores(pair.fp32, pair).argmax(-1)[..., None] == range(tuned.shape[-1])
            counted = np.ones(tuned.shape[:2], bool)
        right, wrong = (np.where(each, tuned, -np.inf).max(-1) for each in (is_right, ~is_right))
        hits = np.take_along_axis(is_right, tuned.argmax(-1)[..., None], -1)[..., 0]
        return hit_terms(hits, (right - wrong).clip(-_NO_MARGIN, _NO_MARGIN), counted)

    def drift(self, pair: Pair) -> Array:
        valid = np.broadcast_to(True if pair.valid is None else pair.valid, pair.fp32.shape)
        return np.asarray(np.var(pair.tuned - pair.fp32, -1, float, where=valid).mean((1, 2)))

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        like = Accuracy() if self.needs_labels else Agreement()
        return like.stand_in(terms, fp32_terms, drifts)


def _ends(outputs: Sequence[str]) -> list[str]:
    found = ([name for name in outputs if end in name.lower()] for end in ("start", "end"))
    return [names[0] for names in found if names]


def _context(batch: Batch, shape: tuple[int, ...]) -> Array:
    """Return where an answer may lie. Arrays show that by their mask and their tokens' types."""
    valid = np.ones(shape, bool)
    if batch.text_tokens is not None:
        valid = text_positions(batch, valid[:, 0])[:, None]
    else:
        marks = (batch.feed.get(name, np.zeros(1)) for name in ("attention_mask", "token_type_ids"))
        for given in filter(np.any, marks):
            valid &= given.ravel()[: valid.size].reshape(shape) != 0
    valid[..., 0] = True
    return valid


def _span_scores(logits: Array, pair: Pair) -> Array:
    """Return [samples, questions, spans], where a span is numbered by its start and its length."""
    logits = np.where(True if pair.valid is None else pair.valid, logits, -np.inf)
    starts, ends = logits[:, :, 0], logits[:, :, 1]
    ends = np.pad(ends, [(0, 0), (0, 0), (0, _LONGEST_ANSWER - 1)], constant_values=-np.inf)
    scores = starts[..., None] + np.lib.stride_tricks.sliding_window_view(ends, _LONGEST_ANSWER, -1)
    scores[:, :, 0, 1:] = -np.inf
    return np.asarray(scores.reshape(*scores.shape[:2], -1))


def _labelled_spans(pair: Pair, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return which spans are right, and which questions have a label."""
    labels = pair.batch.labels
    assert labels is not None
    if labels.dtype.kind not in "iu" or labels.shape[-1] != 2:
        raise DataError(
            f"the labels are {labels.dtype} {shape_text(labels.shape)}, but answer_match needs "
            "each answer's first and last token: give two integers for each question"
        )
    first, last = np.moveaxis(labels.reshape(*shape[:2], -1, 2).astype(np.int64), -1, 0)
    is_offered = (first >= 0) & (last >= first) & (last - first < _LONGEST_ANSWER)
    numbers = np.where(is_offered, first * _LONGEST_ANSWER + last - first, -1)
    return (numbers[..., None] == np.arange(shape[-1])).any(2), (first >= 0).any(2)
