"""The lists that a job's options are chosen from."""

from contextlib import suppress

from fastapi import APIRouter
from pydantic import BaseModel, Field

from narrowcast.errors import SpecError
from narrowcast.metrics import METRICS, get_metric
from narrowcast.metrics.installed import installed_names
from narrowcast.service.dependencies import TheBackend
from narrowcast.spec import TargetName
from narrowcast.targets import TARGETS
from narrowcast.targets.base import Precision

router = APIRouter(prefix="/v1", tags=["reference"])


class MetricChoice(BaseModel):
    name: str
    needs_labels: bool
    higher_is_better: bool


class Choices(BaseModel):
    metrics: list[MetricChoice]
    precisions: dict[TargetName, list[Precision]] = Field(description="Besides fp32, by target")
    allows_hub: bool = Field(False, description="A model may be given by its `hf://` address")


@router.get("/choices")
def get_choices(backend: TheBackend) -> Choices:
    """The metrics, and the precisions of each target."""
    metrics = []
    for name in dict.fromkeys([*METRICS, *installed_names()]):
        with suppress(SpecError):  # a job that names a broken metric is told why
            metrics.append(MetricChoice.model_validate(get_metric(name), from_attributes=True))
    precisions = {name: list(target.precisions) for name, target in TARGETS.items()}
    return Choices(metrics=metrics, precisions=precisions, allows_hub=backend.settings.allow_hub)


@router.get("/op-classes")
def get_op_classes() -> dict[str, list[str]]:
    """The op types in each class, from which the search for half precision starts."""
    from narrowcast.recipes.op_classes import describe_op_classes  # loads ONNX: only on demand

    return describe_op_classes()
