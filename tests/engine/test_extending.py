"""A new backend, format, target, goal or workload takes one definition and its registration."""

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import narrowcast
from narrowcast.backends import BACKENDS
from narrowcast.goals import GOALS
from narrowcast.recipes.registry import SCHEMES
from narrowcast.targets import TARGETS
from narrowcast.workloads import WORKLOADS
from narrowcast.workloads.base import Phase, Workload
from tests.engine import checks, models, toy_backend, toy_format
from tests.engine.nets import build_case

STEPS = 6


def documented_workload():
    page = Path(__file__).parents[2] / "docs" / "architecture.md"
    names = {"Workload": Workload, "Phase": Phase}
    exec(page.read_text().split("### A workload")[1].split("```")[1].removeprefix("python"), names)
    return names["Refiner"]


@pytest.fixture
def case(tmp_path):
    return build_case(models.three_layers, tmp_path)


def test_a_workload_that_feeds_its_outputs_back_is_measured_so(case, monkeypatch):
    def last_outputs(path):
        session, outputs = checks.session(path), [feed["x"] for feed in checks.feeds(case[1])]
        for _ in range(STEPS):
            outputs = [session.run(None, {"x": x})[0] for x in outputs]
        return np.array(outputs)

    monkeypatch.setattr("narrowcast.workloads.WORKLOADS", [documented_workload(), *WORKLOADS])
    report, tuned = checks.tune(*case, objective="size", tolerance=0.1)
    fp32 = last_outputs(case[0])
    loss = np.linalg.norm(last_outputs(tuned) - fp32) / np.linalg.norm(fp32)
    assert report.metrics[0].loss == pytest.approx(loss, rel=0.1)
    assert loss != pytest.approx(checks.distance(case[0], tuned, case[1]), rel=0.1)


@pytest.mark.parametrize(("limit", "accepted"), [(0.4, True), (0.1, False)])
def test_a_goals_limit_decides_whether_a_plan_is_accepted(case, limit, accepted, monkeypatch):
    monkeypatch.setitem(GOALS, "size", replace(GOALS["size"], max_size_ratio=limit))
    assert checks.tune(*case, objective="size")[0].accepted == accepted


def test_a_targets_data_decides_its_recipes(case, monkeypatch):
    monkeypatch.setitem(TARGETS, "cpu", replace(TARGETS["cpu"], recipes=("fp16-weights",)))
    assert set(checks.tune(*case, objective="size")[0].plan.recipes.values()) == {"fp16-weights"}


def test_a_backend_judges_its_targets_models(case, monkeypatch):
    monkeypatch.setitem(BACKENDS, "the evaluator", toy_backend.Evaluator)
    toy = {"runtime": "the evaluator", "recipes": ("int8-weights",)}
    monkeypatch.setitem(TARGETS, "cpu", replace(TARGETS["cpu"], **toy))
    report, tuned = checks.tune(*case, objective="size")
    assert report.passed and "an evaluator, latency not measured" in report.summary
    assert report.metrics[0].loss == pytest.approx(checks.distance(case[0], tuned, case[1]), 0.2)


def test_a_number_format_is_probed_and_chosen(case, monkeypatch):
    monkeypatch.setitem(SCHEMES, "pow2-weights", toy_format.PowersOfTwo)
    monkeypatch.setitem(TARGETS, "cpu", replace(TARGETS["cpu"], recipes=("{pow2,fp16}-weights",)))
    report, tuned = checks.tune(*case, objective="size", tolerance=0.28)
    assert set(report.plan.recipes.values()) == {"pow2-weights", "fp16-weights"}
    assert 0.1 < checks.distance(case[0], tuned, case[1]) < 0.28


def test_no_module_compares_the_name_of_a_target_or_a_goal():
    package = Path(narrowcast.__file__).parent
    files = [
        file
        for part in package.iterdir()
        if part.name != "targets"
        for file in (part, *part.rglob("*.py"))
    ]
    found = [
        f"{file.name}:{node.lineno}"
        for file in files
        if file.suffix == ".py"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Compare)
        and any(word in ast.unparse(node) for word in ("target", "objective", "device"))
        and any(getattr(part, "value", None) in [*TARGETS, *GOALS] for part in ast.walk(node))
    ]
    assert len(files) > 200
    assert found == []
