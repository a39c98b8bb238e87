"""Each recipe on the kind of model that it exists for."""

from collections import Counter

import numpy as np
import onnx
import pytest

from narrowcast.recipes.registry import parse_recipe, recipes_for
from narrowcast.targets import TARGETS
from tests.engine import checks, hard_graphs, models
from tests.engine.applying import open_bench
from tests.engine.nets import F32, I64, ROWS, WIDTH, build_case


def optimised_op_types(path):
    return Counter(node.op_type for node in checks.optimized(path))


def test_repairs_lessen_the_error_as_predicted(tmp_path):
    model, data = build_case(models.outlier_channels, tmp_path)
    energy = np.mean([np.square(checks.session(model).run(None, f)[0]) for f in checks.feeds(data)])
    errors = {}
    with open_bench(model, data) as bench:
        for choice in bench.choices["MatMul0"]:
            actual = checks.distance(model, bench.write([choice]), data) ** 2 * energy * WIDTH
            predicted = choice.recipe.local_error(choice.op, bench.context)
            # The estimate does not know that scales are searched, which gains most on few levels.
            most = 4 if "int3" in choice.recipe.name else 2.5
            assert 0.4 < predicted / actual < most, choice.recipe.name
            errors[choice.recipe.name.removeprefix("int8-dynamic")] = actual
    assert errors["+smooth"] < errors[""] / 5
    assert errors["+rows"] < errors[""] / 2
    assert errors["+smooth+rotated"] < errors["+smooth"] / 2
    assert errors["+smooth+split"] < errors["+smooth"] / 2
    assert errors["+smooth+outliers"] < errors["+smooth"] / 2


@pytest.mark.parametrize(("full_range", "limit"), [(False, 64), (True, 127)])
def test_weights_have_seven_bits_unless_the_user_says_otherwise(full_range, limit, tmp_path):
    model, data = build_case(models.outlier_channels, tmp_path)
    with open_bench(model, data, full_range_int8=full_range) as bench:
        for recipe in ("int8-dynamic", "int8-dynamic+smooth+split"):
            stored = onnx.load(bench.write(bench.uniform(recipe))).graph.initializer
            (weight,) = (t for t in stored if t.data_type == onnx.TensorProto.INT8)
            assert np.abs(onnx.numpy_helper.to_array(weight).astype(int)).max() == limit


def test_smoothing_folds_into_the_norm_before_it(tmp_path):
    def normed(n):
        gain = n.const(np.geomspace(0.1, 10, WIDTH))
        h = n.op("LayerNormalization", n.rows(), gain, n.bias(WIDTH))
        n.output(n.op("Add", n.dense(h), n.dense(h), out="y"))

    model, data = build_case(normed, tmp_path)
    with open_bench(model, data) as bench:
        tuned = bench.write(bench.uniform("int8-dynamic+smooth"))
    counts = Counter(checks.op_types(tuned))
    assert (counts["Mul"], counts["DynamicQuantizeLinear"]) == (0, 1)
    assert checks.distance(model, tuned, data) < 0.03


def test_a_static_region_stays_in_integers(tmp_path):
    model, data = build_case(models.residual_convnet, tmp_path)
    with open_bench(model, data) as bench:
        tuned = bench.write(bench.uniform("int8-static"))
    counts = optimised_op_types(tuned)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["MatMulIntegerToFloat"]) == (
        3,
        1,
        1,
    )
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 0)
    assert checks.distance(model, tuned, data) < 0.03


def test_a_convolution_left_in_fp32_inside_a_region_stays_fp32(tmp_path):
    model, data = build_case(models.residual_convnet, tmp_path)
    with open_bench(model, data) as bench:
        plan = [choice for choice in bench.uniform("int8-static") if choice.op.name != "Conv5"]
        assert len(plan) == len(bench.uniform("int8-static")) - 1
        assert optimised_op_types(bench.write(plan))["QLinearConv"] == 2


def test_a_pool_left_in_fp32_before_a_region_stays_fp32(tmp_path):
    with open_bench(*build_case(models.residual_convnet, tmp_path)) as bench:
        tuned = bench.write(bench.uniform("int8-static")[2:])
    optimised_op_types(tuned)
    nodes = checks.typed_nodes(tuned.with_name("optimized.onnx"))
    made_by = {node.output[0]: node.op_type for node, _ in nodes}
    assert [made_by[n.input[0]] for n, _ in nodes if n.op_type == "MaxPool"] == ["Conv"]


def test_tensorrt_gets_signed_symmetric_values_and_float_biases(tmp_path):
    model, data = build_case(models.residual_convnet, tmp_path)
    with open_bench(model, data, target="tensorrt") as bench:
        tuned = onnx.load(bench.write(bench.uniform("int8-static")))
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in tuned.graph.initializer}
    zeros = [stored[n.input[2]] for n in tuned.graph.node if n.op_type.endswith("uantizeLinear")]
    biases = [stored[n.input[2]] for n in tuned.graph.node if n.op_type == "Conv"]
    assert zeros
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert [bias.dtype for bias in biases] == [np.float32] * 3


@pytest.mark.parametrize(
    ("recipe", "size", "error"),
    [("int8-weights", 0.28, 0.02), ("int4-blocks32", 0.17, 0.2), ("fp16-weights", 0.52, 0.001)],
)
def test_a_tied_table_is_stored_once(recipe, size, error, tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path)
    with open_bench(model, data) as bench:
        assert len(bench.uniform(recipe)) == 3
        tuned = bench.write(bench.uniform(recipe))
    assert checks.size(tuned) < size * checks.size(model)
    assert checks.distance(model, tuned, data) < error


def test_lstm_in_int8(tmp_path):
    model, data = build_case(hard_graphs.rnn_sequence_lens, tmp_path)
    with open_bench(model, data) as bench:
        tuned = bench.write(bench.uniform("int8-lstm"))
    checks.assert_valid_with_same_interface(model, tuned)
    assert "DynamicQuantizeLSTM" in checks.op_types(tuned)
    assert 0 < checks.distance(model, tuned, data) < 0.02


def test_a_mask_stays_fp32_though_no_sample_has_padding(tmp_path):
    model, data = build_case(hard_graphs.attention_mask_min, tmp_path)
    padded = list(checks.feeds(data))
    padded[0]["keep"][:] = 0
    unpadded = [feed | {"keep": np.ones_like(feed["keep"])} for feed in padded]
    for precision in ("fp16", "bf16"):
        options = {"target": "cuda", "precisions": precision, "objective": "coverage"}
        _, tuned = checks.tune(model, unpadded, emulate=True, **options)
        assert checks.half_share(tuned) == 1
        assert checks.distance(model, tuned, padded, true_halves=True) < 0.02


def test_positions_stay_exact_beyond_the_calibrated_lengths(tmp_path):
    def positional(n):
        start = n.input("start", onnx.TensorProto.INT64, [], lambda i: np.array(i))
        position = n.op("Add", n.op("Cast", start, to=F32), n.const(1))
        angle = n.op("Mul", position, n.const(np.geomspace(1, 1e-3, WIDTH)))
        n.output(n.dense(n.op("Mul", n.dense(n.rows()), n.op("Cos", angle)), out="y"), ROWS)

    model, data = build_case(positional, tmp_path)
    options = {"target": "cuda", "precisions": "fp16", "objective": "coverage", "emulate": True}
    _, tuned = checks.tune(model, data, **options)
    late = [feed | {"start": np.array(9001)} for feed in checks.feeds(data)]
    assert checks.half_share(tuned) == 1
    assert checks.distance(model, tuned, late, true_halves=True) < 0.002


@pytest.mark.parametrize("name", ["int6-blocks64+smooth", "int5-blocks64", "int3-blocks64"])
def test_a_packed_weight_is_stored_once_in_its_bits_and_unpacked_at_load(name, tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path)
    bits = int(name[3])
    with open_bench(model, data) as bench:
        tuned = bench.write(plan := bench.uniform(name))
    assert len(plan) == 3
    assert checks.size(tuned) / checks.size(model) == pytest.approx((bits + 0.25) / 32, abs=0.025)
    assert "BitShift" not in optimised_op_types(tuned)
    assert checks.distance(model, tuned, data) < 3.2 / 2**bits


@pytest.mark.parametrize("precisions", [["int8"], ["int4"]])
def test_a_pin_rules_out_the_widths_between(precisions, tmp_path):
    case, rules = (
        build_case(models.three_layers, tmp_path),
        [{"op_type": "MatMul", "precisions": precisions}],
    )
    report, _ = checks.tune(*case, objective="size", tolerance=0.3, rules=rules)
    assert {name[:4] for name in report.plan.recipes.values()} == set(precisions)


def test_the_frequent_tokens_of_a_vocabulary_keep_eight_bits(tmp_path):
    def zipf(n):
        ids = n.input("input_ids", I64, [1, 16], lambda i: n.rng.integers(0, 64, (1, 16)))
        table = n.weight(4096, 64, fan_in=64)
        scores = n.op("MatMul", n.op("Gather", table, ids), n.op("Transpose", table))
        n.output(
            n.op("Add", scores, n.const(-2 * np.log1p(np.arange(4096))), out="y"), [1, 16, 4096]
        )

    def first_logits(path):
        return checks.session(path).run(None, next(checks.feeds(data)))[0][..., :64]

    model, data = build_case(zipf, tmp_path)
    errors, predicted = [], []
    with open_bench(model, data) as bench:
        for name in ("int4-blocks64+smooth", "int4-blocks64+smooth+frequent"):
            tuned = bench.write(plan := bench.uniform(name))
            errors.append(np.square(first_logits(tuned) - first_logits(model)).mean())
            predicted.append(plan[-1].recipe.local_error(plan[-1].op, bench.context))
    assert errors[1] < errors[0] / 20
    assert predicted[1] < predicted[0] / 10
    assert checks.size(tuned) < 0.17 * checks.size(model)
    assert "ScatterND" not in optimised_op_types(tuned)


def test_a_name_reads_back_as_itself():
    for target in TARGETS.values():
        assert all(parse_recipe(recipe.name) is recipe for recipe in recipes_for(target))
