"""Limits on size and speed, the least loss within them, and the frontier's plans."""

import time

import numpy as np
import pytest

import narrowcast
from narrowcast.recipes.int8_products import Int8Product
from narrowcast.search.evaluator import Timing
from narrowcast.search.limits import Forecast
from narrowcast.search.solver import Cost
from narrowcast.spec.requests import parse_spec
from tests.engine import checks, models
from tests.engine.nets import I64, build_case

FAST = "int8-fixed", "int8-dynamic"


def table_and_products(n):
    ids = n.input("input_ids", I64, [1, 32], lambda i: n.rng.integers(0, 2048, (1, 32)))
    h = n.op("Gather", n.weight(2048, 512, fan_in=1), ids)
    n.output(n.dense(n.op("Relu", n.dense(h, 512, 512)), 512, 512, out="y"), [1, 32, 512])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return build_case(models.three_layers, tmp_path_factory.mktemp("case"), samples=128)


@pytest.fixture
def speed_by_plan(monkeypatch):
    """Each int8 product takes a fifth off the time, and nothing else changes it."""

    def seconds(self, op, choice):
        is_fast = choice is not None and isinstance(choice.recipe, Int8Product)
        return {"": 0.4e-3 if is_fast else 1e-3}

    def timing(self, choices):
        speedup = 1 / (1 - 0.2 * sum(isinstance(c.recipe, Int8Product) for c in choices))
        return Timing(3.0, speedup, 0.99 * speedup, 1.01 * speedup)

    monkeypatch.setattr("narrowcast.measure.latency.LatencyTable.seconds", seconds)
    monkeypatch.setattr("narrowcast.measure.trials.TrialRunner.timing", timing)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *[("30MB", 30e6), ("1.5 GiB", 1.5 * 2**30), ("30m", 30e6), (30_000_000, 30e6)],
        *[("0.25", 1000), (0.25, 1000), ("25%", 1000), (1, 4000)],
    ],
)
def test_a_size_is_bytes_or_a_share(given, expected):
    spec = parse_spec({"max_size": given})
    assert spec.most_bytes(4000) == expected
    assert parse_spec(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    "given", ["30", 0, -1, "1,5MB", "30 Mbit", "nan", "inf", "", True, "1e400"]
)
def test_an_unclear_size_is_refused(given):
    with pytest.raises(narrowcast.SpecError, match="such as 30MB"):
        parse_spec({"max_size": given})


def test_only_the_least_loss_can_do_without_a_tolerance():
    assert parse_spec({"objective": "accuracy", "max_size": 0.5}).tolerance is None
    with pytest.raises(narrowcast.SpecError, match="give max_size or min_speedup"):
        parse_spec({"objective": "accuracy"})
    with pytest.raises(narrowcast.SpecError, match="needs a tolerance"):
        parse_spec({"tolerance": None})


def test_the_least_loss_fills_the_size_that_it_is_given(case):
    limits = 0.9, 0.4, 0.22, 0.16
    reports = [
        checks.retune(*case, objective="accuracy", tolerance=None, max_size=each)[0]
        for each in limits
    ]
    losses = [report.metrics[0].loss for report in reports]
    assert losses == sorted(set(losses))
    assert losses[-1] > 0.02
    for report, limit in zip(reports, limits, strict=True):
        assert (report.passed, report.verdict) == (True, "confirmed")
        assert 0.75 * limit < report.size.ratio <= limit
        assert report.metrics[0].tolerance == pytest.approx(report.metrics[0].loss_upper, rel=0.1)


def test_a_model_that_meets_its_limit_already_loses_nothing(case):
    report, _ = checks.retune(*case, objective="accuracy", max_size="1GB")
    assert (report.passed, report.plan.recipes) == (True, {})


@pytest.mark.parametrize("objective", ["accuracy", "size", "coverage"])
def test_a_tolerance_that_binds_gives_the_nearest_model_and_what_would_reach(objective, case):
    report, _ = checks.retune(*case, objective=objective, max_size=0.17)
    (limit,) = report.limits
    assert (report.accepted, report.passed, limit.bound_by) == (True, False, "tolerance")
    assert limit.limit < limit.measured == report.size.tuned_bytes < 0.3 * report.size.fp32_bytes
    assert f"{limit.measured / limit.limit - 1:.0%} over max_size" in report.summary
    needed = float(limit.message.rpartition("about ")[2].rstrip("."))
    assert checks.retune(*case, objective=objective, max_size=0.17, tolerance=1.5 * needed)[
        0
    ].passed


def test_what_a_far_limit_would_need_is_measured(case):
    options = {"objective": "size", "max_size": 0.3}
    (limit,) = checks.retune(*case, **options, tolerance=1e-5)[0].limits
    needed = float(limit.message.rpartition("about ")[2].rstrip("."))
    assert checks.retune(*case, **options, tolerance=1.2 * needed)[0].passed
    assert not checks.retune(*case, **options, tolerance=0.5 * needed)[0].passed


def test_a_busy_machine_does_not_flatter_the_frontier():
    fp32, half = (Cost(np.zeros(1), seconds) for seconds in (1e-3, 0.5e-3))
    busy = Timing(fp32_ms=20, speedup=2, least_speedup=1.9, most_speedup=2.1)
    forecast = Forecast.of_fp32(fp32, 1).after(half, 1, busy)
    assert forecast.footprint(fp32).speedup == pytest.approx(1)


@pytest.mark.usefixtures("speed_by_plan")
def test_the_fastest_model_under_a_quarter_packs_the_weights_of_its_fast_products(case):
    report, _ = checks.retune(*case, tolerance=0.5, max_size=0.22)
    assert report.passed
    assert all(name.startswith(FAST) for name in report.plan.recipes.values())


def test_an_emulated_job_never_meets_a_speed(case):
    report, _ = checks.retune(*case, objective="size", target="cuda", emulate=True, min_speedup=1.1)
    assert (report.accepted, report.passed, report.limits[0].measured) == (True, False, None)


def test_a_size_that_no_recipe_reaches_is_named(case):
    (limit,) = checks.retune(*case, objective="size", max_size=0.01)[0].limits
    assert limit.bound_by == "recipes"
    assert f"is {limit.measured / limit.limit:.1f} times max_size" in limit.message


@pytest.mark.usefixtures("speed_by_plan")
@pytest.mark.parametrize("objective", ["size", "accuracy"])
def test_the_search_gives_up_no_more_than_the_speed_needs(objective, case):
    report, _ = checks.retune(*case, objective=objective, tolerance=0.5, min_speedup=1.5)
    assert report.passed
    assert sum(name.startswith(FAST) for name in report.plan.recipes.values()) == 2


@pytest.mark.usefixtures("speed_by_plan")
def test_two_limits_that_exclude_each_other_are_named(case):
    report, _ = checks.retune(*case, tolerance=0.5, max_size=0.14, min_speedup=2)
    assert [(each.met, each.bound_by) for each in report.limits] == [
        (True, None),
        (False, "max_size"),
    ]


@pytest.mark.usefixtures("speed_by_plan")
def test_the_fastest_model_saves_the_bytes_that_cost_no_time(tmp_path):
    report, _ = checks.tune(*build_case(table_and_products, tmp_path), metric="cosine")
    assert report.coverage == pytest.approx(1)
    assert report.size.ratio < 0.27


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "size", "metrics": [{"name": "cosine", "tolerance": 0.0005}]},
        {"objective": "accuracy", "tolerance": None, "max_size": 0.25},
    ],
)
def test_a_point_of_the_frontier_is_a_model(options, case):
    report, tuned = checks.retune(*case, **options)
    chosen = tuned.read_bytes()
    assert len({point.size_ratio for point in report.frontier}) > 3
    safest, *others, boldest = report.frontier
    for point in [safest, *(each for each in others if each.chosen), boldest]:
        picked, tuned = checks.retune(*case, **options, exact_plan=point.plan)
        assert (picked.accepted, picked.plan) == (True, point.plan)
        assert picked.size.ratio == pytest.approx(point.size_ratio, abs=0.005)
        is_over = any(each.loss > each.tolerance for each in picked.metrics)
        missed = [limit.name for limit in picked.limits if not limit.met]
        assert is_over == (picked.verdict == "rejected") == ("tolerance" in missed)
        assert (tuned.read_bytes() == chosen) == point.chosen
    assert picked.metrics[0].tolerance == (picked.spec.tolerance or picked.metrics[0].tolerance)
    is_within = picked.metrics[0].loss <= (picked.spec.tolerance or 1)
    assert picked.passed == is_within == (options["objective"] == "accuracy")


def test_a_pin_changes_only_its_op_in_an_exact_plan(case):
    plan = checks.retune(*case, objective="size", tolerance=0.3)[0].plan
    rules = [{"name": "MatMul0", "precisions": ["fp16"]}]
    report, _ = checks.retune(*case, objective="size", exact_plan=plan, rules=rules)
    assert report.plan.recipes == plan.recipes | {"MatMul0": "fp16-weights"} != plan.recipes


@pytest.mark.parametrize(
    ("recipes", "options", "message"),
    [
        ({"nobody": "int8"}, {}, "no such op"),
        ({"MatMul0": "int4"}, {"precisions": "int8"}, "does not allow"),
        ({}, {"full_range_int8": True}, "made with full_range_int8 False"),
    ],
)
def test_an_exact_plan_that_does_not_fit_is_refused(recipes, options, message, case):
    with pytest.raises(narrowcast.SpecError, match=message):
        checks.retune(*case, exact_plan={"target": "cpu", "recipes": recipes}, **options)


@pytest.mark.parametrize(("noise", "spells"), [(0.001, 1), (1.0, 6)])
def test_timing_goes_on_while_its_interval_is_wide(noise, spells, case, monkeypatch):
    def interleave(contenders, seconds):
        taken.append(seconds)
        return np.array([2e-3, 1e-3]) * rng.lognormal(0, noise, (9, 2))

    rng, taken = np.random.default_rng(0), []
    monkeypatch.setattr("narrowcast.measure.benchmark.interleave", interleave)
    monkeypatch.setattr(time, "thread_time", time.monotonic)  # as on an idle machine
    report, _ = checks.retune(*case, objective="size")
    latency = report.latency
    assert len(taken) == spells
    assert latency.speedup_lower < 2 < latency.speedup_upper
    assert any("stayed noisy" in warning for warning in report.warnings) == (spells > 1)


def test_timing_on_a_busy_machine_is_flagged(case, monkeypatch):
    def bind_and_wait(self, feed):
        return lambda: time.sleep(0.001)

    monkeypatch.setattr("narrowcast.backends.ort_sessions.OrtSession.bind", bind_and_wait)
    monkeypatch.setattr("narrowcast.measure.latency.LatencyTable.seconds", lambda *_: {"": 1e-3})
    report, _ = checks.retune(*case, objective="size")
    assert any("Other work had the processor" in warning for warning in report.warnings)
