"""Make inner values outputs of a model, so that measurements can read them."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import bodies_of, is_op, name_of


def visible_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the graph and the branches in it. A loop's body has no one value to show."""
    yield graph
    for node in graph:
        for branch in bodies_of(node) if is_op(node, "If") else ():
            yield from visible_graphs(branch)


def expose(editor: Editor, value: ir.Value) -> str:
    """Return the name of an output that holds the value, and is empty if its branch is not run."""
    main = editor.model.graph
    owners = editor.once(
        "owners", lambda: {body: node for node in main.all_nodes() for body in bodies_of(node)}
    )
    while (graph := value.graph) is not main:
        assert graph is not None
        owner, dtype = owners[graph], value.dtype or ir.DataType.FLOAT
        for branch in bodies_of(owner):
            source = value if branch is graph else editor.constant(np.zeros(0, dtype.numpy()))
            copy = ir.val(None, dtype)
            editor.rename(copy, "exposed")
            branch.append(ir.node("Identity", [source], outputs=[copy]))
            branch.outputs.append(copy)
        owner.resize_outputs(len(owner.outputs) + 1)
        name, value = name_of(value), owner.outputs[-1]
        value.type = ir.TensorType(dtype)
        editor.rename(value, f"{name}_exposed")
    if not value.is_graph_output():
        main.outputs.append(value)
    return name_of(value)
