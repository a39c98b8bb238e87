"""A layout says under which names a model server wants a result's files, and what else it needs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from narrowcast.graph.selection import Name
from narrowcast.graph.signature import MemberInfo, ModelInfo
from narrowcast.spec import Spec

Files = dict[Name, Path | str]
"""Each name has an existing file, or the text of a new one."""


@dataclass(frozen=True)
class Graph:
    path: Path
    data: Mapping[Name, Path]
    """These files of weights must lie beside it."""
    signature: MemberInfo

    @property
    def files(self) -> Files:
        return {Name("model.onnx"): self.path, **self.data}


class Layout(ABC):
    def obstacle(self, model: ModelInfo) -> str | None:
        """Say why the server cannot take this model, as the end of a sentence about the layout."""
        values = (value for each in model.members for value in (*each.inputs, *each.outputs))
        other = next((v.name for v in values if v.kind != "tensor" or v.shape is None), None)
        return other and f'takes only tensors of a known rank, and "{other}" is none'

    @abstractmethod
    def files(self, graphs: Sequence[Graph], others: Mapping[Name, Path], spec: Spec) -> Files:
        """`others` are the configs, the tokenizer, the licence and the card."""
