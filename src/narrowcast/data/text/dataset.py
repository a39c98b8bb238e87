"""Texts as samples: tokenized once, and padded batch by batch."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.batch import Batch
from narrowcast.data.batching import chunks, member_name, unfed_notes
from narrowcast.data.binding import implied_note
from narrowcast.data.grouping import read_grouping
from narrowcast.data.labels import Labels, plan_labels, unread_labels
from narrowcast.data.settings import TOKENIZER, choose_options, has_tokenizer
from narrowcast.data.summary import Caveat, ColumnInfo, DatasetInfo
from narrowcast.data.tables.roles import reference_roles, text_roles
from narrowcast.data.tables.table import PLACE, Table
from narrowcast.data.text.inputs import TokenInputs, find_token_inputs
from narrowcast.data.text.limits import check_tokenizer, most_tokens, vocabulary_size
from narrowcast.data.text.tokenizer import Tokenizer
from narrowcast.errors import DataError
from narrowcast.errors.wording import excerpt, listed, quoted
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec.preprocessing import Preprocessing

DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class TextPlan:
    """How a table's text will feed a model."""

    model: ModelInfo
    members: Sequence[TokenInputs]
    """The shortest fixed length first."""
    columns: Sequence[ColumnInfo]
    labels: Labels
    max_length: int
    had_choice: bool
    """The table has more than one column."""
    caveats: Sequence[str]

    @property
    def notes(self) -> list[str]:
        source = f"The text is in column {quoted(column.name for column in self.columns)}"
        if self.labels.column is not None:
            source += f', and the labels in "{self.labels.column.name}"'
        implied = dict.fromkeys(implied_note(list(m.implied)) for m in self.members if m.implied)
        chosen = [f"{source}."] if self.had_choice else []
        return [*chosen, *self.labels.notes, *self.caveats, *implied]


def plan_text(
    info: DatasetInfo, model: ModelInfo, given: Preprocessing, tokenizer_limit: int | None = None
) -> TextPlan:
    options = choose_options(given, info, model.config)
    members = sorted(_token_members(model), key=lambda each: each.fixed_length or float("inf"))
    roles = reference_roles if members[0].member.writes_text else text_roles
    columns, label = roles(info.columns, options, has_header=info.has_header)
    if not has_tokenizer(info, model.config):
        raise DataError(
            f"the data is text but has no {TOKENIZER}: add the model's own with --tokenizer, or "
            "put the two in one folder or zip. For a model without one, Transformers writes it: "
            "AutoTokenizer.from_pretrained(model).save_pretrained(folder)"
        )
    caveats = check_tokenizer(info, members[-1], model.config)
    longest, most = members[-1].fixed_length, most_tokens(members[-1].member, model.config)
    if longest is None:
        usual = tokenizer_limit or options.max_length or DEFAULT_MAX_LENGTH
        max_length = given.max_length or min(filter(None, (usual, most, model.config.positions)))
    else:
        max_length = min(longest, given.max_length or longest)
    if most is not None and max_length > most:
        caveats.append(
            Caveat(
                f"Texts keep up to {max_length:,} tokens, but one past the model's {most:,} "
                "positions will stop the job: lower --max-length."
            )
        )
    for fault in (each.fault for each in columns if each.fault and not each.numeric):
        caveats.append(Caveat(f"Rows without text are left out. The first is in {fault}."))
    if label is None and not members[0].member.is_causal:
        unread = (each for each in info.columns if each.categorical and each not in columns)
        caveats += unread_labels(unread, options)
    labels = plan_labels(label, options.classes, members[0].member)
    return TextPlan(model, members, columns, labels, max_length, len(info.columns) > 1, caveats)


def _token_members(model: ModelInfo) -> list[TokenInputs]:
    found, faults = [], []
    for member in model.members:
        try:
            found.append(find_token_inputs(member))
        except DataError as fault:
            faults.append(fault)
    if not found:
        raise faults[0]
    return found


def _as_typed(text: str) -> str:
    """Without what storage and copying add: split accents, no-break spaces and NULs."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip("\0")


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
        label = None if plan.labels.column is None else plan.labels.column.name
        cells: dict[str, list[str]] = {name: [] for name in (label, group_column) if name}
        texts = self._read(table, cells)
        encoded = self._within_vocabulary(tokenizer.encode(texts, plan.max_length))
        self._tokens = ArrayFile(encoded, scratch / "tokens")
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
                feed, real = inputs.feed([self._tokens[row] for row in stored], self._pad_id)
                yield Batch(
                    feed=feed,
                    samples=samples,
                    labels=None if self._labels is None else self._labels[stored[: len(samples)]],
                    real_tokens=real,
                    pad_id=self._pad_id,
                    member=self.member(samples[0]),
                    filler_rows=len(rows) - len(samples),
                )

    def _member_at(self, index: int) -> int:
        length = self.length(index)
        limits = (inputs.fixed_length or length for inputs in self._plan.members)
        return next(at for at, limit in enumerate(limits) if length <= limit)

    def _read(self, table: Table, others: dict[str, list[str]]) -> Iterator[str | tuple[str, ...]]:
        """Yield each row's texts, and add its cells in the `others` columns to their lists."""
        names = [column.name for column in self._plan.columns]
        for place, cells in table.rows([*names, *others]):
            texts = tuple(map(_as_typed, cells[: len(names)]))
            if all(texts):
                self._names.append(f"{place}: {excerpt(' | '.join(texts))}")
                for kept, cell in zip(others.values(), cells[len(names) :], strict=True):
                    kept.append(cell)
                yield texts if len(texts) > 1 else texts[0]

    def _within_vocabulary(self, encoded: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        size = vocabulary_size(self._plan.members[-1], self._plan.model.config)
        for row, each in enumerate(encoded):
            if size is not None and (largest := each[0].max(initial=0)) >= size:
                raise DataError(
                    f"the tokenizer gives the id {largest:,} ({self._names[row]}) but the model's "
                    f"vocabulary has {size:,} tokens, so it is the tokenizer of another model: "
                    f"give the {TOKENIZER} that came with this one"
                )
            yield each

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
