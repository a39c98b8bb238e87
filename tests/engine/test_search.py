"""The search as a whole."""

import os

import numpy as np
import onnx
import pytest
from scipy import optimize

import narrowcast
from narrowcast.graph import save
from narrowcast.measure import clock, noise_probes
from narrowcast.measure.trials import TrialRunner
from narrowcast.recipes.int8_products import Int8Product
from narrowcast.search.evaluator import Timing
from narrowcast.validate.holdout import Evidence, HeldOutTest
from tests.engine import checks, hard_graphs, models
from tests.engine.nets import F32, WIDTH, build_case


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return build_case(models.three_layers, tmp_path_factory.mktemp("case"), samples=128)


def test_the_report_holds_the_evidence(case):
    events = []
    report, tuned = checks.tune(*case, objective="size", tolerance=0.1, on_progress=events.append)
    (result,) = report.metrics
    assert report.verdict == "confirmed"
    assert result.loss_lower < result.loss < result.loss_upper <= 0.1
    assert result.loss == pytest.approx(checks.distance(case[0], tuned, case[1]), rel=0.1)
    assert report.size.tuned_bytes == tuned.stat().st_size
    assert sum(op.error_share for op in report.ops) == pytest.approx(1)
    assert all(op.reason for op in report.ops)
    assert [point.measured for point in report.frontier if point.chosen] == [True]
    sizes = [point.size_ratio for point in report.frontier if not point.measured]
    assert len(sizes) > 2
    assert sizes == sorted(sizes, reverse=True)
    fractions = [event.fraction for event in events]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_a_job_with_the_default_goal_delivers_a_faster_model(tmp_path):
    model, data = build_case(models.wide_layers, tmp_path)
    report = narrowcast.tune(model, data, metric="cosine", threads=1).report
    assert report.accepted, report.summary
    assert report.coverage == pytest.approx(1)
    assert report.latency.fp32_ms > report.latency.tuned_ms > 0
    assert report.latency.tuned_ms in [trial.latency_ms for trial in report.trials]


@pytest.mark.parametrize("timing", [Timing(1, 1.01, 1.005, 1.02), Timing(1, 1.5, 0.9, 2)])
def test_a_gain_that_is_slight_or_could_be_noise_is_not_accepted(timing, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.measure.builder.benchmark", lambda *_: timing)
    report = narrowcast.tune(*build_case(models.wide_layers, tmp_path), metric="cosine").report
    assert not report.accepted
    assert "measurably faster" in report.summary


def test_a_tighter_tolerance_gives_a_safer_model(case):
    results = [checks.retune(*case, objective="size", tolerance=t)[0] for t in (0.2, 0.02, 0.002)]
    assert results[0].size.ratio < results[1].size.ratio < results[2].size.ratio < 0.75


def test_without_a_gain_the_original_comes_back(case):
    report, tuned = checks.retune(*case, objective="size", tolerance=0)
    assert (report.accepted, report.verdict, report.plan.recipes) == (False, None, {})
    assert tuned.read_bytes() == case[0].read_bytes()


@pytest.mark.parametrize("limit", [save.SINGLE_FILE_LIMIT, 1000])
def test_an_unchanged_model_with_external_data_has_its_own_graph(limit, tmp_path, monkeypatch):
    def foldable(n):
        n.external_data = True
        n.output(n.op("Mul", n.conv(n.image(), 16, 16), n.const(3), out="y"), ["batch", 16, 8, 8])

    monkeypatch.setitem(save.save_copy.__kwdefaults__, "limit", limit)
    model, data = build_case(foldable, tmp_path)
    result = narrowcast.tune(model, data, metric="relative_l2", objective="size", tolerance=0)
    files = result.save(tmp_path / "out" / "same.onnx")
    assert "unchanged" in result.report.summary
    assert len(files) == 1 + (limit == 1000)
    assert onnx.load(files[0]).graph.node == onnx.load(model).graph.node
    assert checks.distance(model, files[0], data) == 0


def test_held_out_samples_do_not_steer(case):
    feeds = list(checks.feeds(case[1]))
    report, tuned = checks.tune(case[0], feeds, objective="size", seed=5)
    first = onnx.load(tuned).graph.initializer
    held_out = np.random.default_rng(5).permutation(len(feeds))[: report.holdout.held_out_samples]
    assert {sample.index for sample in report.changed_samples} <= set(held_out)
    for index in held_out:
        feeds[index] = {"x": -feeds[index]["x"]}
    again, tuned = checks.tune(case[0], feeds, objective="size", seed=5)
    assert again.metrics[0].loss != report.metrics[0].loss
    assert again.trials[0].loss == report.trials[0].loss
    assert onnx.load(tuned).graph.initializer == first


def test_a_second_job_reuses_statistics_and_probes(case, tmp_path, monkeypatch):
    options = {"objective": "size", "home": tmp_path / "home"}
    first, _ = checks.tune(*case, **options)
    monkeypatch.delattr("narrowcast.measure.calibration.summarise")
    monkeypatch.delattr(noise_probes.ProbeModel, "drifts")
    second, _ = checks.tune(*case, tolerance=0.1, **options)
    assert (first.reused_cache, second.reused_cache) == (False, True)
    assert (first.holdout.jobs, second.holdout.jobs) == (1, 2)
    assert second.size.ratio < first.size.ratio


def test_a_plan_that_the_held_out_samples_reject_is_followed_by_a_safer_one(case, monkeypatch):
    judge = HeldOutTest.judge

    def reject_the_first(self, runner, **options):
        evidence = judge(self, runner, **options)
        return evidence if self.attempts > 1 else Evidence("rejected")

    monkeypatch.setattr(HeldOutTest, "judge", reject_the_first)
    report, _ = checks.retune(*case, objective="size", tolerance=0.15)
    assert report.accepted
    assert report.holdout.candidates == 2
    assert report.metrics[0].loss < 0.95 * max(t.loss for t in report.trials if t.passed)


def test_with_no_trials_left_a_rejected_plan_is_followed_by_one_that_passed_earlier(
    case, monkeypatch
):
    def reject_the_first(self, runner, judge=HeldOutTest.judge, **options):
        evidence = judge(self, runner, **options)
        return evidence if self.attempts > 1 else Evidence("rejected")

    monkeypatch.setattr(HeldOutTest, "judge", reject_the_first)
    monkeypatch.setattr("narrowcast.pipeline.stages.first_budgets", lambda *_: np.array([1e-3]))
    report, _ = checks.retune(*case, objective="size", tolerance=0.3, max_trials=2)
    assert [trial.passed for trial in report.trials] == [True, True]
    assert [point.trial for point in report.frontier if point.chosen] == [1]


def test_a_probe_that_breaks_the_model_does_not_stop_the_search(case, monkeypatch):
    def trial(self, number, choices, plain=TrialRunner.trial):
        whole.append(len(choices))
        measured = plain(self, number, choices)
        worse = measured.assessment._replace(risks=np.array([0.1]), drifts=np.array([0.01]))
        return measured._replace(assessment=worse) if number == 1 else measured

    def drifts(self, part, samples):
        return np.array([0.01 if len(part) == whole[0] else np.inf])

    whole = []
    monkeypatch.setattr(TrialRunner, "trial", trial)
    monkeypatch.setattr(TrialRunner, "drifts", drifts)
    report, _ = checks.retune(*case, objective="size")
    assert [trial.passed for trial in report.trials][:2] == [False, True]


def test_an_op_that_the_probes_misjudge_is_found(tmp_path, monkeypatch):
    def two_products(n):
        models.outlier_channels(n)
        n.outputs.clear()
        n.output(n.dense("y", out="z"))

    estimate = Int8Product.local_error

    def too_hopeful(self, op, context):
        return estimate(self, op, context) / (1000 if self.name == "int8-dynamic" else 1)

    monkeypatch.setattr(Int8Product, "local_error", too_hopeful)
    report, _ = checks.tune(
        *build_case(two_products, tmp_path), objective="coverage", tolerance=0.03
    )
    assert not report.trials[0].passed
    assert report.coverage == pytest.approx(1)
    assert "smooth" in report.plan.recipes["MatMul0"]
    assert len(report.trials) <= 3


def test_max_trials(case):
    report, _ = checks.retune(*case, objective="size", tolerance=0.1, max_trials=1)
    assert report.accepted
    assert len(report.trials) == 1


def test_trials_that_run_out_are_named_as_the_cause(case, monkeypatch):
    monkeypatch.setattr("narrowcast.pipeline.stages.first_budgets", lambda *_: np.array([1.0]))
    report, _ = checks.retune(*case, objective="size", max_trials=1)
    assert not report.accepted
    assert "the trials ran out" in report.summary and "--max-trials" in report.summary


def test_a_solver_that_runs_out_of_time_keeps_the_budget_and_prints_nothing(
    tmp_path, monkeypatch, capfd
):
    def hasty(objective, *, integrality, bounds, milp=optimize.milp, **others):
        """It gives up where many choices are open, and prints as HiGHS does."""
        os.write(1, b"HighsMipSolverData::transformNewIntegerFeasibleSolution")
        if (integrality * bounds.ub.clip(max=1)).sum() > 0.7 * integrality.sum() > 0:
            return optimize.OptimizeResult(x=None)
        return milp(objective, integrality=integrality, bounds=bounds, **others)

    monkeypatch.setattr(optimize, "milp", hasty)
    case = build_case(models.three_layers, tmp_path)
    for tolerance in (0.02, 0.05, 0.1):
        report, _ = checks.retune(*case, objective="size", tolerance=tolerance)
        assert report.size.ratio < 0.3
        assert report.trials[0].predicted_loss <= tolerance
    assert capfd.readouterr().out == ""


def test_a_timeout_keeps_the_best_plan_so_far(case, monkeypatch):
    def expire_after_a_trial(self):
        if trials:
            raise clock.OutOfTimeError

    trials = []
    monkeypatch.setattr(clock.Clock, "check", expire_after_a_trial)
    monkeypatch.setattr(clock.Clock, "lift_deadline", lambda self: trials.clear())
    trial = TrialRunner.trial

    def count_trials(*given):
        trials.append(trial(*given))
        return trials[-1]

    monkeypatch.setattr(TrialRunner, "trial", count_trials)
    monkeypatch.setattr("narrowcast.pipeline.stages.first_budgets", lambda *_: np.array([1e-3]))
    report, _ = checks.tune(*case, objective="size", tolerance=0.3, timeout=1000)
    assert report.accepted
    assert len(report.trials) == 1
    assert any("timeout" in warning for warning in report.warnings)


def test_a_timeout_ends_the_timing_of_ops(case, monkeypatch):
    def expire_at_the_timing(self):
        if events[-1].stage == "price":
            raise clock.OutOfTimeError

    events = []
    monkeypatch.setattr(clock.Clock, "check", expire_at_the_timing)
    report, _ = checks.tune(*case, timeout=1000, on_progress=events.append)
    assert "timeout" in report.summary and "probe" not in report.stage_seconds


def test_a_timeout_before_any_trial_gives_the_original(case):
    report, _ = checks.tune(*case, timeout=1e-6)
    assert not report.accepted
    assert "timeout" in report.summary


def test_confidence_accepts_only_what_is_confirmed(case):
    assert checks.retune(*case, objective="size", confidence=0.99)[0].verdict == "confirmed"
    report, _ = checks.retune(
        *case, objective="size", confidence=0.95, metric="agreement", tolerance=0.001
    )
    assert not report.accepted
    assert "even for a lossless plan" in report.summary


def test_without_data_the_verdict_is_unverified(case):
    report, tuned = checks.tune(case[0], None, objective="size")
    assert report.verdict == "unverified"
    assert not any("smooth" in name or "static" in name for name in report.plan.recipes.values())
    assert checks.distance(case[0], tuned, case[1]) < 0.03


def test_outputs_that_do_not_fit_on_disk_are_computed_again(case, monkeypatch):
    kept, _ = checks.tune(*case, objective="size", precisions="fp16")
    monkeypatch.setattr("narrowcast.measure.reference.MOST_KEPT_BYTES", 20_000)
    assert checks.tune(*case, objective="size", precisions="fp16")[0].metrics == kept.metrics


def test_a_result_too_large_for_one_file_has_its_data_beside_it(case, tmp_path, monkeypatch):
    monkeypatch.setitem(save.save_final.__kwdefaults__, "limit", 1000)
    result = narrowcast.tune(*case, objective="size")
    files = result.save(tmp_path / "out" / "small.onnx")
    assert len(files) == 2
    assert checks.distance(case[0], files[0], case[1]) < 0.3


def test_a_branch_that_no_sample_takes_stays_fp32(tmp_path):
    model, data = build_case(hard_graphs.if_outer_capture, tmp_path)
    feeds = [feed | {"flag": np.array(False)} for feed in checks.feeds(data)]
    report, _ = checks.tune(model, feeds, objective="size")
    ops = {op.name: op for op in report.ops}
    assert "no sample runs it" in ops["then_MatMul0"].reason
    assert ops["else_MatMul0"].precision == "int8"


def test_a_sample_that_the_model_rejects_is_named(tmp_path):
    model, data = build_case(models.tied_language_model, tmp_path)
    np.savez(data / "007.npz", input_ids=np.full((1, 16), 9999))
    with pytest.raises(narrowcast.DataError, match="007"):
        checks.tune(model, data, objective="size", tolerance=0.1)


@pytest.mark.parametrize("name", ['say "hi"', "back\\slash", "line\nbreak", "层/0", "<script>"])
def test_any_node_name_is_kept(name, tmp_path):
    def named(n):
        n.output(n.dense(n.input("x", F32, [1, WIDTH], lambda i: n.normal(1, WIDTH)), out="y"))
        n.nodes[0].name = name

    report, tuned = checks.tune(*build_case(named, tmp_path), objective="size")
    assert list(report.plan.recipes) == [name]
    assert name in [node.name for node in onnx.load(tuned).graph.node]


def test_the_public_interface():
    errors = {f"{kind}Error" for kind in ("Data", "Device", "Input", "Limit", "Model", "Server")}
    others = {"Client", "NarrowcastError", "Report", "Result", "Spec", "SpecError", "check", "tune"}
    assert set(narrowcast.__all__) == errors | others | {"ResourceError"}
    assert all(getattr(narrowcast, name).__name__ == name for name in narrowcast.__all__)
