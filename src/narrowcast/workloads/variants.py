"""Send each batch to the model that fits it, in a set such as one model per input length."""

from narrowcast.data.batch import Batch
from narrowcast.workloads.base import Usage
from narrowcast.workloads.single import Single


class Variants(Single):
    runs_once = False

    @staticmethod
    def accepts(usage: Usage) -> bool:
        return len(usage.model.members) > 1

    def graph_for(self, batch: Batch) -> str:
        return self.model.member(batch.member).name
