"""Fuse a norm or an activation that is written out in arithmetic.

Exporters spell each in many ways, so a formula is recognised by what it does to a few test rows.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import scipy

from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import inputs_of, int_attribute, other_input, readers, sole_reader
from narrowcast.graph.weights import Array, constant_of, scalar_of

_ROWS = np.geomspace(1e-7, 4, 12)[:, None] * (np.random.default_rng(0).normal(size=(12, 16)) + 0.3)
"""The smallest rows show a norm's epsilon."""
_MOST_PARTS = 12
_RMS_OPSET = 23
"""It adds only types to the ops of opsets 21 and 22."""


def _hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.asarray(np.clip(alpha * x + beta, 0, 1))


_OPS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Tanh": np.tanh,
    "Neg": np.negative,
    "Erf": lambda x: scipy.special.erf(x),
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "HardSigmoid": _hard_sigmoid,
}


class _Function(NamedTuple):
    op_type: str
    attributes: dict[str, Any]
    result: Array


def fuse_functions(editor: Editor, sizes: Sizes) -> int:
    count, fused, graph = 0, set[ir.Node](), editor.model.graph
    order = {node: number for number, node in enumerate(graph)}
    for name in [v.name for v in (*graph.inputs, *(v for n in graph for v in n.outputs)) if v.name]:
        source = editor.values[name]  # a fused result has taken the name of the one it replaces
        own = [node for node in readers(source) if node not in fused]
        if len(own) < 2 or sizes.fact(source).dtype != ir.DataType.FLOAT:
            continue
        if (found := _recognise(source, sizes, order)) is None:
            continue
        function, parts = found
        editor.move_before(parts[-1])
        operands = [source]
        if "epsilon" in function.attributes:
            if not isinstance(width := sizes.dims(source)[-1], int):
                continue
            operands.append(_absorb(parts, "Mul", width) or editor.constant(np.ones(width, "f")))
            if function.op_type == "LayerNormalization":
                operands.append(
                    _absorb(parts, "Add", width) or editor.constant(np.zeros(width, "f"))
                )
            else:
                editor.model.opset_imports[""] = max(editor.opset, _RMS_OPSET)
        result = editor.add(function.op_type, *operands, **function.attributes)
        editor.absorb(parts, result)
        editor.replace(parts[-1].outputs[0], result)
        fused.update(parts)
        count += 1
    return count


def _recognise(
    source: ir.Value, sizes: Sizes, order: dict[ir.Node, int]
) -> tuple[_Function, list[ir.Node]] | None:
    """Follow the nodes that read only `source` and scalars, until one gives a known function."""
    values, scalars, waiting = {source: _ROWS}, list[float](), {*readers(source)}
    while len(values) <= _MOST_PARTS and (waiting := waiting & order.keys()):
        waiting.remove(node := min(waiting, key=order.__getitem__))
        with np.errstate(all="ignore"):
            if (result := _evaluate(node, values, sizes)) is None:
                continue
        values[node.outputs[0]] = result
        waiting.update(readers(node.outputs[0]))
        scalars += [n for n in map(scalar_of, node.inputs) if n is not None and 0 < n < 0.01]
        for function in _functions(scalars) if result.shape == _ROWS.shape else ():
            if np.allclose(result, function.result, rtol=1e-5, atol=1e-6):
                return function, sorted(_parts(node, values, source), key=order.__getitem__)
    return None


def _evaluate(node: ir.Node, values: dict[ir.Value, Array], sizes: Sizes) -> Array | None:
    operands = [values.get(value, scalar_of(value)) for value in inputs_of(node)]
    if node.domain or None in node.inputs[: len(operands)] or operands[0] is None:
        return None
    if node.op_type == "ReduceMean":
        axes = sizes.fact(node.inputs[1]).content if node.inputs[1:] else None
        is_last = axes in ((-1,), (len(sizes.dims(node.inputs[0])) - 1,))
        is_kept = int_attribute(node, "keepdims", 1)
        return np.mean(operands[0], -1, keepdims=True) if is_last and is_kept else None
    if node.op_type not in _OPS or any(operand is None for operand in operands):
        return None
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    return np.asarray(_OPS[node.op_type](*operands, **settings))


def _functions(epsilons: list[float]) -> Iterator[_Function]:
    x = _ROWS
    yield _Function("Gelu", {}, x * scipy.special.ndtr(x))
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    yield _Function("Gelu", {"approximate": "tanh"}, x * (1 + np.tanh(inner)) / 2)
    yield _Function("HardSwish", {}, x * _hard_sigmoid(x, 1 / 6))
    centred = {"LayerNormalization": x - x.mean(-1, keepdims=True), "RMSNormalization": x}
    for epsilon in epsilons:
        for op_type, rows in centred.items():
            spread = np.sqrt(np.mean(rows**2, -1, keepdims=True) + epsilon)
            yield _Function(op_type, {"epsilon": epsilon}, rows / spread)


def _parts(last: ir.Node, values: dict[ir.Value, Array], source: ir.Value) -> set[ir.Node]:
    makers = (v.producer() for v in inputs_of(last) if v in values and v is not source)
    return {last}.union(*(_parts(node, values, source) for node in makers if node))


def _absorb(parts: list[ir.Node], op_type: str, width: int) -> ir.Value | None:
    """Add a following gain or bias to the parts, and return its vector."""
    result = parts[-1].outputs[0]
    if (node := sole_reader(result, op_type)) is None:
        return None
    vector = other_input(node, result)
    if (tensor := constant_of(vector)) is None or tensor.shape != (width,):
        return None
    parts.append(node)
    return vector
