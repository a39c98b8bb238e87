import math

import onnx_ir as ir
import pytest

from narrowcast.graph.editor import Editor
from narrowcast.graph.network import Network
from narrowcast.graph.passes.conv_affine import fold_into_convolutions
from narrowcast.graph.passes.gelu import fuse_gelu
from narrowcast.graph.passes.residual import separate_residuals
from narrowcast.graph.passes.rms_norm import expose_rms_norm
from narrowcast.graph.save import save_final
from tests.engine import checks
from tests.engine.nets import WIDTH, build_case


def gelu(n, x, half=0.5):
    erf = n.op("Add", n.op("Erf", n.op("Div", x, n.const(math.sqrt(2)))), n.const(1))
    return n.op("Mul", n.op("Mul", x, erf), n.const(half))


def rms_norm(n, x, one=1):
    power = n.op("ReduceMean", n.op("Pow", x, n.const(2)), axes=[-1])
    return n.op(
        "Mul", x, n.op("Div", n.const(one), n.op("Sqrt", n.op("Add", power, n.const(1e-5))))
    )


def residual(n, x, other=None):
    total = n.op("Add", x, other or n.op("Relu", x))
    return n.op("LayerNormalization", total, n.bias(WIDTH))


@pytest.mark.parametrize(
    ("rewrite", "match", "near_miss"),
    [
        (fuse_gelu, gelu, lambda n, x: gelu(n, x, half=0.4)),
        (expose_rms_norm, rms_norm, lambda n, x: rms_norm(n, x, one=2)),
        (separate_residuals, residual, lambda n, x: residual(n, x, n.bias(WIDTH))),
    ],
)
def test_a_rewrite_takes_only_its_pattern_and_keeps_the_result(rewrite, match, near_miss, tmp_path):
    def both(n):
        n.output(match(n, near_miss(n, n.rows())))

    model, data = build_case(both, tmp_path)
    (normalised,) = Network({"model": ir.load(model)}, tmp_path).models.values()
    editor = Editor(normalised)
    assert rewrite(editor) == 1
    (tuned,) = save_final(editor.finish(), tmp_path / "tuned.onnx", {})
    checks.assert_valid_with_same_interface(model, tuned)
    assert checks.distance(model, tuned, data) < 1e-6


def test_constants_per_channel_fold_into_a_convolution(tmp_path):
    def normed(n):
        h = n.op("Conv", n.image(), n.weight(8, 16, 3, 3), pads=[1] * 4)
        statistics = n.bias(8), n.const(n.rng.uniform(0.5, 2, 8))
        h = n.op("BatchNormalization", h, n.bias(8), n.bias(8), *statistics, epsilon=0.1)
        h = n.op("Add", n.bias(1, 8, 1, 1), n.op("Mul", h, n.const(3)))
        n.output(n.op("Mul", h, n.bias(8), out="y"), ["batch", 8, 8, 8])  # this one is per column

    model, data = build_case(normed, tmp_path)
    network = Network({"model": ir.load(model)}, tmp_path)
    editor = Editor(network.models["model"])
    assert fold_into_convolutions(editor, network.weights) == 3
    (tuned,) = save_final(editor.finish(), tmp_path / "tuned.onnx", {})
    checks.assert_valid_with_same_interface(model, tuned)
    assert checks.op_types(tuned) == ["Conv", "Mul"]
    assert checks.distance(model, tuned, data) < 1e-6
