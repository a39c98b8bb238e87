"""Decide whether a model may be raised to a later opset. ONNX's converter is not always right."""

import numpy as np
import onnx_ir as ir

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.graph.network import Network
from narrowcast.graph.requires import features_of, why_too_new
from narrowcast.graph.walk import name_of, opset_of
from narrowcast.measure.harness import Harness
from narrowcast.measure.scoring import drifts_of
from narrowcast.recipes.kernels import listed_floats
from narrowcast.targets.base import Target

_SAME = 1e-6


def can_raise(
    harness: Harness,
    network: Network,
    runtime_version: str | None,
    notes: list[str],
    graph: str,
    opset: int,
) -> bool:
    """Return whether a graph works at `opset`. A faulty conversion adds its reason to `notes`."""
    if (raised := network.at_opset(graph, opset)) is None:
        return False
    target = harness.backend.target
    fault = why_too_new(features_of([raised]), target, runtime_version)
    fault = fault or _lost_node(target, network.models[graph], raised)
    if fault := fault or _changed_outputs(harness, network, graph, raised):
        notes.append(f"Recipes that need opset {opset} were left out: {fault}.")
    return fault is None


def _lost_node(target: Target, model: ir.Model, raised: ir.Model) -> str | None:
    successors = {name_of(node): node for node in raised.graph.all_nodes()}
    for node in model.graph.all_nodes():
        if (successor := successors.get(name_of(node))) is None:
            return f'node "{node.name}" would be replaced'
        had = listed_floats(target, node, opset_of(model))
        if not had <= listed_floats(target, successor, opset_of(raised)):
            return f"{node.op_type} would lose its {target.title} kernel"
    return None


def _changed_outputs(
    harness: Harness, network: Network, graph: str, raised: ir.Model
) -> str | None:
    drafts = [
        harness.reference_drafts(m, network)
        for m in (network.models, network.models | {graph: raised})
    ]
    phases, batches = (
        harness.reference(drafts[0]).phases,
        map(harness.split.typical_batch, harness.split.subsets),
    )
    batch = next((b for b in batches if any(phase.graph == graph for phase in phases(b))), None)
    if batch is None:
        return "no sample can check it"
    try:
        before, after = (harness.reference(files).probe(batch) for files in drafts)
    except RUNTIME_FAULTS as error:
        return explain_fault(error)
    drifts = drifts_of(harness.requirements, after, before, batch)
    return None if np.all(drifts < _SAME) else "its outputs would change"
