"""Recognise softmax(scale · Q × Kᵀ + masks) × V around a Softmax, however it is spelled."""

from dataclasses import dataclass, field

import onnx_ir as ir

from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.walk import inputs_of, int_attribute, made_by, other_input, sole_reader
from narrowcast.graph.weights import scalar_of

_HIDES = -1e4
"""A score that is set this low is masked."""


@dataclass
class Attention:
    """The query, key and value are [batch, heads, length, size], with no head repeated."""

    parts: list[ir.Node]
    """The first of these is the Softmax."""
    result: ir.Value
    value: ir.Value
    query: ir.Value = field(init=False)
    key: ir.Value = field(init=False)
    key_order: tuple[int, ...] = (0, 1, 2, 3)
    """The key's axes must be put in this order first."""
    scale: float = 1.0
    masks: list[tuple[ir.Value, float | None]] = field(default_factory=list)
    """Each is added to the scores, or else is true where a score is not replaced by the number."""
    zeroes_hidden_rows: bool = False
    """A query that may see no key gives zeros, as in PyTorch's own kernel."""


def match_attention(softmax: ir.Node, sizes: Sizes, opset: int) -> Attention | None:
    scores, axis = softmax.inputs[0], int_attribute(softmax, "axis", -1 if opset > 12 else 1)
    if sizes.fact(scores).dtype != ir.DataType.FLOAT or axis not in (
        -1,
        len(sizes.dims(scores)) - 1,
    ):
        return None
    guard = _nan_guard(softmax.outputs[0])
    weights = (guard or softmax).outputs[0]
    mix = sole_reader(weights, "MatMul")
    if mix is None or mix.inputs[0] is not weights:
        return None
    last = mix if len(sizes.dims(scores)) == 4 else sole_reader(mix.outputs[0], "Reshape")
    value = _before_repeat(_unstacked(inputs_of(mix)[1], sizes), sizes)
    if last is None:
        return None
    found = Attention([softmax, mix], last.outputs[0], value, zeroes_hidden_rows=guard is not None)
    if (product := _take_scores(found, scores, sizes)) is None:
        return None
    query, transposed = (_take_scale(found, value) for value in inputs_of(product))
    if (transpose := made_by(transposed, "Transpose")) is None:
        return None
    found.query, found.key = _unstacked(query, sizes), inputs_of(transpose)[0]
    match list(transpose.attributes.get_ints("perm", ())):
        case [0, 2, 1] | [0, 1, 3, 2]:
            found.key = _before_repeat(_unstacked(_take_scale(found, found.key), sizes), sizes)
        case [batch, heads, size, length]:
            found.key_order = batch, heads, length, size
        case _:
            return None
    return found if _fits(found, sizes) else None


def _unstacked(value: ir.Value, sizes: Sizes) -> ir.Value:
    """Look through a Reshape that joins or parts the batch and the heads, as older exports do."""
    if (node := made_by(value, "Reshape")) is None:
        return value
    before, after = sizes.dims(source := inputs_of(node)[0]), sizes.dims(value)
    return source if {len(before), len(after)} == {3, 4} and before[-2:] == after[-2:] else value


def _nan_guard(weights: ir.Value) -> ir.Node | None:
    """Return the node that computes Where(IsNaN(weights), 0, weights)."""
    users = {use.node.op_type: use.node for use in weights.uses()}
    if len(weights.uses()) != 2 or users.keys() != {"IsNaN", "Where"} or weights.is_graph_output():
        return None
    test, zero, _ = users["Where"].inputs
    return users["Where"] if test is users["IsNaN"].outputs[0] and scalar_of(zero) == 0 else None


def _take_scores(found: Attention, scores: ir.Value | None, sizes: Sizes) -> ir.Node | None:
    """Walk back through masks and then scales, and return the product of the query and the key."""
    while scores is not None and len(scores.uses()) == 1 and not scores.is_graph_output():
        if (inner := _unstacked(scores, sizes)) is not scores:
            scores = inner
            continue
        if (node := made_by(scores, "Add", "Where")) is None:
            product = made_by(_take_scale(found, scores), "MatMul")
            found.parts += [product] if product else []
            return product
        if len(sizes.dims(scores)) != 4:
            return None
        if node.op_type == "Add":
            scores, mask = sorted(inputs_of(node), key=_distance_to_product)
            found.masks.append((mask, None))
        else:
            visible, scores, fill = inputs_of(node)
            if (number := scalar_of(fill) or 0) > _HIDES:
                return None
            found.masks.append((visible, number))
        found.parts.append(node)
    return None


def _distance_to_product(value: ir.Value, limit: int = 5) -> int:
    node = made_by(value, "Add", "Where", "Mul", "Div", "Reshape", "MatMul")
    if node is None or not limit:
        return limit + 1
    is_product = node.op_type == "MatMul"
    return 0 if is_product else 1 + min(_distance_to_product(v, limit - 1) for v in inputs_of(node))


def _take_scale(found: Attention, value: ir.Value) -> ir.Value:
    while (node := made_by(value, "Mul", "Div")) is not None:
        number = node.inputs[0] if node.op_type == "Mul" else None
        number = number if scalar_of(number) else node.inputs[1]
        if number is None or not (factor := scalar_of(number)):
            break
        found.scale *= factor if node.op_type == "Mul" else 1 / factor
        found.parts.append(node)
        value = other_input(node, number) or value
    return value


def _before_repeat(value: ir.Value, sizes: Sizes) -> ir.Value:
    """Return the heads that grouped attention repeats, or `value` if none is repeated."""
    merge = made_by(value, "Reshape")
    expand = merge and made_by(merge.inputs[0], "Expand")
    insert = expand and made_by(expand.inputs[0], "Unsqueeze", "Reshape")
    if expand is None or insert is None or len(wide := sizes.dims(expand.outputs[0])) != 5:
        return value
    batch, heads, copies, *rest = wide
    steps = [sizes.dims(each) for each in (insert.inputs[0], insert.outputs[0], value)]
    wanted = [(batch, heads, *rest), (batch, heads, 1, *rest), (batch, heads * copies, *rest)]
    return inputs_of(insert)[0] if steps == wanted else value


def _fits(found: Attention, sizes: Sizes) -> bool:
    query, key, value = map(sizes.dims, (found.query, found.key, found.value))
    if not len(query) == len(key) == len(value) == 4 or sizes.dims(found.result) != query:
        return False
    (batch, heads, _, size), key = query, tuple(key[axis] for axis in found.key_order)
    if not all(isinstance(each, int) and each for each in (heads, size, key[1])) or heads % key[1]:
        return False
    if not (batch, key[1], size) == (key[0], key[1], key[3]) == (value[0], value[1], value[3]):
        return False
    masks = [sizes.dims(mask) for mask, _ in found.masks]
    if any(len(mask) < 2 or mask[-1] == 1 != key[2] for mask in masks):
        return False
    per_head = any(mask[-3:-2] not in ((), (1,)) for mask in masks)
    return not per_head or (heads == key[1] and not found.zeroes_hidden_rows)
