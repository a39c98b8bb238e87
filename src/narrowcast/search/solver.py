"""Find the least cost within the error budgets and other caps, as a mixed-integer program.

There is a binary variable per op and option. What options can share is a *need*, with a variable
of its own: a stored weight, a converted tensor, a prepared input. A need is paid once, and not at
all if the chosen option of the tensor's producer provides it.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import scipy  # it imports its parts when they are used, and only a search uses these

from narrowcast.files.stdout import stdout_silenced
from narrowcast.goals.base import Goal, Resource
from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op

_OVERRUN = 1e3
"""Pins may leave no plan within a budget. This penalty then makes the least overrun win."""
_OVER_CAP = 1.0, 1e-3
"""Where no plan keeps within the caps, these weigh the excess and the goal: the nearest wins."""
_AMOUNTS: tuple[Resource, ...] = ("seconds", "size", "uncovered")
_CHANGING_ALL = 0.02
"""Giving up every kept option weighs as much as this share of fp32's cost."""
_LARGEST_SHARE = 1e3
"""HiGHS rejects infinite or huge coefficients."""
_SECONDS = 10.0
"""Proving a plan optimal can take minutes on a large model, long after it has been found."""


@dataclass(frozen=True)
class Cost:
    errors: Array
    seconds: float = 0.0
    size: float = 0.0
    uncovered: float = 0.0
    """This is the share of heavy arithmetic that stays in fp32."""

    @property
    def amounts(self) -> tuple[float, float, float]:
        return self.seconds, self.size, self.uncovered


@dataclass(frozen=True, eq=False)
class Option:
    choice: Choice | None
    cost: Cost
    needs: tuple[Hashable, ...] = ()
    provides: tuple[Hashable, ...] = ()
    allowed: bool = True


@dataclass(frozen=True)
class Problem:
    options: Mapping[Op, Sequence[Option]]
    """Each op's first option is fp32."""
    needs: Mapping[Hashable, Cost]
    required: Sequence[Hashable]
    ties: Sequence[Sequence[Op]]
    model_bytes: int
    """This is the size of the model with every op as it is."""
    covered: float = 0.0
    """This share of the heavy arithmetic came already quantized."""


@dataclass(frozen=True)
class Demands:
    """Demands say what one solution is to minimise, and what it must keep to."""

    goal: Goal
    budgets: Array
    binds: Array | bool = True
    """A budget that does not bind only gives the scale of its errors."""
    caps: Mapping[Resource, float] = field(default_factory=dict)
    banned: Collection[Choice] = ()
    fixed: Mapping[Op, Option] = field(default_factory=dict)
    kept: Mapping[Op, Option] = field(default_factory=dict)
    """These options stay, unless a change gains something."""


@dataclass(frozen=True)
class Solution:
    picks: Mapping[Op, Option]
    cost: Cost

    @property
    def choices(self) -> list[Choice]:
        return [option.choice for option in self.picks.values() if option.choice is not None]


class Solver:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._options = [option for options in problem.options.values() for option in options]
        self._column: dict[Hashable, int] = {
            item: index for index, item in enumerate([*self._options, *problem.needs])
        }
        costs = [*(option.cost for option in self._options), *problem.needs.values()]
        self._amounts = np.array([cost.amounts for cost in costs])
        self._errors = np.array([cost.errors for cost in costs])
        self.fp32 = self.evaluate({op: options[0] for op, options in problem.options.items()})

    def solve(self, demands: Demands, *, roughly: bool = False) -> Solution:
        """Find the best plan. `roughly` rounds the linear relaxation, which is near and fast."""
        amounts = None if roughly else self._optimise(demands, whole=True)
        if amounts is not None:
            return self._rounded(amounts)
        amounts = self._optimise(demands, whole=False)  # asked for, or the solver ran out of time
        if amounts is None:
            return self.fp32
        rounded = self._rounded(amounts)
        if roughly:
            return rounded
        # Rounding may overrun a budget, so the few ops that it leaves split are solved exactly.
        settled = {op: o for op, o in rounded.picks.items() if amounts[self._column[o]] > 1 - 1e-6}
        exact = self._optimise(replace(demands, fixed=settled), whole=True)
        return self.fp32 if exact is None else self._rounded(exact)

    def evaluate(self, picks: Mapping[Op, Option]) -> Solution:
        provided = {need for option in picks.values() for need in option.provides}
        needed = {need for option in picks.values() for need in option.needs}
        amounts = np.zeros(len(self._column))
        for item in [*picks.values(), *(needed.union(self.problem.required) - provided)]:
            amounts[self._column[item]] = 1
        return Solution(picks, self._total(amounts))

    def only(self, choices: Collection[Choice]) -> Solution:
        """Return the plan that has these choices and leaves all other ops as they are."""
        return self.evaluate(
            {
                op: next((option for option in options if option.choice in choices), options[0])
                for op, options in self.problem.options.items()
            }
        )

    def add_errors(self, further: Mapping[Choice, Array]) -> None:
        for option in self._options:
            if option.choice is not None and option.choice in further:
                self._errors[self._column[option]] += further[option.choice]

    def errors_of(self, option: Option) -> Array:
        return np.asarray(self._errors[self._column[option]])

    def coverage(self, cost: Cost) -> float:
        """Return the share of the heavy arithmetic that is in low precision."""
        return float(
            np.clip(self.fp32.cost.uncovered + self.problem.covered - cost.uncovered, 0, 1)
        )

    def _rounded(self, amounts: Array) -> Solution:
        return self.evaluate(
            {
                op: max(options, key=lambda option: float(amounts[self._column[option]]))
                for op, options in self.problem.options.items()
            }
        )

    def _total(self, amounts: Array) -> Cost:
        used = amounts > 1e-9
        return Cost(amounts[used] @ self._errors[used], *map(float, amounts @ self._amounts))

    def _optimise(self, demands: Demands, *, whole: bool) -> Array | None:
        with np.errstate(over="ignore"):
            shares = np.minimum(self._errors / demands.budgets, _LARGEST_SHARE).T
        # Each resource counts as a share of what fp32 takes.
        sizes = self.fp32.cost.seconds or 1, self.problem.model_bytes, 1
        units = dict(zip(_AMOUNTS, sizes, strict=True))
        rows = {name: row / units[name] for name, row in zip(units, self._amounts.T, strict=True)}
        weights = {**demands.goal.tie_breaks, demands.goal.minimises: 1.0}
        objective = np.array([*weights.values()]) @ [rows.get(n, shares.mean(0)) for n in weights]
        kept = [option for op, option in demands.kept.items() if len(self.problem.options[op]) > 1]
        objective[[self._column[option] for option in kept]] -= _CHANGING_ALL / max(len(kept), 1)
        budgeted = shares[np.broadcast_to(demands.binds, len(shares))]
        limited = np.vstack([budgeted, *(rows[name] for name in demands.caps)])
        most = np.r_[np.ones(len(budgeted)), [c / units[n] for n, c in demands.caps.items()]]
        overruns = [_OVERRUN] * len(budgeted) + [_OVER_CAP[0]] * len(demands.caps)
        run = partial(self._run, demands, limited, most, whole=whole)
        if not demands.caps:
            found = run(objective, overruns)
        elif (found := run(objective, None)) is None:
            found = run(objective * _OVER_CAP[1] / max(np.max(objective), 1), overruns)
        return found

    def _run(
        self,
        demands: Demands,
        limited: Array,
        most: Array,
        objective: Array,
        overruns: Sequence[float] | None,
        *,
        whole: bool,
    ) -> Array | None:
        """Keep `limited` within `most`: strictly, or with a penalty for each row's overrun."""
        count, limits = len(self._column), len(most)
        upper = np.r_[np.ones(count), np.full(limits, 0 if overruns is None else np.inf)]
        for op, options in self.problem.options.items():
            closed = [o for o in options if not o.allowed or o.choice in demands.banned]
            if op in demands.fixed:
                closed = [o for o in options if o is not demands.fixed[op]]
            for option in closed if len(closed) < len(options) else closed[1:]:
                upper[self._column[option]] = 0
        matrix, low, high = self._structure
        padded = scipy.sparse.hstack(
            [matrix, scipy.sparse.csr_array((len(low), limits))], format="csr"
        )
        rows = scipy.sparse.vstack(
            [padded, scipy.sparse.csr_array(np.c_[limited, -np.eye(limits)])]
        )
        bounds = np.r_[low, np.full(limits, -np.inf)], np.r_[high, most]
        # Scaled up, because the solver's absolute tolerances would hide the smallest ops.
        with stdout_silenced():  # HiGHS sometimes prints, whatever it is told
            result = scipy.optimize.milp(
                1e4 * np.r_[objective, overruns or np.zeros(limits)],
                constraints=scipy.optimize.LinearConstraint(rows, *bounds),
                integrality=(np.arange(count + limits) < whole * len(self._options)).astype(int),
                bounds=scipy.optimize.Bounds(0, upper),
                options={"mip_rel_gap": 1e-3, "time_limit": _SECONDS},
            )
        return None if result.x is None else np.asarray(result.x[:count])

    @cached_property
    def _structure(self) -> "tuple[scipy.sparse.csr_array, Array, Array]":
        entries: list[tuple[int, int, float]] = []
        bounds: list[tuple[float, float]] = []

        def add(
            plus: Iterable[Hashable], minus: Iterable[Hashable], low: float, high: float
        ) -> None:
            for items, sign in ((plus, 1.0), (minus, -1.0)):
                entries.extend((len(bounds), self._column[item], sign) for item in items)
            bounds.append((low, high))

        providers: dict[Hashable, list[Option]] = {}
        for option in self._options:
            for need in option.provides:
                providers.setdefault(need, []).append(option)
        for options in self.problem.options.values():
            add(options, [], 1, 1)
            for need in dict.fromkeys(need for option in options for need in option.needs):
                wanting = [option for option in options if need in option.needs]
                add([need, *providers.get(need, [])], wanting, 0, np.inf)
        for need in self.problem.required:
            add([need, *providers.get(need, [])], [], 1, np.inf)
        for first, *others in self.problem.ties:
            for other in others:
                lead, follow = (_by_recipe(self.problem.options[op]) for op in (first, other))
                for name in sorted(lead.keys() | follow.keys()):
                    add(lead.get(name, []), follow.get(name, []), 0, 0)
        rows, columns, values = zip(*entries, strict=True)
        matrix = scipy.sparse.csr_array((values, (rows, columns)), (len(bounds), len(self._column)))
        low, high = np.array(bounds).T
        return matrix, low, high


def _by_recipe(options: Sequence[Option]) -> dict[str, list[Option]]:
    return {
        "" if option.choice is None else option.choice.recipe.name: [option] for option in options
    }
