"""A set of models, such as one for each input length. Each batch goes to the one that fits it."""

from narrowcast.batch import Batch
from narrowcast.graph.signature import ModelInfo
from narrowcast.workloads.single import Single


class Variants(Single):
    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return len(model.members) > 1

    def graph_for(self, batch: Batch) -> str:
        return self.model.member(batch.member).name
