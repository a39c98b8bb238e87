"""Find the least cost within the error budgets, as a mixed-integer program.

There is a binary variable per op and option. What options can share is a *need*, with a variable
of its own: a stored weight, a converted tensor, a prepared input. A need is paid once, and not at
all if the chosen option of the tensor's producer provides it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, sparse

from narrowcast.goals.base import Goal
from narrowcast.metrics.base import Array
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.streams import stdout_to_stderr

_OVERRUN = 1e3
"""Pins may leave no plan within a budget. This penalty then makes the least overrun win."""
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
    goal: Goal
    model_bytes: int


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
        self._structure = self._constraints()
        self.fp32 = self.evaluate({op: options[0] for op, options in problem.options.items()})

    def solve(self, budgets: Array, banned: Collection[Choice] = ()) -> Solution:
        amounts = self._optimise(budgets, banned, whole=True)
        return self.evaluate(
            {
                op: max(options, key=lambda option: float(amounts[self._column[option]]))
                for op, options in self.problem.options.items()
            }
        )

    def relax(self, budgets: Array) -> Cost:
        """Return the cost of the linear relaxation, which is near the optimum and fast."""
        return self._total(self._optimise(budgets, (), whole=False))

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

    def value(self, cost: Cost) -> float:
        """Return the amount that the goal minimises. A size is that of the whole model."""
        whole = replace(cost, size=self.problem.model_bytes + cost.size - self.fp32.cost.size)
        return float(getattr(whole, self.problem.goal.minimises))

    def coverage(self, cost: Cost) -> float:
        """Return the share of the heavy arithmetic that is in low precision."""
        return float(np.clip(self.fp32.cost.uncovered - cost.uncovered, 0, 1))

    def _total(self, amounts: Array) -> Cost:
        used = amounts > 1e-9
        return Cost(amounts[used] @ self._errors[used], *map(float, amounts @ self._amounts))

    def _optimise(self, budgets: Array, banned: Collection[Choice], *, whole: bool) -> Array:
        with np.errstate(over="ignore"):
            shares = np.minimum(self._errors / budgets, _LARGEST_SHARE)
        goal = self.problem.goal
        weights = defaultdict(float, {**goal.tie_breaks, goal.minimises: 1.0})
        # Each resource counts as a share of what fp32 takes.
        seconds, size = self.fp32.cost.seconds or 1, self.problem.model_bytes
        scales = [weights["seconds"] / seconds, weights["size"] / size, weights["uncovered"]]
        objective = self._amounts @ scales + weights["errors"] * shares.mean(1)
        count, limits = len(self._column), len(budgets)
        lower, upper = np.zeros(count + limits), np.r_[np.ones(count), np.full(limits, np.inf)]
        for options in self.problem.options.values():
            closed = [o for o in options if not o.allowed or o.choice in banned]
            for option in closed if len(closed) < len(options) else closed[1:]:
                upper[self._column[option]] = 0
        matrix, low, high = self._structure
        budgeted = sparse.csr_array(np.c_[shares.T, -np.eye(limits)])
        rows = sparse.vstack([matrix, budgeted], format="csr")
        bounds = np.r_[low, np.full(limits, -np.inf)], np.r_[high, np.ones(limits)]
        # Scaled up, because the solver's absolute tolerances would hide the smallest ops.
        with stdout_to_stderr():  # HiGHS sometimes prints, whatever it is told
            result = optimize.milp(
                1e4 * np.r_[objective, np.full(limits, _OVERRUN)],
                constraints=optimize.LinearConstraint(rows, *bounds),
                integrality=(np.arange(count + limits) < whole * len(self._options)).astype(int),
                bounds=optimize.Bounds(lower, upper),
                options={"mip_rel_gap": 1e-3, "time_limit": _SECONDS},
            )
        if result.x is None and whole:  # out of time: rounding the relaxed plan comes close
            return self._optimise(budgets, banned, whole=False)
        return np.zeros(count) if result.x is None else np.asarray(result.x[:count])

    def _constraints(self) -> tuple[sparse.csr_array, Array, Array]:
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
        shape = len(bounds), len(self._column) + self._errors.shape[1]  # and an overrun per budget
        matrix = sparse.csr_array((values, (rows, columns)), shape)
        low, high = np.array(bounds).T
        return matrix, low, high


def _by_recipe(options: Sequence[Option]) -> dict[str, list[Option]]:
    return {
        "" if option.choice is None else option.choice.recipe.name: [option] for option in options
    }
