"""Define the interface of a recipe, which is one way to lower one op."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from narrowcast.goals.base import Resource
from narrowcast.graph.editor import Editor
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import Op
from narrowcast.targets.base import Precision

Form = Literal["fp32", "fp16", "bf16", "int16", "int8", "fp8"]
Rounding = tuple[str, Form]
"""A rounding pairs a tensor's name with the 8-bit form that it is rounded to."""
NEEDS_CALIBRATION = "it needs calibration data"
UNCHANGED = "unchanged"
"""Reports give this in place of the recipe of an op that stays as it is."""


@dataclass(frozen=True)
class Encoding:
    """An encoding is one stored form of a weight. Ops that name the same key share its bytes."""

    key: str
    size: int


@dataclass(frozen=True)
class Offer:
    """An offer says what applying a recipe to an op involves, apart from its time and error."""

    weights: Mapping[str, Encoding] = field(default_factory=dict)
    """Each encoding is keyed by the name of the initializer that it replaces."""
    reads: Mapping[str, Form] = field(default_factory=dict)
    writes: Mapping[str, Form] = field(default_factory=dict)
    """`reads` and `writes` give each tensor's form. Tensors that are not listed are fp32."""
    roundings: Sequence[Rounding] = ()
    """The errors of these are probed apart, since ops may share them."""
    prepares: Mapping[str, bool] = field(default_factory=dict)
    """The keys are `Editor.derive` roles, for work on the op's input that its other readers can
    share. A value is False if that work folds into the input's producer."""
    inherits_layout: bool = False
    """The op costs next to nothing if its input's producer is lowered too."""
    opset: int = 0
    widens: bool = False
    """The job's oldest runtime lacks the recipe's kernel, so the op computes in fp32."""

    @property
    def forms(self) -> dict[str, Form]:
        return {**self.reads, **self.writes}

    @property
    def is_half(self) -> bool:
        """Return whether the op's arithmetic is in half precision."""
        return not {"fp16", "bf16"}.isdisjoint(self.forms.values())


class Recipe(ABC):
    name: str
    """Plans store this name, so it never changes."""
    precision: Precision
    computes_low: bool = True
    """This is False if only the storage is narrow, and the arithmetic is not."""
    only_stores: bool = False
    """If this is True, only the stored weights change, and the op runs exactly as in fp32."""
    spans_batch: bool = False
    """One range is found for a whole batch, so a sample's result depends on the others."""
    refines: str | None = None
    """This names a recipe that is never slower. If it is far too slow, this one is not timed."""
    stands_in_for: str | None = None
    """This names a recipe that is better wherever the backend takes it."""
    activations: Precision | None = None
    """The job must also allow this precision, which the activations take."""
    stored_as: Precision | None = None
    """The op must also be allowed this precision, since its weights are packed below 8 bits."""
    serves: frozenset[Resource] = frozenset()
    """Only a job that minimises or limits all of these has a use for the recipe."""
    runs_as: str | None = None
    """Recipes that give the same name here run the same kernels, and are timed once."""
    uses_inputs: bool = False
    """This is True if the recipe uses calibration statistics of a product's input."""
    uses_histograms: bool = False
    """This is True if the tensors in `ranged` need histograms as well as their ranges."""

    @abstractmethod
    def offer(self, op: Op, context: Context) -> Offer | str | None:
        """Return an offer, a reason why this op is unfit, or None for another kind of op."""

    @abstractmethod
    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        """Rewrite the op in the editor's copy of the model."""

    def ranged(self, op: Op, context: Context) -> list[str]:
        """Return the tensors that must be calibrated before `offer` is called."""
        return []

    def prepare(self, op: Op, context: Context) -> None:  # noqa: B027
        """Do the slow arithmetic of `lower` ahead. Threads call this for many ops at once."""

    def local_error(self, op: Op, context: Context) -> float | None:
        """Estimate the squared error per result row, or return None to have it probed."""
        return None
