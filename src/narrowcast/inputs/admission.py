"""Checks a job before it is queued, from stored summaries: no model is loaded, no file read."""

import math
from collections.abc import Iterator, Sequence

from pydantic import BaseModel, ConfigDict, Field

from narrowcast.data.binding import find_label
from narrowcast.data.formats.base import Fit
from narrowcast.data.labels import class_count
from narrowcast.data.settings import TOKENIZER
from narrowcast.data.summary import ROW_SUMS, Caveat, DatasetInfo
from narrowcast.errors import DataError
from narrowcast.graph.pairing import pair_members
from narrowcast.graph.signature import ModelInfo
from narrowcast.layouts import check_layout
from narrowcast.metrics import get_metric
from narrowcast.metrics.choice import LabelForm
from narrowcast.metrics.classes import OfLogits
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.resolve import resolve_requirements
from narrowcast.metrics.tags import TagF1
from narrowcast.spec import Spec
from narrowcast.tasks import choose_task
from narrowcast.tasks.base import IGNORED_LABEL
from narrowcast.workloads import choose_workload
from narrowcast.workloads.base import Usage

_UNCHECKED = "The dataset's summary says too little about its {}, so only the job can find a fault."


class Admission(BaseModel):
    """How a job that may run will be read."""

    model_config = ConfigDict(frozen=True)

    metric: str = Field(description="The main metric, as given or as chosen")
    notes: list[str] = Field(description="Conversions and choices that will be made")
    warnings: list[str] = Field(
        [], description="Those of the notes that say why the job may fail or mislead"
    )


def check_job(
    model: ModelInfo, dataset: DatasetInfo | None, spec: Spec, tuned: ModelInfo | None = None
) -> Admission:
    """Raise `InputError` for a job that is bound to fail."""
    if tuned is not None:
        pair_members(model, tuned)
    check_layout(spec, model)
    if model.is_checkpoint:
        return _admit_checkpoint(model, dataset, spec)
    workload = choose_workload(Usage(model, spec, dataset))
    fit = workload.fit()
    labels = _label_form(dataset, fit, model) if dataset is not None and fit.has_labels else None
    requirements, chosen = resolve_requirements(
        spec, workload.interface, labels=labels, group_column=fit.group_column
    )
    notes = [*workload.notes, *fit.notes, *chosen, *_unsettled_options(spec, model)]
    notes += _doubtful_tolerances(requirements)
    if dataset is not None:
        notes += _check_class_labels(dataset, fit, requirements, workload.interface)
        if TOKENIZER in dataset.attachments and dataset.tokenizer is None:
            notes.append(Caveat(_UNCHECKED.format("tokenizer")))
    if TOKENIZER in model.config.companions and model.config.tokenizer is None:
        notes.append(Caveat(f"The model's {TOKENIZER} is damaged, and stops a job that uses it."))
    left_out = dataset.warnings if dataset else []
    warnings = [note for note in notes if isinstance(note, Caveat) or note in left_out]
    return Admission(metric=requirements[0].metric.name, notes=notes, warnings=warnings)


def _admit_checkpoint(model: ModelInfo, dataset: DatasetInfo | None, spec: Spec) -> Admission:
    """Its inputs and outputs are known only once a worker has exported it."""
    named = [
        get_metric(name).name for name in (spec.metric, *(m.name for m in spec.metrics)) if name
    ]
    own = choose_task(model).metric(has_labels=dataset is not None and dataset.has_labels)
    note = "The job exports the checkpoint first, and then checks that the data fits it."
    return Admission(
        metric=named[0] if spec.metric else own or "chosen after the export",
        notes=[note, *(dataset.notes if dataset else ())],
        warnings=dataset.warnings if dataset else [],
    )


def _label_form(dataset: DatasetInfo, fit: Fit, model: ModelInfo) -> LabelForm:
    if (column := fit.label_column) is not None:
        if model.config.is_multi_label and dataset.format == "table":
            return LabelForm((1, len(model.config.classes)), are_binary=True)
        return LabelForm(has_fractions=column.numeric and not column.whole)
    arrays = dataset.layouts[0].arrays if dataset.layouts else {}
    if (name := find_label(list(arrays))) is None:
        return LabelForm()
    (low, high), sums = dataset.spans.get(name, (0, 1)), dataset.spans.get(name + ROW_SUMS, (1, 1))
    return LabelForm(
        arrays[name].shape,
        are_binary={low, high} <= {0, 1},
        sum_to_one=0 <= low <= high <= 1 and all(abs(end - 1) < 1e-3 for end in sums),
        has_fractions=bool(low % 1 or high % 1),
    )


def _check_class_labels(
    dataset: DatasetInfo, fit: Fit, requirements: Sequence[Requirement], model: ModelInfo
) -> list[Caveat]:
    """A metric that reads labels as classes would stop the job at the first that is none."""
    column, outputs = fit.label_column, model.members[0].outputs
    span = column.span if column else dataset.spans.get(find_label(list(dataset.spans)) or "")
    for requirement in requirements:
        metric, read = requirement.metric, requirement.output or outputs[0].name
        classes = next((class_count(value) for value in outputs if value.name == read), None)
        if isinstance(metric, TagF1) or not (
            classes and metric.needs_labels and isinstance(metric, OfLogits)
        ):
            continue
        if column and not column.numeric:  # names were numbered for this model
            break
        if span is None:  # the summary has no least and greatest label
            return [Caveat(_UNCHECKED.format("labels"))]
        if column and not column.whole:
            raise DataError(
                f'the labels in "{column.name}" have fractions, but {metric.name} reads classes: '
                "give whole numbers, or choose a metric for numbers, such as rmse"
            )
        ignored = IGNORED_LABEL, getattr(metric, "ignored_label", None)
        if any(not 0 <= end < classes and end not in ignored for end in span):
            raise DataError(
                f"the labels run from {span[0]:g} to {span[1]:g} but the model has {classes} "
                f"classes: number the labels from 0 to {classes - 1}"
            )
    return []


def _doubtful_tolerances(requirements: Sequence[Requirement]) -> Iterator[Caveat]:
    """A tolerance of half the score or more was most likely meant as a percentage."""
    for each in requirements:
        if each.binds and not each.absolute and each.tolerance >= 0.5:
            yield Caveat(
                f"A tolerance of {each.tolerance:g} accepts a loss of {each.tolerance:.0%} in "
                f"{each.metric.name}: for {each.tolerance:g}%, give {each.tolerance / 100:g}."
            )


def _unsettled_options(spec: Spec, model: ModelInfo) -> Iterator[Caveat]:
    """Only the job can refuse these: a summary lacks nodes' names, fusions and samples' lengths."""
    if isinstance(spec.buckets, dict) and spec.buckets:
        longest = max(spec.buckets.values())
        if longest < (spec.preprocessing.max_length or math.inf):
            yield Caveat(f"The last bucket ends at {longest:,}, and a longer sample stops a job.")
    if any(rule.name or rule.pattern for rule in spec.rules):
        yield Caveat("The rules' names are matched as the job starts, and a wrong one stops it.")
    present = {op_type for member in model.members for op_type in member.op_counts}
    for op_type in sorted({rule.op_type for rule in spec.rules if rule.op_type} - present):
        yield Caveat(f'The model has no "{op_type}" node, and a rule without a match stops a job.')
