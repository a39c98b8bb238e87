"""Texts as samples: tokenized once, and padded batch by batch."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.batch import Batch
from narrowcast.data.batching import chunks, member_name, unfed_notes
from narrowcast.data.grouping import read_grouping
from narrowcast.data.settings import TOKENIZER
from narrowcast.data.tables.lists import read_list
from narrowcast.data.tables.table import PLACE, Table
from narrowcast.data.text.limits import vocabulary_size
from narrowcast.data.text.plan import TextPlan
from narrowcast.data.text.tokenizer import Encoded, Texts, Tokenizer
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt, listed
from narrowcast.tasks.base import IGNORED_LABEL, Text

_Row = tuple[str, Texts, list[Any], str | list[Any]]
"""This is a row's place, its texts, the parts of the last, and its cell for the task's labels."""


def _typed(value: Any) -> Any:
    """Without what storage and copying add: split accents, no-break spaces and NULs."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if not isinstance(value, str):
        return list(map(_typed, value)) if isinstance(value, list) else value
    return unicodedata.normalize("NFC", value).replace("\xa0", " ").strip("\0")


class TextDataset:
    generated = False

    def __init__(
        self,
        table: Table,
        plan: TextPlan,
        tokenizer: Tokenizer,
        scratch: Path,
        group_column: str | None,
    ) -> None:
        self._plan, self._pad_id = plan, tokenizer.pad_id
        self._names: list[str] = []
        self._annotations: list[NDArray[Any]] = []
        label = None if plan.annotation or not plan.labels.column else plan.labels.column.name
        cells: dict[str, list[str]] = {name: [] for name in (label, group_column) if name}
        first = plan.columns[0].name
        is_listed = first in table.lists or (
            first.casefold() in plan.task.text_lists and table.cells(first)[0].startswith("[")
        )
        self._listed = {first if is_listed else None, plan.annotation and plan.annotation.name}
        rows, again = tee(self._read(table, tokenizer, cells))
        adds_marks = not (plan.task.writes_marks and is_listed)
        encoded = tokenizer.encode((row[1] for row in rows), plan.max_length, adds_marks=adds_marks)
        self._tokens = ArrayFile(self._checked(table, again, encoded), scratch / "tokens")
        self._kept = [row for row in range(len(self._tokens)) if self._tokens.shape(row)[1]]
        self.has_labels = plan.labels.column is not None and bool(self._kept)
        self._labels = (
            plan.labels.encode(cells[label], table.number) if label and self._kept else None
        )
        self.grouping = None
        if group_column is not None:
            keys = (cells[group_column][row] for row in self._kept)
            self.grouping = read_grouping(group_column, keys, self.name)
        self.notes = [*table.notes, *plan.notes, *self._counted_notes(table)]

    def __len__(self) -> int:
        return len(self._kept)

    def name(self, index: int) -> str:
        return self._names[self._kept[index]]

    def length(self, index: int) -> int:
        return self._tokens.shape(self._kept[index])[1]

    def member(self, index: int) -> str | None:
        return member_name(self._plan.model, self._plan.members[self._member_at(index)].member)

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index in indexes:
            inputs = self._plan.members[at := self._member_at(index)]
            # A model without a mask would read the padding, so it gets texts of one length.
            can_pad = inputs.mask is not None or inputs.fixed_length is not None
            groups[at, 0 if can_pad else self.length(index)].append(index)
        for (at, _), group in groups.items():
            inputs = self._plan.members[at]
            for samples, rows in chunks(group, batch_size, inputs.fixed_batch):
                stored = [self._kept[row] for row in rows]
                tokens, own = [self._tokens[row] for row in stored], stored[: len(samples)]
                feed, real = inputs.feed([each[:2] for each in tokens], self._pad_id)
                in_text = _padded([each[2] != 0 for each in tokens[: len(own)]], real.shape[1], 0)
                yield Batch(
                    feed=feed,
                    samples=samples,
                    labels=self._labels_of(own, real.shape[1]),
                    real_tokens=real,
                    text_tokens=in_text,
                    pad_id=self._pad_id,
                    member=self.member(samples[0]),
                    filler_rows=len(rows) - len(samples),
                )

    def _member_at(self, index: int) -> int:
        length = self.length(index)
        limits = (inputs.fixed_length or length for inputs in self._plan.members)
        return next(at for at, limit in enumerate(limits) if length <= limit)

    def _labels_of(self, rows: list[int], length: int) -> NDArray[Any] | None:
        if self._plan.annotation is None:
            return None if self._labels is None else self._labels[rows]
        own = [self._annotations[row] for row in rows]
        by_token = self._plan.task.labels_each_token
        return _padded(own, length, IGNORED_LABEL) if by_token else np.stack(own)

    def _read(
        self, table: Table, tokenizer: Tokenizer, others: dict[str, list[str]]
    ) -> Iterator[_Row]:
        """Yield the rows with text, and add their cells in the `others` columns to those lists."""
        plan = self._plan
        names = [column.name for column in (*plan.columns, plan.annotation) if column]
        for place, cells in table.rows([*names, *others]):
            with _in_row(table, place):
                own = zip(names, cells, strict=False)
                values = [_typed(read_list(c) if n in self._listed else c) for n, c in own]
                if not all(texts := values[: len(plan.columns)]):
                    continue
                parts = texts[-1] if isinstance(texts[-1], list) else texts[-1].split()
                if isinstance(texts[-1], list):
                    texts = [plan.task.text_of(parts, tokenizer.write_chat)]
            self._names.append(f"{place}: {excerpt(' | '.join(texts))}")
            for kept, cell in zip(others.values(), cells[len(names) :], strict=True):
                kept.append(cell)
            yield place, tuple(texts), parts, values[-1]

    def _checked(
        self, table: Table, rows: Iterable[_Row], encoded: Iterable[Encoded]
    ) -> Iterator[NDArray[Any]]:
        """Yield each sample's ids, type ids and marks of its text, and keep its annotation."""
        plan = self._plan
        size = vocabulary_size(plan.members[-1], plan.model.config)
        for number, ((tokens, spans), row) in enumerate(zip(encoded, rows, strict=True)):
            if size is not None and (largest := tokens[0].max(initial=0)) >= size:
                raise DataError(
                    f"the tokenizer gives the id {largest:,} ({self._names[number]}) but the "
                    f"model's vocabulary has {size:,} tokens, so it is the tokenizer of another "
                    f"model: give the {TOKENIZER} that came with this one"
                )
            if plan.annotation is not None:
                place, texts, parts, given = row
                with _in_row(table, place):
                    text = Text(texts[-1], parts, spans)
                    self._annotations.append(plan.task.label_of(given, text, plan.classes))
            yield np.vstack([tokens, spans[:, 0] >= 0], dtype=np.int32)

    def _counted_notes(self, table: Table) -> Iterator[str]:
        everyone, limit = range(len(self)), self._plan.max_length
        kept = {self.name(index).partition(": ")[0] for index in everyone}
        if len(self) < table.count:
            empty = listed([place for place in table.cells(PLACE) if place not in kept])
            yield f"Rows of {table.name} without text were left out: {empty}."
        if full := sum(self.length(index) == limit for index in everyone):
            yield f"Texts were cut at {limit} tokens, which {full:,} of {len(self):,} reach."
        fed = {self._plan.members[self._member_at(index)].member.name for index in everyone}
        yield from unfed_notes(self._plan.model, fed)


def _padded(rows: Sequence[NDArray[Any]], length: int, fill: int) -> NDArray[Any]:
    return np.stack([np.pad(row, (0, length - len(row)), constant_values=fill) for row in rows])


@contextmanager
def _in_row(table: Table, place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError) as error:
        raise DataError(f"{table.name}, {place}: {error}: correct the row, or remove it") from None
