"""Seeded random models, made of the blocks that real ones are made of."""

import math

import numpy as np

from tests.engine.nets import BOOL, F32

WIDTH = 64


def random_model(n):
    n.opsets[""] = int(n.rng.choice([11, 13, 17, 18, 20]))
    n.flag = None
    if n.rng.random() < 0.5:
        pool = [n.input("x", F32, ["batch", WIDTH], lambda i: n.normal(3 + i % 3, WIDTH))]
    else:
        pool = [_convolutions(n)]
    n.table = n.weight(WIDTH, WIDTH)
    for _ in range(n.rng.integers(3, 8)):
        block = _BLOCKS[n.rng.integers(len(_BLOCKS))]
        pool.append(block(n, pool[-1], pool[n.rng.integers(len(pool))]))
    n.output(n.dense(pool[-1], WIDTH, WIDTH, out="y"), ["batch", WIDTH])
    if n.rng.random() < 0.4:
        n.output(pool[n.rng.integers(1, len(pool))], ["batch", WIDTH])
    if n.rng.random() < 0.3:
        for node in n.nodes:
            node.ClearField("name")


def _convolutions(n):
    h = n.op("Relu", n.conv(n.image(8), 8, 16))
    for step in n.rng.permutation(6)[: n.rng.integers(2, 6)]:
        if step == 0:
            h = n.op("Relu", n.op("Add", n.conv(h, 16, 16), h))
        elif step == 1:
            depthwise = n.op("Conv", h, n.weight(16, 1, 3, 3, fan_in=9), group=16, pads=[1] * 4)
            h = n.op("Clip", depthwise, n.const(0), n.const(6))
        elif step == 2:
            h = n.op("MaxPool", h, kernel_shape=[2, 2], strides=[2, 2])
        elif step == 3:
            h = n.op("Concat", n.conv(h, 16, 8, 1), n.op("Relu", n.conv(h, 16, 8)), axis=1)
        elif step == 4:
            h = n.op("Mul", h, n.op("Sigmoid", h))
        else:
            h = n.op("ConvTranspose", h, n.weight(16, 16, 2, 2), n.bias(16), strides=[2, 2])
    h = n.op("GlobalAveragePool", n.conv(h, 16, WIDTH, 1))
    return n.op("Flatten", h)


def _mean(n, x):
    if n.opsets[""] >= 18:
        return n.op("ReduceMean", x, n.ints([-1]))
    return n.op("ReduceMean", x, axes=[-1])


def _dense(n, x, _):
    return n.op(str(n.rng.choice(["Relu", "Tanh", "Identity"])), n.dense(x, WIDTH, WIDTH))


def _gemm(n, x, _):
    options = {
        "transB": int(n.rng.integers(2)),
        "alpha": float(n.rng.choice([1, 0.5])),
        "beta": 2.0,
    }
    return n.op("Gemm", x, n.weight(WIDTH, WIDTH), n.bias(WIDTH), **options)


def _tied(n, x, _):
    h = n.op("Tanh", n.op("MatMul", x, n.table))
    return n.op("MatMul", h, n.op("Transpose", n.table))


def _gated(n, x, _):
    gate, up = (n.op("MatMul", x, n.weight(WIDTH, WIDTH)) for _ in range(2))
    return n.op("MatMul", n.op("Mul", n.op("Sigmoid", gate), up), n.weight(WIDTH, WIDTH))


def _gelu(n, x, _):
    erf = n.op("Add", n.op("Erf", n.op("Div", x, n.const(math.sqrt(2)))), n.const(1))
    return n.op("Mul", x, n.op("Mul", erf, n.const(0.5)))


def _layer_norm(n, x, other):
    h, gain = n.op("Add", x, other), n.const(1 + n.normal(WIDTH, scale=0.2))
    if n.opsets[""] >= 17:
        return n.op("LayerNormalization", h, gain, n.bias(WIDTH))
    centred = n.op("Sub", h, _mean(n, h))
    spread = n.op("Sqrt", n.op("Add", _mean(n, n.op("Pow", centred, n.const(2))), n.const(1e-5)))
    return n.op("Add", n.op("Mul", n.op("Div", centred, spread), gain), n.bias(WIDTH))


def _rms_norm(n, x, _):
    spread = n.op("Sqrt", n.op("Add", _mean(n, n.op("Pow", x, n.const(2))), n.const(1e-3)))
    unit = n.op("Mul", x, n.op("Reciprocal", spread))
    return n.op("Mul", n.const(1 + n.normal(WIDTH, scale=0.2)), unit)


def _reshaped(n, x, other):
    return n.op("Reshape", n.op("Reshape", x, n.ints([-1])), n.op("Shape", other))


def _branch(n, x, other):
    n.flag = n.flag or n.input("flag", BOOL, [], lambda i: np.array(i % 2 == 0))
    yes, no = (n.child(f"{side}{len(n.nodes)}") for side in ("then", "else"))
    yes.output(yes.dense(x, WIDTH, WIDTH), ["batch", WIDTH])
    no.output(no.op("Add", no.op("MatMul", other, n.table), x), ["batch", WIDTH])
    return n.op("If", n.flag, then_branch=yes.graph(), else_branch=no.graph())


_BLOCKS = (_dense, _dense, _gemm, _tied, _gated, _gelu, _layer_norm, _rms_norm, _reshaped, _branch)
