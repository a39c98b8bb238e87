"""Apply the exact rewrites that make the target's provider faster."""

import functools
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from narrowcast.errors import SpecError
from narrowcast.graph.editor import Editor
from narrowcast.graph.network import Models, Network
from narrowcast.graph.passes import PASSES, RESIDUAL
from narrowcast.graph.passes.residual import residual_adds
from narrowcast.graph.weights import WeightFile
from narrowcast.runtime.sessions import Runtime
from narrowcast.runtime.timing import interleave
from narrowcast.wording import quoted

_RESIDUAL_BLOCK = """
<ir_version: 8, opset_import: ["": 17]>
residual (float[1, 128, 512] a, float[1, 128, 512] b, float[512] gain) => (float[1, 128, 512] y) {{
    h = {op}(a, b)
    y = LayerNormalization(h, gain, gain)
}}
"""
_CLEARLY_FASTER = 1.3


def choose_passes(network: Network, runtime: Runtime, planned: Sequence[str] | None) -> list[str]:
    """Return a plan's passes, or else those that pay here."""
    offered = runtime.target.passes
    known = *runtime.target.fusions, *offered
    if unknown := [name for name in planned or () if name not in known]:
        raise SpecError(
            f'the plan asks for the rewrites {quoted(unknown)}, but target "{runtime.target.name}" '
            f"has only {quoted(known)}"
        )
    if planned is None:
        has_residuals = RESIDUAL in offered and any(map(residual_adds, network.models.values()))
        separate = has_residuals and _fused_residual_is_slower(runtime)
        planned = [name for name in offered if name != RESIDUAL or separate]
    return [name for name in PASSES if name in planned]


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
def _fused_residual_is_slower(runtime: Runtime) -> bool:
    rows = np.random.default_rng(0).standard_normal((1, 128, 512), np.float32)
    feed = {"a": rows, "b": rows, "gain": rows[0, 0]}
    contenders = []
    with tempfile.TemporaryDirectory() as folder:
        for op in ("Add", "Sum"):
            path = Path(folder, f"{op}.onnx")
            onnx.save(onnx.parser.parse_model(_RESIDUAL_BLOCK.format(op=op)), path)
            contenders.append([(1.0, runtime.for_timing(path).bind(feed))])
    fused, separate = np.median(interleave(contenders, seconds=0.02), axis=0)
    return bool(fused > _CLEARLY_FASTER * separate)
