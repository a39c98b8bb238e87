"""Describe the types of ONNX Runtime's fused ops, for which ONNX has no schema."""

import onnx
import onnx_ir as ir

from narrowcast.graph.walk import input_at

CONTRIB = "com.microsoft"
_SIGNATURES = {
    ("", "SimplifiedLayerNormalization"): "T T > T U",
    (CONTRIB, "BiasGelu"): "T T > T",
    (CONTRIB, "FastGelu"): "T T > T",
    (CONTRIB, "FusedMatMul"): "T T > T",
    (CONTRIB, "Gelu"): "T > T",
    (CONTRIB, "GroupQueryAttention"): "T T T T T M M T T P T T S S T T M > T T T T",
    (CONTRIB, "MultiHeadAttention"): "T T T T M T T T M M > T T T S",
    (CONTRIB, "QuickGelu"): "T > T",
    (CONTRIB, "RotaryEmbedding"): "T P T T > T",
    (CONTRIB, "SkipLayerNormalization"): "T T T T T > T U U T",
    (CONTRIB, "SkipSimplifiedLayerNormalization"): "T T T T > T U U T",
}
"""These are the type variables of each op's inputs and outputs. The op computes in T."""
_FLOATS = ["tensor(float)", "tensor(float16)", "tensor(bfloat16)"]
_MASKS = {"GroupQueryAttention": 10, "MultiHeadAttention": 5}


def is_described(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _SIGNATURES


def is_attention(node: ir.Node) -> bool:
    return node.domain == CONTRIB and node.op_type in _MASKS


def mask_of(node: ir.Node) -> ir.Value | None:
    """Return what a fused attention adds to its scores, if anything."""
    return input_at(node, _MASKS[node.op_type]) if is_attention(node) else None


def contrib_schema(op_type: str, domain: str) -> onnx.defs.OpSchema | None:
    if (signature := _SIGNATURES.get((domain, op_type))) is None:
        return None
    inputs, outputs = (
        [onnx.defs.OpSchema.FormalParameter(name, name) for name in side.split()]
        for side in signature.split(">")
    )
    variables = {formal.type_str for formal in inputs + outputs}
    constraints = [(name, _FLOATS if name == "T" else [], "") for name in variables]
    return onnx.defs.OpSchema(
        op_type, domain, 1, inputs=inputs, outputs=outputs, type_constraints=constraints
    )
