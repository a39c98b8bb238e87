"""Put a job's outcome into words."""

from collections.abc import Iterator

from narrowcast.data.split import Split
from narrowcast.goals.base import Goal
from narrowcast.measure.harness import Harness
from narrowcast.report import in_buckets, nearest_limit
from narrowcast.results.findings import Findings
from narrowcast.runtime.sessions import Runtime
from narrowcast.search.evaluator import Timing
from narrowcast.spec import Spec
from narrowcast.validate.holdout import Evidence
from narrowcast.wording import EMULATED, SOFTWARE, quoted

_BUSY = 0.15


def summarise(findings: Findings, goal: Goal, runtime: Runtime, size_ratio: float) -> str:
    cause = EMULATED if runtime.emulated else SOFTWARE
    notice, evidence = "" if runtime.is_timed else f" ({cause})", findings.evidence
    if not findings.has_model:
        return f"The model is unchanged{notice}: {_why_unchanged(findings, goal, runtime)}."
    if evidence.fault is not None:
        return f"The tuned model is broken: {evidence.fault.rstrip('.')}."
    gains = {"size": f"{size_ratio:.0%} of the size"}
    if (timing := findings.timing) is not None:
        gains = {"seconds": f"{timing.speedup:.2f}× the speed"} | gains
    if findings.winner is not None and (timing is None or goal.needs_low_arithmetic):
        gains = {"uncovered": f"{findings.coverage:.0%} of the arithmetic in low precision"} | gains
    *first, last = (gains[name] for name in sorted(gains, key=lambda name: name != goal.minimises))
    listed = " and ".join(filter(None, [", ".join(first), last]))
    return f"The tuned model has {listed}{notice}; {describe_loss(evidence)}."


def describe_loss(evidence: Evidence) -> str:
    """Give the verdict on the metric that is nearest its limit."""
    if evidence.verdict == "unverified" or not evidence.metrics:
        return "without data its accuracy is unverified"
    index = nearest_limit(evidence.metrics, evidence.buckets)
    result, verdict, where = evidence.metrics[index], evidence.verdict, ""
    if verdict in ("confirmed", "likely"):
        where = " in every bucket" if evidence.buckets else ""
    elif result.verdict != verdict:
        own = in_buckets(evidence.metrics, index, evidence.buckets)
        name, result = next(pair for pair in own if pair[1].verdict == verdict)
        where = f' in bucket "{name}"'
    standing = {"rejected": "over the tolerance of", "inconclusive": "inconclusive against"}
    loss = "unbounded" if result.loss is None else f"{result.loss:.2g}"
    is_shared = sum(each.name == result.name for each in evidence.metrics) > 1
    output = f' on "{result.output}"' if is_shared else ""
    return (
        f"its {result.name} loss{output} is {loss}, "
        f"{standing.get(verdict, f'{verdict} within')} {result.tolerance:g}{where}"
    )


def list_notes(findings: Findings, split: Split, *, lower_io: bool) -> Iterator[str]:
    yield from findings.notes
    if findings.baselines and not findings.evidence.metrics:
        yield f"On the steering samples, fp32 scores {', '.join(findings.baselines)}."
    if lower_io and findings.delivery is not None:
        yield f"Now in half precision at the interface: {quoted(findings.delivery.lowered_io)}."
    if fallen := findings.ops_on_cpu:
        yield f"ONNX Runtime runs these ops on the CPU, not on the GPU: {quoted(fallen)}."
    if len(split.buckets) == 1 and (pooled := split.buckets[0].pooled):
        names = quoted([split.buckets[0].name, *pooled])
        yield f"The buckets {names} have too few samples each, so they were pooled."


def list_warnings(findings: Findings, harness: Harness, spec: Spec) -> Iterator[str]:
    runtime = harness.runtime
    yield from findings.warnings
    if runtime.emulated:
        yield (
            f'Target "{runtime.target.name}" was {EMULATED}: accuracy was checked on the CPU with '
            "true rounding, and costs were estimated. Time the model on your GPU."
        )
        choices = [] if findings.winner is None else findings.winner.solution.choices
        if spec.confidence is not None or any(choice.offer.is_half for choice in choices):
            yield (
                "The GPU's kernels may add to the loss of half precision, so emulation never "
                "confirms it. Tune on the device for a verdict to rely on."
            )
    elif runtime.gpu is not None and runtime.gpu.is_software:
        yield (
            f"The job ran on {runtime.gpu.name}. The accuracy is that of the provider's own "
            "kernels, but costs were estimated. Time the model on your GPU."
        )
    if not findings.has_model:
        return
    if unjudged := _unjudged_members(harness):
        yield f"No judged sample goes to {quoted(unjudged)}, so the verdict says nothing about it."
    for precision in sorted(set(findings.departures.values())):
        names = quoted(name for name, own in findings.departures.items() if own == precision)
        yield (
            f"ONNX Runtime runs {names} in {precision}, against the plan. The loss and the speed "
            "were measured that way."
        )
    if (timing := findings.timing) is not None:
        yield from _timing_warnings(timing, spec.min_speedup)
    if findings.obstacle is not None:
        yield f"This is the best plan so far: {findings.obstacle}."
    if findings.evidence.verdict == "inconclusive":
        yield (
            "More held-out labels changed than the tolerance allows, but not significantly more, "
            "and the smooth estimate of the loss is within it. More samples would settle this."
        )
    if findings.is_check and findings.evidence.verdict == "likely" and not findings.accepted:
        yield f"The samples do not confirm the tolerance at the level of {spec.confidence:g}."
    if spec.from_plan and findings.plan_fault is None and spec.tolerance is None:
        yield "The job has no tolerance, so the given plan would hold at any loss: give one."
    if findings.evidence.verdict == "unverified":
        yield "No data was given, so nothing is known about the accuracy on real inputs."


def _unjudged_members(harness: Harness) -> list[str]:
    members, split = harness.workload.interface.members, harness.split
    judged = {
        split.dataset.member(subset.held_out[0]) for subset in split.subsets if subset.held_out
    }
    return [each.name for each in members if each.name not in judged] if len(members) > 1 else []


def _timing_warnings(timing: Timing, gate: float | None) -> Iterator[str]:
    interval = f"between {timing.least_speedup:.2f}× and {timing.most_speedup:.2f}×"
    if timing.waiting > _BUSY:
        yield (
            f"Other work had the processor for {timing.waiting:.0%} of the timing, so the times "
            f"are too long, and the speed-up ({interval}) is unsure. Time it on an idle machine."
        )
    elif not timing.is_settled:
        yield f"The timing stayed noisy: the speed-up is {interval}. Time it on an idle machine."
    elif gate is not None and timing.least_speedup < gate < timing.most_speedup:
        yield f"The speed-up is {interval}, so min_speedup {gate:g} is too close to call."


def _why_unchanged(findings: Findings, goal: Goal, runtime: Runtime) -> str:
    gain = goal.comparative
    if findings.obstacle is not None and not (findings.held_out_plans and findings.search):
        return findings.obstacle
    if findings.held_out_plans:
        return "the held-out samples did not bear out any plan"
    if findings.search is not None and findings.search.passed():
        return (
            f"no plan{'' if goal.needs_limits else ' within the tolerance'} was measurably {gain}"
        )
    if any(each.pinned for each in findings.ops):
        return f"no plan that follows the rules was both within the tolerance and {gain}"
    if any(each.choices for each in findings.ops):
        return f"no plan was both within the tolerance and {gain}"
    return f'no allowed recipe makes any op {gain} on target "{runtime.target.name}"'
