"""Classification in which each class is decided by itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import Array, Task, Text, class_index, is_of

_FLAGS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


class MultiLabel(Task):
    title = "classification with several labels"
    label_columns = ("labels", "tags", "label")

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return model.config.is_multi_label and is_of(model, "Classification", logits=2)

    def label_of(self, given: str | list[Any], text: Text, classes: Sequence[str]) -> Array:
        """The labels are a list of classes, or a 0 or a 1 for each class."""
        listed = list(filter(str.strip, given.split(","))) if isinstance(given, str) else given
        flags = [_FLAGS.get(str(each).strip().casefold()) for each in listed]
        if len(flags) == len(classes) and None not in flags:
            return np.array(flags, np.int64)
        chosen = [class_index(each, classes) for each in listed]
        return np.isin(np.arange(len(classes)), chosen).astype(np.int64)

    def metric(self, *, has_labels: bool) -> str | None:
        return None if has_labels else "tag_iou"

    def guards(self, tolerance: float) -> Mapping[str, float]:
        return {"tag_iou": tolerance}
