"""Models with one known trait each."""

import numpy as np

from tests.engine.nets import F32, I64, WIDTH


def three_layers(n):
    h = n.hidden(n.input("x", F32, ["batch", WIDTH], lambda i: n.normal(8, WIDTH)))
    n.output(n.dense(n.hidden(h), out="y"))


def outlier_channels(n):
    """Three input channels of the first product are 60 times wider than the rest."""
    scale = np.ones(WIDTH, np.float32)
    scale[[5, 40, 77]] = 60
    x = n.input("x", F32, ["batch", WIDTH], lambda i: n.normal(32, WIDTH) * scale)
    weight = n.normal(WIDTH, WIDTH, scale=WIDTH**-0.5) / np.sqrt(scale)[:, None]
    n.output(n.op("Add", n.op("MatMul", x, n.const(weight)), n.bias(WIDTH), out="y"))


def wide_layers(n):
    """Enough arithmetic for int8 to be measurably faster on any CPU."""
    h = n.input("x", F32, ["batch", 768], lambda i: n.normal(16, 768))
    for _ in range(3):
        h = n.op("Relu", n.dense(h, 768, 768))
    n.output(h, ["batch", 768])


def residual_convnet(n):
    h = n.op("Relu", n.conv(n.image(16, 12), 16, 32))
    h = n.op("MaxPool", h, kernel_shape=[2, 2], strides=[2, 2])
    depthwise = n.op("Conv", h, n.weight(32, 1, 3, 3, fan_in=9), n.bias(32), group=32, pads=[1] * 4)
    inner = n.conv(n.op("Clip", depthwise, n.const(0), n.const(6)), 32, 32, 1)
    h = n.op("Relu", n.op("Add", h, inner))
    h = n.op("Flatten", n.op("GlobalAveragePool", n.op("Concat", h, inner, axis=1)))
    n.output(n.op("Gemm", h, n.weight(64, 10), n.bias(10), out="y"), ["batch", 10])


def tied_language_model(n):
    ids = n.input("input_ids", I64, [1, "tokens"], lambda i: n.rng.integers(0, 512, (1, 16)))
    table = n.weight(512, WIDTH, fan_in=WIDTH)
    h = n.op("Tanh", n.dense(n.op("Mul", n.op("Gather", table, ids), n.const(8))))
    n.output(n.op("MatMul", h, n.op("Transpose", table), out="logits"), [1, "tokens", 512])


def lstm_language_model(n, length="tokens"):
    """Strong recurrent weights carry errors along, so long sequences are the more sensitive."""
    n.input("input_ids", I64, [1, length])
    x = n.op("Transpose", n.op("Gather", n.weight(200, 64, fan_in=1), "input_ids"), perm=[1, 0, 2])
    weights = n.weight(1, 256, 64, fan_in=64), n.weight(1, 256, 64, fan_in=4), n.bias(1, 512)
    h = n.op("Squeeze", n.op("LSTM", x, *weights, hidden_size=64), n.ints([1]))
    h = n.op("Transpose", h, perm=[1, 0, 2])
    n.output(n.dense(h, 64, 200, out="logits"), [1, length, 200])


def written_out_layer_norm(n):
    x = n.op(
        "MatMul",
        n.input("x", F32, [1, 4, WIDTH], lambda i: n.normal(1, 4, WIDTH)),
        n.weight(WIDTH, WIDTH),
    )
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes=[-1]))
    variance = n.op("ReduceMean", n.op("Pow", centred, n.const(2)), axes=[-1])
    normal = n.op("Div", centred, n.op("Sqrt", n.op("Add", variance, n.const(1e-3))))
    n.output(n.op("Add", n.op("Mul", normal, n.bias(WIDTH)), n.bias(WIDTH), out="y"), [1, 4, WIDTH])
