"""Store a weight once where the exporter wrote it several times."""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import is_op, name_of
from narrowcast.graph.weights import INLINE_BYTES, constant_of, read


def tie_weights(model: ir.Model) -> bool:
    """Merge equal matrices, and read a transposed copy of a table from the table itself."""
    seen: dict[tuple[object, ...], list[ir.Value]] = {}
    changed = False
    for value in sorted(model.graph.initializers.values(), key=lambda v: not _is_table(v)):
        tensor = constant_of(value)
        if tensor is None or len(tensor.shape) != 2 or tensor.nbytes < INLINE_BYTES:
            continue
        if not isinstance(tensor, ir.ExternalTensor) or value.is_graph_output():
            continue
        # The corners survive a transposition, and tell nearly all weights apart.
        corners = tensor.numpy()[[0, -1], [0, -1]].tobytes()
        tensor.release()
        alike = seen.setdefault((tensor.dtype, *sorted(tensor.shape.numpy()), corners), [])
        if (
            twin := next(filter(None, (_as(model, other, value) for other in alike)), None)
        ) is None:
            alike.append(value)
        else:
            value.replace_all_uses_with(twin)
            changed = True
    return changed


def _is_table(value: ir.Value) -> bool:
    return any(is_op(node, "Gather") and index == 0 for node, index in value.uses())


def _as(model: ir.Model, kept: ir.Value, copy: ir.Value) -> ir.Value | None:
    """Return a value that is made of `kept` and equals `copy`, if there is one."""
    assert kept.const_value is not None and copy.const_value is not None
    first, second = read(kept.const_value), read(copy.const_value)
    if np.array_equal(first, second):
        return kept
    if not _is_table(kept) or _is_table(copy) or not np.array_equal(first.T, second):
        return None
    transposed = ir.val(f"{name_of(copy)}_tied", copy.dtype, copy.shape)
    model.graph[0].prepend(ir.node("Transpose", [kept], {"perm": [1, 0]}, outputs=[transposed]))
    return transposed
