"""Step 4: the recipes that each op may take, given the target and the user's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from narrowcast.errors import SpecError
from narrowcast.graph.walk import name_of
from narrowcast.measure.shapes import Scene
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import PRONE_TO_OVERFLOW, class_of
from narrowcast.recipes.ops import Op
from narrowcast.recipes.registry import recipes_for
from narrowcast.recipes.rules import Restriction
from narrowcast.targets.base import Precision
from narrowcast.wording import quoted


@dataclass
class Menu:
    """What is still open to one op. Later steps strike choices off."""

    op: Op
    choices: list[Choice] = field(default_factory=list)
    listed: tuple[Choice, ...] = ()
    """The choices before pricing, which depend on no clock."""
    reason: str | None = None
    """Why a recipe is missing."""
    rule: Restriction | None = None
    offered: set[Precision] = field(default_factory=lambda: {"fp32"})

    @property
    def pinned(self) -> bool:
        """Whether a rule forbids fp32, and there is something else."""
        return self.rule is not None and "fp32" not in self.rule.precisions and bool(self.choices)

    def strike(self, choice: Choice, reason: str) -> None:
        self.choices.remove(choice)
        self.reason = reason


def usable_recipes(study: Study) -> list[Recipe]:
    spec = study.spec
    allowed = spec.allowed_precisions.union(*(rule.precisions for rule in spec.rules))
    return [
        recipe
        for recipe in recipes_for(study.runtime.target)
        if {recipe.precision, recipe.activations} <= {*allowed, None}
    ]


def list_options(study: Study, context: Context, scenes: Sequence[Scene]) -> list[Menu]:
    recipes = usable_recipes(study)
    menus = [_menu(study, context, op, recipes) for op in study.ops]
    for menu in menus:
        if menu.choices and not menu.pinned and not any(s.weight(menu.op) for s in scenes):
            menu.choices, menu.reason = [], "no sample runs it, so its error is unknown"
    _check_pins(study, menus)
    for group in tied_menus(menus):
        common = set.intersection(*({c.recipe for c in menu.choices} for menu in group))
        for menu in group:
            for choice in [c for c in menu.choices if c.recipe not in common]:
                menu.strike(choice, "another model of the set shares its weight and cannot follow")
    for menu in menus:
        menu.listed = tuple(menu.choices)
    return menus


def tied_menus(menus: Sequence[Menu]) -> list[list[Menu]]:
    """Ops that use one weight in the same way in several models of a set: they decide together."""
    groups: dict[tuple[str, ...], list[Menu]] = {}
    for menu in menus:
        if large := [name for name, tensor in menu.op.constants.items() if tensor.nbytes >= 1024]:
            groups.setdefault((menu.op.node.op_type, large[0]), []).append(menu)
    return [group for group in groups.values() if len({menu.op.member for menu in group}) > 1]


def _menu(study: Study, context: Context, op: Op, recipes: Sequence[Recipe]) -> Menu:
    rules = [study.restrictions.get(name_of(node)) for node in (op.node, op.tail)]
    # An absorbed bias stays fp32, so only a rule that names it keeps the op from absorbing it.
    names_tail = rules[1] is not None and rules[1].by_name and rules[1].precisions == {"fp32"}
    menu = Menu(op, rule=rules[0] or (rules[1] if names_tail else None))
    allowed = study.spec.allowed_precisions if menu.rule is None else menu.rule.precisions
    for recipe in recipes:
        offer = recipe.offer(op, context)
        if isinstance(offer, str) and recipe.precision in allowed:
            menu.reason = menu.reason or offer
        if offer is None or isinstance(offer, str):
            continue
        menu.offered.add(recipe.precision)
        if recipe.precision not in allowed:
            continue
        if recipe.activations not in {*allowed, *study.spec.allowed_precisions, None}:
            continue
        menu.choices.append(Choice(op, recipe, offer))
    if menu.pinned:  # a pin asks for low-precision arithmetic, where there is any
        menu.choices = [c for c in menu.choices if not c.recipe.only_stores] or menu.choices
    else:
        for choice in list(menu.choices):
            if reason := _doubt(choice, context):
                menu.strike(choice, reason)
    return menu


def _doubt(choice: Choice, context: Context) -> str | None:
    """Why a half-precision choice that could be made would not be trustworthy."""
    kind = class_of(choice.op.node)
    if kind not in PRONE_TO_OVERFLOW or not {"fp16", "bf16"} & {*choice.offer.writes.values()}:
        return None
    if kind == "accumulating" and context.emulated:
        return "it sums many values, and emulation cannot show that error"
    if not context.observations.spreads.keys() >= {*choice.recipe.ranged(choice.op, context)}:
        return "it is prone to overflow, and its range is unknown"
    return None


def _check_pins(study: Study, menus: Sequence[Menu]) -> None:
    by_rule: dict[str, list[Menu]] = {}
    for menu in menus:
        if menu.rule is not None and "fp32" not in menu.rule.precisions:
            by_rule.setdefault(menu.rule.rule, []).append(menu)
    for rule, matched in by_rule.items():
        if not (stuck := [menu for menu in matched if not menu.choices]):
            continue
        names = quoted(study.network.original_name(menu.op.node) for menu in stuck)
        reason = stuck[0].reason or f'target "{study.spec.target}" has no such recipe for it'
        if len(stuck) == len(matched):
            raise SpecError(f"{rule} cannot apply to {names}: {reason}. Allow fp32 in that rule")
        study.warnings.append(f"{names} stay in fp32 despite {rule}: {reason}.")
