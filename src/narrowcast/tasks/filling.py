"""Filling in masked tokens. Such scores look like a language model's, but have no perplexity."""

from narrowcast.graph.signature import ModelInfo
from narrowcast.tasks.base import Task, is_of


class Filling(Task):
    title = "filling in masked tokens"

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return is_of(model, "ForMaskedLM", logits=3)

    def metric(self, *, has_labels: bool) -> str:
        return "kl"
