"""The lists that a job's options are chosen from."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from narrowcast.metrics import METRICS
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


@router.get("/choices")
def get_choices() -> Choices:
    """The metrics, and the precisions of each target."""
    metrics = [MetricChoice.model_validate(m, from_attributes=True) for m in METRICS.values()]
    precisions = {name: list(target.precisions) for name, target in TARGETS.items()}
    return Choices(metrics=metrics, precisions=precisions)


@router.get("/op-classes")
def get_op_classes() -> dict[str, list[str]]:
    """The op types in each class, from which the search for half precision starts."""
    from narrowcast.recipes.op_classes import describe_op_classes  # loads ONNX: only on demand

    return describe_op_classes()
