"""These rewrites keep the arithmetic. Each edits a model and returns how many places it changed.

The first ones bring weights within the recipes' reach, or make them easier to round. The last make
a runtime faster: once the products are int8, the ops around them take up to half of the time.
"""

from collections.abc import Callable

from narrowcast.graph.editor import Editor
from narrowcast.graph.passes.conv_affine import fold_into_convolutions
from narrowcast.graph.passes.einsum import einsums_as_products
from narrowcast.graph.passes.equalise import equalise_channels
from narrowcast.graph.passes.gelu import fuse_gelu
from narrowcast.graph.passes.in_fp32 import narrow_products, widen
from narrowcast.graph.passes.last_axis import softmax_on_last_axis
from narrowcast.graph.passes.residual import separate_residuals
from narrowcast.graph.passes.rms_norm import expose_rms_norm
from narrowcast.graph.passes.unpack import unpack_weights
from narrowcast.graph.passes.unstack import unstack_weights
from narrowcast.graph.weights import WeightFile

RESIDUAL = "separate residual sum"
FROM_FP64, FROM_FP16 = "fp64 products in fp32", "fp16 ops in fp32"
"""These two change how values are rounded, so the pipeline checks them against the original."""
PASSES: dict[str, Callable[[Editor, WeightFile], int]] = {
    "unstacked weights": unstack_weights,
    "Einsum as MatMul": lambda editor, _: einsums_as_products(editor),
    FROM_FP64: narrow_products,
    FROM_FP16: widen,
    "unpacked weights": unpack_weights,
    "folded into Conv": fold_into_convolutions,
    "equalised channels": equalise_channels,
    "softmax on the last axis": softmax_on_last_axis,
    "fused GELU": lambda editor, _: fuse_gelu(editor),
    "fusable RMSNorm": lambda editor, _: expose_rms_norm(editor),
    RESIDUAL: lambda editor, _: separate_residuals(editor),
}
"""Targets, plans and reports use these names, so they never change."""
UNLISTED = ("folded into Conv", "fused GELU", "fusable RMSNorm", RESIDUAL)
"""A plan that lists no rewrites names the nodes that these leave."""
KEEP_WEIGHTS = ("fused GELU", "fusable RMSNorm", RESIDUAL)
"""These passes write no weights, so they are quick to apply to a model that is only timed."""
