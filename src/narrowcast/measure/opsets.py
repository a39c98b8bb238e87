"""Decides whether a model may be raised to a later opset. ONNX's converter is not always right."""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import name_of, opset_of
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import Outputs, drifts_of
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.kernels import listed_floats
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault

_SAME = 1e-6


def can_raise(study: Study, member: str, opset: int) -> bool:
    model, raised = study.network.models[member], study.network.at_opset(member, opset)
    if raised is None:
        return False
    fault = _lost_node(study, model, raised) or _changed_answer(study, member, raised)
    if fault:
        study.notes.append(f"Recipes that need opset {opset} were left out: {fault}.")
    return fault is None


def _lost_node(study: Study, model: ir.Model, raised: ir.Model) -> str | None:
    successors = {name_of(node): node for node in raised.graph.all_nodes()}
    for node in model.graph.all_nodes():
        if (successor := successors.get(name_of(node))) is None:
            return f'node "{node.name}" would be replaced'
        target = study.runtime.target
        had = listed_floats(target, node, opset_of(model))
        if not had <= listed_floats(target, successor, opset_of(raised)):
            return f"{node.op_type} would lose its {target.title} kernel"
    return None


def _changed_answer(study: Study, member: str, raised: ir.Model) -> str | None:
    stratum = next((each for each in study.strata if study.member(each) == member), None)
    if stratum is None:
        return "no sample can check it"
    batch = study.typical_batch(stratum)

    def answer(model: ir.Model) -> Outputs:
        drafts = write_drafts({member: model}, study.network)
        return drafts.open(study.runtime.for_reference).answer(batch)

    try:
        before, after = answer(study.network.models[member]), answer(raised)
    except RUNTIME_FAULTS as error:
        return explain_fault(error)
    drifts = drifts_of(study.requirements, after, before, batch)
    return None if np.all(drifts < _SAME) else "its outputs would change"
