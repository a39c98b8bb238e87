"""Fuse the blocks of a transformer into ONNX Runtime's own ops.

A fusion matches by sizes as well as by op types. It writes its op between plain changes of layout,
and `simplify` then cancels those against the model's own. Fusions trust what a model declares
about its axes, so the pipeline checks each one against the original.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from narrowcast.graph.editor import Editor
from narrowcast.graph.network import Models, Network
from narrowcast.graph.passes.fusion.attention import fuse_attention
from narrowcast.graph.passes.fusion.cache import fuse_cache
from narrowcast.graph.passes.fusion.functions import fuse_functions
from narrowcast.graph.passes.fusion.masks import narrow_masks
from narrowcast.graph.passes.fusion.norm import fuse_residual_norms
from narrowcast.graph.passes.fusion.rotary import fuse_rotary
from narrowcast.graph.passes.fusion.simplify import simplify
from narrowcast.graph.passes.fusion.sizes import Sizes
from narrowcast.graph.passes.in_fp32 import widen
from narrowcast.graph.types import infer_types
from narrowcast.graph.walk import opset_of

FOLDED = "folded shape arithmetic"
"""Every other fusion brings this one with it."""
WIDENED, ATTENTION = "widened to fp32", "fused attention"
FUSIONS: dict[str, Callable[[Editor, Sizes], int]] = {
    "narrowed masks": narrow_masks,
    "fused norms and activations": fuse_functions,
    "fused rotary embedding": fuse_rotary,
    ATTENTION: fuse_attention,
    "fused cache": fuse_cache,
    "fused residual RMSNorm": fuse_residual_norms,
}
"""Targets, plans and reports use these names, so they never change."""
_LEAST_OPSET = 11


class Fused(NamedTuple):
    models: Models
    counts: dict[str, int]
    """This holds the number of changes of each fusion that made any."""
    parts: dict[str, list[str]]
    """This maps each fused node's name to those of the nodes whose work it does."""


def fuse(network: Network, names: Collection[str]) -> Fused:
    """Apply the named fusions to copies of the models, which share the originals' weights."""
    copies, counts, parts = dict(network.models), Counter[str](), {}
    for member, original in network.models.items():
        if not names or opset_of(original) < _LEAST_OPSET:
            continue
        copies[member] = model = original.clone()
        if WIDENED in names:
            counts[WIDENED] += widen(Editor(model), network.weights)
        sizes = Sizes(model)
        counts[FOLDED] += simplify(Editor(model), sizes)
        for name in filter(names.__contains__, FUSIONS):
            if count := FUSIONS[name](editor := Editor(model), sizes):
                simplify(Editor(editor.finish()), sizes)
                counts[name] += count
                parts.update(editor.parts)
        infer_types(model)
    return Fused(copies if +counts else network.models, dict(+counts), parts)
