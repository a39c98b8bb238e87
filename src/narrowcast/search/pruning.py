"""Drop the choices that cannot run or cannot serve the goal, which saves probing them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from narrowcast.goals.base import Resource
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.lowering import Choice
from narrowcast.search.options import Listing, OpChoices, tied_ops
from narrowcast.search.program import Latencies, UnfitError

_Unit = Sequence[OpChoices]
_HOPELESS = 1.3
"""A recipe this much slower than the op's fastest does not get its variants timed, which would
add half to the time of this step."""
_NOTABLE = 0.002
"""Where only time counts, a weight under this share of all is not worth a probe for its bytes."""


def prune(
    listing: Listing,
    wanted: Collection[Resource],
    latencies: Latencies,
    on_progress: Callable[[float], None],
) -> Listing:
    """Keep the choices that can save some of the `wanted` resources, and those of a given plan.

    Ops that must share a recipe, as in a decoder's two branches, are judged together.
    """
    ops = [replace(each, choices=list(each.choices)) for each in listing.ops]
    planned = {*listing.planned_choices}
    open_ops = [each for each in ops if each.choices]
    leads = {each.op: group for group in tied_ops(open_ops) for each in group}
    units = [unit for e in open_ops if (unit := leads.get(e.op, [e]))[0] is e]
    tied, only_time = _tied_weights(ops), {*wanted} == {"seconds"}
    stored = {name: t.nbytes for each in ops for name, t in each.op.constants.items()}
    notable = _NOTABLE * sum(stored.values())

    def follows_tie(choice: Choice) -> bool:
        return choice.recipe.only_stores and not tied.isdisjoint(choice.offer.weights)

    def saves_bytes_for_free(choice: Choice) -> bool:
        is_free = choice.recipe.only_stores or choice.op.product is None
        return is_free and sum(stored[name] for name in choice.offer.weights) > notable

    for number, unit in enumerate(units):
        if number % (len(units) // 50 + 1) == 0:
            on_progress(number / len(units))
        for choice in _droppable(unit, planned) if {*wanted} == {"uncovered"} else []:
            if not choice.recipe.computes_low and not follows_tie(choice):
                reason = unit[0].reason or "no recipe computes it in low precision"
                _drop(unit, choice.recipe, reason)
        _time_choices(unit, planned, latencies, only_time=only_time)
    # Only now are the times final, since a kernel counts with its best time over all ops.
    for unit in units if only_time else []:
        fp32 = _seconds(unit, None, latencies)
        for choice in _droppable(unit, planned):
            # An op that takes or gives narrow tensors may pay off through its neighbours.
            has_use = choice.offer.forms or follows_tie(choice) or saves_bytes_for_free(choice)
            if not has_use and _seconds(unit, choice.recipe, latencies) >= fp32:
                _drop(unit, choice.recipe, "no recipe is faster than fp32 at its shapes")
    return replace(listing, ops=ops)


def _time_choices(
    unit: _Unit, planned: Collection[Choice], latencies: Latencies, *, only_time: bool
) -> None:
    taken: dict[str | None, float] = {}
    for choice in list(unit[0].choices):
        recipe, fastest = choice.recipe, min([_seconds(unit, None, latencies), *taken.values()])
        is_hopeless = taken.get(recipe.refines, 0) > _HOPELESS * fastest
        if is_hopeless and only_time and choice in _droppable(unit, planned):
            _drop(unit, recipe, unit[0].reason)
            continue
        try:
            taken[recipe.name] = _seconds(unit, recipe, latencies)
        except UnfitError as error:
            _drop(unit, recipe, str(error))


def _seconds(unit: _Unit, recipe: Recipe | None, latencies: Latencies) -> float:
    times = (latencies.seconds(each.op, each.choice_of(recipe)) for each in unit)
    return sum(seconds for by_role in times for seconds in by_role.values())


def _drop(unit: _Unit, recipe: Recipe, reason: str | None) -> None:
    for each in unit:
        if (choice := each.choice_of(recipe)) is not None:
            each.drop(choice, reason)


def _droppable(unit: _Unit, planned: Collection[Choice]) -> list[Choice]:
    if any(each.pinned for each in unit):
        return []
    return [choice for choice in unit[0].choices if choice not in planned]


def _tied_weights(ops: Sequence[OpChoices]) -> set[str]:
    """Find the weights read by several op types, where lowering one reader enlarges the model."""
    readers: dict[tuple[str, str], set[str]] = {}
    for each in ops:
        for name in each.op.constants:
            readers.setdefault((each.op.member, name), set()).add(each.op.node.op_type)
    return {name for (_, name), op_types in readers.items() if len(op_types) > 1}
