"""Define the target for Qualcomm's NPU, through ONNX Runtime's QNN provider."""

from narrowcast.targets.base import COMMON_PASSES, PASS_RANGES, Quantizers, Rates, Target
from narrowcast.targets.cpu import CPU

PROVIDER = "QNNExecutionProvider"

QNN = Target(
    name="qnn",
    title="Qualcomm NPU",
    device_kind=CPU.device_kind,  # Qualcomm's backend is also built for the host
    runtime="ONNX Runtime QNN",
    hardware="a Snapdragon's NPU",
    extra="qnn",
    package="onnxruntime_qnn",
    precisions=("int16", "int8"),
    recipes=("int{16,8}-integer{,+narrow}", "int8-integer+smooth"),
    passes=(*COMMON_PASSES, "fp16 ops in fp32", "folded into Conv", "equalised channels"),
    fusions=("folded shape arithmetic", "narrowed masks", "fused norms and activations"),
    quantizers=Quantizers(
        everywhere=True,
        pass_ranges=(
            *PASS_RANGES,
            *("Gather", "Slice", "Split", "Expand", "Tile", "Identity"),
            *("DepthToSpace", "SpaceToDepth", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
        ),
        fixed_ranges={"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)},
        signed=False,
        absorbs_tails=True,
    ),
    fixed_shapes=True,
    timing="estimates",
    rates=Rates(600e9, 6e12),  # about a recent phone's, with activations in the NPU's own memory
    # The CPU then rounds at each Q/DQ pair and computes exactly between them.
    emulation_config={"session.disable_quant_qdq": "1"},
    remedy="reinstall Narrowcast's `qnn` extra",
)
