"""Drop the choices that cannot run or cannot serve the goal, which saves probing them."""

from collections.abc import Callable, Sequence

from narrowcast.goals.base import Goal
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.lowering import Choice
from narrowcast.search.options import OpChoices, tied_ops
from narrowcast.search.program import Latencies, UnfitError

_Unit = Sequence[OpChoices]
_HOPELESS = 1.3
"""A recipe this much slower than the op's fastest does not get its variants timed, which would
add half to the time of this step."""


def prune(
    ops: Sequence[OpChoices], goal: Goal, latencies: Latencies, on_progress: Callable[[float], None]
) -> None:
    """Ops that must share a recipe, as in a decoder's two branches, are judged together."""
    tied, open_ops = _tied_weights(ops), [each for each in ops if each.choices]
    leads = {each.op: group for group in tied_ops(open_ops) for each in group}
    units = [unit for e in open_ops if (unit := leads.get(e.op, [e]))[0] is e]

    def follows_tie(choice: Choice) -> bool:
        return choice.recipe.only_stores and not tied.isdisjoint(choice.offer.weights)

    for number, unit in enumerate(units):
        if number % (len(units) // 50 + 1) == 0:
            on_progress(number / len(units))
        is_free = goal.needs_low_arithmetic and not _is_pinned(unit)
        for choice in list(unit[0].choices) if is_free else []:
            if not choice.recipe.computes_low and not follows_tie(choice):
                reason = unit[0].reason or "no recipe computes it in low precision"
                _drop(unit, choice.recipe, reason)
        _time_choices(unit, goal, latencies)
    # Only now are the times final, since a kernel counts with its best time over all ops.
    for unit in units if goal.is_for_speed else []:
        fp32 = _seconds(unit, None, latencies)
        for choice in [] if _is_pinned(unit) else list(unit[0].choices):
            # An op that takes or gives narrow tensors may pay off through its neighbours.
            stands_alone = not choice.offer.forms and not follows_tie(choice)
            if stands_alone and _seconds(unit, choice.recipe, latencies) >= fp32:
                _drop(unit, choice.recipe, "no recipe is faster than fp32 at its shapes")


def _time_choices(unit: _Unit, goal: Goal, latencies: Latencies) -> None:
    taken: dict[Recipe | None, float] = {}
    for recipe in [choice.recipe for choice in unit[0].choices]:
        fastest = min([_seconds(unit, None, latencies), *taken.values()])
        is_hopeless = taken.get(recipe.refines, 0) > _HOPELESS * fastest
        if is_hopeless and goal.is_for_speed and not _is_pinned(unit):
            _drop(unit, recipe, unit[0].reason)
            continue
        try:
            taken[recipe] = _seconds(unit, recipe, latencies)
        except UnfitError as error:
            _drop(unit, recipe, str(error))


def _seconds(unit: _Unit, recipe: Recipe | None, latencies: Latencies) -> float:
    times = (latencies.seconds(each.op, each.choice_of(recipe)) for each in unit)
    return sum(seconds for by_role in times for seconds in by_role.values())


def _drop(unit: _Unit, recipe: Recipe, reason: str | None) -> None:
    for each in unit:
        if (choice := each.choice_of(recipe)) is not None:
            each.drop(choice, reason)


def _is_pinned(unit: _Unit) -> bool:
    return any(each.pinned for each in unit)


def _tied_weights(ops: Sequence[OpChoices]) -> set[str]:
    """Find the weights read by several op types, where lowering one reader enlarges the model."""
    readers: dict[tuple[str, str], set[str]] = {}
    for each in ops:
        for name in each.op.constants:
            readers.setdefault((each.op.member, name), set()).add(each.op.node.op_type)
    return {name for (_, name), op_types in readers.items() if len(op_types) > 1}
