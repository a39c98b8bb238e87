"""An earlier plan is checked first, and searched from only if it fails."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import narrowcast
from narrowcast.pipeline.convert import convert
from narrowcast.pipeline.job import Job
from narrowcast.spec import Plan
from tests.engine import checks, models
from tests.engine.nets import build_case

OPTIONS = {"objective": "size", "tolerance": 0.03}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    model, data = build_case(models.three_layers, tmp_path_factory.mktemp("first"), samples=128)
    report, tuned = checks.retune(model, data, **OPTIONS)
    return model, data, report, tuned.read_bytes()


def retrained(source, path, change):
    model = onnx.load(source)
    weights = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2]
    for number, tensor in enumerate(weights):
        values = change(number, numpy_helper.to_array(tensor).copy())
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    onnx.save(model, path)
    return path


def test_a_plan_that_holds_gives_the_same_model_without_a_search(first):
    model, data, earlier, content = first
    fractions = []
    report, tuned = checks.tune(
        model, data, from_plan=earlier.plan, on_progress=fractions.append, **OPTIONS
    )
    assert tuned.read_bytes() == content and report.plan == earlier.plan
    assert (report.from_plan.held, report.from_plan.changes, report.trials) == (True, [], [])
    assert "probe" not in report.stage_seconds and fractions[-1].fraction == 1
    assert report.metrics[0].loss == earlier.metrics[0].loss
    assert report.coverage == earlier.coverage
    for op, before in zip(report.ops, earlier.ops, strict=True):
        assert (op.recipe, op.bytes_saved) == (before.recipe, before.bytes_saved)


def test_a_timeout_ends_the_check_of_a_plan(first):
    model, data, earlier, _ = first
    report, tuned = checks.tune(model, data, from_plan=earlier.plan, timeout=1e-6, **OPTIONS)
    assert "the timeout ended its check" in report.from_plan.message
    assert tuned.read_bytes() == model.read_bytes()


def test_a_plan_that_fails_is_searched_from(first, tmp_path):
    source, data, earlier, _ = first

    def with_outliers(number, weight):
        weight[:: 16 if number == 1 else 10**6] *= 12 if number == 1 else 1
        return weight

    model = retrained(source, tmp_path / "model.onnx", with_outliers)
    report, tuned = checks.tune(model, data, from_plan=earlier.plan, **OPTIONS)
    assert report.accepted and not report.from_plan.held and not report.trials[0].passed
    assert checks.distance(model, tuned, data) < 0.03
    before, after = earlier.plan.recipes, report.plan.recipes
    differing = {name for name in {*before, *after} if before.get(name) != after.get(name)}
    assert {change.op for change in report.from_plan.changes} == differing != set()
    assert "did not hold (its relative_l2 loss is" in report.summary
    assert report.holdout.candidates >= 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rules": [{"name": "MatMul6", "precisions": ["fp32"]}]}, 'options at "MatMul6"'),
        ({"max_size": 0.15, "tolerance": 0.3}, "misses a limit"),
    ],
)
def test_the_job_s_own_demands_win_over_the_plan(first, options, cause):
    model, data, earlier, _ = first
    report, _ = checks.retune(model, data, from_plan=earlier.plan, **OPTIONS | options)
    assert report.accepted and cause in report.from_plan.message and report.from_plan.changes


def test_a_plan_of_another_structure_is_searched_from(first):
    model, data, earlier, _ = first
    plan = earlier.plan.model_copy(update={"recipes": earlier.plan.recipes | {"gone": "int8"}})
    report, _ = checks.retune(model, data, from_plan=plan, **OPTIONS)
    assert report.accepted and '"gone"' in report.from_plan.message
    assert [change.op for change in report.from_plan.changes] == ["gone"]


def test_a_sample_that_the_model_cannot_run_is_named_on_either_side_of_the_split(tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path, samples=4)
    plan = {"target": "cpu", "recipes": {"MatMul2": "int8-dynamic"}}
    for path in sorted(data.iterdir()):
        sound = path.read_bytes()
        np.savez(path, input_ids=np.full((1, 16), -600))
        with pytest.raises(narrowcast.DataError, match=path.name):
            narrowcast.tune(model, data, from_plan=plan, metric="cosine", objective="size")
        job = Job(model=model, data=data, spec=narrowcast.Spec(), work_dir=tmp_path / path.stem)
        job.work_dir.mkdir()
        with pytest.raises(narrowcast.DataError, match="the original model fails"):
            convert(job, Plan(**plan))
        path.write_bytes(sound)


def test_without_a_tolerance_a_plan_holds_with_a_warning(first):
    model, data, earlier, _ = first
    options = {"objective": "accuracy", "max_size": 0.5, "tolerance": None}
    report, _ = checks.retune(model, data, from_plan=earlier.plan, **options)
    assert report.from_plan.held and "at any loss" in " ".join(report.warnings)


def test_held_out_samples_are_counted_by_data_and_seed(first, tmp_path):
    source, data, earlier, _ = first

    def jobs(night, **options):
        scale = np.float32(1 + night / 100)
        model = retrained(source, tmp_path / "model.onnx", lambda _, weight: weight * scale)
        options |= {"from_plan": earlier.plan, "home": tmp_path, "metric": "cosine"}
        return narrowcast.tune(model, data, **OPTIONS | options).report.holdout.jobs

    assert [jobs(1), jobs(2), jobs(3, seed=1), jobs(4)] == [1, 2, 1, 3]


def test_what_a_plan_was_made_for_holds_unless_it_is_given():
    plan = {"target": "webgpu", "recipes": {}, "runtime_version": "1.24"}
    spec = narrowcast.Spec(from_plan=plan)
    assert (spec.target, spec.runtime_version) == ("webgpu", "1.24")
    assert narrowcast.Spec(from_plan=plan, runtime_version="1.30").runtime_version == "1.30"
