"""Remember how a weight was computed from what the user's file stores.

Recipes read plain fp32 weights. One that no recipe replaces is written as it came, so a model with
narrow weights never grows.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array, Borrowed, WeightFile, read

STEPS = (
    *("Cast", "QuantizeLinear", "DequantizeLinear", "Identity", "Transpose", "Reshape"),
    *("Add", "Sub", "Mul", "Div"),
)
"""A formula has only these ops, whose meaning no later opset has changed."""
_OPSET = 21
_KEY = "narrowcast.formula"


@dataclass(frozen=True)
class Formula:
    op_type: str
    operands: tuple["Operand | None", ...]
    attributes: tuple[ir.Attr, ...] = field(compare=False)
    settings: str = field(init=False)
    """This spells out the attributes, so that equal formulas compare equal."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "settings", str(sorted(map(str, self.attributes))))

    @cached_property
    def stored(self) -> list[ir.TensorProtocol]:
        """Return the tensors that the file holds."""
        parts = (
            operand.stored if isinstance(operand, Formula) else [operand]
            for operand in self.operands
            if operand is not None
        )
        return [tensor for part in parts for tensor in part]

    def evaluate(self) -> Array:
        feed = {
            str(index): operand.evaluate() if isinstance(operand, Formula) else read(operand)
            for index, operand in enumerate(self.operands)
            if operand is not None
        }
        names = [str(index) if str(index) in feed else "" for index in range(len(self.operands))]
        node = onnx.helper.make_node(self.op_type, names, ["result"])
        node.attribute.extend(map(ir.serde.serialize_attribute, self.attributes))
        (result,) = ReferenceEvaluator(node, opsets={"": _OPSET}).run(None, feed)
        return np.asarray(result)

    def keep(self, weights: WeightFile) -> ir.TensorProtocol:
        """Add the result to the weights. It remembers the formula if that takes fewer bytes."""
        result, size = ir.tensor(self.evaluate()), sum(each.nbytes for each in self.stored)
        is_borrowed = size <= result.nbytes and any(isinstance(t, Borrowed) for t in self.stored)
        tensor = (
            Borrowed(result, weights.folder, self.evaluate) if is_borrowed else weights.add(result)
        )
        if is_borrowed or size < tensor.nbytes:
            tensor.meta[_KEY] = self
        return tensor


Operand = Formula | ir.TensorProtocol


def formula_of(tensor: ir.TensorProtocol | None) -> Formula | None:
    return None if tensor is None else tensor.meta.get(_KEY)


def stored_form(tensor: ir.TensorProtocol) -> list[ir.TensorProtocol]:
    """Return the tensors that a file holds for this weight if no recipe replaces it."""
    return [tensor] if (formula := formula_of(tensor)) is None else formula.stored


def stored_bytes(tensor: ir.TensorProtocol) -> int:
    return sum(each.nbytes for each in stored_form(tensor))


def restore_formulas(editor: Editor) -> None:
    graph = editor.model.graph
    present = {id(value.const_value): value for value in graph.initializers.values()}

    def write(operand: Operand) -> ir.Value:
        if isinstance(operand, Formula):
            attributes = {each.name: each for each in operand.attributes}
            inputs = [None if each is None else write(each) for each in operand.operands]
            return editor.add_node(operand.op_type, inputs, attributes).outputs[0]
        if id(operand) not in present:
            present[id(operand)] = editor.constant(operand, "stored")
        return present[id(operand)]

    for value in list(graph.initializers.values()):
        if (formula := formula_of(value.const_value)) is not None and value.uses():
            editor.move_before(graph[0], stem=name_of(value))
            value.replace_all_uses_with(write(formula))
