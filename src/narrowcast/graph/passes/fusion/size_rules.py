"""Work out the sizes, and the content of small integer tensors, that ONNX's inference does not."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from narrowcast.graph.walk import int_attribute
from narrowcast.graph.weights import Array

Size = Any
"""A size is an integer or a SymPy formula."""
Dims = tuple[Size, ...]
_END = 2**31 - 1
_BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Where", "And", "Or", "Equal"}
    | {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)


class Fact(NamedTuple):
    """A fact is what holds for a tensor in every run. None stands for unknown."""

    dtype: ir.DataType | None
    dims: Dims | None
    content: Dims | None = None

    def array(self) -> Array | None:
        """Return the tensor, if it is the same in every run."""
        if self.content is None or any(isinstance(each, sympy.Basic) for each in self.content):
            return None
        assert self.dtype is not None
        assert self.dims is not None
        return np.array(self.content, self.dtype.numpy()).reshape(self.dims)

    def is_within(self, elements: int) -> bool:
        dims = self.dims
        is_fixed = dims is not None and all(isinstance(size, int) for size in dims)
        return is_fixed and math.prod(dims or ()) <= elements


def dims_of(node: ir.Node, given: Sequence[Fact], inferred: Dims | None) -> Dims | None:
    """Return the sizes of a node's first output, filling the gaps in those that were inferred."""
    if inferred is not None and None not in inferred:
        return inferred
    dims = _dims(node, [fact.dims for fact in given], [fact.content for fact in given])
    if dims is None or inferred is None or len(dims) != len(inferred):
        return inferred if dims is None else tuple(map(_plain, dims))
    return tuple(_plain(a) if b is None else b for a, b in zip(dims, inferred, strict=True))


def content_of(node: ir.Node, given: Sequence[Fact]) -> Dims | None:
    """Return the elements of a node's output, if it does arithmetic on sizes."""
    if node.op_type == "Shape" and (dims := given[0].dims) is not None:
        return dims[int_attribute(node, "start") : int_attribute(node, "end", len(dims))]
    contents = [fact.content for fact in given if fact.content is not None]
    if len(contents) < len(given) or any(len(fact.dims or ()) > 1 for fact in given):
        return None
    if all(fact.array() is not None for fact in given):
        return None  # plain numbers are left to ONNX's own evaluator
    found = _content(node, contents, [fact.array() is not None for fact in given])
    return None if found is None or None in found else tuple(map(_plain, found))


def _dims(node: ir.Node, dims: list[Any], contents: list[Any]) -> Sequence[Size] | None:
    match node.op_type, contents:
        case "ConstantOfShape", [tuple(shape)]:
            return shape
        case "Range", [(start,), (end,), (1,)]:
            return [end - start if sympy.sympify(end - start).is_nonnegative else None]
        case _ if None in dims:
            return None
        case "Expand", [_, tuple(shape)]:
            pairs = zip_longest(dims[0][::-1], shape[::-1], fillvalue=1)
            return [own if wanted == 1 else wanted for own, wanted in pairs][::-1]
        case "Reshape", [_, tuple(shape)] if 0 not in shape or not int_attribute(node, "allowzero"):
            return _reshaped(dims[0], shape)
        case "Flatten", _:
            axis = int_attribute(node, "axis", 1)
            return [math.prod(dims[0][:axis]), math.prod(dims[0][axis:])]
        case "Concat", _:
            joined, axis = list(dims[-1]), int_attribute(node, "axis")
            joined[axis] = sum(each[axis] for each in dims)
            return joined
        case "Slice", [_, tuple(starts), tuple(ends), tuple(axes), *steps] if steps in ([], [(1,)]):
            cut = list(dims[0])
            for start, end, axis in zip(starts, ends, axes, strict=True):
                to_end = end == cut[axis] or (isinstance(end, int) and end >= _END)
                cut[axis] = cut[axis] if start in (0, -cut[axis]) and to_end else None
            return cut
        case op_type, _ if op_type in _BROADCASTING:
            columns = zip_longest(*(each[::-1] for each in dims), fillvalue=1)
            return [min(column, key=_vagueness) for column in columns][::-1]
    return None


def _vagueness(size: Size) -> int:
    """Rank the sizes that meet in a broadcast. An axis of varying size is taken not to stretch."""
    if isinstance(size, int):
        return 3 if size == 1 else 0
    return 2 if size.has(sympy.Dummy) else 1


def _reshaped(dims: Dims, shape: Dims) -> list[Size]:
    sizes = [dims[axis] if size == 0 else size for axis, size in enumerate(shape)]
    rest = math.prod(size for size in sizes if size != -1)
    return [_quotient(math.prod(dims), rest) if size == -1 else size for size in sizes]


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    quotient = sympy.cancel(sympy.sympify(dividend) / divisor)
    return quotient if quotient.is_integer else None


def _is_equal(left: Size, right: Size) -> bool | None:
    answer: bool | None = sympy.sympify(left - right).is_zero
    return answer


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Equal": _is_equal,
    "Where": lambda condition, left, right: left if condition else right,
}


def _content(node: ir.Node, contents: list[Dims], is_fixed: list[bool]) -> Sequence[Size] | None:
    match node.op_type, contents:
        case (("Identity" | "Reshape" | "Squeeze" | "Unsqueeze"), [source, *_]):
            return source
        case "Cast", [source] if int_attribute(node, "to") == ir.DataType.INT64:
            return source
        case "Concat", _:
            return sum(contents, ())
        case "Gather", [source, places] if is_fixed[1]:
            return [source[at] if -len(source) <= at < len(source) else None for at in places]
        case "Slice", [source, (start,), (end,), *more] if all(is_fixed[1:]):
            return source[start:end] if more[1:] in ([], [(1,)]) else None
        case op_type, _ if op_type in _ELEMENTWISE:
            operands = np.broadcast_arrays(*(np.array(each, object) for each in contents))
            return list(map(_ELEMENTWISE[op_type], *operands))
    return None


def _plain(size: Size) -> Size:
    """Write a formula in one way only, so that equal sizes compare equal."""
    if not isinstance(size, sympy.Basic):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)
