"""Reads an output as class scores, for the metrics that count labels."""

import zlib
from dataclasses import dataclass

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import ValueInfo
from narrowcast.metrics.base import TINY, Array, Metric, Pair, ratio_of_sums
from narrowcast.tasks.base import IGNORED_LABEL

RULED_OUT = np.float32(-1e30)
NEAR_PERCENTILE = 15
KEPT_MARGINS = 32
SQUASHING_OPS = {"Sigmoid", "HardSigmoid", "Softmax"}
_SMALLEST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Decisions:
    """A batch as rows that each choose a class: one row per sample, token or pixel."""

    tuned: Array
    fp32: Array
    """Logits [samples, rows, classes], or [samples, rows] where the model outputs the class."""
    counted: Array
    """[samples, rows]"""
    threshold: float | None = None
    """If the model gives one score for two classes, it chooses the second from this value up."""

    @property
    def has_scores(self) -> bool:
        return self.fp32.ndim == 3

    def choices(self, values: Array) -> Array:
        return values.argmax(-1) if self.has_scores else values

    def margins(self, classes: Array, *, rank: int = 1) -> Array:
        """The candidate's logit for `classes` minus the `rank`-th best of the others."""
        if not self.has_scores:
            return np.where(self.tuned == classes, 1.0, -1.0)
        own = np.take_along_axis(self.tuned, classes[..., None], -1)[..., 0]
        others = self.tuned.copy()
        np.put_along_axis(others, classes[..., None], RULED_OUT, -1)
        rank = min(rank, others.shape[-1])
        rival = others.max(-1) if rank == 1 else np.partition(others, -rank, axis=-1)[..., -rank]
        return np.asarray(own.astype(np.float64) - rival)


def read_decisions(pair: Pair, *, labelled: bool = False) -> Decisions:
    """Find the class axis, and turn probabilities or a lone score into logits."""
    samples, shape = len(pair.fp32), pair.as_run(pair.fp32).shape
    valid = None if pair.valid is None else np.broadcast_to(pair.valid, pair.fp32.shape)
    if pair.fp32.dtype.kind != "f":
        tuned, fp32 = pair.tuned.reshape(samples, -1), pair.fp32.reshape(samples, -1)
        counted = np.ones(fp32.shape, bool) if valid is None else valid.reshape(samples, -1)
        return Decisions(tuned, fp32, counted)
    axis = _class_axis(shape, pair.batch.labels if labelled else None, samples)

    def by_rows(array: Array) -> Array:
        array = pair.as_run(array)
        array = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
        classes = max(array.shape[-1], 1)
        return array.reshape(samples, array.size // (samples * classes), classes)

    tuned, fp32 = by_rows(pair.tuned), by_rows(pair.fp32)
    squashed = pair.declared is not None and pair.declared.producer in SQUASHING_OPS
    threshold = None
    if fp32.shape[-1] == 1:
        threshold = 0.5 if squashed else 0.0
        tuned, fp32 = (
            np.concatenate([1 - score if squashed else np.zeros_like(score), score], axis=-1)
            for score in (tuned, fp32)
        )
    if squashed or (threshold is None and are_probabilities(fp32)):
        tuned, fp32 = (np.log(np.maximum(p, 0) + _SMALLEST_PROBABILITY) for p in (tuned, fp32))
    if valid is None:
        return Decisions(tuned, fp32, np.ones(fp32.shape[:2], bool), threshold)
    valid = by_rows(valid)
    tuned, fp32 = (np.where(valid, logits, RULED_OUT) for logits in (tuned, fp32))
    return Decisions(tuned, fp32, np.asarray(valid.any(-1)), threshold)


def read_labelled(pair: Pair, *, ignored: int = IGNORED_LABEL) -> tuple[Decisions, Array]:
    """The decisions, with the right class of each as [samples, rows]."""
    decisions, labels = read_decisions(pair, labelled=True), pair.batch.labels
    if labels is None:
        raise DataError('this metric needs labels: add a "label" to every sample')
    classes = decisions.fp32.shape[-1] if decisions.has_scores else None
    rows = decisions.counted
    if labels.size != rows.size and labels.size == decisions.fp32.size and classes:
        labels = _from_one_hot(labels.reshape(decisions.fp32.shape))
    if labels.size != rows.size:
        raise DataError(
            f"the output is {shape_text(pair.as_run(pair.fp32).shape)} but its labels are "
            f"{shape_text(labels.shape)}: give one class index for each row of scores"
        )
    labels = _class_indexes(labels, classes).reshape(rows.shape)
    counted = rows & (labels != IGNORED_LABEL)
    if classes is not None:
        counted &= (labels != ignored) | (0 <= ignored < classes)
        stray = labels[counted & ((labels < 0) | (labels >= classes))]
        if stray.size:
            raise DataError(
                f"a label is {stray[0]} but the output has {classes} classes: "
                f"number the labels from 0 to {classes - 1}"
            )
    return Decisions(decisions.tuned, decisions.fp32, counted), np.where(counted, labels, 0)


def text_positions(batch: Batch, counted: Array) -> Array:
    """Leave special tokens, and the first text of a pair, out of [samples, tokens]."""
    if (own := batch.text_tokens) is None:
        return counted
    return np.asarray(counted & np.pad(own, [(0, 0), (0, counted.shape[1] - own.shape[1])]))


def scores_misfit(output: ValueInfo) -> str | None:
    """Why an output cannot be class scores. A map, such as ZipMap's, can."""
    if output.dtype is None or output.is_float:
        return None
    return f"it needs class scores, and this output holds {output.dtype}"


def string_codes(strings: Array) -> Array:
    """A number for each string, so that equal strings compare equal."""
    encoded = (s if isinstance(s, bytes) else str(s).encode() for s in strings.flat)
    return np.array([zlib.crc32(text) for text in encoded], np.int64).reshape(strings.shape)


def _class_axis(shape: tuple[int, ...], labels: Array | None, samples: int) -> int | None:
    """None where each value is one binary score."""
    if not shape or (len(shape) == 1 and samples > 1):
        return None
    if labels is not None and len(shape) == 1 and labels.shape == shape:
        return None
    if labels is not None and len(shape) > 2 and labels.shape != shape[:-1]:
        if labels.shape in ((shape[0], *shape[2:]), (shape[0], 1, *shape[2:]), shape[2:]):
            return 1
    elif labels is not None:
        return -1
    if len(shape) >= 4:  # an image: channels first, unless it looks the other way round
        channels_last = shape[-1] != shape[-2] and (shape[1] == shape[2] or shape[-1] < shape[1])
        return -1 if channels_last else 1
    return -1


def are_probabilities(scores: Array) -> bool:
    if scores.size == 0 or scores[0, 0].min() < 0 or scores.min() < 0:
        return False
    totals = scores.sum(-1)
    return bool(totals.any() and ((np.abs(totals - 1) < 1e-2) | (totals == 0)).all())


def _from_one_hot(labels: Array) -> Array:
    if labels.dtype.kind not in "fiub" or not np.allclose(labels.sum(-1), 1, atol=1e-3):
        raise DataError(
            "the labels have the output's shape but are not one-hot: "
            "give class indexes, or choose tag_f1 for tags or rmse for numbers"
        )
    return np.asarray(labels.argmax(-1))


def _class_indexes(labels: Array, classes: int | None) -> Array:
    if labels.dtype.kind in "USO":
        if classes is not None:
            raise DataError(
                f'a label is the text "{labels.flat[0]}" but the output holds scores: '
                "give class indexes instead"
            )
        return string_codes(labels)
    if labels.dtype.kind == "f" and (fractions := labels[labels != np.rint(labels)]).size:
        raise DataError(
            f"a label is {fractions[0]:g}, which is no class index: "
            "give whole numbers, or choose a metric for numbers, such as rmse"
        )
    return labels.astype(np.int64)


class OfLogits(Metric):
    """A metric that reads class scores, and so takes its drift from the logits."""

    def decisions(self, pair: Pair) -> Decisions:
        return read_decisions(pair, labelled=self.needs_labels)

    def drift(self, pair: Pair) -> Array:
        decisions = self.decisions(pair)
        if decisions.has_scores:
            error = decisions.tuned - decisions.fp32
            error -= error.mean(-1, keepdims=True)
            error.clip(-1e15, 1e15, out=error)  # the squares must fit float32
            by_row = np.vecdot(error, error).astype(np.float64) / error.shape[-1]
        else:
            by_row = (decisions.tuned != decisions.fp32).astype(np.float64)
        counted = decisions.counted
        return np.asarray((by_row * counted).sum(1) / np.maximum(counted.sum(1), 1))


class LabelCounting(OfLogits):
    """A metric of decisions. It moves in jumps."""

    counts_labels = True


class HitRate(LabelCounting):
    """Terms are [hits, tries, margins...], with zeros after a sample's last margin."""

    is_proportion = True

    def score(self, terms: Array) -> float:
        return ratio_of_sums(terms, empty=1.0)


def hit_terms(hits: Array, margins: Array, counted: Array) -> Array:
    """Rows for `HitRate`. Of a sample with many rows, evenly spaced margins are kept."""
    terms = np.zeros((len(hits), 2 + KEPT_MARGINS))
    terms[:, 0], terms[:, 1] = (hits & counted).sum(1), counted.sum(1)
    for row, margin, keep in zip(terms, margins, counted, strict=True):
        kept = thin(margin[keep])
        row[2 : 2 + len(kept)] = kept
    return terms


def kept_margins(terms: Array) -> Array:
    """The margins among `HitRate` terms, with NaN where a sample has none."""
    return np.where(np.arange(KEPT_MARGINS) < terms[:, 1:2], terms[:, 2:], np.nan)


def thin(values: Array, most: int = KEPT_MARGINS) -> Array:
    if len(values) <= most:
        return values
    return np.asarray(values[np.linspace(0, len(values) - 1, most).astype(int)])


def near_width(fp32_margins: Array) -> float:
    """The margin below which a decision counts as close."""
    known = np.abs(fp32_margins[~np.isnan(fp32_margins)])
    return max(float(np.percentile(known, NEAR_PERCENTILE)), TINY) if known.size else 1.0


def soft_hits(margins: Array, width: float) -> Array:
    return np.asarray(np.clip((margins + width) / (2 * width), 0, 1))


def per_sample(losses: Array, tries: Array) -> Array:
    """From losses by row (NaN for none), values by sample whose mean is the mean over rows."""
    known = ~np.isnan(losses)
    means = np.where(known, losses, 0).sum(1) / np.maximum(known.sum(1), 1)
    return np.asarray(means * tries / max(float(tries.mean()), TINY))
