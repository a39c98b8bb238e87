"""Turn whatever computes a weight from stored values into a plain weight, for the recipes."""

from functools import partial

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.formulas import STEPS, Formula, Operand, formula_of
from narrowcast.graph.quantized import quantized_as
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import inputs_of, is_op, readers
from narrowcast.graph.weights import INLINE_BYTES, WeightFile, constant_of

_CHANGES_TYPE = ("Cast", "QuantizeLinear", "DequantizeLinear")


def unpack_weights(editor: Editor, weights: WeightFile) -> int:
    """Weights from training are first stored as the integers that they are rounded to."""
    count = 0
    for is_wanted in (_is_rounded_weight, _is_weight):
        formulas = _find_formulas(editor.model)
        found = {v: formula for v, formula in formulas.items() if is_wanted(v, formulas)}
        if not any(map(_is_large, found.values())):
            continue
        for value, formula in found.items():
            editor.move_before(editor.model.graph[0], stem=str(value.name))
            make = partial(lambda own: editor.constant(own.keep(weights), "weight"), formula)
            value.replace_all_uses_with(editor.once(formula, make))
        count += len(found)
        editor.finish()
    return count


def _find_formulas(model: ir.Model) -> dict[ir.Value, Formula]:
    formulas: dict[ir.Value, Formula] = {}

    def operand(value: ir.Value, reader: ir.Node) -> Operand | None:
        stored = constant_of(value)
        found = formulas.get(value) or formula_of(stored) or stored
        # A tied weight must stay one weight, which each reader lays out for itself.
        is_tied = len(readers(value)) > 1 and not is_op(reader, *_CHANGES_TYPE)
        return None if found is None or (is_tied and _is_large(found)) else found

    for node in model.graph.all_nodes():
        if not is_op(node, *STEPS) or node.outputs[0].is_graph_output():
            continue
        known = {value: operand(value, node) for value in inputs_of(node)}
        if None not in known.values():
            operands = tuple(None if value is None else known[value] for value in node.inputs)
            formulas[node.outputs[0]] = Formula(
                node.op_type, operands, tuple(node.attributes.values())
            )
    return formulas


def _is_rounded_weight(value: ir.Value, formulas: dict[ir.Value, Formula]) -> bool:
    return formulas[value].op_type == "QuantizeLinear"


def _is_weight(value: ir.Value, formulas: dict[ir.Value, Formula]) -> bool:
    """An op that came quantized keeps its Q and DQ, from which the runtime makes its kernel."""
    users = [node for node in readers(value) if node.outputs[0] not in formulas]
    is_float = tensor_type(value) == ir.DataType.FLOAT
    return is_float and bool(users) and not any(map(quantized_as, users))


def _is_large(operand: Operand) -> bool:
    stored = operand.stored if isinstance(operand, Formula) else [operand]
    return any(4 * tensor.size >= INLINE_BYTES for tensor in stored)
