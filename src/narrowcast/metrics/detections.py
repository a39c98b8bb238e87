"""Reads the usual outputs of detectors as rows of x1, y1, x2, y2, score and class."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.errors import SpecError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import MemberInfo
from narrowcast.metrics.base import Array
from narrowcast.metrics.boxes import best_first, corners, suppress_duplicates

LAYOUTS = (
    'it reads outputs named "boxes", "scores" and "labels", or "pred_boxes" and "logits", or one '
    "output of [boxes, 6], [batch, boxes, 5 + classes] or [batch, 4 + classes, boxes]"
)
_FAINTEST = 0.01
_YOLO_ANCHORS = 500
"""An output with more rows than this has not been through non-maximum suppression."""


@dataclass(frozen=True)
class Heads:
    """The outputs that hold detections. Without `scores` and `logits`, `boxes` holds it all."""

    boxes: str
    scores: str | None = None
    classes: str | None = None
    logits: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.boxes, self.scores, self.classes, self.logits) if name]


def find_heads(outputs: Collection[str], named: str | None = None) -> Heads:
    def find(pattern: str) -> str | None:
        others = (name for name in outputs if name != named)
        return next((name for name in others if re.search(pattern, name, re.IGNORECASE)), None)

    boxes = named or find("box|dets") or next(iter(outputs))
    if not re.search("box|dets", boxes, re.IGNORECASE):
        return Heads(boxes)
    named = boxes
    scores = find("score|conf")
    classes = find("^(?!.*(score|conf|logit)).*(label|class)")
    return Heads(boxes, scores, classes, None if scores else find("logit"))


def looks_like_detector(model: MemberInfo) -> bool:
    """Strict enough to choose the metric by: it goes by names, or by YOLO's name and shape."""
    by_name = {value.name: value for value in model.outputs}
    heads = find_heads(by_name)
    shape = by_name[heads.boxes].shape or []
    if heads.scores or heads.logits:
        # One box for each sample is a regression, as beside a classifier.
        batches = {value.shape[0] for value in model.inputs if value.shape} - {None}
        return [*shape[-1:]] == [4] and (
            len(shape) == 3 or (len(shape) == 2 and shape[0] not in batches)
        )
    sees_images = any(len(value.shape or ()) == 4 for value in model.inputs)
    sizes = [dim for dim in shape[1:] if isinstance(dim, int)]
    is_raw = len(sizes) == 2 and max(sizes) > _YOLO_ANCHORS and min(sizes) > 4
    return sees_images and heads.boxes == "output0" and len(shape) == 3 and is_raw


def read_detections(
    outputs: Mapping[str, Any], fp32: Mapping[str, Any], heads: Heads, images: int
) -> list[Array]:
    """For each image, its best detections. What the values must settle, `fp32` settles."""
    boxes = np.asarray(outputs[heads.boxes], np.float64)
    if boxes.ndim == 4 and boxes.shape[2] == 1:
        boxes = boxes[:, :, 0]
    if boxes.ndim == 2 and images == 1:
        boxes = boxes[None]
    if boxes.ndim != 3 or (images > 1 and len(boxes) != images):
        raise _unknown_layout(heads.boxes, boxes)
    if boxes.shape[2] in (4, 5) and len(heads.names) > 1:
        return _from_parts(boxes, outputs, fp32, heads)
    if boxes.shape[2] == 6 and _ends_in_classes(np.asarray(fp32[heads.boxes]), boxes.shape[1]):
        return [best_first(image[image[:, 4] >= _FAINTEST]) for image in boxes]
    axis, end = end_of_scores(np.asarray(fp32[heads.boxes]))
    if axis == -2:  # YOLOv8 and later
        return [_from_scores(corners(image.T), image.T[:, 4:end]) for image in boxes]
    if boxes.shape[2] > 5:  # YOLOv5, whose fifth value is the chance of any object
        return [_from_scores(corners(image), image[:, 5:end] * image[:, 4:5]) for image in boxes]
    raise _unknown_layout(heads.boxes, boxes)


def end_of_scores(raw: Array) -> tuple[int, int]:
    """Return the axis of a YOLO head's values, and where key points or the like follow the scores.

    Scores are the values after the box that stay between 0 and 1.
    """
    axis = -2 if 4 < raw.shape[-2] < raw.shape[-1] else -1
    values, first = np.moveaxis(raw, axis, 0), 4 if axis == -2 else 5
    others = ((values < 0) | (values > 1)).reshape(len(values), -1)[first:].any(1)
    scores = int(others.argmax())
    return axis, first + scores if scores else len(values)


def _from_parts(
    boxes: Array, outputs: Mapping[str, Any], fp32: Mapping[str, Any], heads: Heads
) -> list[Array]:
    def by_box(name: str) -> Array:
        values = np.asarray(outputs[name], np.float64)
        count = boxes.shape[0] * boxes.shape[1]
        if values.ndim == 3 and values.shape[1] != boxes.shape[1] == values.shape[2]:
            values = values.swapaxes(1, 2)  # as NonMaxSuppression takes them
        if values.size % max(count, 1):
            raise _unknown_layout(name, values)
        return values.reshape(*boxes.shape[:2], values.size // count if count else 1)

    if heads.logits:
        chances = _detr_chances(by_box(heads.logits), np.asarray(fp32[heads.logits]))
        return [
            _from_scores(*each, raw=False) for each in zip(corners(boxes), chances, strict=True)
        ]
    scores = by_box(heads.scores) if heads.scores else boxes[..., 4:]
    if scores.shape[-1] > 1:
        return [_from_scores(*each) for each in zip(boxes[..., :4], scores, strict=True)]
    classes = by_box(heads.classes) if heads.classes else np.zeros_like(scores)
    rows = np.concatenate([boxes[..., :4], scores, classes], axis=-1)
    if rows.shape[-1] != 6:
        raise _unknown_layout(heads.boxes, boxes)
    return [best_first(image[(image[:, 4] >= _FAINTEST) & (image[:, 5] >= 0)]) for image in rows]


def _detr_chances(logits: Array, fp32_logits: Array) -> Array:
    """DETR ends a softmax with a class for "no object". Its successors use sigmoids, and none."""
    last_wins = fp32_logits.argmax(-1) == fp32_logits.shape[-1] - 1
    if (last_wins & (fp32_logits[..., -1] > 0)).mean() < 0.3:
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))[..., :-1])


def _from_scores(boxes: Array, scores: Array, *, raw: bool = True) -> Array:
    rows = np.column_stack([boxes, scores.max(-1), scores.argmax(-1)])
    rows = rows[rows[:, 4] >= _FAINTEST]
    return suppress_duplicates(rows) if raw else best_first(rows)


def _ends_in_classes(fp32: Array, rows: int) -> bool:
    """Six values may also be a raw YOLOv5 output with one class."""
    return rows <= _YOLO_ANCHORS or bool((fp32[..., 5] == np.rint(fp32[..., 5])).all())


def _unknown_layout(name: str, values: Array) -> SpecError:
    return SpecError(
        f'mean average precision cannot read output "{name}" of {shape_text(values.shape)}: '
        f"{LAYOUTS}; choose another metric"
    )
