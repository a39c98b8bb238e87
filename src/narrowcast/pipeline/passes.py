"""Apply the exact rewrites that make the target's provider faster."""

import functools
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from narrowcast.backends.base import Backend
from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean, quoted
from narrowcast.graph.editor import Editor
from narrowcast.graph.network import Models, Network
from narrowcast.graph.passes import FROM_FP16, FROM_FP64, PASSES, RESIDUAL, UNLISTED
from narrowcast.graph.passes.residual import residual_adds
from narrowcast.graph.types import tensor_type
from narrowcast.graph.weights import WeightFile
from narrowcast.measure.equivalence import Equivalence
from narrowcast.runtime.timing import interleave
from narrowcast.spec import Plan

_RESIDUAL_BLOCK = """
<ir_version: 8, opset_import: ["": 17]>
residual (float[1, 128, 512] a, float[1, 128, 512] b, float[512] gain) => (float[1, 128, 512] y) {{
    h = {op}(a, b)
    y = LayerNormalization(h, gain, gain)
}}
"""
_CLEARLY_FASTER = 1.3


def choose_passes(network: Network, backend: Backend, plan: Plan | None) -> list[str]:
    """Return a plan's passes, or else those that pay here."""
    offered, planned = backend.target.passes, plan and plan.rewrites
    known = *backend.target.fusions, *offered
    if unknown := [name for name in planned or () if name not in known]:
        raise SpecError(
            f"the plan asks for the rewrites {quoted(unknown)}, which target "
            f'"{backend.target.name}" does not have{did_you_mean(unknown[0], known)}'
        )
    if planned is None:
        has_residuals = RESIDUAL in offered and any(map(residual_adds, network.models.values()))
        separate = has_residuals and _fused_residual_is_slower(backend)
        planned = [name for name in offered if plan is None or name in UNLISTED]
        planned = [name for name in planned if name != RESIDUAL or separate]
    return [name for name in PASSES if name in planned]


def harmful_passes(passes: Sequence[str], network: Network, check: Equivalence) -> dict[str, str]:
    """Return each change of type that the model's outputs depend on, with its fault."""
    faults = {}
    for name, dtype in (FROM_FP64, ir.DataType.DOUBLE), (FROM_FP16, ir.DataType.FLOAT16):
        values = (value for _, node in network.nodes() for value in node.outputs)
        if name not in passes or all(tensor_type(value) != dtype for value in values):
            continue
        models = {member: model.clone() for member, model in network.models.items()}
        if apply_passes(models, network.weights, [name]) and (
            fault := check.fault(models, network, may_round=True)
        ):
            faults[name] = fault
    return faults


def apply_passes(models: Models, weights: WeightFile, names: Sequence[str]) -> dict[str, int]:
    """Apply passes in place, and count what each has changed."""
    counts: Counter[str] = Counter()
    for model in models.values() if names else ():
        editor = Editor(model)
        for name in names:
            counts[name] += PASSES[name](editor, weights)
        editor.finish()
    return dict(+counts)


@functools.cache
def _fused_residual_is_slower(backend: Backend) -> bool:
    rows = np.random.default_rng(0).standard_normal((1, 128, 512), np.float32)
    feed = {"a": rows, "b": rows, "gain": rows[0, 0]}
    contenders = []
    with tempfile.TemporaryDirectory() as folder:
        for op in ("Add", "Sum"):
            path = Path(folder, f"{op}.onnx")
            onnx.save(onnx.parser.parse_model(_RESIDUAL_BLOCK.format(op=op)), path)
            contenders.append([(1.0, backend.open_timed(path).bind(feed))])
    fused, separate = np.median(interleave(contenders, seconds=0.02), axis=0)
    return bool(fused > _CLEARLY_FASTER * separate)
