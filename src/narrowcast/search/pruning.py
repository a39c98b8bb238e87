"""Drop the choices that cannot run or cannot serve the goal, which saves probing them."""

from collections.abc import Callable, Sequence

from narrowcast.goals.base import Goal
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.lowering import Choice
from narrowcast.search.options import OpChoices
from narrowcast.search.program import Latencies, UnfitError

_HOPELESS = 1.3
"""A recipe this much slower than the op's fastest does not get its variants timed, which would
add half to the time of this step."""


def prune(
    ops: Sequence[OpChoices], goal: Goal, latencies: Latencies, on_progress: Callable[[float], None]
) -> None:
    tied, open_ops = _tied_weights(ops), [each for each in ops if each.choices]

    def follows_tie(choice: Choice) -> bool:
        return choice.recipe.only_stores and not tied.isdisjoint(choice.offer.weights)

    for number, each in enumerate(open_ops):
        if number % (len(open_ops) // 50 + 1) == 0:
            on_progress(number / len(open_ops))
        for choice in list(each.choices) if goal.needs_low_arithmetic and not each.pinned else []:
            if not choice.recipe.computes_low and not follows_tie(choice):
                each.drop(choice, each.reason or "no recipe computes it in low precision")
        _time_choices(each, goal, latencies)
    # Only now are the times final, since a kernel counts with its best time over all ops.
    for each in open_ops if goal.is_for_speed else []:
        for choice in [] if each.pinned else list(each.choices):
            # An op that takes or gives narrow tensors may pay off through its neighbours.
            stands_alone = not choice.offer.forms and not follows_tie(choice)
            if stands_alone and _seconds(each, choice, latencies) >= _seconds(
                each, None, latencies
            ):
                each.drop(choice, "no recipe is faster than fp32 at its shapes")


def _time_choices(op: OpChoices, goal: Goal, latencies: Latencies) -> None:
    taken: dict[Recipe | None, float] = {}
    for choice in list(op.choices):
        fastest = min([_seconds(op, None, latencies), *taken.values()])
        is_hopeless = taken.get(choice.recipe.refines, 0) > _HOPELESS * fastest
        if is_hopeless and goal.is_for_speed and not op.pinned:
            op.choices.remove(choice)
            continue
        try:
            taken[choice.recipe] = _seconds(op, choice, latencies)
        except UnfitError as error:
            op.drop(choice, str(error))


def _seconds(op: OpChoices, choice: Choice | None, latencies: Latencies) -> float:
    return sum(latencies.seconds(op.op, choice).values())


def _tied_weights(ops: Sequence[OpChoices]) -> set[str]:
    """Find the weights read by several op types, where lowering one reader enlarges the model."""
    readers: dict[tuple[str, str], set[str]] = {}
    for each in ops:
        for name in each.op.constants:
            readers.setdefault((each.op.member, name), set()).add(each.op.node.op_type)
    return {name for (_, name), op_types in readers.items() if len(op_types) > 1}
