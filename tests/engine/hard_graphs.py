"""Small, ordinary models that are awkward to lower."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.engine.nets import BOOL, F16, F32, I32, I64, ML, MS, ROWS, WIDTH

CASES = []


def case(build):
    CASES.append(build)
    return build


# Control flow and graph structure


@case
def if_outer_capture(n):
    """Both If branches capture an outer tensor; one captures its weight, one owns it."""
    h, outer_weight = n.hidden(n.rows()), n.weight(WIDTH, WIDTH)
    flag = n.input("flag", BOOL, [], lambda i: np.array(i % 3 == 0))
    yes, no = n.child("then"), n.child("else")
    yes.output(yes.op("MatMul", h, outer_weight))
    no.output(no.op("Tanh", no.dense(h)))
    n.output(n.op("If", flag, then_branch=yes.graph(), else_branch=no.graph(), out="y"))


@case
def scan_recurrence(n):
    """The only weight lives inside a Scan body, which also captures an outer bias."""
    frames = n.input("frames", F32, ["time", 1, WIDTH], lambda i: n.normal(2 + i % 6, 1, WIDTH))
    bias, body, row = n.bias(WIDTH), n.child("body"), [1, WIDTH]
    mixed = body.op("MatMul", body.input("state", F32, row), body.weight(WIDTH, WIDTH))
    total = body.op("Add", body.op("Add", mixed, body.input("frame", F32, row)), bias)
    state = body.output(body.op("Tanh", total), row)
    body.output(body.op("Identity", state), row)
    start = n.const(np.zeros(row))
    n.op("Scan", start, frames, body=body.graph(), num_scan_inputs=1, out=["last", "states"])
    n.output("last", row)
    n.output("states", ["time", *row])


@case
def local_functions(n):
    """Every MatMul, and a float Constant, sits in a model-local function called twice."""
    f = n.child("fn")
    half = f.op("Constant", value=numpy_helper.from_array(np.array(0.5, np.float32)))
    f.op("Add", "a", f.op("Mul", f.op("Relu", f.op("MatMul", "a", "w")), half), out="b")
    opsets = [helper.make_opsetid("", 17)]
    n.functions.append(helper.make_function("local", "Block", ["a", "w"], ["b"], f.nodes, opsets))
    n.opsets["local"] = 1
    h = n.op("Block", n.rows(), n.weight(WIDTH, WIDTH), domain="local")
    n.output(n.op("Block", h, n.weight(WIDTH, WIDTH), domain="local", out="y"))


@case
def unnamed_nodes(n):
    """No node has a name, so anything keyed on or derived from node names collides."""
    h = n.op("Max", n.dense(n.rows()), n.const(0.0))
    n.output(n.op("Min", n.dense(h), n.const(1.5), out="y"))
    for node in n.nodes:
        node.ClearField("name")


@case
def output_consumed_internally(n):
    """A graph output also feeds the next layer."""
    features = n.output(n.op("Relu", n.dense(n.rows()), out="features"))
    n.output(n.dense(features, n_out=10, out="logits"), ["batch", 10])


# How weights are stored


@case
def tied_weights(n):
    """One table is a Gather source, a plain Gemm weight and a transposed Gemm weight."""
    ids = n.input("ids", I64, ["tokens"], lambda i: n.rng.integers(0, 256, 4 + i % 5))
    table = n.weight(256, WIDTH, fan_in=WIDTH)
    h = n.op("Tanh", n.op("Mul", n.op("Gather", table, ids), n.const(WIDTH**0.5)))
    logits = n.op("Gemm", h, table, transB=1)
    n.output(n.op("Gemm", n.op("Tanh", logits), table, out="y"), ["tokens", WIDTH])


@case
def constant_node_weights(n):
    """Weights and biases are Constant nodes; the graph has no initializers."""
    h = n.op("Relu", n.conv(n.image()))
    pooled = n.op("Flatten", n.op("GlobalAveragePool", h))
    n.output(n.dense(pooled, out="y"))
    tensors, n.initializers = n.initializers, []
    n.nodes[:0] = [helper.make_node("Constant", [], [t.name], t.name, value=t) for t in tensors]


@case
def external_data(n):
    """The weights are in a separate file beside the model."""
    n.external_data = True
    n.output(n.dense(n.hidden(n.rows()), out="y"))


@case
def gemm_attributes(n):
    """Gemm with transA, transB, alpha, beta and a [1, N] bias, with shapes recorded."""
    weight, bias = n.weight(192, WIDTH, fan_in=WIDTH), n.const(n.normal(192))
    h = n.op("Gemm", n.rows(), weight, bias, transB=1, alpha=0.5, beta=2.0)
    columns = n.op("Transpose", n.op("Relu", h))
    h = n.op("Gemm", columns, n.weight(192, 96), n.bias(1, 96), transA=1, alpha=2.0)
    last = n.weight(64, 96, fan_in=96)
    n.output(n.op("Gemm", h, last, n.bias(64), transB=1, out="y"), ["batch", 64])
    n.value_info.append(helper.make_tensor_value_info(last, F32, [64, 96]))


# Operators with type rules of their own


@case
def existing_casts(n):
    """The model already casts uint8 and bool to float, and float to float at the output."""
    pixels = n.input(
        "pixels", TensorProto.UINT8, ROWS, lambda i: n.rng.integers(0, 256, (4, WIDTH), np.uint8)
    )
    h = n.dense(n.op("Sub", n.op("Div", n.op("Cast", pixels, to=F32), n.const(127.5)), n.const(1)))
    gate = n.op("Cast", n.op("Greater", h, n.const(0.0)), to=F32)
    n.output(n.op("Cast", n.dense(n.op("Mul", h, gate)), to=F32, out="y"))


@case
def resize_scales(n):
    """Resize scales must stay float32, and the second Resize passes an empty scales tensor."""
    n.opsets[""], n.ir_version = 13, 7
    empty, h = n.const([]), n.op("Relu", n.conv(n.image()))
    h = n.conv(n.op("Resize", h, empty, n.const([1, 1, 2, 2]), mode="nearest"), WIDTH, 8, 1)
    n.op("Resize", h, empty, empty, n.ints([1, 8, 12, 12]), mode="linear", out="y")
    n.output("y", [1, 8, 12, 12])


@case
def random_normal_like(n):
    """RandomNormalLike pins dtype to float32, and its faint noise differs on every run."""
    mean = n.dense(n.rows())
    noise = n.op("RandomNormalLike", mean, dtype=F32, scale=1e-4, seed=7.0)
    n.output(n.dense(n.op("Add", mean, noise), out="y"))


@case
def rnn_sequence_lens(n):
    """A bidirectional LSTM and a GRU take int32 sequence_lens and omit optional outputs."""
    x = n.input("x", F32, [6, "batch", 48], lambda i: n.normal(6, 3, 48))
    lens = n.input("lens", I32, ["batch"], lambda i: n.rng.integers(1, 7, 3, np.int32))
    lstm = n.weight(2, 192, 48, fan_in=48), n.weight(2, 192, 48, fan_in=48), n.bias(2, 384)
    h = n.op("LSTM", x, *lstm, lens, hidden_size=48, direction="bidirectional")
    h = n.op("Reshape", n.op("Transpose", h, perm=[0, 2, 1, 3]), n.ints([0, 0, 96]))
    gru = n.weight(1, 96, 96, fan_in=96), n.weight(1, 96, 32, fan_in=32), ""
    n.op("GRU", h, *gru, lens, hidden_size=32, linear_before_reset=1, out=["", "state"])
    n.output(n.dense("state", 32, 512, out="y"), [1, "batch", 512])


@case
def contrib_ops(n):
    """com.microsoft operators stop ONNX type inference before the second MatMul."""
    n.opsets[MS] = 1
    x = n.input("x", F32, [1, "tokens", WIDTH], lambda i: n.normal(1, 2 + i % 6, WIDTH))
    h = n.op("BiasGelu", n.op("MatMul", x, n.weight(WIDTH, WIDTH)), n.bias(WIDTH), domain=MS)
    h = n.op("SkipLayerNormalization", h, x, n.const(np.ones(WIDTH)), n.bias(WIDTH), domain=MS)
    n.output(n.dense(h, out="y"), [1, "tokens", WIDTH])


@case
def opset7_convnet(n):
    """Opset 7, IR 3: Clip, Pad and Upsample take attributes, Softmax flattens, no Q/DQ."""
    n.opsets[""], n.ir_version = 7, 3
    h = n.op("Clip", n.conv(n.image(batch=1)), min=0.0, max=6.0)
    h = n.op("Pad", h, pads=[0, 0, 1, 1] * 2, mode="reflect")
    h = n.op("Upsample", h, scales=[1.0, 1.0, 2.0, 2.0])
    n.output(n.op("Softmax", n.conv(h, WIDTH, 4, 1), axis=1, out="y"), [1, 4, 20, 20])
    for tensor in n.initializers:
        n.input(tensor.name, tensor.data_type, list(tensor.dims))


# Numeric range


@case
def attention_mask_min(n):
    """Padded keys are masked by adding the lowest float32, -3.4e38."""
    x = n.input("x", F32, [1, 8, WIDTH], lambda i: n.normal(1, 8, WIDTH))
    keep = n.input("keep", F32, [1, 1, 8], lambda i: np.float32([[np.arange(8) <= i % 8]]))
    query, key, value = n.dense(x), n.dense(x), n.dense(x)
    scores = n.op("MatMul", query, n.op("Transpose", key, perm=[0, 2, 1]))
    mask = n.op("Mul", n.op("Sub", n.const(1), keep), n.const(np.finfo(np.float32).min))
    scores = n.op("Add", n.op("Mul", scores, n.const(WIDTH**-0.5)), mask)
    n.output(n.op("MatMul", n.op("Softmax", scores), value, out="y"), [1, 8, WIDTH])


@case
def rmsnorm_overflow(n):
    """Activations fit in fp16 but their squares in a decomposed RMSNorm do not."""
    h = n.dense(n.rows(scale=400))
    mean_square = n.op("ReduceMean", n.op("Pow", h, n.const(2)), axes=[-1])
    h = n.op("Div", h, n.op("Sqrt", n.op("Add", mean_square, n.const(1e-6))))
    n.output(n.dense(n.op("Mul", h, n.const(1 + n.normal(WIDTH, scale=0.1))), out="y"))


@case
def large_constants(n):
    """BatchNormalization of raw measurements stores variances far above the fp16 maximum."""
    spread = np.geomspace(10, 2000, WIDTH).astype(np.float32)
    x = n.input("x", F32, ROWS, lambda i: (2 + n.normal(4, WIDTH)) * spread)
    statistics = n.const(2 * spread), n.const(spread**2)
    h = n.op("BatchNormalization", x, n.const(np.ones(WIDTH)), n.bias(WIDTH), *statistics)
    n.output(n.dense(h, out="y"))


@case
def float_shape_arithmetic(n):
    """A Reshape target is computed in float from an odd element count above 2048."""
    x = n.input("x", F32, ["frames", 63], lambda i: n.normal(9 + 2 * (i % 5), 63))
    h = n.dense(x, 63, 261)
    frames = n.op("Cast", n.op("Shape", h, end=1), to=F32)
    length = n.op("Cast", n.op("Floor", n.op("Mul", frames, n.const(261))), to=I64)
    n.output(n.op("Reshape", h, length, out="wave"), ["length"])


@case
def zero_channels(n):
    """Pruning left all-zero filters, all-zero weight blocks and a branch that is always 0."""
    filters, matrix = n.normal(WIDTH, 16, 3, 3, scale=1 / 12), n.normal(WIDTH, WIDTH, scale=0.1)
    filters[::4], matrix[:, ::8], matrix[32:64] = 0, 0, 0
    h = n.op("Relu", n.op("Conv", n.image(), n.const(filters), pads=[1] * 4))
    h = n.op("Flatten", n.op("GlobalAveragePool", h))
    dead = n.op("MatMul", h, n.const(np.zeros((WIDTH, WIDTH))))
    n.output(n.op("Add", n.op("MatMul", h, n.const(matrix)), dead, out="y"))


@case
def mixed_range_concat(n):
    """One output joins pixel coordinates (columns 0-3) with 0..1 scores, which L2 barely sees."""
    h = n.hidden(n.rows())
    boxes = n.op("Mul", n.op("Sigmoid", n.dense(h, n_out=4)), n.const(640))
    scores = n.op("Sigmoid", n.dense(h, n_out=20))
    n.output(n.op("Concat", boxes, scores, axis=1, out="detections"), ["batch", 24])


@case
def neg_inf_output(n):
    """Disallowed classes are -inf in the correct output."""
    x = n.input("x", F32, ROWS, lambda i: n.normal(4, WIDTH))
    allowed = n.input("allowed", BOOL, ROWS, lambda i: n.rng.random((4, WIDTH)) < 0.7)
    n.output(n.op("Where", allowed, n.dense(x), n.const(-np.inf), out="logits"))


# Models that are not plain float32


@case
def already_fp16(n):
    """Inputs, weights and outputs are already float16."""
    x = n.input("x", F16, ROWS, lambda i: n.normal(1 + i % 4, WIDTH).astype(np.float16))
    h = n.op("MatMul", x, n.weight(WIDTH, WIDTH, dtype=np.float16))
    h = n.op("Relu", n.op("Add", h, n.bias(WIDTH, dtype=np.float16)))
    n.output(n.op("MatMul", h, n.weight(WIDTH, WIDTH, dtype=np.float16), out="y"), dtype=F16)


# Unusual inputs and outputs


@case
def fixed_batch_one(n):
    """The batch size of 1 is baked into a Reshape, so samples cannot be stacked."""
    h = n.op("GlobalAveragePool", n.op("Relu", n.conv(n.image(batch=1))))
    h = n.op("Reshape", h, n.ints([1, WIDTH]))
    n.output(n.op("Gemm", h, n.weight(WIDTH, WIDTH), n.bias(WIDTH), out="y"), [1, WIDTH])


@case
def scalar_inputs(n):
    """Rank-0 float and integer inputs steer the model, and one output is rank 0."""
    gain = n.input("gain", F32, [], lambda i: np.array(n.rng.uniform(0.5, 2), np.float32))
    speaker = n.input("speaker", I64, [], lambda i: np.array(i % 5, np.int64))
    h = n.op("Add", n.op("Mul", n.rows(), gain), n.op("Gather", n.bias(5, WIDTH), speaker))
    n.output(n.dense(h, out="y"))
    n.output(n.op("ReduceL2", h, keepdims=0, out="norm"), [])


@case
def sequence_io(n):
    """The input and the output are sequences of float tensors, of varying length."""
    n.inputs.append(helper.make_tensor_sequence_value_info("chunks", F32, [None, WIDTH]))
    n.samplers["chunks"] = lambda i: [n.normal(1 + k, WIDTH) for k in range(1 + i % 3)]
    h = n.dense(n.op("ConcatFromSequence", "chunks", axis=0))
    n.op("SplitToSequence", h, axis=0, out="rows")
    n.outputs.append(helper.make_tensor_sequence_value_info("rows", F32, [1, WIDTH]))


@case
def zipmap_classifier(n):
    """Float-only ai.onnx.ml operators wrap the network; outputs are labels and a list of maps."""
    n.opsets[ML] = 1
    x = n.op("Scaler", n.rows(), domain=ML, offset=[0.1] * WIDTH, scale=[2.0] * WIDTH)
    scores = n.op("Softmax", n.dense(n.hidden(x), n_out=5))
    n.output(n.op("ArgMax", scores, axis=1, keepdims=0, out="label"), ["batch"], I64)
    n.op("ZipMap", scores, domain=ML, classlabels_int64s=range(5), out="probabilities")
    one_row = helper.make_map_type_proto(I64, helper.make_tensor_type_proto(F32, []))
    all_rows = helper.make_sequence_type_proto(one_row)
    n.outputs.append(helper.make_value_info("probabilities", all_rows))


@case
def nms_dynamic_output(n):
    """NonZero and NonMaxSuppression make output shapes depend on values; some are empty."""
    x = n.input("x", F32, [8, WIDTH], lambda i: n.normal(8, WIDTH, scale=2 if i % 4 else 0.05))
    h = n.hidden(x)
    scores = n.op("Sigmoid", n.op("ReduceMax", n.dense(h, n_out=2), axes=[1], keepdims=0))
    kept = n.op("Squeeze", n.op("NonZero", n.op("Greater", scores, n.const(0.7))), n.ints([0]))
    boxes = n.op("Gather", n.op("Sigmoid", n.dense(h, n_out=4)), kept)
    batch_boxes = n.op("Unsqueeze", boxes, n.ints([0]))
    batch_scores = n.op("Unsqueeze", n.op("Gather", scores, kept), n.ints([0, 1]))
    limits = n.ints([8]), n.const([0.5])
    picks = n.op("NonMaxSuppression", batch_boxes, batch_scores, *limits, center_point_box=1)
    chosen = n.op("Gather", picks, n.ints(2), axis=1)
    n.output(n.op("Gather", boxes, chosen, out="boxes"), ["found", 4])
