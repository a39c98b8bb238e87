"""Say for each op what was chosen and why."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from narrowcast.errors.wording import share_text
from narrowcast.goals import GOALS
from narrowcast.goals.base import Goal
from narrowcast.graph.contrib import is_described
from narrowcast.graph.formulas import stored_form
from narrowcast.graph.quantized import is_computed_once, precision_of, quantized_as
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import is_op, name_of
from narrowcast.metrics.base import Array
from narrowcast.recipes.base import UNCHANGED
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import FLOAT, Op
from narrowcast.report import OpResult
from narrowcast.results.findings import Findings
from narrowcast.search.loop import Finalist, PlanSearch
from narrowcast.search.options import OpChoices
from narrowcast.search.solver import Cost, Option, Solution
from narrowcast.spec import Spec
from narrowcast.targets.base import Precision, Target


def explain_ops(
    findings: Findings, ops: Sequence[Op], target: Target, spec: Spec
) -> list[OpResult]:
    """Report each float op's recipe and reason. Without a winning plan, all are unchanged."""
    winner, search, results = findings.judged.winner, findings.search, []
    is_planned = spec.exact_plan is not None or search is None
    planned = findings.listing.planned if is_planned else None
    explainer = _Explainer(winner, search, GOALS[spec.objective], planned) if winner else None
    for listed in findings.listing.ops or [OpChoices(op, reason=findings.obstacle) for op in ops]:
        op, dtype = listed.op, _float_type(listed.op)
        if dtype is None:
            continue
        result = OpResult(
            name=op.name,
            op_type=op.node.op_type,
            precision=_own_precision(op, dtype),
            recipe=UNCHANGED,
            reason=_without_choice(listed, dtype, target.name),
            precisions=sorted(listed.offered),
            provider=findings.providers.get(op.name),
        )
        if explainer is not None and (listed.choices or (is_planned and listed.listed)):
            result = result.model_copy(update=explainer.describe(listed))
        if (found := findings.judged.departures.get(op.name)) is not None:
            runtime = target.runtime
            reason = f"the plan has it in {result.precision}, but {runtime} runs it in {found}"
            result = result.model_copy(update={"precision": found, "reason": reason})
        if (refusal := findings.judged.refusals.get(op.name)) is not None:
            reason = f"it stays on the CPU: {refusal}"
            result = result.model_copy(update={"reason": reason})
        results.append(result)
    return results


def _float_type(op: Op) -> ir.DataType | None:
    """Return the op's float type, or None if it only handles integers, booleans or text."""
    types = [tensor_type(value) for value in (*op.node.inputs, *op.node.outputs) if value]
    floats = [dtype for dtype in types if dtype is not None and dtype.is_floating_point()]
    if FLOAT in floats or quantized_as(op.node) or (not floats and (op.product or None in types)):
        return FLOAT
    return next(iter(floats), None)


def _own_precision(op: Op, dtype: ir.DataType) -> Precision:
    """Return the precision that an op came with: that of its arithmetic, or else of its weight."""
    stored = [tensor for each in op.constants.values() for tensor in stored_form(each)]
    weight = max(stored, key=lambda tensor: tensor.size, default=None)
    is_unpacked = weight is not None and all(weight is not each for each in op.constants.values())
    return quantized_as(op.node) or precision_of(weight.dtype if weight and is_unpacked else dtype)


def _without_choice(listed: OpChoices, dtype: ir.DataType, target: str) -> str:
    node = listed.op.node
    if (precision := quantized_as(node)) is not None:
        return f"it came already quantized to {precision}"
    if dtype != FLOAT:
        return f"the model already has it in {dtype.name.lower()}"
    if listed.rule is not None and listed.rule.precisions == {"fp32"}:
        own = _own_precision(listed.op, dtype)
        kept = "in fp32" if own == "fp32" else f"as it came, with its weight in {own}"
        return f"{listed.rule.rule} keeps it {kept}"
    if listed.choices:
        return "no plan was accepted"
    if listed.reason is not None:
        return listed.reason
    if node.domain and not is_described(node):
        return f"operators of the domain {node.domain} are left alone"
    if class_of(node) == "low" and not listed.op.product and listed.offered == {"fp32"}:
        if not any(map(is_computed_once, node.inputs)):
            return "it has no weight: all of its inputs are computed as the model runs"
        if is_op(node, "MatMul", "Gemm"):
            return "its weight is small, is shared in another layout, or is no matrix on its right"
    if len(listed.offered) > 1:
        offered = ", ".join(sorted(listed.offered - {"fp32"}))
        return f"it can take only {offered}, which the job rules out"
    return f'no allowed recipe applies to this {node.op_type} on target "{target}"'


class _Explainer:
    def __init__(
        self,
        winner: Finalist,
        search: PlanSearch | None,
        goal: Goal,
        planned: Mapping[Op, Choice | None] | None,
    ) -> None:
        """Without a search, no op's error or time has been measured."""
        self._solver, self._planned = winner.solver, planned
        self._banned = search.banned if search else {}
        self._budgets = search.budgets if search else np.ones(1)
        # Where the loss is the goal, ops are lowered for the sake of a limit.
        is_limited = search is not None and goal.needs_limits
        self._resource = search.limits.resources[0] if search and is_limited else goal.minimises
        self._superlative = "the cheapest" if is_limited else goal.superlative
        self._solution = solution = winner.solution
        self._is_timed = winner.timing is not None and search is not None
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
        if self._planned is not None:
            return "the given plan leaves it as it is"
        for choice in listed.choices:
            if (cause := self._banned.get(choice)) is not None:
                return f"with {choice.recipe.name}, {cause}"
        options = self._solver.problem.options[listed.op]
        useful = [o for o in options[1:] if self._value(o) < self._value(options[0])]
        least = min((self._error(option) for option in useful), default=0.0)
        if least > 0.005:
            return f"its safest useful recipe would take {share_text(least)} of the error budget"
        return "quantizing it would save too little to pay for its conversions and its error"

    def _why_lowered(self, listed: OpChoices, option: Option) -> str:
        if listed.pinned and listed.rule is not None:
            return f"{listed.rule.rule} asks for it"
        if self._planned and option.choice is self._planned.get(listed.op):
            return "the given plan asks for it"
        options = self._solver.problem.options[listed.op]
        best = min(options, key=self._value)
        if best.choice is None and self._value(best) < self._value(option):
            return "it follows its neighbours, which saves conversions"
        if (
            self._value(options[0]) <= self._value(option)
            and option.choice
            and option.choice.offer.weights
        ):
            return "it saves bytes, and is within the error budget"
        if best.choice is None or self._value(best) >= 0.99 * self._value(option):
            return f"{self._superlative} recipe, and within the error budget"
        cheaper = [o for o in options[1:] if self._value(o) < 0.99 * self._value(option)]
        best = min(cheaper, key=self._error)
        assert best.choice is not None
        share = share_text(self._error(best))
        return f"{best.choice.recipe.name} is cheaper, but would take {share} of the error budget"

    def _own(self, option: Option) -> Cost:
        return replace(option.cost, errors=self._solver.errors_of(option))

    def _costs(self, option: Option) -> list[Cost]:
        needs = [need for need in option.needs if not _is_form(need)]
        return [self._own(option), *(self._solver.problem.needs[need] for need in needs)]

    def _value(self, option: Option) -> float:
        return float(sum(getattr(cost, self._resource) for cost in self._costs(option)))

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
