"""CSV, Parquet, flat JSON Lines or plain text: numbers for the inputs, or text for a tokenizer."""

from dataclasses import dataclass, replace

import numpy as np

from narrowcast.data.dataset import Dataset
from narrowcast.data.files import Files
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.grouping import find_group_column
from narrowcast.data.labels import Labels, plan_labels, unread_labels
from narrowcast.data.settings import (
    TOKENIZER,
    as_defaults,
    choose_options,
    has_tokenizer,
    read_class_names,
    unread_notes,
)
from narrowcast.data.stacked import LABEL_KEY, StackedDataset, StackedFit
from narrowcast.data.summary import ArrayInfo, DatasetInfo, Layout
from narrowcast.data.tables.features import Feature, plan_features, read_feature
from narrowcast.data.tables.roles import (
    NO_COLUMN,
    find_column,
    is_known_name,
    named_label,
    text_roles,
)
from narrowcast.data.tables.sources import read_table, table_files
from narrowcast.data.tables.table import PLACE, note_lists
from narrowcast.data.text.dataset import TextDataset
from narrowcast.data.text.inputs import find_ids
from narrowcast.data.text.plan import plan_text
from narrowcast.data.text.tokenizer import FileTokenizer, model_tokenizer
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec
from narrowcast.spec.preprocessing import Preprocessing
from narrowcast.tasks import TASKS


class Tabular(Format):
    name = "table"

    @staticmethod
    def matches(files: Files) -> bool:
        return bool(table_files(files))

    def __init__(self, files: Files) -> None:
        self._files, self._table = files, read_table(files)
        self._table.notes += unread_notes(files, table_files(files))
        file = files.named(TOKENIZER) if len(files.all) > 1 else None
        self.tokenizer = None if file is None else FileTokenizer(file)
        classes, attachments = read_class_names(files) if len(files.all) > 1 else (None, [])
        max_length = self.tokenizer and self.tokenizer.max_length
        self.info = DatasetInfo(
            format=self.name,
            samples=self._table.count,
            has_labels=self._has_labels(),
            columns=self._table.summary_columns(),
            list_columns=self._table.lists,
            has_header=self._table.has_header,
            attachments=[*attachments, *([TOKENIZER] if file else [])],
            defaults=as_defaults({"classes": classes, "max_length": max_length}, TOKENIZER),
            notes=self._table.notes,
            tokenizer=self.tokenizer.vocabulary if self.tokenizer else None,
        )

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        group, info, options = _choose_group(info, model, spec)
        plan = (plan_text if _is_text(info, model) else _plan_numbers)(info, model, options)
        fit = Fit.labelled(info.samples, plan.labels, [*info.notes, *plan.notes])
        return replace(fit, group_column=group)

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        table, scratch = self._table, self._files.scratch()
        group, info, options = _choose_group(self.info, model, spec)
        if _is_text(info, model):
            tokenizer = self.tokenizer or model_tokenizer(model.config)
            text = plan_text(info, model, options, tokenizer.max_length)
            return TextDataset(table, text, tokenizer, scratch, group)
        plan = _plan_numbers(info, model, options)
        arrays = {
            feature.input.name: read_feature(table, feature, scratch / str(number))
            for number, feature in enumerate(plan.features)
        }
        if (label := plan.labels.column) is not None:
            arrays[LABEL_KEY] = plan.labels.encode(table.cells(label.name), table.number)
        if group is not None and group not in arrays:
            arrays[group] = np.array(table.cells(group))
        places = table.cells(PLACE)
        notes = [*table.notes, *plan.notes]
        return StackedDataset(
            arrays, model, file=table.name, notes=notes, name=places.__getitem__, group_column=group
        )

    def _has_labels(self) -> bool:
        columns, options = self._table.columns, Preprocessing()
        if any(name in task.label_columns for task in TASKS for name in self._table.lists):
            return True
        try:
            if self.tokenizer is not None:
                return (
                    text_roles(columns, options, has_header=self._table.has_header)[1] is not None
                )
        except DataError:  # the job's options may yet settle which column is the text
            pass
        return named_label(columns, options) is not None


@dataclass(frozen=True)
class _NumbersPlan:
    features: list[Feature]
    labels: Labels
    notes: list[str]


def _choose_group(
    info: DatasetInfo, model: ModelInfo, spec: Spec
) -> tuple[str | None, DatasetInfo, Preprocessing]:
    """Return the column of groups, and the columns and options for all else.

    `qid` and `relevance` are features like any other if the model's width needs them.
    """
    group, options = find_group_column(info, spec), spec.preprocessing
    label, plain = named_label(info.columns, options), options
    implied = {group} if spec.group_column is None else set()
    if label is not None and label.name.casefold() == "relevance" and not options.label_column:
        implied.add(label.name)
        plain = options.model_copy(update={"label_column": NO_COLUMN})
    needed = _needed_columns(info, model, plain)
    if not options.columns and implied.intersection(needed):
        return None if group in implied.intersection(needed) else group, info, plain
    return group, *_set_aside(group, info, model, options)


def _needed_columns(info: DatasetInfo, model: ModelInfo, options: Preprocessing) -> list[str]:
    """Return the columns that exactly fill a model's one input of a fixed width, if they do."""
    if _is_text(info, model):
        return []
    try:
        first, *others = plan_features(info, model.members[0], options)[0]
    except DataError:
        return []
    return [column.name for column in first.columns] if first.is_exact and not others else []


def _set_aside(
    group: str | None, info: DatasetInfo, model: ModelInfo, options: Preprocessing
) -> tuple[DatasetInfo, Preprocessing]:
    """Hide a column of group ids, which would be taken for a feature, a text or the labels.

    It stays if the options name it, or if its name gives it another role, as `query` does.
    """
    inputs = {value.name.casefold() for member in model.members for value in member.inputs}
    if group is None or is_known_name(group) or group.casefold() in inputs:
        return info, options
    # A column's number would shift, so the options get names instead.
    named = tuple(find_column(info.columns, each).name for each in options.columns or ())
    label = options.label_column
    if label is not None and label.casefold() != NO_COLUMN:
        label = find_column(info.columns, label).name
    kept = [each for each in info.columns if each.name != group or group in (*named, label)]
    options = options.model_copy(update={"columns": named or None, "label_column": label})
    return info.model_copy(update={"columns": kept}), options


def _is_text(info: DatasetInfo, model: ModelInfo) -> bool:
    by_name_only = not has_tokenizer(info, model.config)
    takes_tokens = any(find_ids(member, by_name_only=by_name_only) for member in model.members)
    is_token_ids = len(info.columns) > 2 and all(column.numeric for column in info.columns)
    return takes_tokens and not is_token_ids


def _plan_numbers(info: DatasetInfo, model: ModelInfo, given: Preprocessing) -> _NumbersPlan:
    options, member = choose_options(given, info, model.config), model.members[0]
    features, label = plan_features(info, member, options)
    labels = plan_labels(label, options.classes, member)
    arrays = {
        each.input.name: ArrayInfo(dtype=each.dtype, shape=(info.samples, *each.sample_shape))
        for each in features
    }
    fit = StackedFit(model, Layout(file="the table", arrays=arrays))
    notes = [
        f'Input "{each.input.name}" is from the columns {quoted(c.name for c in each.columns)}.'
        for each in features
        if len(each.columns) > 1
    ]
    if labels.column is not None:
        notes.append(f'The labels are in column "{labels.column.name}".')
    used = {column.name for each in features for column in each.columns} | {label and label.name}
    if unused := [column for column in info.columns if column.name not in used]:
        notes.append(f"Columns that were left out: {quoted(column.name for column in unused)}.")
    if label is None:
        notes += unread_labels((column for column in unused if column.categorical), options)
    notes += note_lists("the table", info.list_columns)
    return _NumbersPlan(features, labels, [*notes, *labels.notes, *fit.unfed_notes])
