"""Perplexity of a causal language model."""

import math

import numpy as np

from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted, shape_text
from narrowcast.graph.signature import TOKENS, MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Metric, Pair, ratio_of_sums
from narrowcast.metrics.classes import RULED_OUT
from narrowcast.metrics.softmax import cross_entropy, divergence

_LARGEST_LOSS = 700.0  # its exponential still fits a float


class Perplexity(Metric):
    """exp of the mean next-token loss of the logits against `input_ids`."""

    name = "perplexity"
    higher_is_better = False
    has_unit = True

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        if model.writes_text:
            return "its logits do not continue its input, so wer and kl suit it"
        inputs = [value.name for value in model.inputs]
        if TOKENS not in inputs:
            return f'it needs an input named "{TOKENS}", and the model has {quoted(inputs)}'
        if output.shape and len(output.shape) < 2:
            return f"it needs logits for each token, and this output is {shape_text(output.shape)}"
        return None

    def terms(self, pair: Pair) -> Array:
        ids, counted = _tokens(pair)
        logits = _logits(pair, pair.tuned)
        targets = np.roll(ids, -1, axis=1)
        scored = counted & np.roll(counted, -1, axis=1)
        scored[:, -1:] = False
        if ((targets < 0) | (targets >= logits.shape[1]))[scored].any():
            raise DataError(
                f"a token id is outside the output's {logits.shape[1]} classes, so the output is "
                "not next-token logits: name the right output, or choose another metric"
            )
        losses = cross_entropy(logits, np.where(scored, targets, 0).ravel())
        return np.stack(_sums(losses, scored, len(pair.fp32)), axis=1)

    def score(self, terms: Array) -> float:
        return math.exp(min(ratio_of_sums(terms, empty=0.0), _LARGEST_LOSS))

    def drift(self, pair: Pair) -> Array:
        by_token = divergence(_logits(pair, pair.fp32), _logits(pair, pair.tuned))
        total, count = _sums(by_token, _tokens(pair)[1], len(pair.fp32))
        return np.asarray(total / np.maximum(count, 1))

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        return drifts * self.score(fp32_terms)


def _tokens(pair: Pair) -> tuple[Array, Array]:
    """The ids as [rows, length], and which of them are real."""
    batch, shape = pair.batch, pair.as_run(pair.fp32).shape
    ids = np.asarray(batch.feed[TOKENS], np.int64)
    if pair.declared is not None and ids.ndim == 2 and pair.declared.batch_axis == 1:
        ids = ids.T
    ids = np.atleast_2d(ids)
    ids = ids[: len(ids) - batch.filler_rows]
    if math.prod(shape[:-1]) != ids.size or len(shape) < 2:
        raise DataError(
            f'perplexity needs logits for each token, but "{TOKENS}" is {shape_text(ids.shape)} '
            f"and the output is {shape_text(shape)}: name the right output, or another metric"
        )
    real = batch.real_tokens
    return ids, np.ones(ids.shape, bool) if real is None else real[: len(ids)].astype(bool)


def _logits(pair: Pair, values: Array) -> Array:
    if pair.valid is not None and pair.valid.shape[-1] > 1:
        values = np.where(pair.valid, values, RULED_OUT)
    return values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)


def _sums(by_token: Array, counted: Array, samples: int) -> tuple[Array, Array]:
    counted = counted.reshape(samples, -1)
    return np.where(counted, by_token.reshape(samples, -1), 0).sum(1), counted.sum(1)
