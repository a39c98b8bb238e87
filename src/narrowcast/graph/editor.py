"""Add and replace nodes in one model, keeping names unique and the order valid."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

from narrowcast.files.deadline import check_deadline
from narrowcast.graph.normalise import drop_unused
from narrowcast.graph.walk import all_values, name_of, opset_of
from narrowcast.graph.weights import Array

T = TypeVar("T")


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = opset_of(model)
        self.nodes = {name_of(node): node for node in model.graph.all_nodes()}
        self.values = {name_of(value): value for value in all_values(model)}
        self.roles: dict[str, str] = {}
        """This maps the name of each node that several ops may share to its purpose."""
        self.parts: dict[str, list[str]] = {}
        """This maps the name of each fused node to those of the nodes whose work it does."""
        self._shared: dict[Hashable, Any] = {}
        self._place: Callable[[ir.Node], None] = model.graph.append
        self._stem = self._role = ""

    def move_before(self, node: ir.Node, *, stem: str = "") -> None:
        """Insert later nodes before `node`, and name them after it or after `stem`."""
        self._place, self._stem = node.prepend, stem or name_of(node)

    def add(
        self,
        op_type: str,
        *inputs: ir.Value | None,
        domain: str = "",
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node with one output."""
        value = self.add_node(op_type, inputs, attributes, domain=domain).outputs[0]
        if dtype is not None:
            value.type = ir.TensorType(dtype)
        return value

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        name = _fresh(f"{self._stem}/{op_type}", self.nodes)
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        self.nodes[name] = node
        for value in node.outputs:
            self.rename(value, f"{name}_out")
        if self._role:
            self.roles[name] = self._role
        self._place(node)
        return node

    def constant(self, content: Array | ir.TensorProtocol, name: str = "const") -> ir.Value:
        tensor = ir.tensor(content) if isinstance(content, np.ndarray) else content
        value = ir.val(None, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.rename(value, f"{self._stem}/{name}")
        self.model.graph.register_initializer(value)
        return value

    def shared_constants(self, key: str, tensors: Sequence[ir.TensorProtocol]) -> list[ir.Value]:
        return list(self.once(key, lambda: [self.constant(tensor) for tensor in tensors]))

    def scalar(self, number: float, dtype: type[np.generic] = np.float32) -> ir.Value:
        return self.once(
            ("scalar", number, dtype.__name__), lambda: self.constant(np.array(number, dtype))
        )

    def ints(self, *numbers: int) -> ir.Value:
        return self.once(("ints", numbers), lambda: self.constant(np.array(numbers, np.int64)))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.add("Cast", value, dtype=dtype, to=int(dtype))
        result.shape = value.shape
        return result

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make` the first time that `key` is asked for, and reuse its result after."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast("T", self._shared[key])

    def remember(self, source: ir.Value, role: str, known: object) -> None:
        """Record `known` as the result that `derive` returns for this source and role."""
        self._shared[name_of(source), role] = known

    def derive(self, source: ir.Value, role: str, make: Callable[[], T]) -> T:
        """Call `make` once per source and role, and put its nodes right after `source`."""
        key = name_of(source), role
        if key not in self._shared:
            with self._after(source, role):
                self._shared[key] = make()
        return cast("T", self._shared[key])

    def rename(self, value: ir.Value, wanted: str) -> None:
        value.name = _fresh(wanted, self.values)
        self.values[value.name] = value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name, type and readers of `old`."""
        name = name_of(old)
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.rename(old, f"{name}_inner")
        new.name, self.values[name] = name, new

    def insert_after(self, old: ir.Value, make: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Pass a value through new nodes on its way to all of its readers."""
        before = set(old.uses())
        with self._after(old, ""):
            new = make(old)
        added = [use for use in old.uses() if use not in before]
        self.replace(old, new)
        for node, index in added:
            node.replace_input_with(index, old)
        return new

    def succeed(self, old: ir.Node, new: ir.Value) -> None:
        """Pass the name of a replaced node to the one that now does its work."""
        heir = new.producer()
        assert heir is not None
        old.name, heir.name = heir.name, old.name
        self.nodes[name_of(old)], self.nodes[name_of(heir)] = old, heir

    def absorb(self, parts: Sequence[ir.Node], new: ir.Value) -> None:
        """Record that one node now does the work of several. It takes the first one's name."""
        self.parts[name_of(parts[0])] = [name_of(part) for part in parts]
        self.succeed(parts[0], new)

    def finish(self) -> ir.Model:
        check_deadline()
        drop_unused(self.model)
        return self.model

    @contextmanager
    def _after(self, source: ir.Value, role: str) -> Iterator[None]:
        saved = self._place, self._stem, self._role
        last = source.producer()
        graph = source.graph or self.model.graph

        def place(node: ir.Node) -> None:
            nonlocal last
            if last is not None:
                last.append(node)
            elif len(graph):
                graph[0].prepend(node)
            else:
                graph.append(node)
            last = node

        self._place, self._stem, self._role = place, name_of(source), role
        try:
            yield
        finally:
            self._place, self._stem, self._role = saved


def _fresh(wanted: str, taken: dict[str, Any]) -> str:
    name, count = wanted, 1
    while name in taken:
        name, count = f"{wanted}_{count}", count + 1
    return name
