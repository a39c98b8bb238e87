"""Geometry of boxes, each given by its corners x1, y1, x2, y2."""

import numpy as np

from narrowcast.metrics.base import TINY, Array

MOST_DETECTIONS = 100
"""For one image, as COCO counts."""
_MOST_CANDIDATES = 1000
_DUPLICATE_OVERLAP = 0.6


def corners(centred: Array) -> Array:
    """From centre x, centre y, width and height."""
    centre, half = centred[..., :2], centred[..., 2:4] / 2
    return np.concatenate([centre - half, centre + half], axis=-1)


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, as [first, second]. Equal boxes give 1, even without an area."""
    a, b = first[:, None, :4], second[None, :, :4]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(-1)
    union = _areas(a) + _areas(b) - shared
    return np.where((a == b).all(-1), 1.0, shared / np.maximum(union, TINY))


def best_first(detections: Array, most: int = MOST_DETECTIONS) -> Array:
    """Rows of corners, score and class, by falling score; ties do not depend on their order."""
    order = np.lexsort((*detections[:, [0, 1, 2, 3, 5]].T, -detections[:, 4]))
    return np.asarray(detections[order[:most]])


def suppress_duplicates(detections: Array) -> Array:
    """Greedy non-maximum suppression within each class."""
    remaining = best_first(detections, _MOST_CANDIDATES)
    kept: list[Array] = []
    while len(remaining) and len(kept) < MOST_DETECTIONS:
        best, remaining = remaining[:1], remaining[1:]
        kept.append(best[0])
        repeats = overlaps(best, remaining)[0] > _DUPLICATE_OVERLAP
        remaining = remaining[~(repeats & (remaining[:, 5] == best[0, 5]))]
    return np.array(kept).reshape(-1, 6)


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:4] - boxes[..., :2]).clip(min=0).prod(-1))
