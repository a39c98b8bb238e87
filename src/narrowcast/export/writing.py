"""Finish exported graphs: give them readable names, join a decoder's two forms, and save them."""

import ast
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from narrowcast.graph.save import SINGLE_FILE_LIMIT
from narrowcast.graph.walk import name_of

_SYMBOL = re.compile(r"\b[su]\d+\b")
_SWITCH = "use_cache_branch"


def tidy(model: ir.Model, axes: Mapping[str, Mapping[int, str]]) -> ir.Model:
    """Name the free axes, and each node after its module. Drop notes, which hold local paths."""
    graph, names, uses = model.graph, dict[str, str](), Counter[str]()
    for value in graph.inputs:
        assert value.shape is not None
        dims: list[int | str | ir.SymbolicDim] = list(value.shape)
        for axis, name in axes[name_of(value)].items():
            if not isinstance(dims[axis], int):
                names.setdefault(str(dims[axis]), name)
                dims[axis] = name
        value.shape = ir.Shape(dims)
    for value in graph.outputs:
        value.shape = value.shape and ir.Shape([_renamed(dim, names) for dim in value.shape])
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = "".join(scopes[-2:-1]).partition(".")[2]
        name = re.sub(r"\.(?!\d)", "/", f".{module}.{node.op_type}").replace("//", "/")
        node.name, uses[name] = f"{name}_{uses[name]}" if uses[name] else name, uses[name] + 1
        for value in (value for value in node.outputs if not value.is_graph_output()):
            value.shape = value.type = None
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    noted: list[Any] = [model, graph, *graph.all_nodes(), *values]
    for each in noted:
        each.metadata_props.clear()
    return model


def merge_decoders(first: ir.Model, later: ir.Model) -> ir.Model:
    """Return one graph that runs either form, as `use_cache_branch` says, on shared weights."""
    first.graph.outputs[:] = sorted(first.graph.outputs, key=_layer)
    given = sorted(later.graph.inputs, key=_layer)
    inputs = {v.name: ir.Value(name=v.name, shape=v.shape, type=v.type) for v in given}
    outputs = [ir.Value(name=v.name, shape=v.shape, type=v.type) for v in first.graph.outputs]
    made = {value.name: value for value in later.graph.outputs}
    later.graph.outputs[:] = [made.get(v.name) or _nothing(v, later.graph) for v in outputs]
    for value in outputs:
        value.shape = (
            later.graph.outputs[outputs.index(value)].shape if value.name in made else value.shape
        )
    for prefix, graph in (("first", first.graph), ("later", later.graph)):
        for value in list(graph.inputs):
            value.replace_all_uses_with(inputs[value.name])
        graph.inputs.clear()
        for value in [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]:
            value.name = f"{prefix}.{value.name}"
        for node in graph:
            node.name = f"/{prefix}{node.name}"
    switch = ir.val(_SWITCH, ir.DataType.BOOL, [1])
    branches = {"then_branch": later.graph, "else_branch": first.graph}
    choice = ir.node("If", [switch], branches, outputs=outputs, name=f"/{_SWITCH}")
    opsets = dict(later.opset_imports)
    whole = ir.Graph(
        [*inputs.values(), switch], outputs, nodes=[choice], opset_imports=opsets, name="decoder"
    )
    merged = ir.Model(whole, ir_version=later.ir_version, producer_name=later.producer_name)
    common.LiftSubgraphInitializersToMainGraphPass()(merged)
    return common.DeduplicateHashedInitializersPass()(merged).model


def save_graph(model: ir.Model, path: Path) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    sizes = (max(each.nbytes, 4 * each.size) for each in weights if each is not None)
    is_large = sum(sizes) > 0.95 * SINGLE_FILE_LIMIT
    path.parent.mkdir(exist_ok=True)
    ir.save(model, path, external_data=f"{path.name}_data" if is_large else None)


def _layer(value: ir.Value) -> int:
    """Optimum takes a cache by position: layer by layer, its own keys and then the encoder's."""
    found = re.search(r"\.(\d+)\.", name_of(value))
    return -1 if found is None else int(found[1])


def _renamed(dim: int | ir.SymbolicDim, names: Mapping[str, str]) -> int | str:
    if isinstance(dim, int):
        return dim
    return names.get(str(dim)) or _SYMBOL.sub(lambda found: names.get(found[0], found[0]), str(dim))


def _nothing(like: ir.Value, graph: ir.Graph) -> ir.Value:
    """Later steps keep the encoder's keys as they are, and give no rows in their place."""
    sizes = [0, *(dim if isinstance(dim, int) else 1 for dim in list(like.shape or ())[1:])]
    empty = ir.tensor(np.zeros(sizes, np.float32))
    output = ir.Value(name=like.name, shape=ir.Shape(sizes), type=like.type)
    graph.append(ir.node("Constant", [], {"value": empty}, outputs=[output], name=f"/{like.name}"))
    return output
