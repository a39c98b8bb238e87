"""The steps between a prepared model and its best plan. Each returns what later ones read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from narrowcast.errors.wording import listed, rounded_up
from narrowcast.goals import GOALS
from narrowcast.goals.base import LEAST_GAIN
from narrowcast.measure import calibration
from narrowcast.measure.builder import Builder
from narrowcast.measure.first_budget import first_budgets
from narrowcast.measure.harness import Harness
from narrowcast.measure.latency import LatencyTable
from narrowcast.measure.placement import KernelCheck, place_original, rehearse_benchmark
from narrowcast.measure.scoring import Scorer
from narrowcast.measure.sensitivity import measure_sensitivities
from narrowcast.measure.shapes import operations_per_sample, trace_shapes
from narrowcast.measure.trials import TrialRunner
from narrowcast.metrics.base import TINY, Array
from narrowcast.pipeline.exact_ops import guard_exact_ops
from narrowcast.pipeline.prepare import Prepared
from narrowcast.recipes.base import Recipe
from narrowcast.search.loop import DEFAULT_TRIALS, Aim, PlanSearch
from narrowcast.search.options import Listing, check_pins, list_choices, wanted_resources
from narrowcast.search.plans import fit_plan
from narrowcast.search.program import Sensitivities, build_problem
from narrowcast.search.pruning import prune
from narrowcast.search.solver import Solver
from narrowcast.validate.baseline import Baseline, review_baseline
from narrowcast.validate.holdout import cannot_confirm
from narrowcast.validate.survey import with_guards


class NoSearchError(Exception):
    """A search would be of no use. The message says why, and is empty if no op has a choice."""


def add_guards(prepared: Prepared) -> Prepared:
    harness, spec = prepared.harness, prepared.spec
    harness.clock.enter("observe", "running the original model")
    harness = with_guards(harness, prepared.reference, spec.ignore_output)
    return replace(prepared, harness=harness)


def observe(prepared: Prepared) -> tuple[Scorer, Baseline]:
    """Score fp32 on the steering samples, and check that the target runs it."""
    harness = prepared.harness
    harness.clock.check()
    harness.clock.enter("observe", "scoring the original model")
    steering = [subset.steering for subset in harness.split.subsets]
    progress = harness.clock.reporter("running the original", 0.4)
    scorer = Scorer(harness, prepared.reference, steering, progress)
    baseline = review_baseline(harness, scorer)
    if harness.backend.steering.is_reference:
        return scorer, baseline
    rehearse_benchmark(harness, prepared.original)
    return scorer, replace(baseline, providers=place_original(harness, prepared.context.network))


def require_enough_samples(prepared: Prepared, scorer: Scorer, baseline: Baseline) -> None:
    confidence = prepared.spec.confidence
    if obstacle := cannot_confirm(prepared.harness, confidence, scorer.fp32, baseline.doubt):
        raise NoSearchError(obstacle)


def calibrate(prepared: Prepared, recipes: Sequence[Recipe]) -> Prepared:
    """Return the job with its ops' shapes, and with the statistics that these recipes need."""
    harness, context = prepared.harness, prepared.context
    traces = trace_shapes(harness, context.network)
    statistics = calibration.calibrate(harness, context, recipes, traces)
    return replace(prepared, context=replace(context, calibration=statistics), traces=traces)


def list_recipes(calibrated: Prepared, scorer: Scorer) -> Listing:
    """List each op's choices, under the user's rules and those that the model's structure needs."""
    harness, context, spec = calibrated.harness, calibrated.context, calibrated.spec
    harness.clock.enter("list", "listing each op's recipes")
    unmeasured, scored = harness.workload.unmeasured(harness.split), [n for _, n in scorer.fp32]
    rules, warnings = guard_exact_ops(context.network, calibrated.rules, unmeasured, scored)
    runs = LatencyTable(harness, context, calibrated.traces, estimated=True).runs
    why_no_kernel = KernelCheck(harness, context, calibrated.traces).why_missing
    ops = list_choices(context, spec, rules, runs, why_no_kernel)
    warnings += check_pins(ops, context)
    if (plan := spec.exact_plan or spec.from_plan) is None:
        return Listing(ops, warnings)
    return Listing(ops, warnings, *fit_plan(plan, context, ops, must_fit=plan is spec.exact_plan))


def time_ops(calibrated: Prepared, listing: Listing) -> tuple[Listing, LatencyTable]:
    """Time each choice, and leave out those that cannot serve the goal or a limit."""
    clock, wanted = calibrated.harness.clock, wanted_resources(calibrated.spec)
    clock.enter("price", "timing each kind of op")
    latencies = LatencyTable(calibrated.harness, calibrated.context, calibrated.traces)
    return prune(listing, wanted, latencies, clock.reporter("timing each kind of op")), latencies


def set_up_trials(calibrated: Prepared, scorer: Scorer) -> TrialRunner:
    harness, context, spec = calibrated.harness, calibrated.context, calibrated.spec
    samples = calibration.calibration_samples(harness.split, calibrated.traces, context.ops)
    operations, seen = operations_per_sample(calibrated.traces, context.ops), [*chain(*samples)]
    return TrialRunner(harness, context, spec, calibrated.original, scorer, seen, operations)


def take_aim(
    prepared: Prepared, listing: Listing, builder: Builder, *, start_was_rejected: bool
) -> Aim:
    harness, spec = prepared.harness, prepared.spec
    goal, wanted = GOALS[spec.objective], wanted_resources(spec)
    is_fused = not prepared.provenance.rewrites.keys().isdisjoint(harness.backend.target.fusions)
    fp32_may_do = (
        goal.needs_limits
        or spec.exact_plan is not None
        or ("seconds" in wanted and is_fused and harness.backend.is_timed)
        or ("size" in wanted and builder.size(()) * LEAST_GAIN < prepared.original.size)
    )
    if not fp32_may_do and not any(each.choices for each in listing.ops):
        raise NoSearchError
    return Aim(
        goal,
        harness.constraints,
        prepared.limits,
        spec.max_trials or DEFAULT_TRIALS,
        fp32_may_do=fp32_may_do,
        start={} if spec.from_plan and not spec.from_plan.recipes else listing.planned,
        is_exact=spec.exact_plan is not None,
        start_was_rejected=start_was_rejected,
    )


def measure_sensitivity(
    calibrated: Prepared, listing: Listing, scorer: Scorer
) -> tuple[Sensitivities, Array]:
    """Return each choice's drift, and the drift that the tolerances are first taken to allow."""
    harness, context = calibrated.harness, calibrated.context
    harness.clock.enter("probe", "measuring each op's sensitivity")
    budgets = first_budgets(harness, scorer)
    operations = operations_per_sample(calibrated.traces, context.ops) * harness.workload.probe_runs
    return measure_sensitivities(harness, context, listing.ops, operations, budgets), budgets


def set_up_solver(
    listing: Listing, latencies: LatencyTable, errors: Sensitivities, builder: Builder
) -> Solver:
    builder.harness.clock.enter("solve", "choosing a recipe for each op")
    return Solver(build_problem(builder.context, listing.ops, latencies, errors, builder.size(())))


def try_plans(search: PlanSearch, trials: TrialRunner) -> str | None:
    """Run the search. Return what kept it from a plan within the tolerance, if that is known."""
    backend = trials.harness.backend
    trials.harness.clock.enter("verify", "trying plans on the real model")
    search.run()
    if not search.passed() and not backend.steering.is_reference:
        fp32 = trials.trial(len(search.candidates) + 1, ()).assessment
        if fp32 is not None and (misses := search.constraints.exceeded(fp32.losses)).any():
            floats = " or ".join(dict.fromkeys(["fp32", backend.target.floats]))
            return (
                f"even with every op in {floats} {backend.target.judge} loses "
                f"{fp32.losses[misses].max():.2g} against exact arithmetic, over the tolerance"
            )
    last = next((each for each in search.candidates[::-1] if each.solution.choices), None)
    if last is None or search.passed():
        return None
    if last.assessment is not None and search.ran_out:
        risks = last.assessment.risks[search.constraints.exceeded(last.assessment.risks)]
        lost = f" (the last may lose {risks.max():.2g})" if risks.size else ""
        return (
            f"the trials ran out before a plan was within the tolerance{lost}: raise --max-trials"
        )
    return (
        _why_no_integers(search, trials.harness) if backend.target.quantizers.everywhere else None
    )


def _why_no_integers(search: PlanSearch, harness: Harness) -> str:
    """Where the original cannot run, the user needs to know what would give a model."""
    measured = [each.assessment.risks for each in search.candidates if each.assessment]
    faults = [f'"{choice.op.name}": {cause}' for choice, cause in search.banned.items()]
    if not measured:
        return f"in integers, {search.candidates[-1].trial.note}"
    shares = [risks / search.constraints.tolerances.clip(min=TINY) for risks in measured]
    best = min(range(len(shares)), key=lambda at: shares[at].max())
    place = int(shares[best].argmax())
    missed = harness.requirements[place // len(harness.split.buckets)]
    what = f"{missed.metric.name}{' (a guard)' * missed.is_guard}"
    cause = f" (of {listed(faults)})" if faults else ""
    return (
        f"even the safest plan may lose {rounded_up(measured[best][place]):g} in {what}{cause}: "
        "give a tolerance above that, or a metric that suits the model better"
    )
