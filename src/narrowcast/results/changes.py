"""Say what became of the plan that a job started from."""

from collections.abc import Sequence

from narrowcast.recipes.base import UNCHANGED
from narrowcast.report import FromPlan, OpResult, PlanChange
from narrowcast.spec import Plan


def compare_plans(given: Plan, final: Plan, ops: Sequence[OpResult], fault: str | None) -> FromPlan:
    """`fault` says why the given plan did not hold."""
    precisions = {op.name: op.precision for op in ops}
    changes = []
    for name in {**given.recipes, **final.recipes}:
        before, after = (plan.recipes.get(name, UNCHANGED) for plan in (given, final))
        if before not in (after, precisions.get(name)):  # an entry may name a precision
            changes.append(PlanChange(op=name, before=before, after=after))
    message = "The given plan holds."
    if fault is not None:
        count = f"{len(changes)} op{'' if len(changes) == 1 else 's'}"
        outcome = "" if final.is_empty else f", and a search changed {count}"
        message = f"The given plan did not hold ({fault}){outcome}."
    return FromPlan(held=fault is None, message=message, changes=changes)
