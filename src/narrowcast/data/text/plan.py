"""Decides from summaries alone how a table's text will feed a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast.data.binding import implied_note
from narrowcast.data.labels import Labels, plan_labels, unread_labels
from narrowcast.data.settings import TOKENIZER, choose_options, has_tokenizer
from narrowcast.data.summary import Caveat, ColumnInfo, DatasetInfo
from narrowcast.data.tables.roles import (
    NO_COLUMN,
    find_column,
    first_named,
    reference_roles,
    text_roles,
)
from narrowcast.data.tables.table import note_lists
from narrowcast.data.text.inputs import TokenInputs, find_token_inputs
from narrowcast.data.text.limits import check_tokenizer, most_tokens
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted
from narrowcast.graph.signature import MemberInfo, ModelInfo
from narrowcast.spec.preprocessing import Preprocessing
from narrowcast.tasks import choose_task
from narrowcast.tasks.base import Task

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
    task: Task
    annotation: ColumnInfo | None
    """The task reads the labels from this column."""
    classes: Sequence[str]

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
    task = choose_task(model)
    columns, label, annotation = _choose_columns(info, options, task, members[0].member.writes_text)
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
        if members[0].member.is_causal:  # the scores of a whole context would fill the memory
            usual = min(usual, max(options.max_length or 0, DEFAULT_MAX_LENGTH))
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
    used = {each.name for each in (*columns, annotation) if each}
    caveats += note_lists("the table", [name for name in info.list_columns if name not in used])
    if not (label or annotation or task.label_columns or members[0].member.is_causal):
        unread = (each for each in info.columns if each.categorical and each not in columns)
        caveats += unread_labels(unread, options)
    labels = plan_labels(label, options.classes, members[0].member)
    return TextPlan(
        model=model,
        members=members,
        columns=columns,
        labels=labels if annotation is None else Labels(annotation),
        max_length=max_length,
        had_choice=len(info.columns) + len(info.list_columns) > 1,
        caveats=caveats,
        task=task,
        annotation=annotation,
        classes=options.classes or _numbered_classes(members[0].member),
    )


def _choose_columns(
    info: DatasetInfo, options: Preprocessing, task: Task, writes_text: bool
) -> tuple[list[ColumnInfo], ColumnInfo | None, ColumnInfo | None]:
    """Return the text or pair, the column of plain labels, and that of the task's own."""
    lists = [ColumnInfo(name=name, numeric=False) for name in info.list_columns]
    annotation, given = None, options.label_column
    if task.label_columns and (given or "").casefold() != NO_COLUMN:
        offered = [*lists, *info.columns]
        annotation = (
            find_column(offered, given) if given else first_named(offered, task.label_columns)
        )
        if annotation or task.metric(has_labels=True):
            options = options.model_copy(update={"label_column": NO_COLUMN})
        annotation = annotation and ColumnInfo(name=annotation.name, numeric=False)
    texts = [*lists, *(each for each in info.columns if not each.numeric)]
    if listed := first_named(texts, options.columns or task.text_lists):
        if listed in lists and not task.text_lists:
            raise DataError(f'column "{listed.name}" holds lists: name one of texts with --columns')
        if listed in lists or not options.columns:
            return [listed], None, annotation
    others = [each for each in info.columns if annotation is None or each.name != annotation.name]
    if not others and lists:
        raise DataError(
            f"the table has only lists, in {quoted(info.list_columns)}, which this model does not "
            "read: give its whole folder, or name that of the texts with --columns"
        )
    roles = reference_roles if writes_text else text_roles
    columns, label = roles(others, options, has_header=info.has_header)
    if task.texts and len(columns) != len(task.texts):
        raise DataError(
            f"for {task.title}, each row needs {' and '.join(task.texts)}, but the data gives "
            f"{quoted(each.name for each in columns)}: give such a table, or name --columns"
        )
    return columns, label, annotation


def _numbered_classes(member: MemberInfo) -> list[str]:
    count = (member.outputs[0].shape or [None])[-1]
    return [f"LABEL_{number}" for number in range(count if isinstance(count, int) else 0)]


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
