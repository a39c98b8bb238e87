"""Turn a stored plan into choices for this model. Every use of a given plan goes through here."""

from collections.abc import Collection, Iterable, Sequence

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean
from narrowcast.recipes.base import NEEDS_CALIBRATION, UNCHANGED, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.recipes.registry import recipes_for
from narrowcast.search.options import OpChoices, tied_ops
from narrowcast.spec import Plan

_AS_IT_IS = "fp32", UNCHANGED


def recipes_named(entries: Collection[str], recipes: Iterable[Recipe]) -> list[Recipe]:
    """An entry of a plan names a recipe, or a precision and with it all of its recipes."""
    return [recipe for recipe in recipes if recipe.name in entries or recipe.precision in entries]


def check_names(plan: Plan, context: Context) -> None:
    """Refuse a plan that names an op or a recipe which does not exist, before anything runs."""
    ops, recipes = {op.name for op in context.ops}, recipes_for(context.target)
    for node, name in plan.recipes.items():
        if node not in ops:
            raise SpecError(
                f'the plan names node "{node}" but the model has no such op'
                f"{did_you_mean(node, ops)}: a plan fits only models of the same structure"
            )
        if name not in _AS_IT_IS and not recipes_named([name], recipes):
            names = [recipe.name for recipe in recipes]
            raise SpecError(
                f'the plan gives node "{node}" the recipe "{name}", which target "{plan.target}" '
                f"does not have{did_you_mean(name, names)}: choose from {', '.join(names)}"
            )


def fit_plan(
    plan: Plan, context: Context, listed: Sequence[OpChoices] = (), *, must_fit: bool
) -> tuple[dict[Op, Choice | None], list[str]]:
    """Return each op's planned choice, or None to leave it as it is. Then name the misfits.

    A job that has `listed` an op's choices takes no other. With `must_fit`, a misfit is an
    error, unless a rule or a shared weight overrules the plan there.
    """
    by_op, ties = {each.op: each for each in listed}, tied_ops(listed)
    tied, planned = {each.op for group in ties for each in group}, dict[Op, Choice | None]()
    for op in context.ops:
        name, own = plan.recipes.get(op.name, UNCHANGED), by_op.get(op)
        if name in _AS_IT_IS:
            planned |= {} if own and own.pinned else {op: None}
        elif own is None:
            planned[op] = _first_choice(op, name, context)
        elif named := recipes_named([name], (choice.recipe for choice in own.choices)):
            planned[op] = own.choice_of(named[0])
        elif must_fit and own.rule is None and op not in tied:
            recipe = _first_choice(op, name, context).recipe
            raise SpecError(
                f'the plan gives node "{op.name}" the recipe "{recipe.name}", but '
                f"{own.reason or 'the job does not allow that precision'}"
            )
    recipes = {op: choice and choice.recipe for op, choice in planned.items()}
    for group in ties:
        if len({recipes.get(each.op, each.op) for each in group}) > 1:
            for each in group:
                planned.pop(each.op, None)
    names = dict.fromkeys([*(op.name for op in context.ops), *plan.recipes])
    fitting = {op.name for op in planned}
    return planned, [name for name in names if name not in fitting]


def _first_choice(op: Op, name: str, context: Context) -> Choice:
    reason = f"it is not for this {op.node.op_type}"
    for recipe in recipes_named([name], recipes_for(context.target)):
        if isinstance(offer := recipe.offer(op, context), str):
            reason = offer
        elif offer is not None:
            return Choice(op, recipe, offer)
    remedy = "give --data" if reason == NEEDS_CALIBRATION else "change or remove that entry"
    raise SpecError(f'{name} cannot apply to node "{op.name}", since {reason}: {remedy}')
