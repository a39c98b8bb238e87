"""Read a stored plan against a model."""

from collections.abc import Sequence

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean
from narrowcast.recipes.base import NEEDS_CALIBRATION, UNCHANGED, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.recipes.registry import recipes_for
from narrowcast.search.options import OpChoices, tied_ops
from narrowcast.spec import Plan


def read_plan(plan: Plan, context: Context) -> dict[Op, list[Recipe]]:
    """Return each planned op's possible recipes. An entry may name a recipe or a precision."""
    ops = {op.name: op for op in context.ops}
    usable = recipes_for(context.target)
    wanted = {}
    for node, name in plan.recipes.items():
        if node not in ops:
            raise SpecError(
                f'the plan names node "{node}" but the model has no such op'
                f"{did_you_mean(node, ops)}: a plan fits only models of the same structure"
            )
        if name in ("fp32", UNCHANGED):
            continue
        wanted[ops[node]] = [recipe for recipe in usable if name in (recipe.name, recipe.precision)]
        if not wanted[ops[node]]:
            names = [recipe.name for recipe in usable]
            raise SpecError(
                f'the plan gives node "{node}" the recipe "{name}", which target "{plan.target}" '
                f"does not have{did_you_mean(name, names)}: choose from {', '.join(names)}"
            )
    return wanted


def choose(op: Op, recipes: Sequence[Recipe], context: Context) -> Choice:
    reason = f"it is not for this {op.node.op_type}"
    for recipe in recipes:
        if isinstance(offer := recipe.offer(op, context), str):
            reason = offer
        elif offer is not None:
            return Choice(op, recipe, offer)
    remedy = "give --data" if reason == NEEDS_CALIBRATION else "change or remove that entry"
    raise SpecError(f'{recipes[0].name} cannot apply to node "{op.name}", since {reason}: {remedy}')


def follow_plan(ops: Sequence[OpChoices], plan: Plan, context: Context) -> dict[Op, Recipe | None]:
    """Fit a plan as `fit_plan` does, but raise `SpecError` for a misfit that no rule explains."""
    wanted, recipes = read_plan(plan, context), fit_plan(ops, plan)[0]
    tied = {each.op for group in tied_ops(ops) for each in group}
    for each in ops:
        if each.op not in recipes and each.rule is None and each.op not in tied:
            recipe = choose(each.op, wanted[each.op], context).recipe
            raise SpecError(
                f'the plan gives node "{each.op.name}" the recipe "{recipe.name}", but '
                f"{each.reason or 'the job does not allow that precision'}"
            )
    return recipes


def fit_plan(ops: Sequence[OpChoices], plan: Plan) -> tuple[dict[Op, Recipe | None], list[str]]:
    """Mark and return the planned recipes that are open to the ops. List the ops of the others."""
    recipes: dict[Op, Recipe | None] = {}
    for each in ops:
        name = plan.recipes.get(each.op.name, UNCHANGED)
        named = [c.recipe for c in each.choices if name in (c.recipe.name, c.recipe.precision)]
        if named or (name in ("fp32", UNCHANGED) and not each.pinned):
            each.planned = recipes[each.op] = next(iter(named), None)
    for group in tied_ops(ops):
        if len({recipes.get(each.op, each.op) for each in group}) > 1:
            for each in group:
                recipes.pop(each.op, None)
    known = {each.op.name for each in ops}
    misfits = [each.op.name for each in ops if each.op not in recipes]
    return recipes, [*misfits, *(name for name in plan.recipes if name not in known)]
