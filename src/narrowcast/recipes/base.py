"""The interface of a recipe: one way to lower one op."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from narrowcast.graph.editor import Editor
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import Op
from narrowcast.targets.base import Precision

Form = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
Rounding = tuple[str, Form]
"""A tensor's name, and the 8-bit form that it is rounded to."""
NEEDS_CALIBRATION = "it needs calibration data"


@dataclass(frozen=True)
class Encoding:
    """One stored form of a weight. Ops that name the same key share its bytes."""

    key: str
    size: int


@dataclass(frozen=True)
class Offer:
    """What applying a recipe to an op involves, apart from the op's own time and error."""

    weights: Mapping[str, Encoding] = field(default_factory=dict)
    """By the initializer that each replaces."""
    reads: Mapping[str, Form] = field(default_factory=dict)
    writes: Mapping[str, Form] = field(default_factory=dict)
    """Tensors that are not listed are fp32."""
    prepares: Mapping[str, bool] = field(default_factory=dict)
    """Work on the op's input that its other readers can share, by the role given to
    `Editor.derive`. False if the work folds into the input's producer."""
    inherits_layout: bool = False
    """The op costs next to nothing if its input's producer is lowered too."""
    opset: int = 0

    @property
    def forms(self) -> dict[str, Form]:
        return {**self.reads, **self.writes}

    @property
    def is_half(self) -> bool:
        """Whether the op's arithmetic is in half precision."""
        return not {"fp16", "bf16"}.isdisjoint(self.forms.values())


class Recipe(ABC):
    name: str
    """Plans store it, so it never changes."""
    precision: Precision
    family: str
    """Targets list the families that they run. Variants with repairs share one."""
    computes_low: bool = True
    """False if only the storage is narrow."""
    only_stores: bool = False
    """The op runs exactly as in fp32."""
    refines: "Recipe | None" = None
    """A recipe that is never slower. Where that one is far too slow, this one is not priced."""
    activations: Precision | None = None
    """A second precision that the job must allow."""
    uses_inputs: bool = False
    """Whether statistics of a product's input help."""
    uses_histograms: bool = False
    """Whether it needs more than the least and greatest value of the tensors in `ranged`."""

    @abstractmethod
    def offer(self, op: Op, context: Context) -> Offer | str | None:
        """None if the recipe is not for this kind of op, or a reason why not for this one."""

    @abstractmethod
    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        """Rewrite the op in the editor's copy of the model."""

    def ranged(self, op: Op, context: Context) -> list[str]:
        """The tensors whose values must be observed before `offer`."""
        return []

    def prepare(self, op: Op, context: Context) -> None:  # noqa: B027
        """Do the slow arithmetic of `lower` ahead. Called for many ops at once, from threads."""

    def local_error(self, op: Op, context: Context) -> float | None:
        """The squared error in one row of the op's result. None: measure it on the model."""
        return None
