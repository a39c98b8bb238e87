"""The shapes that each op meets in deployment, and how often it runs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import onnx_ir as ir

from narrowcast.data.split import Stratum
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import inputs_of, int_attribute, is_op, name_of
from narrowcast.measure.runner import write_drafts
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.ops import Op
from narrowcast.runtime.profile import KernelRun, Shape, finish_profile

_BRANCH_BATCHES = 24
"""With control flow, one batch may not reach every op."""


@dataclass(frozen=True)
class Scene:
    """A typical batch of one stratum."""

    member: str
    share: float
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

    def weight(self, op: Op) -> float:
        """How often the op runs in this scene, per batch of the deployment."""
        if op.member != self.member:
            return 0.0
        return self.share * self.calls.get(op.name, 0.0 if op.in_body else 1.0)

    def operations(self, op: Op) -> float:
        """Multiplications and additions in one run. A light op counts one per value."""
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
        return float(made)


def trace_scenes(study: Study) -> list[Scene]:
    ledger = study.ledger("scenes", study.rewrites)
    if "scenes" not in ledger.entries:
        ledger.entries["scenes"] = [vars(_trace(study, stratum)) for stratum in study.strata]
        ledger.save()
    return [Scene(**fields) for fields in ledger.entries["scenes"]]


def operations_per_sample(scenes: Sequence[Scene], ops: Sequence[Op]) -> float:
    return 1 + sum(s.weight(op) * s.operations(op) / s.samples for s in scenes for op in ops)


def _trace(study: Study, stratum: Stratum) -> Scene:
    member = study.member(stratum)
    model = study.network.models[member]
    opener = partial(study.runtime.for_reference, profile=study.job.work_dir / "trace")
    runner = write_drafts({member: model}, study.network).open(opener)
    batches = [study.typical_batch(stratum)]
    if any(op.in_body for op in study.ops if op.member == member):
        batches += islice(study.batches(stratum.steering), _BRANCH_BATCHES)
    for batch in batches:
        runner.run(batch)
    fed = runner.feed(batches[0]).items()
    shapes = {name: value.shape for name, value in fed if isinstance(value, np.ndarray)}
    nodes = {name_of(node): node for node in model.graph.all_nodes()}
    runs = [run for run in finish_profile(runner.sessions[member]) if run.node in nodes]
    for run in runs:
        _note_shapes(nodes[run.node], run, shapes)
    calls = {name: count / len(batches) for name, count in Counter(r.node for r in runs).items()}
    for mapper in (node for node in nodes.values() if is_op(node, "SequenceMap")):
        # ONNX Runtime expands this op, so its body runs under other names.
        calls |= {name_of(node): 1.0 for node in mapper.attributes["body"].as_graph().all_nodes()}
    return Scene(member, stratum.share, len(batches[0].samples), shapes, calls)


def _note_shapes(node: ir.Node, run: KernelRun, shapes: dict[str, Shape]) -> None:
    for values, seen in ((inputs_of(node), run.inputs), (node.outputs, run.outputs)):
        tensors = [v for v in values if v.name and (v.type is None or tensor_type(v) is not None)]
        if len(tensors) == len(seen):
            for value, shape in zip(tensors, seen, strict=True):
                shapes.setdefault(name_of(value), shape)
