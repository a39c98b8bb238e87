"""Write an Einsum that multiplies by a weight as a MatMul, so that it gets a product's recipes."""

import math
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.quantized import is_computed_once
from narrowcast.graph.walk import inputs_of, is_op

_UNNAMED_AXES = "0123456789"


class _Axes(NamedTuple):
    """These are the letters of the three tensors, with a digit for each axis of an ellipsis."""

    source: str
    weight: str
    result: str


def einsums_as_products(editor: Editor) -> int:
    count = 0
    for node in [node for node in editor.model.graph.all_nodes() if is_op(node, "Einsum")]:
        stored = [is_computed_once(value) for value in node.inputs]
        if sorted(stored) != [False, True]:
            continue
        source, weight = inputs_of(node)[:: 1 if stored[1] else -1]
        if (axes := _read(node, source, weight, is_swapped=stored[0])) is not None:
            _rewrite(editor, node, source, weight, axes)
            count += 1
    editor.finish()
    return count


def _read(node: ir.Node, source: ir.Value, weight: ir.Value, *, is_swapped: bool) -> _Axes | None:
    """Return the axes if each is in exactly two of the tensors, and one or more are summed."""
    given, arrow, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    own, other = given.split(",")[:: -1 if is_swapped else 1]
    if not arrow:  # the letters that occur once, in alphabetical order
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "..." * ("..." in given) + "".join(once)
    if weight.shape is None or not weight.shape.is_static() or "..." in other:
        return None
    if "..." in own:
        if source.shape is None:
            return None
        unnamed = _UNNAMED_AXES[: len(source.shape) - len(own) + len("...")]
        own, result = own.replace("...", unnamed), result.replace("...", unnamed)
    axes = _Axes(own, other, result)
    is_plain = all(len(set(each)) == len(each) for each in axes)
    in_two = all("".join(axes).count(letter) == 2 for letter in "".join(axes))
    if not (is_plain and in_two and set(own) & set(other) and set(other) & set(result)):
        return None
    # Einsum stretches an axis of length 1 to fit the other operand's, and MatMul does not.
    lengths = dict(zip(own, source.shape or (), strict=False))
    pairs = [(lengths.get(letter), size) for letter, size in zip(other, weight.shape, strict=True)]
    return None if any(isinstance(a, int) and a != b for a, b in pairs) else axes


def _rewrite(
    editor: Editor, node: ir.Node, source: ir.Value, weight: ir.Value, axes: _Axes
) -> None:
    assert weight.shape is not None
    sizes = dict(zip(axes.weight, weight.shape.numpy(), strict=True))
    summed = [letter for letter in axes.source if letter in sizes]
    rows = [letter for letter in axes.source if letter not in sizes]
    columns = [letter for letter in axes.result if letter in sizes]
    depth, width = (math.prod(sizes[letter] for letter in each) for each in (summed, columns))

    def order(value: ir.Value, letters: str | list[str], wanted: str | list[str]) -> ir.Value:
        if list(letters) == list(wanted):
            return value
        perm = [letters.index(letter) for letter in wanted]
        return editor.add("Transpose", value, perm=perm, dtype=weight.dtype)

    def reshape(value: ir.Value, *dims: int) -> ir.Value:
        return editor.add("Reshape", value, editor.ints(*dims), dtype=weight.dtype)

    editor.move_before(node)
    kept = [0] * len(rows)  # a Reshape copies these axes from its input
    left, right = (
        order(source, axes.source, rows + summed),
        order(weight, axes.weight, summed + columns),
    )
    left = reshape(left, *kept, depth) if len(summed) > 1 else left
    right = reshape(right, depth, width) if len(sizes) > 2 else right
    result = product = editor.add("MatMul", left, right, dtype=weight.dtype)
    if len(columns) > 1:
        result = reshape(product, *kept, *(sizes[letter] for letter in columns))
    editor.replace(node.outputs[0], order(result, rows + columns, axes.result))
    editor.succeed(node, product)
