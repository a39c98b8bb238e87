"""Token classification, such as finding named entities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import IGNORED_LABEL, Array, Task, Template, Text, class_index, is_of

_NO_TAG = ("-1", str(IGNORED_LABEL))


class Tagging(Task):
    title = "token classification"
    texts = ("one whole sentence",)
    text_lists = ("tokens", "words")
    label_columns = ("ner_tags", "tags", "labels", "label")
    labels_each_token = True

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return is_of(model, "ForTokenClassification", logits=3)

    def text_of(self, parts: list[Any], template: Template) -> str:
        return " ".join(map(_word, parts))

    def label_of(self, given: str | list[Any], text: Text, classes: Sequence[str]) -> Array:
        """A word's tag goes to its first token, as in training."""
        tags = given.split() if isinstance(given, str) else given
        if len(tags) != len(text.parts):
            raise ValueError(f"there are {len(tags)} tags for {len(text.parts)} words")
        labels, end = np.full(len(text.spans), IGNORED_LABEL), 0
        for word, tag in zip(map(_word, text.parts), tags, strict=True):
            start = text.content.index(word, end)
            end = start + len(word)
            own = np.flatnonzero((text.spans[:, 1] > start) & (text.spans[:, 0] < end))
            labels[own[:1]] = IGNORED_LABEL if str(tag) in _NO_TAG else class_index(tag, classes)
        return labels

    def metric(self, *, has_labels: bool) -> str:
        return "entity_f1"


def _word(part: Any) -> str:
    """Some labelling tools write a record for each token."""
    return str(part["text"] if isinstance(part, dict) else part)
