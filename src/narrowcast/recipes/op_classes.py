"""Classify op types for half precision. Calibrated ranges, probes and timings then decide."""

from typing import Literal

import onnx_ir as ir

from narrowcast.graph.contrib import is_described

OpClass = Literal["low", "fp32", "accumulating", "neutral", "widest"]
PRONE_TO_OVERFLOW: tuple[OpClass, ...] = ("fp32", "accumulating")

_CLASSES: dict[OpClass, str] = {
    "low": """
        Attention Conv ConvTranspose Einsum FusedMatMul GRU Gemm GroupQueryAttention LSTM MatMul
        MultiHeadAttention RNN""",
    "fp32": "Cosh Exp Log Pow Reciprocal Sinh Softplus Sqrt Tan",
    "accumulating": """
        AveragePool CumSum GlobalAveragePool GroupNormalization InstanceNormalization LRN
        LayerNormalization LogSoftmax LpNormalization MeanVarianceNormalization RMSNormalization
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum
        ReduceSumSquare SimplifiedLayerNormalization SkipLayerNormalization
        SkipSimplifiedLayerNormalization Softmax""",
    "neutral": """
        Abs BatchNormalization BiasGelu Celu Clip Compress DepthToSpace Elu Erf Expand FastGelu
        Flatten Gather GatherElements GatherND Gelu GlobalMaxPool HardSigmoid HardSwish Identity
        LeakyRelu MaxPool Mish Neg Pad QuickGelu ReduceMax ReduceMin Relu Reshape Resize Selu
        Sigmoid Slice Softsign SpaceToDepth Split Squeeze Tanh ThresholdedRelu Tile Transpose Trilu
        Unsqueeze Upsample""",
    "widest": """
        Add Concat Div Max Mean Min Mul PRelu RotaryEmbedding ScatterElements ScatterND Sub Sum
        Where""",
}
MEANINGS = {
    "low": "Compute-heavy: these go low wherever the ranges and the tolerance allow.",
    "fp32": "Prone to overflow: these go low only with 64 times headroom over the observed range.",
    "accumulating": "Long sums: these go low only on a real GPU, where their error is measured.",
    "neutral": "These follow their input, since that saves a cast.",
    "widest": "These take their widest input's type, unless casting that input costs less.",
    "by_attribute": "An attribute moves these to another class.",
}
_BY_TYPE = {name: kind for kind, names in _CLASSES.items() for name in names.split()}
_BY_ATTRIBUTE: dict[tuple[str, str, str | int], OpClass] = {
    ("BatchNormalization", "training_mode", 1): "accumulating",
    ("Resize", "mode", "cubic"): "fp32",
    ("ScatterElements", "reduction", "add"): "accumulating",
    ("ScatterElements", "reduction", "mul"): "accumulating",
    ("ScatterND", "reduction", "add"): "accumulating",
    ("ScatterND", "reduction", "mul"): "accumulating",
}


def class_of(node: ir.Node) -> OpClass | None:
    """Return the node's class, or None if it is never converted to half precision."""
    if node.domain and not is_described(node):
        return None
    for (op_type, name, value), kind in _BY_ATTRIBUTE.items():
        attribute = node.attributes.get(name) if node.op_type == op_type else None
        if attribute is not None and attribute.value == value:
            return kind
    return _BY_TYPE.get(node.op_type)


def describe_op_classes() -> dict[str, list[str]]:
    listed: dict[str, list[str]] = {kind: names.split() for kind, names in _CLASSES.items()}
    listed["by_attribute"] = [
        f"{op_type} with {name}={value}: {kind}"
        for (op_type, name, value), kind in _BY_ATTRIBUTE.items()
    ]
    return listed
