"""`narrowcast convert`, `doctor` and `op-classes`."""

import json
from pathlib import Path

import onnx
import pytest

from narrowcast.graph.passes import RESIDUAL
from tests.engine import checks, models
from tests.engine.nets import build_case


@pytest.fixture
def run(tmp_path, command):
    build_case(models.three_layers, tmp_path)
    return command


def write_plan(target="cpu", **recipes):
    Path("plan.json").write_text(json.dumps({"target": target, "recipes": recipes}))


def test_a_report_gives_the_same_model_again(run):
    run("tune model.onnx --data data --objective size --seed 3 -o a.onnx --report report.json")
    run("convert model.onnx --data data --plan report.json -o b.onnx --home other")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    build_case(models.three_layers, Path("retrained"), seed=1)
    run("convert retrained/model.onnx --data data --plan report.json -o c.onnx")
    assert Path("c.onnx").read_bytes().endswith(b"unverified")


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("given", ["plan.json", "older-report.json"])
def test_a_rewrite_that_a_timing_decided_is_kept(run, separate, given, tmp_path):
    """One of the two cases goes against what a timing says on this machine."""

    def residual(n):
        h = n.op("Add", n.dense(n.rows()), "x")
        n.output(n.op("LayerNormalization", h, n.const([1] * 128), out="y"))

    build_case(residual, tmp_path / "own")
    rewrites = [RESIDUAL] if separate else []
    plan = {"target": "cpu", "recipes": {"MatMul0": "int8-weights"}, "rewrites": rewrites}
    Path("spec.json").write_text(json.dumps({"exact_plan": plan, "objective": "size"}))
    inputs = "own/model.onnx --data own/data"
    run(f"tune {inputs} --spec spec.json -o a.onnx --plan plan.json --report report.json")
    report = json.loads(Path("report.json").read_text())
    del report["plan"]["rewrites"]
    Path("older-report.json").write_text(json.dumps(report))
    run(f"convert {inputs} --plan {given} -o b.onnx")
    assert ("Sum" in checks.op_types(Path("b.onnx"))) == separate
    assert checks.without_verdict("a.onnx") == checks.without_verdict("b.onnx")


def test_the_recipes_that_a_plan_leaves_out_do_not_change_its_rounding(run, tmp_path):
    def large_images(n):
        n.output(
            n.conv(n.op("Relu", n.conv(n.image(size=48))), 128, 16, out="y"), ["batch", 16, 48, 48]
        )

    model, data = build_case(large_images, tmp_path / "own", samples=8)
    options = "--objective size --metric relative_l2 --tolerance 0.013 --accept likely"
    run(f"tune {model} --data {data} {options} -o a.onnx --plan plan.json")
    assert "int8-static" not in Path("plan.json").read_text()
    assert "int8-weights" in Path("plan.json").read_text()
    run(f"convert {model} --data {data} --plan plan.json -o b.onnx")
    assert checks.without_verdict("a.onnx") == checks.without_verdict("b.onnx")


def test_an_unknown_rewrite_is_named(run):
    Path("plan.json").write_text('{"target": "cpu", "recipes": {}, "rewrites": ["fused gelu"]}')
    assert '"fused GELU"' in run("convert model.onnx --plan plan.json", code=2)


def test_an_edited_plan_applies_to_a_retrained_model(run, tmp_path):
    run("tune model.onnx --data data --target cuda --emulate --precisions fp16 --plan plan.json")
    plan = json.loads(Path("plan.json").read_text())
    write_plan("cuda", **plan["recipes"] | {"MatMul3": "fp32"})
    retrained, data = build_case(models.three_layers, tmp_path / "retrained", seed=1)
    answer = json.loads(run("convert retrained/model.onnx --plan plan.json -o new.onnx --json"))
    assert answer["lowered_ops"] == len(plan["recipes"]) - 1
    assert checks.half_share(Path("new.onnx")) == pytest.approx(2 / 3)
    assert checks.distance(retrained, Path("new.onnx"), data, true_halves=True) < 0.002


def test_a_precision_stands_for_its_first_recipe(run):
    Path("plan.yaml").write_text("target: cpu\nrecipes:\n  MatMul0: int8\n")
    assert "distance from fp32" in run("convert model.onnx --data data --plan plan.yaml")
    nodes = {node.name: node.op_type for node in onnx.load("model.tuned.onnx").graph.node}
    assert (nodes["MatMul0"], nodes["MatMul3"]) == ("MatMulIntegerToFloat", "MatMul")


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ({"Matmul0": "int8"}, 'did you mean "MatMul0"'),
        ({"MatMul0": "int8-dynamc"}, 'did you mean "int8-dynamic"'),
        ({"MatMul0": "bf16"}, 'target "cpu" does not have'),
        ({"MatMul0": "int8-dynamic+smooth"}, "give --data"),
        ({"Relu2": "int4"}, "not for this Relu"),
        ({"MatMul0": 8}, "not a valid plan"),
    ],
)
def test_a_faulty_plan_is_explained(run, recipes, message):
    write_plan(**recipes)
    assert message in run("convert model.onnx --plan plan.json", code=2)
    assert not Path("model.tuned.onnx").exists()


def test_doctor_covers_every_target(run):
    states = {each["target"]: each["state"] for each in json.loads(run("doctor --json"))["targets"]}
    assert states.keys() == {"cpu", "openvino", "qnn", "cuda", "tensorrt", "webgpu"}
    assert states["cpu"] == "ready"
    assert "onnxruntime" in run("doctor")


def test_op_classes(run):
    classes = json.loads(run("op-classes --json"))
    assert "MatMul" in classes["low"]
    assert "Exp" in classes["fp32"]
    assert all(f"{name}: " in run("op-classes") for name in classes)
