"""Extractive question answering: the answer is a span of the context."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import IGNORED_LABEL, Array, Task, Text, is_of

_MOST_SPANS = 16


class Answering(Task):
    title = "question answering"
    texts = ('a "question"', 'a "context"')
    label_columns = ("answers", "answer", "answer_text")

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return is_of(model, "ForQuestionAnswering", start_logits=2, end_logits=2)

    def label_of(self, given: str | list[Any], text: Text, classes: Sequence[str]) -> Array:
        """Return the first and last token of each place where the context gives a right answer.

        The sample's first token stands for no answer. One that was cut off leaves no label.
        """
        listed = [given] if isinstance(given, str) else given
        answers = {str(each["text"] if isinstance(each, dict) else each).strip() for each in listed}
        spans: set[tuple[int, ...]] = set() if any(answers) else {(0, 0)}
        for answer in filter(None, answers):
            places = list(re.finditer(re.escape(answer), text.content, re.IGNORECASE))
            if not places:
                raise ValueError(f'the answer "{answer}" is not in its context')
            for start, end in (each.span() for each in places if each.end() <= text.spans.max()):
                own = np.flatnonzero((text.spans[:, 1] > start) & (text.spans[:, 0] < end))
                spans |= {tuple(own[[0, -1]])} if own.size else set()
        labels = np.full((_MOST_SPANS, 2), IGNORED_LABEL)
        labels[: len(spans)] = np.reshape(sorted(spans)[:_MOST_SPANS], (-1, 2))
        return labels

    def metric(self, *, has_labels: bool) -> str:
        return "answer_match"
