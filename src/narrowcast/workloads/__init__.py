"""The ways in which a model is run. A new one is a file here and a line below."""

from narrowcast.graph.signature import ModelInfo
from narrowcast.workloads.base import Workload
from narrowcast.workloads.single import Single
from narrowcast.workloads.variants import Variants

WORKLOADS: list[type[Workload]] = [Variants, Single]


def choose_workload(model: ModelInfo) -> Workload:
    """The first kind that accepts the model, so the more particular kinds are listed first."""
    return next(kind(model) for kind in WORKLOADS if kind.accepts(model))
