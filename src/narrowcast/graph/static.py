"""Fix a model's shapes, and compute ahead all that then no longer depends on its inputs."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from onnxscript.optimizer import fold_constants

from narrowcast.errors import ModelError
from narrowcast.graph.editor import Editor
from narrowcast.graph.network import Network
from narrowcast.graph.normalise import settle
from narrowcast.graph.types import infer_types
from narrowcast.graph.walk import bodies_of, inputs_of, is_op, name_of
from narrowcast.graph.weights import constant_of, read

OPSET = 21
"""From here on, QuantizeLinear has 16 bits, and GELU and the norms are single ops."""
_ANY_SIZE = 2**62


def fix_shapes(network: Network, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Rewrite the network's one model in place, or raise `ModelError` if a size stays open."""
    ((member, model),) = network.models.items()
    for value in model.graph.inputs:
        value.shape = ir.Shape(shapes[name]) if (name := name_of(value)) in shapes else value.shape
    _fold(model, network)
    if (raised := network.at_opset(member, OPSET)) is None:
        raise ModelError(f"the model cannot be raised to opset {OPSET}: export it at that opset")
    _reshape_whole_gathers(editor := Editor(raised))
    _name_skipped_outputs(editor)
    _fold(raised, network)
    network.models[member] = raised
    for node in raised.graph:
        if fault := _why_dynamic(node):
            raise ModelError(
                f'{node.op_type} "{name_of(node)}" {fault}, which an NPU cannot run: export the '
                "model without that op, and do its work in the application"
            )


def _fold(model: ir.Model, network: Network) -> None:
    declared = {value.name: value.shape for value in model.graph.outputs}
    for node in model.graph.all_nodes():
        for value in node.outputs if not node.domain else ():
            value.shape = None
    while fold_constants(
        model,
        onnx_shape_inference=True,
        output_size_limit=_ANY_SIZE,
        should_fold=lambda node: not is_op(node, "DequantizeLinear"),
    ).modified:
        settle(model, network.weights)
    infer_types(model)
    for value in model.graph.outputs:
        value.shape = declared[value.name] if value.shape is None else value.shape


def _reshape_whole_gathers(editor: Editor) -> None:
    """Transformers reads a mask with a GatherND of all its places, which an NPU lacks for bools."""
    for node in [node for node in editor.model.graph if is_op(node, "GatherND")]:
        source, places = node.inputs[0], constant_of(node.inputs[1])
        if places is None or source is None or source.shape is None or not source.shape.is_static():
            continue
        *shape, axes = places.shape.numpy()
        everywhere = np.argwhere(np.ones(source.shape.numpy(), bool))
        if np.array_equal(read(places).reshape(-1, axes), everywhere):
            editor.move_before(node)
            editor.replace(node.outputs[0], editor.add("Reshape", source, editor.ints(*shape)))
    editor.finish()


def _name_skipped_outputs(editor: Editor) -> None:
    """Qualcomm's provider crashes on a quantized op that leaves out an output before another."""
    for node in editor.model.graph:
        for value, later in reversed(list(pairwise(node.outputs))):
            if later.name and not value.name:
                editor.rename(value, f"{name_of(node)}_unused")


def _why_dynamic(node: ir.Node) -> str | None:
    def is_static(value: ir.Value) -> bool:
        return value.shape is not None and value.shape.is_static()

    if bodies_of(node):
        return "is control flow"
    results = (value for value in node.outputs if value.uses() or value.is_graph_output())
    if (
        not node.domain
        and all(map(is_static, inputs_of(node)))
        and not all(map(is_static, results))
    ):
        return "gives a shape that depends on the data"
    return None
