"""Run a single model once for each batch."""

from narrowcast.data.batch import Batch, Outputs
from narrowcast.data.implied import MASK
from narrowcast.data.summary import Caveat
from narrowcast.tasks import choose_task
from narrowcast.workloads.base import Phase, RunGraph, Usage, Workload


class Single(Workload):
    runs_once = True

    @staticmethod
    def accepts(usage: Usage) -> bool:
        return len(usage.model.members) == 1

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self._task = choose_task(self.interface)
        self.notes += map(Caveat, self._task.caveats)
        members = list(map(self._task.interface, self.interface.members))
        self.interface = self.interface.model_copy(update={"members": members})

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        outputs = run_graph(self.graph_for(batch), batch.feed)
        return self._task.answer(outputs, batch.feed.get(MASK, batch.real_tokens))

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        return [Phase(self.graph_for(batch), batch.feed)]

    def graph_for(self, batch: Batch) -> str:
        return self.model.members[0].name
