"""Tune a model, in the steps of docs/method.md."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from narrowcast.goals import GOALS
from narrowcast.goals.base import LEAST_GAIN, Resource
from narrowcast.measure.calibration import calibrate, calibration_samples
from narrowcast.measure.clock import OutOfTimeError
from narrowcast.measure.first_budget import first_budgets
from narrowcast.measure.latency import LatencyTable
from narrowcast.measure.placement import place_original, rehearse_benchmark
from narrowcast.measure.scoring import Scorer
from narrowcast.measure.sensitivity import measure_sensitivities
from narrowcast.measure.shapes import operations_per_sample, trace_shapes
from narrowcast.measure.trials import TrialRunner
from narrowcast.pipeline.finalists import Finals
from narrowcast.pipeline.from_plan import why_plan_fails
from narrowcast.pipeline.job import Job, Outcome
from narrowcast.pipeline.listing import list_guarded_choices
from narrowcast.pipeline.prepare import Prepared, prepare
from narrowcast.report import Size
from narrowcast.results.deliver import deliver_original
from narrowcast.results.findings import Findings
from narrowcast.results.reporting import build_report
from narrowcast.runtime.watchdog import RunStoppedError, watch_runs
from narrowcast.search.budget import Constraints
from narrowcast.search.loop import DEFAULT_TRIALS, Aim, PlanSearch
from narrowcast.search.options import usable_recipes, wanted_resources
from narrowcast.search.plans import fit_plan, follow_plan
from narrowcast.search.program import build_problem
from narrowcast.search.pruning import prune
from narrowcast.search.solver import Solver
from narrowcast.validate.baseline import review_baseline
from narrowcast.validate.holdout import cannot_confirm
from narrowcast.validate.survey import with_guards


def run_tune(job: Job) -> Outcome:
    with watch_runs(job.spec.timeout) as watchdog, prepare(job, job.spec.exact_plan) as prepared:
        prepared.harness.clock.enter("observe", "running the original model")
        harness = with_guards(prepared.harness, prepared.reference, job.spec.ignore_output)
        prepared = replace(prepared, harness=harness)
        original, findings = prepared.original, Findings(prepared.notes)
        finals, trials = Finals(job, prepared, findings), None
        try:
            if (plan := job.spec.from_plan) is not None:
                findings.plan_fault = "the timeout ended its check"
                with harness.clock.scheduled({"observe": 0.06, "confirm": 0.2}, end=0.3):
                    findings.plan_fault = why_plan_fails(plan, prepared, finals, findings)
            if not findings.accepted:
                trials = _set_up_search(job, prepared, finals, findings)
            if findings.search is not None:
                harness.clock.enter("verify", "trying plans on the real model")
                findings.search.run()
                findings.obstacle = _why_cut_short(findings.search)
        except OutOfTimeError:
            findings.obstacle = f"the timeout of {job.spec.timeout:g} s ended the search"
        except RunStoppedError:
            if not findings.ops:  # nothing is lowered yet, so the original is at fault
                raise
            findings.obstacle = "the timeout ended the search, in a run that did not end"
        harness.clock.lift_deadline()
        watchdog.allow_overtime()
        if findings.search is not None and trials is not None:
            finals.confirm_best(findings.search, trials)

        harness.clock.enter("confirm", "writing the report")
        delivery = findings.delivery or deliver_original(
            prepared.given, harness.backend.target, job.work_dir, prepared.folder
        )
        size, findings.requires = Size.of(original.size, delivery.files.size), delivery.requires
        report = build_report(findings, prepared.provenance, harness, prepared.context, size)
        harness.clock.advance(1, "done")
        return Outcome(report, delivery.everything, delivery.root, prepared.folder is not None)


def _set_up_search(
    job: Job, prepared: Prepared, finals: Finals, findings: Findings
) -> TrialRunner | None:
    """Measure all that the solver needs. Return None if there is nothing to search for."""
    spec, harness, context = job.spec, prepared.harness, prepared.context
    clock, split = harness.clock, harness.split

    clock.enter("observe", "scoring the original model")
    steering = [subset.steering for subset in split.subsets]
    progress = clock.reporter("running the original", 0.4)
    scorer = Scorer(harness, prepared.reference, steering, progress)
    findings.baseline = review_baseline(harness, scorer)
    if obstacle := cannot_confirm(harness, spec.confidence, scorer.fp32, findings.baseline.doubt):
        findings.obstacle = obstacle
        return None
    if not harness.backend.is_reference:
        rehearse_benchmark(harness, prepared.original)
        findings.providers = place_original(harness, context.network)
    traces = trace_shapes(harness, context.network)
    calibration = calibrate(harness, context, usable_recipes(spec), traces)
    context = replace(context, calibration=prepared.resources.enter_context(calibration))

    clock.enter("list", "listing each op's recipes")
    latencies = LatencyTable(harness, context, traces)
    ops, findings.warnings = list_guarded_choices(prepared, context, traces, latencies, scorer)
    findings.ops = ops
    constraints = Constraints.of(harness.requirements, len(split.buckets))
    aim = Aim(finals.goal, constraints, finals.limits, spec.max_trials or DEFAULT_TRIALS)
    if spec.exact_plan is not None:
        aim = replace(aim, planned=follow_plan(ops, spec.exact_plan, context))
    elif spec.from_plan is not None and spec.from_plan.recipes:
        start = fit_plan(ops, spec.from_plan)[0]
        aim = replace(aim, start=start, start_was_rejected=findings.held_out_plans > 0)

    clock.enter("price", "timing each kind of op")
    wanted, calibrated = wanted_resources(spec), calibration_samples(split, traces, context.ops)
    prune(ops, wanted, latencies, clock.reporter("timing each kind of op"))
    trials = TrialRunner(harness, context, spec, prepared.original, scorer, [*chain(*calibrated)])
    aim = replace(aim, fp32_may_do=_fp32_may_do(prepared, trials, wanted))
    if not aim.fp32_may_do and not any(each.choices for each in ops):
        return None

    clock.enter("probe", "measuring each op's sensitivity")
    budgets = first_budgets(harness, scorer)
    operations = operations_per_sample(traces, context.ops) * harness.workload.probe_runs
    sensitivities = measure_sensitivities(harness, context, ops, operations, budgets)

    clock.enter("solve", "choosing a recipe for each op")
    findings.solver = Solver(build_problem(context, ops, latencies, sensitivities, trials.size(())))
    findings.search = PlanSearch(findings.solver, aim, budgets, trials, job.on_trial)
    return trials


def _why_cut_short(search: PlanSearch) -> str | None:
    tried = [each for each in search.candidates if each.solution.choices]
    if not search.ran_out or any(
        each.trial.passed or each.assessment is None for each in tried[-1:]
    ):
        return None
    return (
        f"the trials ran out before a plan was within the tolerance (the last lost "
        f"{tried[-1].trial.loss or 0:.2g}): raise --max-trials"
    )


def _fp32_may_do(prepared: Prepared, trials: TrialRunner, wanted: Collection[Resource]) -> bool:
    """Return whether the model may be worth delivering with its exact rewrites alone."""
    spec, fusions = trials.spec, trials.context.target.fusions
    is_fused = not prepared.provenance.rewrites.keys().isdisjoint(fusions)
    return (
        GOALS[spec.objective].needs_limits
        or spec.exact_plan is not None
        or ("seconds" in wanted and is_fused and trials.harness.backend.is_timed)
        or ("size" in wanted and trials.size(()) * LEAST_GAIN < prepared.original.size)
    )
