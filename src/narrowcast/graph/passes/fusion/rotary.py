"""Fuse x · cos + rotate_half(x) · sin into RotaryEmbedding.

The op looks its angles up in tables. It is given the cosines and sines that the model computes for
the tokens at hand, so no table is stored, and any position or scaling of the angles stays right.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.fusion.layout import merge_heads, read_sizes, reshape, split_heads
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import inputs_of, int_attribute, is_op, made_by, other_input, sole_reader


class _Rotation(NamedTuple):
    source: ir.Value
    cos: ir.Value | None
    sin: ir.Value | None
    parts: list[ir.Node]
    """The last of these gives the result."""


def fuse_rotary(editor: Editor, sizes: Sizes) -> int:
    count = 0
    for negation in [node for node in editor.model.graph.all_nodes() if is_op(node, "Neg")]:
        if (rotation := _match(negation, sizes)) is not None:
            _write(editor, sizes, _with_unrotated_rest(rotation, sizes))
            count += 1
    return count


def _match(negation: ir.Node, sizes: Sizes) -> _Rotation | None:
    swapped = sole_reader(negation.outputs[0], "Concat")
    by_sin = swapped and sole_reader(swapped.outputs[0], "Mul")
    total = by_sin and sole_reader(by_sin.outputs[0], "Add")
    if swapped is None or by_sin is None or total is None or not _joins_two(swapped):
        return None
    by_cos = made_by(other_input(total, by_sin.outputs[0]), "Mul")
    source = _cut_in_two(swapped.inputs[1], negation.inputs[0], sizes)
    if by_cos is None or source is None or source not in by_cos.inputs:
        return None
    cos, sin = other_input(by_cos, source), other_input(by_sin, swapped.outputs[0])
    batch, heads, length, size = sizes.dims(source)
    fits = (
        sizes.fact(source).dtype == ir.DataType.FLOAT
        and isinstance(heads, int)
        and 2 * sizes.dims(negation.outputs[0])[3] == size
        and sizes.dims(cos) == sizes.dims(sin)
        and sizes.dims(cos) in ((batch, 1, length, size), (1, 1, length, size))
    )
    return _Rotation(source, cos, sin, [negation, swapped, by_sin, by_cos, total]) if fits else None


def _with_unrotated_rest(rotation: _Rotation, sizes: Sizes) -> _Rotation:
    """Widen the match to the whole head, in models that rotate only its first part."""
    result = rotation.parts[-1].outputs[0]
    join = sole_reader(result, "Concat")
    if join is None or not _joins_two(join):
        return rotation
    if (whole := _cut_in_two(rotation.source, join.inputs[1], sizes)) is None:
        return rotation
    return rotation._replace(source=whole, parts=[*rotation.parts, join])


def _joins_two(concat: ir.Node) -> bool:
    return len(concat.inputs) == 2 and int_attribute(concat, "axis") in (-1, 3)


def _cut_in_two(front: ir.Value | None, back: ir.Value | None, sizes: Sizes) -> ir.Value | None:
    """Return the tensor of four axes that was sliced into these two along its last."""
    first, second = made_by(front, "Slice"), made_by(back, "Slice")
    if first is None or second is None or first.inputs[0] is not second.inputs[0]:
        return None
    dims = sizes.dims(first.inputs[0])
    if len(dims) != 4 or not isinstance(dims[3], int):
        return None
    covered: list[int] = []
    for node in (first, second):
        match [sizes.fact(value).content for value in inputs_of(node)[1:]]:
            case [(int(start),), (int(end),), (-1 | 3,), *steps] if steps in ([], [(1,)]):
                covered += range(dims[3])[start:end]
            case _:
                return None
    return first.inputs[0] if covered == list(range(dims[3])) else None


def _write(editor: Editor, sizes: Sizes, rotation: _Rotation) -> None:
    (_, heads, _, size), rotated = sizes.dims(rotation.source), sizes.dims(rotation.cos)[3]
    editor.move_before(last := rotation.parts[-1])
    source = merge_heads(editor, rotation.source, heads * size)
    half = editor.ints(0), editor.ints(rotated // 2), editor.ints(3)  # the other half is the same
    tables = [
        reshape(editor, editor.add("Slice", angles, *half), -1, rotated // 2)
        for angles in (rotation.cos, rotation.sin)
    ]
    tokens = read_sizes(editor, rotation.cos, 0, 2)
    zero, one = (editor.scalar(number, np.int64) for number in (0, 1))
    rows = editor.add("Range", zero, editor.add("ReduceProd", tokens, keepdims=0), one)
    rows = editor.add("Reshape", rows, tokens)
    if sizes.dims(rotation.cos)[0] != sizes.dims(source)[0]:
        rows = editor.add("Expand", rows, read_sizes(editor, source, 0, 1))
    partial = {} if rotated == size else {"num_heads": heads, "rotary_embedding_dim": rotated}
    result = editor.add("RotaryEmbedding", source, rows, *tables, domain=CONTRIB, **partial)
    editor.absorb(rotation.parts, result)
    editor.replace(last.outputs[0], split_heads(editor, result, heads, size))
