"""Checks a job before it is queued, from stored summaries: no model is loaded, no file read."""

from pydantic import BaseModel, ConfigDict, Field

from narrowcast.data.summary import DatasetInfo
from narrowcast.graph.pairing import pair_members
from narrowcast.graph.signature import ModelInfo
from narrowcast.metrics.requirements import resolve_requirements
from narrowcast.spec import Spec
from narrowcast.workloads import choose_workload
from narrowcast.workloads.base import Usage


class Admission(BaseModel):
    """How a job that may run will be read."""

    model_config = ConfigDict(frozen=True)

    metric: str = Field(description="The main metric, as given or as chosen")
    notes: list[str] = Field(description="Conversions and choices that will be made")


def check_job(
    model: ModelInfo, dataset: DatasetInfo | None, spec: Spec, tuned: ModelInfo | None = None
) -> Admission:
    """Raise `InputError` for a job that is bound to fail."""
    if tuned is not None:
        pair_members(model, tuned)
    workload = choose_workload(Usage(model, spec, dataset))
    fit = workload.fit()
    requirements, notes = resolve_requirements(
        spec, workload.interface, has_labels=fit.has_labels, group_column=fit.group_column
    )
    return Admission(
        metric=requirements[0].metric.name, notes=[*workload.notes, *fit.notes, *notes]
    )
