"""Turn a job's options into requirements, and guard the outputs that those do not read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from narrowcast.errors import DataError, SpecError
from narrowcast.errors.wording import did_you_mean, quoted
from narrowcast.graph.signature import TEXT, MemberInfo, ModelInfo, ValueInfo
from narrowcast.metrics import get_metric
from narrowcast.metrics.base import Metric
from narrowcast.metrics.choice import LabelForm, choose_guard, choose_metric
from narrowcast.metrics.installed import AbsentMetric
from narrowcast.metrics.requirements import Requirement, output_names, scored_outputs
from narrowcast.metrics.retrieval import Ranking, check_scores
from narrowcast.metrics.selection import Selection, parse_selection
from narrowcast.spec import TOLERANCE, MetricSpec, Spec
from narrowcast.tasks import choose_task
from narrowcast.tasks.base import Task

_ANY_ROWS = 2**16
_COMPANIONS = {"perplexity": "kl", "tag_f1": "tag_iou"}
"""In these scores, changes for the better hide those for the worse. KL is also the rise of the
log-perplexity on text that the model writes itself."""


def resolve_requirements(
    spec: Spec,
    model: ModelInfo,
    *,
    labels: LabelForm | None,
    group_column: str | None = None,
    custom: Metric | None = None,
) -> tuple[list[Requirement], list[str]]:
    """Return a job's requirements, the main one first, and notes on what was chosen for the user.

    Guards that depend on the outputs' values come later: see `metrics.guards`.
    """
    requirements, notes, waived = [], _group_notes(spec, group_column), _waived(spec, model)
    main = custom or (None if spec.metric is None else get_metric(spec.metric))
    task = _task_in_question(spec, model, waived)
    if is_chosen := main is None and not _lists_all_metrics(spec):
        spec = spec.model_copy(update={"output": spec.output or task.output})
        name, reason = _choose_main(task, spec, model, labels, group_column)
        main = get_metric(name)
        notes.append(f"The metric is {name}, because {reason}.")
    wanted: list[tuple[Metric, Spec | MetricSpec]] = [] if main is None else [(main, spec)]
    wanted += [(get_metric(further.name), further) for further in spec.metrics]
    for metric, options in wanted:
        metric = metric.with_classes(spec.preprocessing.classes or model.config.classes)
        if labels is None and (unlabelled := metric.against_fp32()) is not None:
            metric = unlabelled
            notes.append(f"The data has no labels, so {metric.name} compares with fp32's output.")
        read = _read_outputs(model, options.output, waived)
        _check(metric, read, has_labels=labels is not None)
        if isinstance(metric, Ranking):
            _check_ranking(model, read, options.output, is_grouped=group_column is not None)
        if isinstance(metric, AbsentMetric):
            notes.append(f"The server does not have {metric.name}, so the worker will check it.")
        absolute = options.absolute or metric.always_absolute
        is_given = options.tolerance is not None
        tolerance = TOLERANCE if options.tolerance is None else options.tolerance
        binds = is_given and spec.exact_plan is None
        skipped = waived
        if is_chosen and options is spec and metric.reads_every_output:
            unlike = {n for n, own in _guard_metrics(model).items() if own != metric.name}
            skipped = waived | unlike - {value.name for _, value in read}
        requirements.append(
            Requirement(
                metric, tolerance, absolute, options.output, model, binds, is_given, skipped
            )
        )
    if is_chosen and waived.isdisjoint(requirements[0].reads(model.members[0])):
        named = {each.metric.name for each in requirements}
        requirements += (
            g for g in _companions(requirements[0], task) if g.metric.name not in named
        )
    return [*requirements, *_guard_unread(requirements, model, waived)], notes


def _task_in_question(spec: Spec, model: ModelInfo, waived: frozenset[str]) -> Task:
    """Return the model's task, unless the user turns from its answer to another output."""
    task = choose_task(model)
    metric = get_metric(task.metric(has_labels=False) or "accuracy")
    reads = metric.reads(output_names(model), task.output)
    return task if spec.output in (None, *reads) and waived.isdisjoint(reads) else Task(model)


def _choose_main(
    task: Task, spec: Spec, model: ModelInfo, labels: LabelForm | None, group_column: str | None
) -> tuple[str, str]:
    if (name := task.metric(has_labels=labels is not None)) is not None:
        return name, f"the model's task is {task.title}"
    waived = frozenset(spec.ignore_output)
    member, output = _read_outputs(model, spec.output, waived)[0]
    kept = [value for value in member.outputs if value is output or value.name not in waived]
    return choose_metric(member.model_copy(update={"outputs": kept}), output, labels, group_column)


def _companions(main: Requirement, task: Task) -> Iterator[Requirement]:
    """Yield the guards that go with a metric which was chosen for the user."""
    guards = task.guards(main.guard(main.metric).tolerance)
    yield from (main.guard(get_metric(name), tolerance=own) for name, own in guards.items())
    if (name := _COMPANIONS.get(main.metric.name)) and name not in guards:
        yield main.guard(get_metric(name))


def _guard_unread(
    requirements: Sequence[Requirement], model: ModelInfo, waived: frozenset[str]
) -> Iterator[Requirement]:
    """Hold to fp32's the outputs that no requirement reads whole."""
    unread: dict[str, set[str]] = {}
    for member in model.members:
        for value in scored_outputs(member):
            readers = [each for each in requirements if value.name in each.reads(member)]
            if value.name not in waived and not _covers(readers, value, model):
                unread.setdefault(choose_guard(member, value), set()).add(value.name)
    everything = frozenset(output_names(model))
    for name, outputs in unread.items():
        metric = get_metric(name)
        for own in [outputs] if metric.reads_every_output else ({n} for n in sorted(outputs)):
            yield requirements[0].guard(metric, output=None, skipped=everything - own)


def _covers(readers: Sequence[Requirement], value: ValueInfo, model: ModelInfo) -> bool:
    """Return whether the requirements' slices of an output add up to all of it."""
    slices = [parse_selection(each.output or value.name, output_names(model)) for each in readers]
    if not slices or not all(each.index for each in slices):
        return bool(slices)
    sizes = [dim if isinstance(dim, int) else 2 for dim in value.shape or ()]
    is_read = np.zeros(sizes, bool)
    for each in slices:
        with suppress(IndexError):
            is_read[each.index] = True
    return bool(is_read.all())


def _guard_metrics(model: ModelInfo) -> dict[str, str]:
    return {v.name: choose_guard(m, v) for m in model.members for v in scored_outputs(m)}


def _waived(spec: Spec, model: ModelInfo) -> frozenset[str]:
    known = output_names(model)
    for name in (name for name in spec.ignore_output if name not in known):
        raise SpecError(
            f'there is no output "{name}" to ignore{did_you_mean(name, known)}: '
            f"choose from {quoted(known)}"
        )
    return frozenset(spec.ignore_output)


def needs_labels(spec: Spec) -> bool:
    """Whether the job names a metric that cannot do without labels."""
    names = filter(None, (spec.metric, *(each.name for each in spec.metrics)))
    return any(m.needs_labels and m.against_fp32() is None for m in map(get_metric, names))


def _group_notes(spec: Spec, column: str | None) -> list[str]:
    if column is not None:
        return [
            f'Samples with the same "{column}" are a group: it stays on one side of the split, '
            "and the bounds are over groups."
        ]
    if spec.group_column is not None and spec.group_column.casefold() != "none":
        raise DataError(
            f'this data cannot be grouped by "{spec.group_column}": give each sample such a '
            "value, or leave out --group-column"
        )
    return []


def _lists_all_metrics(spec: Spec) -> bool:
    """Whether `metrics` stands alone: nothing was said about a main metric."""
    untouched = spec.tolerance in (TOLERANCE, None) and not spec.absolute and spec.output is None
    return bool(spec.metrics) and untouched


def _check(
    metric: Metric, read: Sequence[tuple[MemberInfo, ValueInfo]], *, has_labels: bool
) -> None:
    for member, value in read:
        reason = metric.misfit(member, value)
        if member.writes_text and value.name == TEXT and not metric.reads_text:
            reason = "written text is scored by wer and cer"
        if reason:
            raise SpecError(
                f'metric "{metric.name}" cannot read output "{value.name}": {reason}; '
                "choose another metric or output"
            )
    if metric.needs_labels and not has_labels:
        raise DataError(
            f'metric "{metric.name}" needs labels but the data has none: add a "label" array or '
            "column, or choose a metric that compares with fp32, such as agreement or cosine"
        )


def _check_ranking(
    model: ModelInfo,
    read: Sequence[tuple[MemberInfo, ValueInfo]],
    output: str | None,
    *,
    is_grouped: bool,
) -> None:
    """Refuse what the signature already shows to be unrankable. Other shapes are checked as run."""
    selection = (
        Selection("", "") if output is None else parse_selection(output, output_names(model))
    )
    for _, value in read:
        sizes = [dim for dim in (value.shape or ())[1:] if isinstance(dim, int)]
        if value.kind == "tensor" and len(sizes) + 1 == len(value.shape or ()):
            shape = selection.take(np.broadcast_to(0, (_ANY_ROWS, *sizes))).shape
            check_scores(shape, is_grouped=is_grouped)
            if not is_grouped and math.prod(shape[1:]) == 1:
                raise DataError(
                    f'output "{value.name}" is one score for each row, and nothing says which rows '
                    "answer the same query: name that column or array with --group-column"
                )


def _read_outputs(
    model: ModelInfo, text: str | None, waived: frozenset[str]
) -> list[tuple[MemberInfo, ValueInfo]]:
    """The named output in each member that has it; else each member's first that is not waived."""
    if text is None:
        kept = ((m, [v for v in scored_outputs(m) if v.name not in waived]) for m in model.members)
        if firsts := [(member, values[0]) for member, values in kept if values]:
            return firsts
        raise SpecError("every output is ignored: keep one, or name the metric's own with --output")
    selection = parse_selection(text, output_names(model))
    found = [(m, v) for m in model.members for v in m.outputs if v.name == selection.name]
    for _, value in found:
        if value.kind == "tensor" and value.shape:
            selection.check(value.shape)
    return found
