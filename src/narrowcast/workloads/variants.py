"""Send each batch to the model that fits it, in a set such as one model per input length."""

from narrowcast.batch import Batch
from narrowcast.graph.signature import ModelInfo
from narrowcast.workloads.single import Single


class Variants(Single):
    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return len(model.members) > 1

    def graph_for(self, batch: Batch) -> str:
        return self.model.member(batch.member).name
