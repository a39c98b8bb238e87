"""Replace a model's random ops with noise that an input selects, so that a run can be repeated.

A `seed` attribute would not do: ONNX Runtime's generators go on from run to run, so their noise
depends on the order of the runs. Here each op reads a stretch of a fixed table of random numbers.
Where it starts follows from the input, from the op's number and from the loops around it.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.load import load_graph
from narrowcast.graph.normalise import inline_functions
from narrowcast.graph.save import save_copy, save_draft
from narrowcast.graph.signature import NOISE
from narrowcast.graph.types import infer_types, tensor_type
from narrowcast.graph.walk import bodies_of, input_at, inputs_of, int_attribute, is_op, is_random
from narrowcast.graph.weights import Array

_TABLE_SIZE = 262_139
"""A larger tensor reads the table again. Since this is a prime, its rows still differ."""
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_Distribution = Literal["normal", "uniform", "gumbel"]
_Draw = Callable[[_Distribution, ir.Value], ir.Value]
"""Such a function adds the nodes that give float32 noise of a shape."""


def save_repeatable(source: Path, folder: Path) -> Path:
    """Copy a model into `folder`, with the input `NOISE` in place of its random ops."""
    path = save_copy(source, folder / source.name, limit=0)[0]
    model = load_graph(path)
    if any(is_random(node) for body in model.functions.values() for node in body.all_nodes()):
        inline_functions(model)
    rewriter, counts = _Rewriter(model), Counter[str]()
    for node in list(filter(is_random, _in_order_of_need(model.graph))):
        counts[node.op_type] += 1
        rewriter.replace(node, counts[node.op_type])
    save_draft(model, path)
    return path


def _in_order_of_need(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield each node after those that it reads, as a walk back from the outputs finds them.

    Two versions of a model thus number their random ops alike, however they name and sort nodes.
    """

    def needs(node: ir.Node) -> list[ir.Value]:
        return [*inputs_of(node), *(value for body in bodies_of(node) for value in body.outputs)]

    seen: set[ir.Node] = set()
    waiting = [(value.producer(), False) for value in reversed(graph.outputs)]
    while waiting:
        node, is_ready = waiting.pop()
        if node is not None and is_ready:
            yield node
        elif node is not None and node not in seen:
            seen.add(node)
            waiting += [(node, True), *((v.producer(), False) for v in reversed(needs(node)))]


@functools.cache
def _table(distribution: _Distribution) -> Array:
    rng = np.random.default_rng(list(distribution.encode()))
    if distribution == "uniform":
        return rng.random(_TABLE_SIZE, np.float32)
    return np.asarray(getattr(rng, distribution)(size=_TABLE_SIZE), np.float32)


class _Rewriter:
    """Write each random op with ops that ONNX Runtime has at every opset."""

    def __init__(self, model: ir.Model) -> None:
        self._editor, self._add = (editor := Editor(model)), editor.add
        self._key = ir.val(NOISE, _INT64, [])
        model.graph.inputs.append(self._key)
        self._owners = {
            body: (node, graph)
            for graph in model.graphs()
            for node in graph
            for body in bodies_of(node)
        }

    def replace(self, node: ir.Node, number: int) -> None:
        """Replace a node, which has this number among those of its type."""
        assert node.graph is not None
        self._editor.move_before(node, stem=NOISE)
        draw = functools.partial(self._draw, self._start(node.graph, f"{node.op_type}{number}"))
        make = {
            "Bernoulli": self._bernoulli,
            "Dropout": self._dropout,
            "Multinomial": self._multinomial,
        }.get(node.op_type, self._random)
        for old, new in zip(node.outputs, make(node, draw), strict=False):
            if old.name:
                self._editor.replace(old, new)
        node.graph.remove(node, safe=True)

    def _random(self, node: ir.Node, draw: _Draw) -> list[ir.Value]:
        like, number = input_at(node, 0), node.attributes.get_float
        if like is None:
            shape = self._editor.ints(*node.attributes["shape"].as_ints())
        else:
            shape = self._add("Shape", like)
        if node.op_type.startswith("RandomNormal"):
            values, low, scale = draw("normal", shape), number("mean", 0.0), number("scale", 1.0)
        else:
            values, low = draw("uniform", shape), number("low", 0.0)
            scale = number("high", 1.0) - low
        scaled = self._add("Mul", values, self._editor.scalar(scale))
        return [self._typed(self._add("Add", scaled, self._editor.scalar(low)), node)]

    def _bernoulli(self, node: ir.Node, draw: _Draw) -> list[ir.Value]:
        """Follow the function by which ONNX defines the op and ONNX Runtime runs it."""
        (limits,) = inputs_of(node)
        values = draw("uniform", self._add("Shape", limits))
        return [self._typed(self._add("Greater", values, self._editor.cast(limits, _FLOAT)), node)]

    def _dropout(self, node: ir.Node, draw: _Draw) -> list[ir.Value]:
        add, editor, (data, ratio, training) = self._add, self._editor, node.inputs
        assert data is not None
        assert training is not None
        ratio = editor.scalar(0.5) if ratio is None else editor.cast(ratio, _FLOAT)
        ratio = add("Mul", ratio, editor.cast(training, _FLOAT))
        kept = add("GreaterOrEqual", draw("uniform", add("Shape", data)), ratio)
        gains = add("Div", editor.cast(kept, _FLOAT), add("Sub", editor.scalar(1), ratio))
        return [add("Mul", data, self._typed(gains, node)), kept]

    def _multinomial(self, node: ir.Node, draw: _Draw) -> list[ir.Value]:
        """Use the Gumbel-max trick, by which nearly equal logits nearly always give one class."""
        add, ints, (logits,) = self._add, self._editor.ints, inputs_of(node)
        rows = add("Reshape", self._editor.cast(logits, _FLOAT), ints(0, 1, -1))
        shape = add("Mul", add("Shape", rows), ints(1, int_attribute(node, "sample_size", 1), 1))
        classes = add("ArgMax", add("Add", rows, draw("gumbel", shape)), axis=2, keepdims=0)
        return [add("Cast", classes, to=int_attribute(node, "dtype", ir.DataType.INT32.value))]

    def _typed(self, values: ir.Value, node: ir.Node) -> ir.Value:
        """Cast to the type that the node names, or else to that of its input."""
        editor, like = self._editor, input_at(node, 0)
        if like is None or "dtype" in node.attributes:
            return self._add("Cast", values, to=int_attribute(node, "dtype", _FLOAT.value))
        if like.type is None and editor.opset >= 15:
            return self._add("CastLike", values, like)
        if like.type is None:
            infer_types(editor.model)
        return editor.cast(values, tensor_type(like) or _FLOAT)

    def _draw(self, start: ir.Value, distribution: _Distribution, shape: ir.Value) -> ir.Value:
        add, editor, size = self._add, self._editor, self._integer(_TABLE_SIZE)
        end = add("Add", start, add("ReduceProd", shape, keepdims=0))
        places = add("Range", start, end, self._integer(1), domain=CONTRIB * (editor.opset < 11))
        places = add("Sub", places, add("Mul", add("Div", places, size), size))
        table = editor.once(distribution, lambda: editor.constant(_table(distribution)))
        return add("Reshape", add("Gather", table, places), shape)

    def _start(self, graph: ir.Graph, label: str) -> ir.Value:
        """Return where an op starts in the table, which moves far with each turn of a loop."""
        leaps = np.random.default_rng(list(label.encode()))

        def leap() -> ir.Value:
            return self._integer(int(leaps.integers(1, _TABLE_SIZE)))

        start = self._add("Add", self._key, leap())
        while graph in self._owners:
            body, (owner, graph) = graph, self._owners[graph]
            if (turn := self._turn(owner, body)) is not None:
                start = self._add("Add", start, self._add("Mul", turn, leap()))
        return start

    def _turn(self, owner: ir.Node, body: ir.Graph) -> ir.Value | None:
        """Return the scalar that counts a body's turns, if it can have one."""
        if is_op(owner, "Loop"):
            return self._add("Reshape", body.inputs[0], self._editor.ints())
        if is_op(owner, "Scan") and self._editor.opset >= 9:
            return self._editor.once(body, functools.partial(self._count_turns, owner, body))
        return None

    def _count_turns(self, scan: ir.Node, body: ir.Graph) -> ir.Value:
        """Give a Scan a counter as its first state."""
        turn, following = ir.val(None, _INT64, []), ir.val(None, _INT64, [])
        for value in turn, following:
            self._editor.rename(value, f"{NOISE}/turn")
        body.inputs.insert(0, turn)
        body.append(ir.node("Add", [turn, self._integer(1)], outputs=[following]))
        body.outputs.insert(0, following)
        inputs, count = [self._integer(0), *scan.inputs], 1 + len(scan.outputs)
        counting = ir.node("Scan", inputs, scan.attributes, num_outputs=count, name=scan.name)
        self._editor.rename(counting.outputs[0], f"{NOISE}/turns")
        scan.prepend(counting)
        for old, new in zip(scan.outputs, counting.outputs[1:], strict=True):
            self._editor.replace(old, new)
        assert scan.graph is not None
        scan.graph.remove(scan, safe=True)
        return turn

    def _integer(self, number: int) -> ir.Value:
        return self._editor.scalar(number, np.int64)
