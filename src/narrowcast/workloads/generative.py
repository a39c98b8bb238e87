"""Define what the workloads that write text have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from narrowcast.data.batch import Batch
from narrowcast.data.dataset import Dataset
from narrowcast.data.formats.base import Format
from narrowcast.data.implied import MASK
from narrowcast.data.text.tokenizer import Tokenizer, model_tokenizer
from narrowcast.errors import SpecError
from narrowcast.graph.signature import LOGITS, MemberInfo, ModelInfo, ValueInfo
from narrowcast.workloads.base import RunGraph, Usage, Workload
from narrowcast.workloads.decoding import Array, DecoderGraphs


class Generative(Workload):
    """The last of the phases is a step, and those before it give the first token."""

    fuses = True

    def __init__(self, usage: Usage, graphs: DecoderGraphs) -> None:
        super().__init__(usage)
        self.graphs, self.config, self.links = graphs, usage.model.config, dict(graphs.presents)
        self.logits = next(value for value in graphs.first.outputs if value.name == LOGITS)
        self._tokenizer: Tokenizer | None = None

    def open(self, source: Format | None) -> Dataset:
        if self.config.has_tokenizer:
            self._tokenizer = model_tokenizer(self.config)
        elif source is not None:
            self._tokenizer = source.tokenizer
        return super().open(source)

    @property
    @abstractmethod
    def reply(self) -> tuple[int | None, int]:
        """Return the timed reply's lengths: its prompt, unless encoded, and its new tokens."""

    @abstractmethod
    def example(self, batch: Batch, run_graph: RunGraph) -> tuple[str | None, str]:
        """Return the prompt of the batch's first row, if it is a text, and the model's text."""

    def text_of(self, tokens: Array | Sequence[int]) -> str:
        """Decode tokens up to the first end token. Without a tokenizer, each id is a word."""
        ids = [int(token) for token in tokens]
        ids = ids[: next((n for n, i in enumerate(ids) if i in self.config.end_tokens), None)]
        return " ".join(map(str, ids)) if self._tokenizer is None else self._tokenizer.decode(ids)

    def offer(self, member: MemberInfo, inputs: list[ValueInfo], **signature: object) -> ModelInfo:
        """Return an interface that is one member. Arrays without a mask have no padding."""
        data = self._usage.data
        if data and any(MASK not in layout.arrays for layout in data.layouts):
            inputs = [value for value in inputs if value.name != MASK]
        offered = member.model_copy(update={"inputs": inputs, **signature})
        return self.model.model_copy(update={"members": [offered]})

    def check_fits(self, prompt: int, new_tokens: int) -> None:
        if (positions := self.config.positions) is not None and prompt + new_tokens > positions:
            raise SpecError(
                f"{new_tokens} new tokens after {prompt} go past the model's {positions} "
                f"positions: lower {'--context or ' * bool(self._usage.spec.context)}--new-tokens"
            )
