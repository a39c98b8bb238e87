"""A task says how raw data becomes inputs, how outputs become the answer, and what judges that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from narrowcast.errors.wording import quoted
from narrowcast.graph.signature import MemberInfo, ModelInfo

Array = NDArray[Any]
Template = Callable[[list[dict[str, Any]]], str]
"""This writes a conversation as the model's chat template does."""
IGNORED_LABEL = -100
"""PyTorch's and Hugging Face's mark for a position that has no label."""


@dataclass(frozen=True)
class Text:
    """This is a sample's text, or the second of its pair, as it was encoded."""

    content: str
    parts: Sequence[Any]
    """The data gave it as this list, or else as these words."""
    spans: Array
    """Each token of the sample covers these characters of it, or has -1 twice."""


class Task:
    """This one stands for every model whose outputs are its answer, as a classifier's are."""

    title: ClassVar[str] = ""
    texts: ClassVar[Sequence[str]] = ()
    """A sample has exactly these texts, if they are given."""
    text_lists: ClassVar[Sequence[str]] = ()
    """A column with one of these names holds each text as a list, for `text_of`."""
    writes_marks: ClassVar[bool] = False
    """What `text_of` gives holds the special tokens already."""
    label_columns: ClassVar[Sequence[str]] = ()
    """A column with one of these names holds labels for `label_of`."""
    labels_each_token: ClassVar[bool] = False
    has_relative_boxes: ClassVar[bool] = False
    """The boxes that it finds are in shares of the image's sides."""
    output: str | None = None
    """The metric reads this output."""

    def __init__(self, model: ModelInfo) -> None:
        self.config = model.config

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        return True

    @property
    def caveats(self) -> Sequence[str]:
        return ()

    def text_of(self, parts: list[Any], template: Template) -> str:
        """Return the text that a list stands for, or raise `ValueError`."""
        raise NotImplementedError

    def label_of(self, given: str | list[Any], text: Text, classes: Sequence[str]) -> Array:
        """Return a sample's label as the metric reads it, or raise `ValueError`."""
        raise NotImplementedError

    def interface(self, member: MemberInfo) -> MemberInfo:
        """Return the signature with the outputs that `answer` adds."""
        return member

    def answer(self, outputs: Mapping[str, Any], mask: Array | None) -> Mapping[str, Any]:
        """Add to a graph's outputs what its users compute from them. `mask` is 0 at padding."""
        return outputs

    def metric(self, *, has_labels: bool) -> str | None:
        """Name the default metric, or leave the choice to the outputs and the labels."""
        return None

    def guards(self, tolerance: float) -> Mapping[str, float]:
        """Return the further metrics that hold by default, with their tolerances."""
        return {}


def is_of(model: ModelInfo, ending: str, **ranks: int) -> bool:
    """Tell whether a model's class has this ending, and its one graph outputs of these ranks."""
    found = {v.name: len(v.shape or ()) for member in model.members for v in member.outputs}
    is_named = (model.config.architecture or "").endswith(ending) and len(model.members) <= 1
    return is_named and (model.is_checkpoint or ranks.items() <= found.items())


def class_index(given: Any, classes: Sequence[str]) -> int:
    """Return the number of a class that is given by its name or its number."""
    name = str(given).strip()
    for names, own in ((classes, name), ([each.casefold() for each in classes], name.casefold())):
        if own in names:
            return names.index(own)
    if not (name := name.removesuffix(".0")).isdecimal() or int(name) >= len(classes):
        raise ValueError(
            f'"{given}" is none of the classes {quoted(classes)} (--classes names them in order)'
        )
    return int(name)
