"""From a job's options to what must hold: a metric, its tolerance and what it reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from narrowcast.batch import TEXT, Batch
from narrowcast.errors import DataError, SpecError
from narrowcast.graph.signature import MemberInfo, ModelInfo, ValueInfo
from narrowcast.metrics import get_metric
from narrowcast.metrics.base import Metric, Pair
from narrowcast.metrics.choice import choose_metric
from narrowcast.metrics.classes import IGNORED_LABEL
from narrowcast.metrics.installed import AbsentMetric
from narrowcast.metrics.pairing import make_pair, with_real_steps
from narrowcast.metrics.ranks import Auc
from narrowcast.metrics.retrieval import Ranking, check_scores
from narrowcast.metrics.selection import Selection, parse_selection
from narrowcast.spec import TOLERANCE, MetricSpec, Spec

_ANY_ROWS = 2**16


@dataclass(frozen=True)
class Requirement:
    metric: Metric
    tolerance: float
    absolute: bool
    output: str | None = None
    """As the user wrote it."""
    model: ModelInfo | None = field(default=None, compare=False, repr=False)
    binds: bool = True
    """If this is False, any loss is accepted, and the tolerance only sets the scale of drifts."""
    is_given: bool = True
    """This is False if the job has no tolerance, so that the default stands in."""

    def pairs(
        self, tuned: Mapping[str, Any], fp32: Mapping[str, Any], batch: Batch
    ) -> dict[str, Pair]:
        """Return a pair for each output or slice that is read, or raise `MismatchError`.

        In a set of models, a member without the named output gives nothing. A long stream
        gives a second pair for its late steps, where drift is not averaged away.
        """
        pairs = self._pairs(tuned, fp32, batch)
        if not (share := batch.late_share):
            return pairs

        def late(rows: Any) -> Any:
            return rows[math.floor(len(rows) * (1 - share)) :]

        labels: Any = None if batch.labels is None else late(batch.labels)
        if isinstance(self.metric, Auc) and len({*labels.flat} - {IGNORED_LABEL}) < 2:
            return pairs  # there is nothing to rank
        tuned, fp32 = ({name: late(rows) for name, rows in each.items()} for each in (tuned, fp32))
        ends = self._pairs(tuned, fp32, replace(batch, labels=labels))
        return pairs | {f"{name} (late steps)": pair for name, pair in ends.items()}

    def _pairs(
        self, tuned: Mapping[str, Any], fp32: Mapping[str, Any], batch: Batch
    ) -> dict[str, Pair]:
        if (own := self.metric.own_pairs(tuned, fp32, batch, self.output)) is not None:
            return own
        declared: dict[str, ValueInfo] = {}
        if self.model is not None:
            member = self.model.member(batch.member)
            declared = {value.name: value for value in _scored_outputs(member)}
            batch = with_real_steps(batch, fp32) if member.writes_text else batch
        if self.output is not None:
            selections = [parse_selection(self.output, _outputs(self.model) or fp32)]
        else:
            names = list(declared or fp32)[: None if self.metric.reads_every_output else 1]
            selections = [Selection(name, name) for name in names]
        return {
            each.text: make_pair(
                tuned[each.name], fp32[each.name], batch, each, declared.get(each.name)
            )
            for each in selections
            if each.name in fp32
        }


def resolve_requirements(
    spec: Spec,
    model: ModelInfo,
    *,
    has_labels: bool,
    group_column: str | None = None,
    custom: Metric | None = None,
) -> tuple[list[Requirement], list[str]]:
    """The requirements of a job, the main one first, and notes on what was chosen for the user."""
    requirements, notes = [], _group_notes(spec, group_column)
    main = custom or (None if spec.metric is None else get_metric(spec.metric))
    if main is None and not _lists_all_metrics(spec):
        member, output = _read_outputs(model, spec.output)[0]
        name, reason = choose_metric(
            member, output, has_labels=has_labels, group_column=group_column
        )
        main = get_metric(name)
        notes.append(f"The metric is {name}, because {reason}.")
    wanted: list[tuple[Metric, Spec | MetricSpec]] = [] if main is None else [(main, spec)]
    wanted += [(get_metric(further.name), further) for further in spec.metrics]
    for metric, options in wanted:
        if not has_labels and (unlabelled := metric.against_fp32()) is not None:
            metric = unlabelled
            notes.append(f"The data has no labels, so {metric.name} compares with fp32's output.")
        _check(metric, model, options.output, has_labels)
        if isinstance(metric, Ranking):
            _check_ranking(model, options.output, is_grouped=group_column is not None)
        if isinstance(metric, AbsentMetric):
            notes.append(f"The server does not have {metric.name}, so the worker will check it.")
        absolute = options.absolute or metric.always_absolute
        is_given = options.tolerance is not None
        tolerance = TOLERANCE if options.tolerance is None else options.tolerance
        binds = is_given and spec.exact_plan is None
        requirements.append(
            Requirement(metric, tolerance, absolute, options.output, model, binds, is_given)
        )
    return requirements, notes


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
            f'this data cannot be grouped by "{spec.group_column}": give a table, arrays, feeds or '
            "JSON Lines, or leave out --group-column"
        )
    return []


def _lists_all_metrics(spec: Spec) -> bool:
    """Whether `metrics` stands alone: nothing was said about a main metric."""
    untouched = spec.tolerance in (TOLERANCE, None) and not spec.absolute and spec.output is None
    return bool(spec.metrics) and untouched


def _check(metric: Metric, model: ModelInfo, output: str | None, has_labels: bool) -> None:
    for member, value in _read_outputs(model, output):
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


def _check_ranking(model: ModelInfo, output: str | None, *, is_grouped: bool) -> None:
    """Refuse what the signature already shows to be unrankable. Other shapes are checked as run."""
    selection = Selection("", "") if output is None else parse_selection(output, _outputs(model))
    for _, value in _read_outputs(model, output):
        sizes = [dim for dim in (value.shape or ())[1:] if isinstance(dim, int)]
        if value.kind == "tensor" and len(sizes) + 1 == len(value.shape or ()):
            shape = selection.take(np.broadcast_to(0, (_ANY_ROWS, *sizes))).shape
            check_scores(shape, is_grouped=is_grouped)
            if not is_grouped and math.prod(shape[1:]) == 1:
                raise DataError(
                    f'output "{value.name}" is one score for each row, and nothing says which rows '
                    "answer the same query: name that column or array with --group-column"
                )


def _read_outputs(model: ModelInfo, text: str | None) -> list[tuple[MemberInfo, ValueInfo]]:
    """The named output in each member that has it; without a name, each member's first."""
    if text is None:
        return [(member, _scored_outputs(member)[0]) for member in model.members]
    selection = parse_selection(text, _outputs(model))
    found = [(m, v) for m in model.members for v in m.outputs if v.name == selection.name]
    for _, value in found:
        if value.kind == "tensor" and value.shape:
            selection.check(value.shape)
    return found


def _scored_outputs(member: MemberInfo) -> list[ValueInfo]:
    """The outputs that a metric reads if none is named."""
    return [value for value in member.outputs if not (member.writes_text and value.name == TEXT)]


def _outputs(model: ModelInfo | None) -> list[str]:
    members = [] if model is None else model.members
    return list(dict.fromkeys(value.name for member in members for value in member.outputs))
