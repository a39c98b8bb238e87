"""Token classification, such as finding named entities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import IGNORED_LABEL, Array, Task, Template, Text, class_index, is_of


class Tagging(Task):
    title = "token classification"
    text_lists = ("tokens", "words")
    label_columns = ("ner_tags", "tags", "labels")
    labels_each_token = True

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return is_of(model, "ForTokenClassification", logits=3)

    def text_of(self, parts: list[Any], template: Template) -> str:
        return " ".join(map(str, parts))

    def label_of(self, given: str | list[Any], text: Text, classes: Sequence[str]) -> Array:
        """A word's tag goes to its first token, as in training."""
        tags = given.split() if isinstance(given, str) else given
        if len(tags) != len(text.parts):
            raise ValueError(f"there are {len(tags)} tags for {len(text.parts)} words")
        labels, end = np.full(len(text.spans), IGNORED_LABEL), 0
        for word, tag in zip(map(str, text.parts), tags, strict=True):
            start = text.content.index(word, end)
            end = start + len(word)
            own = np.flatnonzero((text.spans[:, 1] > start) & (text.spans[:, 0] < end))
            labels[own[:1]] = tag if tag == IGNORED_LABEL else class_index(tag, classes)
        return labels

    def metric(self, *, has_labels: bool) -> str:
        return "entity_f1"
