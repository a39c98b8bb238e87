"""Run a single model once for each batch."""

from narrowcast.batch import Batch, Outputs
from narrowcast.graph.signature import ModelInfo
from narrowcast.workloads.base import Phase, RunGraph, Workload


class Single(Workload):
    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return len(model.members) == 1

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return run_graph(self.graph_for(batch), batch.feed)

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        return [Phase(self.graph_for(batch), batch.feed)]

    def graph_for(self, batch: Batch) -> str:
        return self.model.members[0].name
