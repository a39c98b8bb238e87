"""Step 6: the seconds that each choice takes per deployed batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast.measure.op_timers import OWN, Meter, UnfitError, choose_meter
from narrowcast.measure.shapes import Scene
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.base import Form, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.search.options import Menu

_HOPELESS = 1.3
"""A recipe this much slower than the op's fastest does not get its refinements priced."""


@dataclass(frozen=True)
class Prices:
    meter: Meter
    scenes: Sequence[Scene]

    def seconds(self, op: Op, choice: Choice | None) -> dict[str, float]:
        """By role: the op's own time under `OWN`, and the work that it can share."""
        choice = None if choice is None or choice.recipe.only_stores else choice
        total: dict[str, float] = {}
        for scene in self.scenes:
            if weight := scene.weight(op):
                for role, seconds in self.meter.seconds(op, choice, scene).items():
                    total[role] = total.get(role, 0) + weight * seconds
        paid = {} if choice is None else choice.offer.prepares
        return {role: total.get(role, 0) for role in (OWN, *paid) if paid.get(role, True)}

    def alone(self, op: Op, choice: Choice | None) -> float:
        return sum(self.seconds(op, choice).values())

    def conversion(self, op: Op, tensor: str, form: Form) -> float:
        """Of a tensor that `op` reads or makes, to or from fp32."""
        return sum(
            scene.weight(op) * self.meter.conversion(tuple(scene.shapes.get(tensor, ())), form)
            for scene in self.scenes
        )


def price_options(
    study: Study, context: Context, menus: Sequence[Menu], scenes: Sequence[Scene]
) -> Prices:
    """Also strikes off the choices that cannot serve the objective, which saves their probes."""
    ledger = study.ledger("prices", study.runtime.deployed_threads)
    prices = Prices(choose_meter(study.runtime, context, ledger.entries), scenes)
    tied = _tied_weights(menus)
    open_menus = [menu for menu in menus if menu.choices]
    for number, menu in enumerate(open_menus):
        study.clock.check()
        if number % (len(open_menus) // 50 + 1) == 0:
            study.clock.advance(number / len(open_menus), "timing each kind of op")
        _measure(study, menu, prices, tied)
    ledger.save()
    for menu in open_menus:
        for choice in [] if menu.pinned else list(menu.choices):
            if reason := _why_useless(study, choice, prices, tied):
                menu.strike(choice, reason)
    return prices


def _measure(study: Study, menu: Menu, prices: Prices, tied: set[str]) -> None:
    op, taken = menu.op, dict[Recipe | None, float]()
    for choice in list(menu.choices):
        wanted = choice.recipe.computes_low or menu.pinned or _follows_tie(choice, tied)
        if study.spec.objective == "coverage" and not wanted:
            menu.strike(choice, menu.reason or "no recipe computes it in low precision")
            continue
        try:
            fastest = min([prices.alone(op, None), *taken.values()])
            rough = taken.get(choice.recipe.refines, 0)
            if (
                study.spec.objective == "latency"
                and rough > _HOPELESS * fastest
                and not menu.pinned
            ):
                menu.choices.remove(choice)
            else:
                taken[choice.recipe] = prices.alone(op, choice)
        except UnfitError as error:
            menu.strike(choice, str(error))


def _why_useless(study: Study, choice: Choice, prices: Prices, tied: set[str]) -> str | None:
    offer = choice.offer
    if study.spec.objective != "latency" or offer.reads or offer.writes:
        return None  # an op inside a region pays off through its neighbours
    if _follows_tie(choice, tied):
        return None
    if prices.alone(choice.op, choice) < prices.alone(choice.op, None):
        return None
    return "no recipe is faster than fp32 at its shapes"


def _follows_tie(choice: Choice, tied: set[str]) -> bool:
    return choice.recipe.only_stores and not tied.isdisjoint(choice.offer.weights)


def _tied_weights(menus: Sequence[Menu]) -> set[str]:
    """Lowering only one reader of these would make the model larger."""
    readers: dict[tuple[str, str], set[str]] = {}
    for menu in menus:
        for name in menu.op.constants:
            readers.setdefault((menu.op.member, name), set()).add(menu.op.node.op_type)
    return {name for (_, name), op_types in readers.items() if len(op_types) > 1}
