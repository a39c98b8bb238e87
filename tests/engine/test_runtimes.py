"""A model states the oldest ONNX Runtime that runs it, and a job keeps within the one asked for."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.graph.requires import required_runtime
from narrowcast.pipeline.convert import convert
from narrowcast.pipeline.job import Job
from narrowcast.recipes.registry import recipes_for
from narrowcast.spec import Plan
from narrowcast.spec.requests import parse_spec
from narrowcast.targets import TARGETS
from narrowcast.targets.releases import OLDEST
from tests.engine import checks, hard_graphs, llamas, models, releases, test_fusion
from tests.engine.applying import open_bench
from tests.engine.nets import build_case

AS_BYTES = "b = Cast<to=2>(x)"


@pytest.fixture
def oldest():
    if not (folder := releases.folder_of(OLDEST)).exists():
        reason = f"run `scripts/install-runtime {OLDEST}`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder


def converted(model, data, plan):
    work = Path(tempfile.mkdtemp(dir=model.parent))
    job = Job(model=model, data=data, spec=narrowcast.Spec(metric="relative_l2"), work_dir=work)
    return convert(job, plan).root / model.name


@pytest.mark.slow
def test_every_recipe_that_is_offered_for_the_oldest_release_runs_in_it(oldest, tmp_path):
    cases = list(releases.recipe_cases(tmp_path, runtime_version=OLDEST))
    missing = {recipe.name for recipe in recipes_for(TARGETS["cpu"])} - {c.name for c in cases}
    assert missing == {"int8-blocks128"}
    assert {case.stated for case in cases} == {OLDEST}
    outcomes = zip(cases, releases.run_cases(oldest, cases), strict=True)
    assert [case.name for case, outputs in outcomes if not case.is_right(outputs)] == []


@pytest.mark.parametrize("recipe", ["int4-blocks128", "int5-blocks64"])
def test_standard_ops_decode_what_the_kernels_do(recipe, oldest, tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path)
    cases = []
    for version in (None, OLDEST):
        with open_bench(model, data, runtime_version=version) as bench:
            tuned = bench.write(plan := bench.uniform(recipe))
            assert bench.departures(plan) == {}
        cases.append(releases.Case.of(recipe, model, tuned, list(checks.feeds(data)), tmp_path))
    kernels, plain = (case.folder / "model.onnx" for case in cases)
    checks.assert_valid_with_same_interface(model, plain)
    assert checks.distance(kernels, plain, data) < 0.02
    at_run_time = [node.op_type for node in checks.optimized(plain)]
    assert at_run_time.count("Cast") == 1  # only the rows that are looked up are decoded
    assert checks.size(plain) < checks.size(kernels) + 5000
    assert [case.stated for case in cases] == ["1.23", OLDEST]
    assert [bool(outputs.size) for outputs in releases.run_cases(oldest, cases)] == [False, True]


def test_an_int4_table_has_explicit_zero_points(tmp_path):
    with open_bench(*build_case(models.tied_language_model, tmp_path)) as bench:
        tuned = bench.write(bench.uniform("int4-blocks32")[:1])
    (lookup,) = (node for node in checks.optimized(tuned) if node.op_type.startswith("Gather"))
    stored = {t.name: t for t in onnx.load(tuned.with_name("optimized.onnx")).graph.initializer}
    zeros = onnx.numpy_helper.to_array(stored[lookup.input[3]])
    np.testing.assert_array_equal(zeros, np.full((512, 2), 0x88))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["int4-blocks128", "int4-blocks32", "int8-blocks128"])
def test_webgpu_reads_the_zero_points_of_any_number_of_blocks(recipe, tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path)
    with open_bench(model, data, target="webgpu") as bench:
        tuned = bench.write(bench.uniform(recipe)[:1])
    assert "GatherBlockQuantized" in checks.op_types(tuned)
    assert checks.distance(tuned, tuned, data, on_webgpu=True) < 1e-4
    assert checks.distance(model, tuned, data) < 0.15


@pytest.mark.parametrize(("asked", "needed"), [(None, "1.22"), ("1.21", OLDEST)])
def test_a_float_convolution_is_hidden_from_the_release_that_rounds_it(asked, needed, tmp_path):
    case = build_case(models.residual_convnet, tmp_path)
    with open_bench(*case, runtime_version=asked) as bench:
        tuned = bench.write([c for c in bench.uniform("int8-static") if c.op.name != "Conv5"])
    assert required_runtime(tuned, target=TARGETS["cpu"]).onnxruntime == needed
    assert checks.integer_kernels(tuned)["Conv"] == 2


def test_the_report_and_the_model_say_what_is_needed_and_the_plan_keeps_to_it(tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path)
    proto = onnx.load(model)
    onnx.helper.set_model_props(proto, {"owner": "search team"})
    onnx.save(proto, model)
    options = {"objective": "size", "precisions": "int4", "tolerance": 0.5, "max_trials": 1}
    for asked, needed in [(None, "1.23"), ("1.20.1", OLDEST)]:
        report, tuned = checks.tune(model, data, runtime_version=asked, **options)
        assert report.requires == required_runtime(tuned, target=TARGETS["cpu"])
        assert report.requires.onnxruntime == needed
        assert f"ONNX Runtime {needed} or later" in report.summary
        assert [(entry.key, entry.value) for entry in onnx.load(tuned).metadata_props] == [
            ("owner", "search team"),
            ("narrowcast.requires", f"onnxruntime>={needed}"),
            ("narrowcast.verdict", report.verdict),
            ("narrowcast.tolerance", "relative_l2 0.5"),
        ]
    assert checks.without_verdict(converted(model, data, report.plan)) == checks.without_verdict(
        tuned
    )


def test_a_plan_that_is_too_new_for_its_own_release_is_refused(tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    plan = Plan(target="cpu", recipes={"MatMul0": "int8-blocks128"}, runtime_version="1.20")
    with pytest.raises(narrowcast.SpecError, match="for MatMulNBits with bits=8, but runtime_ver"):
        converted(model, data, plan)
    plan = Plan(target="cuda", recipes={"MatMul0": "bf16"}, runtime_version="1.20")
    with pytest.raises(narrowcast.SpecError, match="for bf16 tensors, but runtime_version is"):
        converted(model, data, plan)


def test_fusions_that_are_too_new_are_left_out(oldest, tmp_path):
    folder = llamas.exported_folder(tmp_path / "model", llamas.Style())
    report, tuned = test_fusion.tune(folder, runtime_version=OLDEST, precisions="fp16")
    assert "folded shape arithmetic" in report.rewrites
    assert any('"fused attention" was left out, since it needs ONNX' in n for n in report.notes)
    feeds = [llamas.feed(checks.session(tuned), *step) for step in test_fusion.STEPS]
    case = releases.Case.of("decoder", folder / "model.onnx", tuned, feeds, tmp_path)
    assert case.is_right(*releases.run_cases(oldest, [case]))


def test_a_target_offers_no_type_that_its_release_lacks(tmp_path):
    options = {"target": "tensorrt", "emulate": True, "objective": "coverage", "precisions": "bf16"}
    case = build_case(models.three_layers, tmp_path)
    report, _ = checks.tune(*case, runtime_version="1.22", **options)
    assert not report.accepted
    assert "needs ONNX Runtime 1.23 for bf16" in report.ops[0].reason
    assert report.requires.onnxruntime == OLDEST


@pytest.mark.parametrize(
    ("header", "graph", "needed", "reason"),
    [
        ('9, opset_import: ["": 20]', "y = Relu(x)", OLDEST, None),
        ('10, opset_import: ["": 17]', "y = Relu(x)", "1.18", "IR version 10"),
        ('9, opset_import: ["": 21]', "y = Relu(x)", "1.18", "opset 21"),
        ('9, opset_import: ["": 17]', f"{AS_BYTES} s = Add(b, b) y = Cast<to=1>(s)", "1.21", "Add"),
        ('9, opset_import: ["": 90]', "y = Relu(x)", "1.33", "opset 2"),
    ],
)
def test_what_any_file_needs_is_read_from_it(header, graph, needed, reason, oldest, tmp_path):
    text = f"<ir_version: {header}> g (float[2] x) => (float[2] y) {{ {graph} }}"
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    requires = required_runtime(path, target=TARGETS["cpu"])
    assert requires.onnxruntime == needed
    assert reason in "".join(requires.reasons) if reason else not requires.reasons
    (tmp_path / "feeds.json").write_text('[{"x": ["float32", [1, 2], [2]]}]')
    (outputs,) = releases.run_cases(oldest, [releases.Case("", tmp_path, needed, None, 0)])
    assert bool(outputs.size) == (needed == OLDEST)


@pytest.mark.parametrize("build", hard_graphs.CASES)
def test_any_kind_of_graph_can_be_read(build, tmp_path):
    model, _ = build_case(build, tmp_path, samples=0)
    assert required_runtime(model, target=TARGETS["cpu"]).onnxruntime == OLDEST


def test_an_original_that_is_too_new_is_refused(tmp_path):
    def newer(n):
        models.three_layers(n)
        n.ir_version = 10

    with pytest.raises(narrowcast.SpecError, match=r"too new.* 1.18 for IR version 10.*ask for"):
        checks.tune(*build_case(newer, tmp_path), runtime_version=OLDEST)


def test_a_release_is_read_as_users_write_it():
    given = {"1.17": "1.17", "1.22.1": "1.22", 1.2: "1.20", 1.17: "1.17", "2.0": "2.0", None: None}
    assert {v: parse_spec({"runtime_version": v}).runtime_version for v in given} == given
    for wrong in ("1.16", "1.2", "latest", "17", "", True, 1.1):
        with pytest.raises(narrowcast.SpecError, match=r"from 1\.17 on"):
            parse_spec({"runtime_version": wrong})
