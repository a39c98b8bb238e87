"""Run a single model once for each batch."""

from narrowcast.data.batch import Batch, Outputs
from narrowcast.workloads.base import Phase, RunGraph, Usage, Workload


class Single(Workload):
    runs_once = True

    @staticmethod
    def accepts(usage: Usage) -> bool:
        return len(usage.model.members) == 1

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return run_graph(self.graph_for(batch), batch.feed)

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        return [Phase(self.graph_for(batch), batch.feed)]

    def graph_for(self, batch: Batch) -> str:
        return self.model.members[0].name
