"""The rewrites for an NPU find what they should, however it is spelled, and keep the outputs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import fuse
from narrowcast.graph.save import save_final
from narrowcast.graph.static import fix_shapes
from narrowcast.pipeline.passes import apply_passes
from narrowcast.targets import TARGETS
from tests.engine import checks
from tests.engine.nets import BOOL, F32, build_case

EQUALISED = "equalised channels"


def product(n, *factors):
    """Multiply in a random order."""
    first, *others = n.rng.permutation(factors)
    for other in others:
        first = n.op("Mul", *n.rng.permutation([first, other]))
    return first


def over(n, x, number):
    return (
        n.op("Div", x, n.const(number))
        if n.rng.random() < 0.5
        else product(n, x, n.const(1 / number))
    )


def gelu(n, x, root=2**0.5):
    return product(n, x, n.const(0.5), n.op("Add", n.op("Erf", over(n, x, root)), n.const(1)))


def gelu_with_tanh(n, x):
    inner = n.op("Add", x, product(n, n.op("Pow", x, n.const(3)), n.const(0.044715)))
    gate = n.op("Add", n.const(1), n.op("Tanh", over(n, inner, (np.pi / 2) ** 0.5)))
    return product(n, x, n.const(0.5), gate)


def hard_swish(n, x):
    clamped = n.op("Clip", n.op("Add", x, n.const(3)), n.const(0), n.const(6))
    return product(n, x, over(n, clamped, 6))


def rms_norm(n, x, axis=-1):
    squares = n.op("Pow", x, n.const(2)) if n.rng.random() < 0.5 else n.op("Mul", x, x)
    epsilon = n.const(10.0 ** -n.rng.integers(3, 13))
    spread = n.op("Sqrt", n.op("Add", n.op("ReduceMean", squares, axes=[axis]), epsilon))
    if n.rng.random() < 0.5:
        return product(n, n.op("Div", x, spread), n.bias(16))
    return product(n, product(n, x, n.op("Reciprocal", spread)), n.bias(16))


def layer_norm(n, x):
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes=[2]))
    return n.op("Add", rms_norm(n, centred), n.bias(16))


def masked_softmax(n, x):
    seen = n.input("seen", BOOL, [16], lambda i: np.arange(16) <= i)
    fill = n.const([-np.inf, -1e4, np.finfo(np.float32).min][n.rng.integers(3)])
    return n.op("Softmax", n.op("Where", seen, x, fill))


def rewritten(formulas, seed, folder):
    """Return the op types after the NPU's rewrites, which must keep the outputs."""

    def build(n):
        h = n.input("x", F32, ["batch", 16, 16], lambda i: n.normal(2, 16, 16, scale=10.0**-i))
        for formula in formulas:
            h = formula(n, h)
        n.output(h, ["batch", 16, 16])

    model, data = build_case(build, folder, samples=4, seed=seed)
    network = Network({"model": ir.load(model)}, folder)
    fix_shapes(network, {"x": (2, 16, 16)})
    (path,) = save_final(
        fuse(network, TARGETS["qnn"].fusions).models["model"], folder / "new.onnx", {}
    )
    onnx.checker.check_model(path, full_check=True)
    assert checks.distance(model, path, data) < 1e-5
    return onnx.load(path)


@pytest.mark.parametrize("seed", range(4))
def test_each_spelling_becomes_one_op(seed, tmp_path):
    formulas = layer_norm, gelu, hard_swish, rms_norm, gelu_with_tanh, masked_softmax
    graph = rewritten(formulas, seed, tmp_path).graph
    assert [node.op_type for node in graph.node] == [
        *("LayerNormalization", "Gelu", "HardSwish", "RMSNormalization", "Gelu", "Where", "Softmax")
    ]
    assert min(onnx.numpy_helper.to_array(each).min() for each in graph.initializer) == -100


def test_what_only_looks_alike_stays(tmp_path):
    formulas = (
        lambda n, x: rms_norm(n, x, axis=1),
        lambda n, x: gelu(n, x, root=1.41),
        lambda n, x: n.op("Add", x, n.const(-1e4)),
    )
    fused = {"RMSNormalization", "LayerNormalization", "Gelu"}
    assert fused.isdisjoint(node.op_type for node in rewritten(formulas, 0, tmp_path).graph.node)


@pytest.mark.parametrize("seed", range(4))
def test_equalised_channels_keep_the_outputs_and_share_a_range(seed, tmp_path):
    def build(n):
        h, wide = n.image(8, 6), np.exp(n.normal(8, 1, 1, 1, scale=2))
        h = n.op("Conv", h, n.const(n.normal(8, 8, 1, 1) * wide), n.const(wide.ravel()))
        for groups in n.rng.permutation([1, 2, 8]).tolist():
            h = n.op(["Relu", "LeakyRelu"][n.rng.integers(2)], h)
            h = n.op(
                "Conv", h, n.weight(8, 8 // groups, 3, 3), n.bias(8), group=groups, pads=[1] * 4
            )
        n.output(n.conv(n.op("HardSwish", h), 8, 8, out="y"), ["batch", 8, 6, 6])

    model, data = build_case(build, tmp_path, samples=4, seed=seed)
    network = Network({"model": ir.load(model)}, tmp_path)
    assert apply_passes(network.models, network.weights, [EQUALISED]) == {EQUALISED: 3}
    (path,) = save_final(network.models["model"], tmp_path / "new.onnx", {})
    assert checks.distance(model, path, data) < 1e-5

    def unevenness(path):
        graph = onnx.load(path).graph
        (first,) = (t for t in graph.initializer if t.name == graph.node[0].input[1])
        return np.log(np.linalg.norm(onnx.numpy_helper.to_array(first), axis=1)).std()

    assert unevenness(path) < 0.8 * unevenness(model)
