"""Trace the shapes that each op meets in deployment, and how often it runs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.backends.base import KernelRun, Shape
from narrowcast.backends.onnx_runtime import reference_for
from narrowcast.data.batch import Batch
from narrowcast.data.split import Subset
from narrowcast.graph.contrib import is_attention
from narrowcast.graph.network import Network
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import input_at, inputs_of, int_attribute, is_op, name_of
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import Runner
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op
from narrowcast.workloads.base import Phase

_BRANCH_BATCHES = 24
"""So many batches are traced if one leaves a heavy op in a branch unreached."""


class TraceTask(NamedTuple):
    subset: int


@dataclass(frozen=True)
class Trace:
    """A trace holds the shapes and call counts in one phase of a subset's typical batch."""

    graph: str
    share: float
    """This run happens this many times per deployed batch, on average."""
    samples: int
    shapes: dict[str, Shape]
    calls: dict[str, float]

    def shape(self, value: ir.Value | None) -> Shape | None:
        known = self.shapes.get(name_of(value))
        if known is None and value is not None and value.shape and value.shape.is_static():
            return value.shape.numpy()
        return None if known is None else tuple(known)

    def elements(self, value: ir.Value | None) -> int:
        return math.prod(self.shape(value) or ())

    def runs(self, op: Op) -> float:
        """Return how often the op runs with these shapes, per deployed batch."""
        if op.member != self.graph:
            return 0.0
        return self.share * self.calls.get(op.name, 0.0 if op.in_body else 1.0)

    def operations(self, op: Op) -> float:
        """Count the multiplications and additions in a run. A light op counts one per value."""
        node, made = op.node, sum(map(self.elements, op.node.outputs))
        first, second = (self.shape(value) or (1,) for value in [*node.inputs, None, None][:2])
        if is_op(node, "Conv"):
            return 2.0 * made * math.prod(second[1:])
        if is_op(node, "ConvTranspose"):
            return 2.0 * math.prod(first) * math.prod(second[1:])
        if is_op(node, "LSTM", "GRU", "RNN"):
            return 2.0 * math.prod(first[:-1]) * sum(map(self.elements, node.inputs[1:3]))
        if is_op(node, "MatMul", "Gemm", "Einsum", "Attention"):
            return 2.0 * made * first[0 if int_attribute(node, "transA") else -1]
        if is_attention(node):
            return 4.0 * self.elements(node.outputs[0]) * self.keys(node)
        return float(made)

    def keys(self, attention: ir.Node) -> int:
        """Return how many keys a fused attention reads, those in its cache included."""
        values = *attention.outputs[1:2], input_at(attention, 1), attention.inputs[0]
        return next((shape[-2] for shape in map(self.shape, values) if shape), 1)


def trace_shapes(harness: Harness, network: Network) -> list[Trace]:
    return [
        Trace(**fields)
        for number, subset in enumerate(harness.split.subsets)
        for fields in harness.store.anywhere.result(
            TraceTask(number), partial(_trace, harness, network, subset)
        )
    ]


def operations_per_sample(traces: Sequence[Trace], ops: Sequence[Op]) -> float:
    return 1 + sum(t.runs(op) * t.operations(op) / t.samples for t in traces for op in ops)


def _trace(harness: Harness, network: Network, subset: Subset) -> list[dict[str, Any]]:
    drafts = harness.reference_drafts(network.models, network)
    typical = harness.split.typical_batch(subset)
    opener = partial(reference_for(harness.backend).open_exact, profile=harness.work_dir / "trace")

    def trace(batches: Sequence[Batch]) -> Iterator[Trace]:
        for phases in zip(*list(map(harness.reference(drafts).phases, batches)), strict=False):
            graph, runner = phases[0].graph, Runner(drafts, harness.workload, opener)
            found = _profile(runner, network.models[graph], phases)
            yield Trace(graph, subset.share * phases[0].repeats, len(typical.samples), *found)

    traces = list(trace([typical]))
    reached = {name for each in traces for name in each.calls}
    if any(
        node.graph is not network.models[name].graph and class_of(node) == "low"
        for name, node in network.nodes()
        if node.name not in reached
    ):
        traces = list(
            trace([typical, *islice(harness.split.batches(subset.steering), _BRANCH_BATCHES)])
        )
    return list(map(vars, traces))


def _profile(
    runner: Runner, model: ir.Model, phases: Sequence[Phase]
) -> tuple[dict[str, Shape], dict[str, float]]:
    graph = phases[0].graph
    for phase in phases:
        runner.run_draft(graph, phase.feed)
    fed = runner.draft_feed(graph, phases[0].feed).items()
    shapes = {name: value.shape for name, value in fed if isinstance(value, np.ndarray)}
    nodes = {name_of(node): node for node in model.graph.all_nodes()}
    runs = [run for run in runner.session(graph).kernels() if run.node in nodes]
    for run in runs:
        _note_shapes(nodes[run.node], run, shapes)
    calls = {name: count / len(phases) for name, count in Counter(r.node for r in runs).items()}
    for mapper in (node for node in nodes.values() if is_op(node, "SequenceMap")):
        # ONNX Runtime expands this op, so its body runs under other names.
        calls |= {name_of(node): 1.0 for node in mapper.attributes["body"].as_graph().all_nodes()}
    return shapes, calls


def _note_shapes(node: ir.Node, run: KernelRun, shapes: dict[str, Shape]) -> None:
    for values, seen in ((inputs_of(node), run.inputs), (node.outputs, run.outputs)):
        tensors = [v for v in values if v.name and (v.type is None or tensor_type(v) is not None)]
        if len(tensors) == len(seen):
            for value, shape in zip(tensors, seen, strict=True):
                shapes.setdefault(name_of(value), shape)
