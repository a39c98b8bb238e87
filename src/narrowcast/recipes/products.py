"""Provide the steps that the recipes for weighted products share."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array, read
from narrowcast.recipes.ops import Op, Product, stored_behind


def corrected_bias(product: Product, shift: ir.TensorProtocol) -> Array | None:
    """Apply bias correction (Nagel et al., 2019). An op without a bias is not given one."""
    if product.bias is None:
        return None
    return np.asarray(product.bias + np.float32(product.gain) * read(shift).ravel())


def finish_product(op: Op, editor: Editor, result: ir.Value, core: ir.Value) -> None:
    """Put `result` in the op's place, and name the node that makes `core` after the op."""
    editor.replace(editor.values[name_of(op.result)], result)
    editor.succeed(editor.nodes[op.name], core)


def swap_weight(
    editor: Editor, node: ir.Node, index: int, key: str, make: Callable[[], ir.Value]
) -> None:
    """Feed a node another form of a stored input. All readers of that form share it."""
    given = node.inputs[index]
    stored = stored_behind(given)
    assert stored is not None
    swapped = editor.derive(stored, key, make)
    if stored is not given:
        tied = swapped
        swapped = editor.derive(
            tied, "transposed", lambda: editor.add("Transpose", tied, dtype=tied.dtype)
        )
    node.replace_input_with(index, swapped)
