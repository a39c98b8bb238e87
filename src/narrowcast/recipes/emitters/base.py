"""Define what a scheme hands to an emitter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.weights import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import Weight


@dataclass(frozen=True)
class Quantized:
    """This is an activation in 8 bits, with one scale and one zero point."""

    integers: ir.Value
    scale: ir.Value
    zero: ir.Value
    row_scales: ir.Value | None = None
    """Each row was first divided by its own."""


@dataclass(frozen=True)
class BlockWeight:
    weight: Weight
    key: str
    """Its tensors are stored under this."""
    data: ir.Value
    """These are unsigned integers as [outputs, blocks, bytes], with the low nibble first."""
    scales: ir.Value
    """These are [outputs, blocks]."""
    bits: int
    block: int


class Emitter(ABC):
    opset, block_opset = 11, 0
    pads_blocks = True
    """A weight's last block may be incomplete."""

    def arrange(self, integers: Array) -> Array:
        """Lay out a weight of [inputs, outputs] as `multiply` takes it."""
        return integers

    @abstractmethod
    def multiply(
        self, editor: Editor, x: Quantized, weight: ir.Value, scales: Array, bias: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        """Multiply by a narrow weight. Return the result, and the product's own."""

    @abstractmethod
    def multiply_blocks(
        self, editor: Editor, context: Context, source: ir.Value, weight: BlockWeight
    ) -> ir.Value: ...

    @abstractmethod
    def look_up(
        self, editor: Editor, context: Context, table: BlockWeight, indexes: ir.Value
    ) -> ir.Value: ...

    def lacks_blocks(self, bits: int, context: Context) -> str | None:
        """Say why the job's oldest runtime would have to widen such a weight, if it would."""
        return None
