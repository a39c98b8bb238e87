"""The OpenVINO target, judged in OpenVINO with its default settings."""

import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.backends.diagnosis import diagnose
from narrowcast.backends.openvino import OpenVino
from narrowcast.targets import TARGETS
from tests.engine import checks, hard_graphs, models
from tests.engine.nets import F32, WIDTH, build_case

INT8 = {"target": "openvino", "objective": "coverage", "precisions": "int8", "tolerance": 0.05}


def kernels(path):
    """Each kernel's type and precision."""
    graph = checks.InOpenVino(path).compiled.get_runtime_model()
    facts = (node.get_rt_info() for node in graph.get_ordered_ops())
    return [(f["layerType"].astype(str), f["runtimePrecision"].astype(str)) for f in facts]


@pytest.mark.parametrize("case", [models.three_layers, models.residual_convnet])
def test_plain_pairs_run_as_integer_kernels(case, tmp_path):
    model, data = build_case(case, tmp_path, samples=96)
    report, tuned = checks.tune(model, data, **INT8)
    checks.assert_valid_with_same_interface(model, tuned)
    assert (report.passed, report.coverage) == (True, pytest.approx(1, abs=0.01))
    assert not any("against the plan" in warning for warning in report.warnings)
    assert not any(node.domain for node in onnx.load(tuned).graph.node)
    heavy = [own for kind, own in kernels(tuned) if kind.startswith(("FullyConn", "Convolution"))]
    assert heavy.count("u8") >= 3
    real = checks.distance(model, tuned, data, in_openvino=True)
    assert 0.8 * real < report.metrics[0].loss < 2 * real  # it is the worse of fp32 and bf16
    assert report.latency.tuned_ms > 0 and "openvino" in report.environment.versions
    assert "ONNX Runtime" not in report.summary
    checked = narrowcast.check(model, tuned, data, target="openvino", tolerance=0.05)
    assert checked.metrics[0].loss == pytest.approx(report.metrics[0].loss, rel=0.2)


@pytest.mark.parametrize(
    "recipe",
    [
        *(f"int8-fixed+smooth+{repair}" for repair in ("split", "rotated", "outliers")),
        *(
            "int8-dynamic+smooth+rows",
            "int8-fixed+smooth+split+conv",
            "int4-blocks32+smooth",
            "int8-blocks128",
        ),
    ],
)
@pytest.mark.slow
def test_each_repair_and_format_holds(recipe, tmp_path):
    model, data = build_case(models.outlier_channels, tmp_path, samples=64)
    plan = {"target": "openvino", "recipes": {"MatMul0": recipe}}
    report, tuned = checks.tune(model, data, target="openvino", tolerance=0.2, exact_plan=plan)
    assert report.plan.recipes == plan["recipes"]
    assert not any("against the plan" in warning for warning in report.warnings)
    assert (
        0
        < checks.distance(model, tuned, data, in_openvino=True)
        < (0.15 if "int4" in recipe else 0.05)
    )


@pytest.mark.parametrize(
    "case",
    [hard_graphs.if_outer_capture, hard_graphs.opset7_convnet, models.tied_language_model],
)
@pytest.mark.slow
def test_an_unusual_graph_shrinks(case, tmp_path):
    model, data = build_case(case, tmp_path)
    _, tuned = checks.tune(model, data, target="openvino", objective="size", tolerance=0.1)
    checks.assert_valid_with_same_interface(model, tuned)
    assert checks.distance(model, tuned, data, in_openvino=True) < 0.12
    assert checks.size(tuned) < 0.5 * checks.size(model)


def test_attention_of_an_old_opset_keeps_its_softmax_whole(tmp_path):
    def attention(n):
        n.opsets[""], x = 11, n.rows()
        shape = n.op(
            "Concat",
            n.op("Slice", n.op("Shape", x), n.ints([0]), n.ints([1])),
            n.ints([2, 8, 8]),
            axis=0,
        )
        chances = n.op("Softmax", n.op("Reshape", n.dense(x), shape), axis=3)
        n.output(n.op("Reshape", chances, n.ints([-1, WIDTH]), out="y"))

    report, tuned = checks.tune(*build_case(attention, tmp_path), **INT8)
    assert report.accepted and "Flatten" not in checks.op_types(tuned)


def test_a_model_that_counts_its_samples_keeps_its_biases(tmp_path):
    def numbered_rows(n):
        x = n.image()
        h = n.op("Conv", x, n.weight(32, 16, 3, 3, fan_in=144), n.const(n.normal(32, scale=3)))
        h = n.op("GlobalAveragePool", n.conv(n.op("Relu", h), 32, 32))
        count = n.op("Gather", n.op("Shape", x), n.ints(0))
        rows = n.op("Range", n.ints(0), count, n.ints(1))
        n.output(n.op("Gather", n.op("Flatten", h), rows, out="y"), ["batch", 32])

    model, data = build_case(numbered_rows, tmp_path, samples=48)
    plan = {"target": "openvino", "recipes": dict.fromkeys(["Conv0", "Conv2"], "int8-static")}
    _, tuned = checks.tune(model, data, target="openvino", tolerance=0.5, exact_plan=plan)
    assert 0 < checks.distance(model, tuned, data, in_openvino=True) < 0.03


def test_a_stored_weight_is_widened_as_the_model_loads(tmp_path):
    def shortcut(n):
        h = n.op("Relu", n.conv(n.image(), 16, 64))
        n.output(n.op("Add", n.conv(h, 64, 64, 1), n.conv(h, 64, 64), out="y"), ["batch", 64, 8, 8])

    model, data = build_case(shortcut, tmp_path)
    recipes = {"Conv0": "int8-static", "Conv2": "int8-weights", "Conv3": "int8-static"}
    plan = {"target": "openvino", "recipes": recipes}
    _, tuned = checks.tune(model, data, target="openvino", tolerance=0.5, exact_plan=plan)
    assert kernels(tuned).count(("Convolution", "u8")) == 2


def test_the_verdict_holds_with_and_without_bf16(tmp_path):
    def small_change_on_a_level(n):
        x = n.input("x", F32, ["batch", WIDTH], lambda i: 300 + n.normal(1, WIDTH))
        weight = n.normal(WIDTH, WIDTH)
        n.output(n.op("MatMul", x, n.const(weight - weight.mean(0)), out="y"))

    model, data = build_case(small_change_on_a_level, tmp_path)
    report = narrowcast.check(model, model, data, target="openvino")
    assert report.verdict == "rejected" and report.metrics[0].loss > 0.3
    assert any("the verdict also covers" in note for note in report.notes)
    summary = checks.tune(model, data, target="openvino", objective="size")[0].summary
    assert "every op in fp32 or bf16 OpenVINO loses" in summary


def test_simulated_bf16_rounds_as_the_type_does(tmp_path):
    def copy(n):
        n.output(n.op("MatMul", n.rows(), n.const(np.eye(WIDTH)), out="y"))

    model, data = build_case(copy, tmp_path, samples=1)
    (feed,) = checks.feeds(data)
    session = OpenVino(TARGETS["openvino"]).open_simulating_bf16(model)
    np.testing.assert_array_equal(session.run(feed)["y"], feed["x"].astype(ml_dtypes.bfloat16))


def test_simulated_bf16_leaves_an_integer_kernel_right(tmp_path):
    def two_layers(n):
        n.output(n.dense(n.hidden(n.rows()), out="y"))

    model, data = build_case(two_layers, tmp_path, samples=64)
    plan = {"target": "openvino", "recipes": {"MatMul0": "int8-dynamic+rows+conv"}}
    report, _ = checks.tune(model, data, target="openvino", tolerance=0.05, exact_plan=plan)
    assert report.metrics[0].loss < 0.03


def test_an_op_can_be_kept_float_but_not_in_fp32(tmp_path):
    case = build_case(models.three_layers, tmp_path)
    with pytest.raises(narrowcast.SpecError, match="allow bf16 too"):
        checks.tune(*case, rules=[{"name": "MatMul0", "precisions": ["fp32"]}], **INT8)
    rules = [{"name": "MatMul0", "precisions": ["fp32", "bf16"]}]
    assert set(checks.tune(*case, rules=rules, **INT8)[0].plan.recipes) == {"MatMul3", "MatMul6"}


def test_a_model_that_openvino_cannot_run_is_refused_before_the_search(tmp_path):
    stages, case = [], build_case(hard_graphs.zipmap_classifier, tmp_path)
    with pytest.raises(
        narrowcast.ModelError, match=r"OpenVINO cannot run the original.*probabilities"
    ):
        checks.tune(*case, target="openvino", on_progress=lambda at: stages.append(at.stage))
    assert "probe" not in stages


def test_a_missing_extra_gets_its_command(tmp_path, monkeypatch):
    assert next(each for each in diagnose() if each.target == "openvino").state == "ready"
    monkeypatch.setitem(
        TARGETS, "openvino", replace(TARGETS["openvino"], extra="absent", package="absent")
    )
    with pytest.raises(narrowcast.DeviceError, match=r'pip install "\.\[absent\]"'):
        checks.tune(*build_case(models.three_layers, tmp_path), target="openvino")
    assert next(each for each in diagnose() if each.target == "openvino").state == "missing"


def test_no_telemetry_is_loaded():
    code = """
import sys
from narrowcast.backends.openvino import OpenVino, OPENVINO
assert OpenVino(OPENVINO).variants
print(sorted(name for name in sys.modules if name in ("openvino", "openvino_telemetry")))"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "['openvino']"
