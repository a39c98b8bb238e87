"""Run an op in fp16 or bf16. Casts at its borders are shared, and dropped between such ops."""

from functools import partial
from typing import Literal

import onnx_ir as ir

from narrowcast.graph.contrib import mask_of
from narrowcast.graph.editor import Editor
from narrowcast.graph.types import schema_of, tensor_type, type_variables
from narrowcast.graph.walk import name_of
from narrowcast.recipes.base import Form, Offer, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.half_safety import HEADROOM, exact_nodes, range_fault
from narrowcast.recipes.kernels import has_kernel
from narrowcast.recipes.op_classes import PRONE_TO_OVERFLOW, class_of
from narrowcast.recipes.ops import FLOAT, Op, stored_behind
from narrowcast.recipes.products import swap_weight
from narrowcast.recipes.storage import half_constant, half_encoding

DTYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_WIDE_HEADROOM = 64.0
_MASK_FLOOR = -3e4
"""This still hides a key in fp16, and leaves room to add its score."""
_BF16_OPSETS = (13, 22)
"""Most ops take bf16 from opset 13, and convolutions and recurrent ops from opset 22."""
_ONE_TYPE_THROUGHOUT = ("BatchNormalization", "RMSNormalization", "Attention")


class Half(Recipe):
    def __init__(self, form: Literal["fp16", "bf16"]) -> None:
        self.name = self.precision = self._form = form
        self._dtype = DTYPES[form]

    def ranged(self, op: Op, context: Context) -> list[str]:
        if class_of(op.node) is None:
            return []
        inputs, outputs = _slots(op.node, context.opset(op))
        values = [*_but_mask(op.node, inputs), *outputs]
        return [name_of(value) for value in values if stored_behind(value) is None]

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        kind = class_of(op.node)
        inputs, outputs = _slots(op.node, context.opset(op))
        if kind is None or not inputs or not outputs:
            return None
        if op.name in exact_nodes(context):
            return "it handles sizes, positions or quantized values, which must stay exact"
        if (opset := self._least_opset(op, context)) is None:
            return (
                f"the target has no {self.name} kernel for it at an opset that the model can have"
            )
        given = _but_mask(op.node, inputs)
        stored = {name_of(stored_behind(value)) for value in given}
        constants = {name: t for name, t in op.constants.items() if name in stored}
        tensors = self.ranged(op, context)
        headroom = _WIDE_HEADROOM if kind in PRONE_TO_OVERFLOW else HEADROOM
        if fault := range_fault(tensors, constants.items(), self._dtype, context, headroom):
            return fault
        form: Form = self._form
        weights = {n: half_encoding(n, t, self._dtype) for n, t in constants.items()}
        reads = {name_of(value): form for value in given if stored_behind(value) is None}
        writes = {name_of(value): form for value in outputs}
        return Offer({} if context.keep_fp32_weights else weights, reads, writes, opset=opset)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        node, dtype = editor.nodes[op.name], self._dtype
        inputs, outputs = _slots(node, editor.opset)
        for index in inputs:
            value = node.inputs[index]
            assert value is not None
            if value is mask_of(node):
                node.replace_input_with(index, _half_mask(editor, value, dtype))
            elif (stored := stored_behind(value)) is None:
                node.replace_input_with(index, as_half(editor, value, dtype))
            elif context.keep_fp32_weights:
                swap_weight(editor, node, index, self.name, partial(editor.cast, stored, dtype))
            else:
                convert = partial(half_constant, editor, stored, dtype, context)
                swap_weight(editor, node, index, self.name, convert)
        for value in outputs:
            from_half(editor, value, dtype)

    def _least_opset(self, op: Op, context: Context) -> int | None:
        own = context.opset(op)
        if self._form == "fp16":
            candidates = [own]
        else:  # only a heavy op is worth the second step
            steps = _BF16_OPSETS if class_of(op.node) == "low" else _BF16_OPSETS[:1]
            candidates = [max(own, step) for step in steps]
        for opset in candidates:
            runs = has_kernel(context.target, op.node.op_type, opset, self._dtype, op.node.domain)
            if runs and context.reaches(op, opset):
                return opset
        return None


def as_half(editor: Editor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return editor.derive(value, dtype.name, partial(editor.cast, value, dtype))


def from_half(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    """Declare that a value is now made in `dtype`, and cast it back for its fp32 readers."""
    value.type = value.type or ir.TensorType(FLOAT)
    wide = editor.insert_after(value, partial(editor.cast, dtype=FLOAT))
    value.type = ir.TensorType(dtype)
    editor.remember(wide, dtype.name, value)


def _half_mask(editor: Editor, mask: ir.Value, dtype: ir.DataType) -> ir.Value:
    def convert() -> ir.Value:
        return editor.cast(editor.add("Max", mask, editor.scalar(_MASK_FLOOR), dtype=FLOAT), dtype)

    return editor.derive(mask, f"{dtype.name} mask", convert)


def _but_mask(node: ir.Node, indexes: list[int]) -> list[ir.Value | None]:
    """Return these inputs without an attention's mask, which is made to fit whatever its range."""
    return [node.inputs[index] for index in indexes if node.inputs[index] is not mask_of(node)]


def _slots(node: ir.Node, opset: int) -> tuple[list[int], list[ir.Value]]:
    """Return the input indexes and the outputs that have the result's type, if that is fp32."""
    schema = schema_of(node.op_type, node.domain, opset)
    if schema is None or not node.outputs:
        return [], []
    takes, gives = type_variables(node, schema)
    variables = {gives[0]}
    if node.op_type in _ONE_TYPE_THROUGHOUT:
        typed = zip(takes, node.inputs, strict=True)
        variables |= {name for name, value in typed if tensor_type(value) == FLOAT}
    inputs = [i for i, name in enumerate(takes) if name in variables and node.inputs[i] is not None]
    outputs = [
        v for name, v in zip(gives, node.outputs, strict=True) if name in variables and v.name
    ]
    types = {tensor_type(value) for value in [*(node.inputs[i] for i in inputs), *outputs]}
    return (inputs, outputs) if types - {None} == {FLOAT} else ([], [])
