"""Define the target for Intel's OpenVINO on a CPU of any maker. It reads plain Q/DQ pairs."""

from narrowcast.targets.base import COMMON_PASSES, PASS_RANGES, STORAGE, Quantizers, Target
from narrowcast.targets.cpu import CPU

OPENVINO = Target(
    name="openvino",
    title="OpenVINO",
    device_kind=CPU.device_kind,
    runtime="OpenVINO",
    extra="openvino",
    package="openvino",
    precisions=("fp16", "bf16", "int8", "int4"),  # fp16 is only stored
    floats="bf16",
    recipes=(
        "int8-dynamic{+rows,+smooth+rows}{,+conv}",
        "int8-fixed{,+smooth,+smooth+split,+smooth+rotated,+smooth+outliers}{,+conv}",
        "int8-static",
        "int4-blocks{128,32}{,+smooth}",
        "int8-blocks128",
        STORAGE,
    ),
    emitter="qdq",
    passes=(*COMMON_PASSES, "fp16 ops in fp32", "folded into Conv", "softmax on the last axis"),
    quantizers=Quantizers(
        quantized_results=("Conv", "ConvTranspose"),
        integer_ops=("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool"),
        pass_ranges=PASS_RANGES,
        signed=False,
        saturates=True,
        absorbs_tails=True,
        absorbs_sums=True,
        separate_bias=True,
        finds_stored_weights=True,
        quantizes_block_inputs=True,
    ),
    timing="profiler",
    remedy="reinstall Narrowcast's `openvino` extra",
)
