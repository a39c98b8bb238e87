"""A workload turns a batch of samples into runs of graphs.

It opens no session itself. Calibration, probes, trials and timing each hand it their own way to
run a graph, and so see every run that it makes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.batch import Batch, Feed, Outputs
from narrowcast.graph.signature import ModelInfo

RunGraph = Callable[[str, Feed], Outputs]
"""Such a function runs the graph that has the given file name, and returns its outputs."""


class Phase(NamedTuple):
    """A phase is a run that stands for `repeats` runs of about the same cost in each batch."""

    graph: str
    feed: Feed
    repeats: float = 1.0


@dataclass(frozen=True)
class Workload(ABC):
    model: ModelInfo

    @staticmethod
    @abstractmethod
    def accepts(model: ModelInfo) -> bool: ...

    @abstractmethod
    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Return what the metrics score. Whatever is fed back must come from `run_graph`."""

    @abstractmethod
    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        """Return the runs whose times add up to the batch's latency."""
