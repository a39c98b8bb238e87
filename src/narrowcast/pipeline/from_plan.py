"""Give an earlier plan a verdict on this model. That takes no probe and no trial."""

from dataclasses import replace

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors.wording import quoted
from narrowcast.measure.builder import Builder
from narrowcast.measure.calibration import calibrate
from narrowcast.measure.latency import LatencyTable
from narrowcast.measure.shapes import trace_shapes
from narrowcast.pipeline.finalists import Finals
from narrowcast.pipeline.listing import list_guarded_choices
from narrowcast.pipeline.prepare import Prepared
from narrowcast.recipes.regions import roundings_of
from narrowcast.results.findings import Findings
from narrowcast.results.summary import describe_loss
from narrowcast.search.limits import Footprint
from narrowcast.search.loop import Finalist
from narrowcast.search.options import usable_recipes
from narrowcast.search.plans import fit_plan
from narrowcast.search.program import Sensitivities, build_problem
from narrowcast.search.solver import Solver
from narrowcast.spec import Plan
from narrowcast.validate.baseline import review_baseline


def why_plan_fails(
    plan: Plan, prepared: Prepared, finals: Finals, findings: Findings
) -> str | None:
    """Calibrate a plan and judge it. If it holds, it is the job's result and this returns None."""
    if plan.is_empty:
        return "it changes nothing"
    try:
        return _judge(plan, prepared, finals, findings)
    except RUNTIME_FAULTS as error:  # the search tells a fault of the data from one of a recipe
        return f"it fails: {explain_fault(error)}"


def _judge(plan: Plan, prepared: Prepared, finals: Finals, findings: Findings) -> str | None:
    harness, context, spec = prepared.harness, prepared.context, prepared.provenance.spec
    harness.clock.enter("observe", "calibrating the given plan")
    findings.baseline = review_baseline(harness, finals.test.scorer)
    named, traces = {*plan.recipes.values()}, trace_shapes(harness, context.network)
    recipes = [each for each in usable_recipes(spec) if {each.name, each.precision} & named]
    calibration = calibrate(harness, context, recipes, traces)
    context = replace(context, calibration=prepared.resources.enter_context(calibration))

    latencies = LatencyTable(harness, context, traces, estimated=True)
    ops, on_rules = list_guarded_choices(prepared, context, traces, latencies, finals.test.scorer)
    if misfits := fit_plan(ops, plan)[1]:
        return f"it does not fit this model or these options at {quoted(misfits)}"

    choices = [choice for each in ops if (choice := each.choice_of(each.planned))]
    for each in ops:
        each.choices = [choice for choice in each.choices if choice.recipe is each.planned]
    unknown = np.zeros(1)
    roundings = [rounding for choice in choices for rounding in roundings_of(choice.offer, context)]
    errors = Sensitivities(dict.fromkeys(choices, unknown), dict.fromkeys(roundings, unknown))
    solver = Solver(build_problem(context, ops, latencies, errors, prepared.original.size))

    harness.clock.enter("confirm", "checking the given plan")
    builder = Builder(harness, context, spec, prepared.original)
    finalist = Finalist(solver.only({*choices}), builder.size(choices))
    if not finals.is_a_gain(finalist, builder):
        return f"it is not measurably {finals.goal.comparative} here"
    if finals.limits.shortfall(Footprint(finalist.size, finalist.speedup)):
        return "it misses a limit"
    finals.confirm(finalist, builder)
    if not findings.accepted:
        return findings.evidence.fault or describe_loss(findings)
    findings.ops, findings.solver, findings.warnings = ops, solver, on_rules
    return None
