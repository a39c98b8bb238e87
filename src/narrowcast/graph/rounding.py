"""Make a CPU that computes in fp32 round as half precision does on other hardware.

This models storage: a kernel's accumulation stays fp32, as it mostly does on that hardware.
"""

from functools import partial

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.quantized import quantized_as
from narrowcast.graph.types import infer_types, tensor_type
from narrowcast.graph.walk import (
    SHAPE_READERS,
    bodies_of,
    inputs_of,
    int_attribute,
    is_op,
    made_by,
    other_input,
    readers,
    sole_reader,
)
from narrowcast.graph.weights import constant_of

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT
_EXACT = ("Cast", "CastLike", "Gather", *SHAPE_READERS)
_HEAVY = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention")


def round_halves(model: ir.Model) -> bool:
    """Put casts around each node in half precision, and return whether there was any.

    The CPU provider would run such nodes in fp32 and drop the casts between them, which hides
    overflow. It keeps explicit casts around an fp32 node.
    """
    nodes = list(model.graph.all_nodes())
    if not any(is_op(node, "Cast") and int_attribute(node, "to") in HALVES for node in nodes):
        return False
    infer_types(model)
    editor = Editor(model)
    for node in nodes:
        halves = [at for at, value in enumerate(node.inputs) if tensor_type(value) in HALVES]
        if not halves or is_op(node, *_EXACT) or any(True for _ in bodies_of(node)):
            continue
        for at in halves:
            value = node.inputs[at]
            assert value is not None
            widen = partial(editor.cast, value, _FLOAT)
            node.replace_input_with(at, editor.derive(value, "widened", widen))
        for value in node.outputs:
            if (dtype := tensor_type(value)) is not None and dtype in HALVES:
                editor.insert_after(value, partial(editor.cast, dtype=dtype))
                value.type = ir.TensorType(_FLOAT)
    return True


def round_floats_to_bf16(model: ir.Model) -> None:
    """Round the tensors that a compiler's kernels would pass to each other in bf16.

    These are the operands of heavy float ops, the results of all heavy ops, and the later tensors
    that several nodes read, since the others stay inside a fused kernel.
    """
    infer_types(model)
    editor, later = Editor(model), set[ir.Value]()
    operands, results, kernels = [], [], dict[ir.Node, ir.Node]()
    for node in model.graph.all_nodes():
        kernel = kernels.get(node, node)
        is_heavy = is_op(kernel, *_HEAVY)
        is_float = is_heavy and not quantized_as(kernel)
        operands += [(node, at) for at in range(len(node.inputs)) if is_float and kernel is node]
        if is_heavy or not later.isdisjoint(inputs_of(node)):
            later.update(value for value in node.outputs if tensor_type(value) == _FLOAT)
        if is_op(node, *_HEAVY) and (add := _bias_add(node)):
            kernels[add] = node
            continue
        for value in later.intersection(node.outputs):
            others = [each for each in readers(value) if not is_op(each, "QuantizeLinear")]
            if is_float or (len(others) > (not is_heavy) and not is_op(node, "DequantizeLinear")):
                results.append(value)
    for node, at in operands:
        operand = node.inputs[at]
        is_narrow_weight = at and made_by(operand, "DequantizeLinear")
        if operand is not None and tensor_type(operand) == _FLOAT and not is_narrow_weight:
            rounded = editor.derive(operand, "bf16", partial(_to_8_bits, editor, operand))
            node.replace_input_with(at, rounded)
    for value in filter(lambda each: each.name, results):
        editor.insert_after(value, partial(_to_8_bits, editor))


def _bias_add(node: ir.Node) -> ir.Node | None:
    """Return the Add of a constant that follows a heavy op, and runs in its kernel."""
    if (add := sole_reader(node.outputs[0], "Add")) is None:
        return None
    bias = other_input(add, node.outputs[0])
    reshape = made_by(bias, "Reshape")
    return None if constant_of(reshape.inputs[0] if reshape else bias) is None else add


def _to_8_bits(editor: Editor, value: ir.Value) -> ir.Value:
    """Round by Veltkamp's splitting, which unlike a Cast works at every opset. Masks stay."""
    is_usual = editor.add("Less", editor.add("Abs", value), editor.scalar(1e30))
    # Were the Mul first, OpenVINO would fold it into an integer kernel, and compute wrongly.
    usual = editor.add("Where", is_usual, value, editor.scalar(0.0), dtype=_FLOAT)
    scaled = editor.add("Mul", usual, editor.scalar(2.0**16 + 1))
    rounded = editor.add("Sub", scaled, editor.add("Sub", scaled, usual))
    return editor.add("Where", is_usual, rounded, value, dtype=_FLOAT)
