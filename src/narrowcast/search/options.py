"""List the recipes that each op may take, given the target and the user's rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from narrowcast.errors import SpecError
from narrowcast.errors.wording import quoted
from narrowcast.goals import GOALS
from narrowcast.goals.base import Resource
from narrowcast.graph.quantized import quantized_as
from narrowcast.graph.walk import name_of
from narrowcast.recipes.base import Offer, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import PRONE_TO_OVERFLOW, class_of
from narrowcast.recipes.ops import Op
from narrowcast.recipes.registry import recipes_for
from narrowcast.recipes.rules import Restriction
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS
from narrowcast.targets.base import Precision


@dataclass
class OpChoices:
    """Hold the choices that are still open to one op. Later steps drop some of them."""

    op: Op
    choices: list[Choice] = field(default_factory=list)
    listed: tuple[Choice, ...] = ()
    """These are the choices before any was timed, so they are the same in every run."""
    reason: str | None = None
    """This says why a recipe is missing from the choices."""
    rule: Restriction | None = None
    offered: set[Precision] = field(default_factory=lambda: {"fp32"})
    has_floats: bool = True
    """The target computes in floats too."""

    @property
    def pinned(self) -> bool:
        """Return whether a rule or the target forbids fp32, and the op has another choice."""
        is_ruled_out = self.rule is not None and "fp32" not in self.rule.precisions
        return (is_ruled_out or not self.has_floats) and bool(self.choices)

    def choice_of(self, recipe: Recipe | None) -> Choice | None:
        return next((choice for choice in self.choices if choice.recipe is recipe), None)

    def drop(self, choice: Choice, reason: str | None) -> None:
        self.choices.remove(choice)
        self.reason = reason


@dataclass(frozen=True)
class Listing:
    ops: Sequence[OpChoices] = ()
    warnings: Sequence[str] = ()
    planned: Mapping[Op, Choice | None] = field(default_factory=dict)
    misfits: Sequence[str] = ()
    """A given plan makes the `planned` choices, and cannot be followed at these ops."""

    @property
    def planned_choices(self) -> list[Choice]:
        return [choice for choice in self.planned.values() if choice is not None]

    def as_planned(self) -> "Listing":
        """Leave each op only the choice that the plan makes."""
        ops = [replace(e, choices=[*filter(None, [self.planned[e.op]])]) for e in self.ops]
        return replace(self, ops=ops)


def wanted_resources(spec: Spec) -> set[Resource]:
    """Return what the job minimises or limits, besides the loss."""
    limits: dict[Resource, float | None] = {"size": spec.max_size, "seconds": spec.min_speedup}
    limited = {resource for resource, limit in limits.items() if limit is not None}
    return {GOALS[spec.objective].minimises, *limited} - {"errors"}


def usable_recipes(spec: Spec) -> list[Recipe]:
    allowed = {None, *spec.allowed_precisions.union(*(rule.precisions for rule in spec.rules))}
    wanted, planned = wanted_resources(spec), spec.exact_plan.recipes if spec.exact_plan else {}
    return [
        recipe
        for recipe in recipes_for(TARGETS[spec.target])
        if {recipe.precision, recipe.activations, recipe.stored_as} <= allowed
        and (recipe.serves <= wanted or recipe.name in planned.values())
    ]


def list_choices(
    context: Context,
    spec: Spec,
    rules: Mapping[str, Restriction],
    runs: Callable[[Op], float],
    why_no_kernel: Callable[[Choice], str | None],
) -> list[OpChoices]:
    """List each op's choices. `rules` is keyed by node name; `runs` is 0 for unreached ops."""
    recipes = usable_recipes(spec)
    ops = [_choices_for(op, context, spec, rules, recipes) for op in context.ops]
    for each in ops:
        if each.choices and not each.pinned and not _is_reached(each.op, context, runs):
            each.choices, each.reason = [], "no sample runs it, so its error is unknown"
        for choice in list(each.choices):
            doubt = None if each.pinned else _doubt(choice, context)
            if any(c.recipe.name == choice.recipe.stands_in_for for c in each.choices):
                each.drop(choice, each.reason)
            elif reason := doubt or why_no_kernel(choice):
                each.drop(choice, reason)
        if each.pinned:  # a pin asks for low-precision arithmetic, where there is any
            each.choices = [c for c in each.choices if not c.recipe.only_stores] or each.choices
    for group in tied_ops(ops):
        common = set.intersection(*({c.recipe for c in each.choices} for each in group))
        for each in group:
            for choice in [c for c in each.choices if c.recipe not in common]:
                each.drop(choice, "another graph or branch shares its weight and cannot follow")
    for each in ops:
        each.listed = tuple(each.choices)
    return ops


def _is_reached(op: Op, context: Context, runs: Callable[[Op], float]) -> bool:
    if op.is_routed and op.product and not op.in_loop:  # it runs even when it gets no row
        return not context.calibration.misses(op.product.rows_key)
    return bool(runs(op))


def tied_ops(ops: Sequence[OpChoices]) -> list[list[OpChoices]]:
    """Group the ops that use one weight alike in several graphs or branches, and share a recipe."""
    groups: dict[tuple[str, ...], list[OpChoices]] = {}
    for each in ops:
        if large := [name for name, tensor in each.op.constants.items() if tensor.nbytes >= 1024]:
            groups.setdefault((each.op.node.op_type, large[0]), []).append(each)
    return [group for group in groups.values() if len({each.op.node.graph for each in group}) > 1]


def check_pins(ops: Sequence[OpChoices], context: Context) -> list[str]:
    """Warn of ops that cannot follow their rule. It is an error if none of a rule's ops can."""
    by_rule: dict[str, list[OpChoices]] = {}
    for each in ops:
        if each.rule is not None and "fp32" not in each.rule.precisions:
            by_rule.setdefault(each.rule.rule, []).append(each)
    warnings = []
    for rule, matched in by_rule.items():
        if not (stuck := [each for each in matched if not each.choices]):
            continue
        names = quoted(context.network.original_name(each.op.node) for each in stuck)
        reason = stuck[0].reason or f'target "{context.target.name}" has no such recipe for it'
        if len(stuck) == len(matched):
            raise SpecError(f"{rule} cannot apply to {names}: {reason}. Allow fp32 in that rule")
        warnings.append(f"{names} stay in fp32 despite {rule}: {reason}.")
    return warnings


def _choices_for(
    op: Op,
    context: Context,
    spec: Spec,
    rules: Mapping[str, Restriction],
    recipes: Sequence[Recipe],
) -> OpChoices:
    own, tail = (rules.get(name_of(node)) for node in (op.node, op.tail))
    # An absorbed bias stays fp32, so only a rule that names it keeps the op from absorbing it.
    names_tail = tail is not None and tail.by_name and tail.precisions == {"fp32"}
    found = OpChoices(op, rule=own or (tail if names_tail else None))
    if context.target.quantizers.everywhere:
        found.has_floats, found.offered = False, set()
    allowed = spec.allowed_precisions if found.rule is None else found.rule.precisions
    if (precision := quantized_as(op.node)) is not None:
        found.reason, found.offered = f"it came already quantized to {precision}", {precision}
        return found
    withheld: set[Precision] = set()
    for recipe in recipes:
        offer = recipe.offer(op, context)
        offer = offer and (context.lacks(f"{recipe.precision} tensors") or offer)
        is_planned = spec.exact_plan and spec.exact_plan.recipes.get(op.name) == recipe.name
        may_span = context.single_samples or is_planned
        if isinstance(offer, Offer) and recipe.spans_batch and not may_span:
            withheld.add(recipe.precision)
            continue
        if isinstance(offer, str) and recipe.precision in allowed:
            found.reason = found.reason or offer
        if offer is None or isinstance(offer, str):
            continue
        found.offered.add(recipe.precision)
        may_compute = recipe.activations in {*allowed, *spec.allowed_precisions, None}
        if may_compute and {recipe.precision, recipe.stored_as} <= {*allowed, None}:
            found.choices.append(Choice(op, recipe, offer))
    if withheld & allowed - found.offered:
        found.reason = "its range would span a whole batch, which only a batch size of 1 allows"
    return found


def _doubt(choice: Choice, context: Context) -> str | None:
    """Return why a possible half-precision choice cannot be trusted, or None if it can."""
    kind = class_of(choice.op.node)
    if kind not in PRONE_TO_OVERFLOW or not choice.offer.is_half:
        return None
    if kind == "accumulating" and not context.sums_are_real:
        return "it sums many values, and emulation cannot show that error"
    if not context.calibration.distributions.keys() >= {*choice.recipe.ranged(choice.op, context)}:
        return "it is prone to overflow, and its range is unknown"
    return None
