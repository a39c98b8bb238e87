"""Mean average precision of detections, as COCO defines it (Lin et al., 2014)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Metric, MismatchError, Pair, uneven_terms
from narrowcast.metrics.boxes import MOST_DETECTIONS, overlaps
from narrowcast.metrics.detections import LAYOUTS, find_heads, read_detections

CONFIDENT = 0.25
"""Without labels, fp32's detections from this score up are the truth."""
_RECALLS = np.linspace(0, 1, 101)
_RAMP = 0.05
"""The stand-in counts a match in part over this range of overlaps, centred on the threshold."""
_SAME_OBJECT = 0.5
_LOST_DRIFT = 0.1


@dataclass(frozen=True, slots=True)
class _Sample:
    scores: Array
    classes: Array
    hits: Array
    soft_hits: Array
    """Both [detections, thresholds]."""
    true_classes: Array


class MeanAveragePrecision(Metric):
    """Averaged over the classes that occur and over `overlaps`, the thresholds on IoU."""

    counts_labels = True

    def __init__(self, name: str, *, overlaps: Sequence[float], labelled: bool = True) -> None:
        self.name, self._overlaps, self.needs_labels = name, overlaps, labelled

    def against_fp32(self) -> Metric:
        return MeanAveragePrecision(self.name, overlaps=self._overlaps, labelled=False)

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        heads = find_heads([value.name for value in model.outputs])
        shape = output.shape or [None, None]
        is_rows_of_six = len(shape) == 2 and (shape[1] == 6 or not isinstance(shape[1], int))
        fits = output.kind == "tensor" and (len(shape) == 3 or is_rows_of_six)
        return None if fits or len(heads.names) > 1 else LAYOUTS

    def reads(self, outputs: Sequence[str], named: str | None) -> Sequence[str]:
        return find_heads(outputs, named).names

    def own_pairs(
        self, tuned: Mapping[str, Any], fp32: Mapping[str, Any], batch: Batch, output: str | None
    ) -> dict[str, Pair]:
        """Detections span several outputs and vary in number, so they are paired here.

        The pair holds [samples, images, detections, 6], filled up with rows of zeros.
        """
        if output is not None and output not in fp32:
            return {}
        heads = find_heads(fp32, output)
        name = ", ".join(heads.names)
        for head in heads.names:
            if np.isfinite(fp32[head]).all() and not np.isfinite(tuned[head]).all():
                fault = "a NaN" if np.isnan(tuned[head]).any() else "infinity"
                raise MismatchError(f'output "{head}" has {fault} where fp32 has none')
        samples, rows = len(batch.samples), len(batch.samples) + batch.filler_rows
        arrays = []
        for outputs in (tuned, fp32):
            images = read_detections(outputs, fp32, heads, rows)
            table = np.zeros((len(images), MOST_DETECTIONS, 6))
            for padded, found in zip(table, images, strict=True):
                found = found[np.isfinite(found).all(1)]
                padded[: len(found)] = found
            arrays.append(table[None] if rows == 1 else table[:samples, None])
        return {name: Pair(arrays[0], arrays[1], batch)}

    def terms(self, pair: Pair) -> Array:
        truths = _labelled_boxes(pair) if self.needs_labels else _confident_boxes(pair.fp32)
        samples = []
        for images, true in zip(pair.tuned, truths, strict=True):
            parts = [self._match(*each) for each in zip(images, true, strict=True)]
            samples.append(_Sample(*map(np.concatenate, zip(*parts, strict=True))))
        return uneven_terms(samples)

    def score(self, terms: Array) -> float:
        hits, areas = np.concatenate([sample.hits for sample in terms]), []
        for ranked, objects in _ranked_by_class(terms):
            found = hits[ranked].cumsum(0)
            precision = found / np.arange(1, len(ranked) + 1)[:, None]
            best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
            for counts, best in zip(found.T, best_from_here.T, strict=True):
                areas.append(np.append(best, 0)[np.searchsorted(counts / objects, _RECALLS)].mean())
        return float(np.mean(areas)) if areas else float("nan")

    def drift(self, pair: Pair) -> Array:
        return np.array(
            [
                np.mean([_image_drift(*image) for image in zip(*sample, strict=True)])
                for sample in zip(pair.tuned, pair.fp32, strict=True)
            ]
        )

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        return np.asarray((_soft_shares(fp32_terms) - _soft_shares(terms)) * len(terms))

    def _match(self, detections: Array, truth: Array) -> tuple[Array, ...]:
        detections, truth = detections[detections[:, 4] > 0], truth[truth[:, 4] >= 0]
        shared = overlaps(detections, truth) * (detections[:, 5:] == truth[:, 4])
        strict = np.array(self._overlaps)
        lenient = strict - _RAMP / 2
        hard, soft = np.split(_greedy_overlaps(shared, np.append(strict, lenient)), 2, axis=1)
        soft_hits = ((soft - lenient) / _RAMP).clip(0, 1).astype(np.float32)
        return detections[:, 4], detections[:, 5], hard > 0, soft_hits, truth[:, 4]


def _greedy_overlaps(shared: Array, thresholds: Array) -> Array:
    """[detections, thresholds]: the overlap with the object that each claims, best score first."""
    claimed = np.zeros((len(thresholds), shared.shape[1]), bool)
    result, levels = np.zeros((len(shared), len(thresholds))), np.arange(len(thresholds))
    for detection in np.flatnonzero(shared.max(1, initial=0) >= thresholds.min()):
        free = np.where(claimed, 0, shared[detection])
        best = free.argmax(1)
        matched = free[levels, best] >= thresholds
        result[detection] = free[levels, best] * matched
        claimed[levels[matched], best[matched]] = True
    return result


def _ranked_by_class(terms: Array) -> Iterator[tuple[Array, int]]:
    """For each class with objects: its detections by falling score, and its number of objects."""
    scores = np.concatenate([sample.scores for sample in terms])
    order = np.argsort(-scores, kind="stable")
    classes = np.concatenate([sample.classes for sample in terms])[order]
    true_classes = np.concatenate([sample.true_classes for sample in terms])
    for value, objects in zip(*np.unique(true_classes, return_counts=True), strict=True):
        yield order[classes == value], int(objects)


def _soft_shares(terms: Array) -> Array:
    """What each sample adds to an average precision that counts near matches in part."""
    hits = np.concatenate([sample.soft_hits for sample in terms])
    shares, ranked_classes = np.zeros(len(hits)), list(_ranked_by_class(terms))
    for ranked, objects in ranked_classes:
        own = hits[ranked]
        precision = (own.cumsum(0) - own + 1) / np.arange(1, len(ranked) + 1)[:, None]
        shares[ranked] = (own * precision).mean(1) / objects / len(ranked_classes)
    owners = np.repeat(np.arange(len(terms)), [len(sample.scores) for sample in terms])
    return np.bincount(owners, shares, len(terms))


def _image_drift(tuned: Array, fp32: Array) -> float:
    """How far fp32's boxes moved, against their size, and their scores; the surer count more."""
    fp32 = fp32[fp32[:, 4] > 0]
    if not len(fp32):
        return 0.0
    shared = overlaps(fp32, tuned) * (fp32[:, 5:] == tuned[:, 5]) * (tuned[:, 4] > 0)
    sides = np.tile(np.maximum(fp32[:, 2:4] - fp32[:, :2], 1e-6), 2)
    moves = (tuned[None, :, :4] - fp32[:, None, :4]) / sides[:, None]
    changes = np.square(moves).sum(-1) + np.square(tuned[:, 4] - fp32[:, 4:5])
    nearest = np.where(shared > _SAME_OBJECT, changes, np.inf).min(1).clip(max=_LOST_DRIFT)
    # A faint box comes and goes with the least noise, which must not drown the smooth part.
    weights = np.square(fp32[:, 4]) * np.where(nearest < _LOST_DRIFT, 1, fp32[:, 4] >= CONFIDENT)
    return float(weights @ nearest / max(np.square(fp32[:, 4]).sum(), CONFIDENT**2))


def _confident_boxes(fp32: Array) -> Array:
    classes = np.where(fp32[..., 4:5] >= CONFIDENT, fp32[..., 5:], -1)
    return np.concatenate([fp32[..., :4], classes], axis=-1)


def _labelled_boxes(pair: Pair) -> Array:
    labels, (samples, images) = pair.batch.labels, pair.fp32.shape[:2]
    if labels is None or labels.shape[-1] != 5 or labels.size % (samples * images * 5):
        found = "missing" if labels is None else shape_text(labels.shape)
        raise DataError(
            f"the labels are {found} but detection needs [boxes, 5] for each image: give x1, y1, "
            "x2, y2 and the class, with class -1 in rows that only pad"
        )
    return labels.reshape(samples, images, labels.size // (samples * images * 5), 5).astype(float)
