"""Give an earlier plan a verdict on this model. That takes no probe and no trial."""

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors.wording import quoted
from narrowcast.measure.clock import OutOfTimeError
from narrowcast.measure.latency import LatencyTable
from narrowcast.pipeline import stages
from narrowcast.pipeline.confirm import Finals
from narrowcast.pipeline.prepare import Prepared
from narrowcast.results.findings import Findings
from narrowcast.results.summary import describe_loss
from narrowcast.search.limits import Footprint
from narrowcast.search.loop import Finalist
from narrowcast.search.options import Listing, usable_recipes
from narrowcast.search.plans import recipes_named
from narrowcast.search.program import Sensitivities, build_problem
from narrowcast.search.solver import Solver
from narrowcast.spec import Plan
from narrowcast.validate.baseline import review_baseline


def check_plan(plan: Plan, prepared: Prepared, finals: Finals) -> Findings:
    """Return findings in which the plan is accepted, or else has its fault."""
    if plan.is_empty:
        return Findings(plan_fault="it changes nothing")
    try:
        with prepared.harness.clock.scheduled(
            {"observe": 0.06, "list": 0.19, "confirm": 0.2}, end=0.3
        ):
            return _judge(plan, prepared, finals)
    except OutOfTimeError:
        return Findings(plan_fault="the timeout ended its check")
    except RUNTIME_FAULTS as error:  # the search tells a fault of the data from one of a recipe
        return Findings(plan_fault=f"it fails: {explain_fault(error)}")


def _judge(plan: Plan, prepared: Prepared, finals: Finals) -> Findings:
    prepared.harness.clock.enter("observe", "calibrating the given plan")
    baseline = review_baseline(prepared.harness, finals.test.scorer)
    recipes = recipes_named(plan.recipes.values(), usable_recipes(prepared.spec))
    calibrated = stages.calibrate(prepared, recipes)
    listing = stages.list_recipes(calibrated, finals.test.scorer)
    if listing.misfits:
        fault = f"it does not fit this model or these options at {quoted(listing.misfits)}"
        return Findings(baseline, plan_fault=fault)

    prepared.harness.clock.enter("confirm", "checking the given plan")
    listing, builder, choices = listing.as_planned(), calibrated.builder(), listing.planned_choices
    solver, size = _unmeasured_solver(calibrated, listing), builder.size(choices)
    finalist = Finalist(solver, solver.only({*choices}), size, timing=builder.timing(choices))
    if not finals.is_a_gain(finalist):
        return Findings(baseline, plan_fault=f"it is not measurably {finals.goal.comparative} here")
    if prepared.limits.shortfall(Footprint(size, finalist.speedup)):
        return Findings(baseline, plan_fault="it misses a limit")
    judged = finals.judge(finalist, builder, baseline)
    fault = judged.evidence.fault or describe_loss(judged.evidence, baseline.doubt)
    return Findings(baseline, listing, judged=judged, plan_fault=None if judged.accepted else fault)


def _unmeasured_solver(calibrated: Prepared, listing: Listing) -> Solver:
    """Return a solver that knows the plan's bytes and coverage, but no op's error or time."""
    context, choices, unknown = calibrated.context, listing.planned_choices, np.zeros(1)
    latencies = LatencyTable(calibrated.harness, context, calibrated.traces, estimated=True)
    roundings = [rounding for choice in choices for rounding in choice.offer.roundings]
    errors = Sensitivities(dict.fromkeys(choices, unknown), dict.fromkeys(roundings, unknown))
    return Solver(build_problem(context, listing.ops, latencies, errors, calibrated.original.size))
