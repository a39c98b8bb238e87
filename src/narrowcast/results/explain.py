"""Say for each op what was chosen and why."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import is_described
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import name_of
from narrowcast.metrics.base import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import FLOAT, Op
from narrowcast.report import OpResult
from narrowcast.results.findings import Findings
from narrowcast.search.loop import Candidate, PlanSearch
from narrowcast.search.options import OpChoices
from narrowcast.search.solver import Cost, Option, Solution
from narrowcast.targets.base import Precision

UNCHANGED = "unchanged"
_OWN_PRECISIONS: dict[ir.DataType | None, Precision] = {
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
}


def explain_ops(findings: Findings, context: Context) -> list[OpResult]:
    """Report each float op's recipe and reason. Without a winning plan, all are unchanged."""
    explainer = None
    if findings.search is not None and findings.winner is not None:
        explainer = _Explainer(findings.search, findings.winner)
    results = []
    for listed in findings.ops or [OpChoices(op, reason=findings.obstacle) for op in context.ops]:
        op, dtype = listed.op, _float_type(listed.op)
        if dtype is None:
            continue
        result = OpResult(
            name=op.name,
            op_type=op.node.op_type,
            precision=_OWN_PRECISIONS.get(dtype, "fp32"),
            recipe=UNCHANGED,
            reason=_without_choice(listed, dtype, context.target.name),
            precisions=sorted(listed.offered),
            provider=findings.providers.get(op.name),
        )
        if explainer is not None and listed.choices:
            result = result.model_copy(update=explainer.describe(listed))
        results.append(result)
    return results


def _float_type(op: Op) -> ir.DataType | None:
    """Return the op's float type, or None if it only handles integers, booleans or text."""
    types = [tensor_type(value) for value in (*op.node.inputs, *op.node.outputs) if value]
    floats = [dtype for dtype in types if dtype is not None and dtype.is_floating_point()]
    if FLOAT in floats or (not floats and (op.product or None in types)):
        return FLOAT
    return next(iter(floats), None)


def _without_choice(listed: OpChoices, dtype: ir.DataType, target: str) -> str:
    node = listed.op.node
    if dtype != FLOAT:
        return f"the model already has it in {dtype.name.lower()}"
    if listed.rule is not None and listed.rule.precisions == {"fp32"}:
        return f"{listed.rule.rule} keeps it in fp32"
    if listed.choices:
        return "no plan was accepted"
    if listed.reason is not None:
        return listed.reason
    if node.domain and not is_described(node):
        return f"operators of the domain {node.domain} are left alone"
    return f'no allowed recipe applies to this {node.op_type} on target "{target}"'


class _Explainer:
    def __init__(self, search: PlanSearch, winner: Candidate) -> None:
        self._solver, self._banned, self._budgets = search.solver, search.banned, search.budgets
        self._solution = solution = winner.solution
        self._is_timed = winner.timing is not None
        self._before = self._shares(self._solver.fp32)
        self._after = self._shares(solution)
        self._total = self._of_budget(solution.cost.errors, np.sum) or 1.0

    def describe(self, listed: OpChoices) -> dict[str, object]:
        op = listed.op
        option, before, after = self._solution.picks[op], self._before[op], self._after[op]
        if option.choice is None:
            return {"reason": self._why_fp32(listed)}
        absorbs = op.tail is not None and not option.choice.recipe.only_stores
        return {
            "precision": option.choice.recipe.precision,
            "recipe": option.choice.recipe.name,
            "reason": self._why_lowered(listed, option),
            "error_share": self._of_budget(after.errors, np.sum) / self._total,
            "time_saved_ms": 1000 * (before.seconds - after.seconds) if self._is_timed else None,
            "bytes_saved": round(before.size - after.size),
            "merged": [name_of(op.tail)] if absorbs else [],
        }

    def _why_fp32(self, listed: OpChoices) -> str:
        for choice in listed.choices:
            if (cause := self._banned.get(choice)) is not None:
                return f"with {choice.recipe.name}, {cause}"
        options = self._solver.problem.options[listed.op]
        useful = [o for o in options[1:] if self._value(o) < self._value(options[0])]
        least = min((self._error(option) for option in useful), default=0.0)
        if least > 0.005:
            return f"its safest useful recipe would take {_percent(least)} of the error budget"
        return "lowering it would save too little to pay for its conversions and its error"

    def _why_lowered(self, listed: OpChoices, option: Option) -> str:
        if listed.pinned and listed.rule is not None:
            return f"{listed.rule.rule} asks for it"
        options = self._solver.problem.options[listed.op]
        best = min(options, key=self._value)
        if best.choice is None and self._value(best) < self._value(option):
            return "it follows its neighbours, which saves conversions"
        if best.choice is None or self._value(best) >= 0.99 * self._value(option):
            return f"{self._solver.problem.goal.superlative} recipe, and within the error budget"
        share = _percent(self._error(best))
        return f"{best.choice.recipe.name} is cheaper, but would take {share} of the error budget"

    def _own(self, option: Option) -> Cost:
        return replace(option.cost, errors=self._solver.errors_of(option))

    def _costs(self, option: Option) -> list[Cost]:
        needs = [need for need in option.needs if not _is_form(need)]
        return [self._own(option), *(self._solver.problem.needs[need] for need in needs)]

    def _value(self, option: Option) -> float:
        resource = self._solver.problem.goal.minimises
        return float(sum(getattr(cost, resource) for cost in self._costs(option)))

    def _error(self, option: Option) -> float:
        return sum(self._of_budget(cost.errors, np.max) for cost in self._costs(option))

    def _of_budget(self, errors: Array, reduce: Callable[[Array], float]) -> float:
        with np.errstate(over="ignore"):
            return min(float(reduce(errors / self._budgets)), 1e30)

    def _shares(self, solution: Solution) -> dict[Op, Cost]:
        """Return each op's own cost plus its part of the costs that it shares."""
        provided = {need for option in solution.picks.values() for need in option.provides}
        users = Counter(need for option in solution.picks.values() for need in option.needs)
        shares = {}
        for op, option in solution.picks.items():
            parts = [(self._own(option), 1)]
            parts += [
                (self._solver.problem.needs[n], users[n]) for n in option.needs if n not in provided
            ]
            shares[op] = Cost(
                np.sum([cost.errors / count for cost, count in parts], axis=0),
                sum(cost.seconds / count for cost, count in parts),
                sum(cost.size / count for cost, count in parts),
            )
        return shares


def _is_form(need: Hashable) -> bool:
    return isinstance(need, tuple) and need[0] in ("form", "made narrow")


def _percent(share: float) -> str:
    return "over 1,000%" if share > 10 else f"{share:.{0 if share >= 0.1 else 1}%}"
