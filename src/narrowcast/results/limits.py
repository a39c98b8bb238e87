"""Hold the delivered model against the user's limits, and say what stands in the way of each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.errors.wording import bytes_text, rounded_up, share_text
from narrowcast.goals.base import Resource
from narrowcast.metrics.base import Array
from narrowcast.metrics.requirements import Requirement
from narrowcast.report import LimitResult, Requires, Size, in_buckets
from narrowcast.results.findings import Findings
from narrowcast.search.limits import Footprint, Limits
from narrowcast.search.solver import Cost, Demands
from narrowcast.spec import Spec
from narrowcast.targets.releases import release_order


def review_limits(
    findings: Findings,
    spec: Spec,
    size: Size,
    requires: Requires,
    requirements: Sequence[Requirement],
) -> Iterator[LimitResult]:
    def result(name: Any, limit: float, measured: float | None, miss: str | None) -> LimitResult:
        found = LimitResult(name=name, limit=limit, measured=measured, met=miss is None)
        if miss is None:
            return found
        is_given = findings.is_check or spec.exact_plan is not None
        is_searched = name != "tolerance" and measured is not None and not is_given
        alone = Limits(size=limit) if name == "max_size" else Limits(speedup=limit)
        cause, why = _cause(findings, alone, requirements) if is_searched else (None, "")
        return found.model_copy(update={"bound_by": cause, "message": f"{miss}{why}."})

    if spec.max_size is not None:
        most, taken = spec.most_bytes(size.fp32_bytes), size.tuned_bytes
        ratio = taken / max(most, 1)
        excess = f"{share_text(ratio - 1)} over" if ratio < 2 else f"{ratio:,.1f} times"
        over = f"{excess} max_size {bytes_text(most)}"
        miss = f"The size of {bytes_text(taken)} is {over}" if taken > most else None
        yield result("max_size", most, taken, miss)
    if (least := spec.min_speedup) is not None:
        timing = findings.judged.timing
        speedup = timing.speedup if timing else None if findings.has_model else 1.0
        miss = f"Latency was not measured, so min_speedup {least:g} is not met"
        if speedup is not None:
            under = f"{share_text(1 - speedup / least)} below min_speedup {least:g}"
            miss = f"The speed-up of {speedup:.3f}× is {under}" if speedup < least else None
        yield result("min_speedup", least, speedup, miss)
    if findings.is_check and (oldest := spec.runtime_version):
        needed = requires.onnxruntime
        met = release_order(needed) <= release_order(oldest)
        message = "" if met else f"It does not run in runtime_version {oldest}."
        yield LimitResult(
            name="runtime_version", limit=oldest, measured=needed, met=met, message=message
        )
    judged = findings.judged
    results, buckets = judged.evidence.metrics, judged.evidence.buckets
    for index, wanted in enumerate(requirements[: len(results)] if judged.winner else ()):
        own = [results[index], *(each for _, each in in_buckets(results, index, buckets))]
        if any(each.verdict == "rejected" for each in own):  # only a given plan is delivered so
            miss = f"The {own[0].name} loss is over the job's tolerance of {wanted.tolerance:g}"
            yield result("tolerance", wanted.tolerance, max(each.loss or 0 for each in own), miss)


def _cause(
    findings: Findings, limit: Limits, requirements: Sequence[Requirement]
) -> tuple[str | None, str]:
    """Return what binds, and the end of a sentence, by solving without each other demand."""
    if (search := findings.search) is None:
        return (None, "") if findings.obstacle else ("recipes", ", and no allowed recipe helps")
    (resource,) = limit.resources
    forecast, budgets = search.forecast_from(findings.judged.winner), search.budgets
    # No tie-break may keep these solutions from their extremes.
    goal = replace(search.goal, minimises=resource, tie_breaks={})
    alone = replace(search.demands(budgets), goal=goal, caps={})

    def best(demands: Demands) -> Cost:
        return search.solver.solve(demands, roughly=not demands.caps).cost

    if limit.shortfall(furthest := forecast.footprint(best(replace(alone, binds=False)))):
        reach = _amount(furthest, resource)
        return "recipes", f", and at any loss the allowed recipes reach only about {reach}"
    others = search.given_limits.apart_from(resource)
    reaching = [c for c in search.candidates if c.risks is not None and not search.misses(c, limit)]
    if reaching and not any(each.trial.passed for each in reaching):
        constraints = search.constraints

        def overruns(risks: Array) -> Array:
            return np.asarray(np.nan_to_num(risks / constraints.tolerances) * constraints.binds)

        risks = min(
            (c.risks for c in reaching if c.risks is not None), key=lambda r: max(overruns(r))
        )
        place = int(np.argmax(overruns(risks)))
        name = requirements[place // constraints.buckets].metric.name
        if not risks[place] < np.inf:
            return "tolerance", f": the tolerance of {name} binds"
        needed = rounded_up(risks[place])
        return "tolerance", f": the tolerance binds, and {name} would need about {needed:g}"
    if others.resources and limit.shortfall(
        forecast.footprint(best(replace(alone, caps=others.caps(forecast))))
    ):
        other = "min_speedup" if resource == "size" else "max_size"
        return other, f": {other} binds, and within the tolerance only one of the two can be met"
    if reaching:
        return "tolerance", ": the tolerance binds, since the held-out samples rejected such a plan"
    return None, ", and the search ended before it tried such a plan: allow more trials or time"


def _amount(footprint: Footprint, resource: Resource) -> str:
    return bytes_text(footprint.size) if resource == "size" else f"{footprint.speedup:.2f}×"
