"""Whatever a weight is computed from, recipes reach it, and no bytes are added."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from narrowcast.pipeline.convert import convert
from narrowcast.pipeline.job import Job
from narrowcast.spec import Plan, Spec
from tests.engine import checks, models
from tests.engine.applying import open_bench
from tests.engine.nets import F16, F32, WIDTH, build_case


def tokens(n, dtype=F32):
    kind = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    shape = ["batch", "tokens", WIDTH]
    return n.input("x", dtype, shape, lambda i: n.normal(2, 4 + i % 5, WIDTH).astype(kind))


def two_products(n, weight, dtype=F32):
    h = n.op("Tanh", n.op("MatMul", tokens(n, dtype), weight()))
    n.output(n.op("MatMul", h, weight(), out="y"), ["batch", "tokens", WIDTH], dtype)


def rounded(n, value, scale):
    levels = n.const(scale), n.const(0, np.int8)
    return n.op("DequantizeLinear", n.op("QuantizeLinear", value, *levels), *levels)


def stored_in_fp16(n):
    two_products(n, lambda: n.op("Cast", n.weight(WIDTH, WIDTH, dtype=np.float16), to=F32))


def in_fp16(n):
    two_products(n, lambda: n.weight(WIDTH, WIDTH, dtype=np.float16), F16)


def in_fp64(n):
    two_products(n, lambda: n.weight(WIDTH, WIDTH, dtype=np.float64), TensorProto.DOUBLE)


def trained_with_rounding(n):
    two_products(n, lambda: n.op("Transpose", rounded(n, n.weight(WIDTH, WIDTH), 0.003)))


def quantized_conv(n):
    """Training left Q/DQ on the activations too, so the runtime computes the Conv in integers."""
    kernel = rounded(n, n.weight(64, 16, 3, 3, fan_in=144), 0.003)
    h = rounded(n, n.op("Conv", rounded(n, n.image(), 0.03), kernel, pads=[1] * 4), 0.03)
    n.output(n.op("Tanh", h, out="y"), ["batch", 64, 8, 8])


NARROW = [stored_in_fp16, in_fp16, in_fp64, trained_with_rounding]


@pytest.mark.parametrize("build", NARROW)
def test_its_products_are_lowered(build, tmp_path):
    model, data = build_case(build, tmp_path)
    report, tuned = checks.tune(model, data, objective="coverage", tolerance=0.05)
    assert report.coverage == pytest.approx(1)
    assert checks.integer_kernels(tuned)["MatMul"] == 2
    assert report.size.ratio < 0.6
    assert checks.distance(model, tuned, data) < 0.05
    checks.assert_valid_with_same_interface(model, tuned)


@pytest.mark.parametrize("build", NARROW)
def test_a_weight_that_no_recipe_replaces_does_not_grow(build, tmp_path):
    model, data = build_case(build, tmp_path)
    with open_bench(model, data) as bench:
        tuned = bench.write([])
    assert checks.size(tuned) < 1.02 * checks.size(model)
    assert checks.distance(model, tuned, data) < 1e-3
    checks.assert_valid_with_same_interface(model, tuned)


def test_an_op_that_came_quantized_is_reported_so_and_stores_its_integers(tmp_path):
    model, data = build_case(quantized_conv, tmp_path)
    report, tuned = checks.tune(model, data, objective="size")
    (conv,) = (op for op in report.ops if op.op_type == "Conv")
    assert (conv.precision, conv.reason) == ("int8", "it came already quantized to int8")
    assert report.coverage == 1
    assert report.size.ratio < 0.3
    assert checks.integer_kernels(tuned) == checks.integer_kernels(model) == {"Conv": 1}


def test_a_tuned_model_is_reported_as_it_is_when_tuned_again(tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    first = checks.tune(model, data, objective="coverage", tolerance=0.05)[1]
    report, _ = checks.tune(first.rename(tmp_path / "first.onnx"), data, objective="coverage")
    products = [op for op in report.ops if op.op_type == "MatMulIntegerToFloat"]
    assert [op.precision for op in products] == ["int8"] * 3


@pytest.mark.parametrize(
    ("equation", "weight", "is_product"),
    [
        ("abc,cd->abd", (WIDTH, 32), True),
        ("abc,cde->abde", (WIDTH, 4, 32), True),
        ("abc,edc->adbe", (4, 32, WIDTH), True),
        ("...c,dc->...d", (32, WIDTH), True),
        ("dc,abc", (32, WIDTH), True),
        ("abc,cad->bd", (WIDTH, 2, 32), True),
        ("abc,acd->abd", (2, WIDTH, 32), False),
        ("abc,cd->ad", (WIDTH, 32), False),
    ],
)
def test_an_einsum_gets_a_products_recipes_if_it_is_one(equation, weight, is_product, tmp_path):
    def einsum(n):
        operands = [tokens(n), n.weight(*weight, fan_in=WIDTH)]
        result = n.op("Einsum", *operands[:: -1 if equation[0] == "d" else 1], equation=equation)
        n.output(n.op("Flatten", result, axis=0, out="y"), [1, None])

    model, data = build_case(einsum, tmp_path)
    with open_bench(model, data) as bench:
        plan = bench.uniform("int8-dynamic")
        assert [choice.op.name for choice in plan] == ["Einsum0"] * is_product
        assert checks.distance(model, bench.write([]), data) < 1e-5
        assert checks.distance(model, bench.write(plan), data) < 0.03


def test_only_the_shapes_that_the_file_had_are_written(tmp_path):
    def many_small_ops(n):
        h = n.dense(tokens(n))
        n.value_info.append(onnx.helper.make_tensor_value_info(h, F32, ["batch", None, WIDTH]))
        for _ in range(200):
            h = n.op("Tanh", h)
        n.output(h, ["batch", "tokens", WIDTH])

    model, data = build_case(many_small_ops, tmp_path)
    with open_bench(model, data) as bench:
        tuned = bench.write([])
    assert onnx.load(tuned).graph.value_info == onnx.load(model).graph.value_info
    assert checks.size(tuned) <= checks.size(model) + 50  # the entry that names its runtime


def test_a_product_that_needs_its_fp64_keeps_it(tmp_path):
    def differences(n):
        x = n.input("x", TensorProto.DOUBLE, [4, 2], lambda i: 1.7e9 + n.normal(4, 2).astype(float))
        weight = np.array([[1], [-1]]) * n.normal(WIDTH).astype(float)
        h = n.op("Cast", n.op("MatMul", x, n.const(weight, np.float64)), to=F32)
        n.output(n.dense(h, out="y"), [4, WIDTH])

    report, _ = checks.tune(*build_case(differences, tmp_path), objective="size")
    assert report.size.ratio < 0.35
    assert any('"fp64 products in fp32" was left out' in note for note in report.notes)


def test_an_op_that_names_its_type_keeps_it(tmp_path):
    def with_eye(n):
        h = n.op(
            "MatMul",
            n.input("x", F16, [4, WIDTH], lambda i: n.normal(4, WIDTH).astype(np.float16)),
            n.weight(WIDTH, WIDTH, dtype=np.float16),
        )
        n.output(n.op("Add", h, n.op("EyeLike", h, dtype=F16), out="y"), [4, WIDTH], F16)

    assert checks.tune(*build_case(with_eye, tmp_path), objective="size")[0].size.ratio < 0.6


def test_a_plan_that_lists_no_rewrites_finds_the_nodes_around_a_weight(tmp_path):
    model, data = build_case(trained_with_rounding, tmp_path)
    (work := tmp_path / "work").mkdir()
    job = Job(model=model, data=data, spec=Spec(), work_dir=work)
    plan = Plan(target="cpu", recipes={"QuantizeLinear0": "fp16-weights"})
    assert convert(job, plan).lowered == 1
