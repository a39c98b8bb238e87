"""Put a job's outcome into words."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from narrowcast.backends.base import Backend
from narrowcast.data.split import Split
from narrowcast.errors.wording import listed, quoted, rounded_up
from narrowcast.goals.base import Goal
from narrowcast.measure.harness import Harness
from narrowcast.metrics.bounds import FEWEST_TO_CONFIRM
from narrowcast.report import LEAST_COVERAGE, in_buckets, nearest_limit, rank
from narrowcast.results.findings import Findings
from narrowcast.search.evaluator import Timing
from narrowcast.spec import Spec
from narrowcast.validate.holdout import Evidence

_BUSY = 0.15


def summarise(findings: Findings, goal: Goal, harness: Harness, size_ratio: float) -> str:
    cause, evidence = harness.backend.why_untimed, findings.judged.evidence
    notice = f" ({cause})" if cause else ""
    if not findings.has_model:
        if harness.backend.target.quantizers.everywhere:
            notice = f", and not fit for {harness.backend.target.hardware}"
        return f"The model is unchanged{notice}: {_why_unchanged(findings, goal, harness)}."
    if evidence.fault is not None:
        return f"The tuned model is broken: {evidence.fault.rstrip('.')}."
    gains = {"size": f"{size_ratio:.0%} of the size"}
    if (timing := findings.judged.timing) is not None:
        gains = {"seconds": f"{timing.speedup:.2f}× the speed"} | gains
    winner = findings.judged.winner
    if winner and winner.coverage >= LEAST_COVERAGE and (not timing or goal.needs_low_arithmetic):
        low = "8 bits" if harness.backend.target.quantizers.everywhere else "low precision"
        gains = {"uncovered": f"{winner.coverage:.0%} of the arithmetic in {low}"} | gains
    *first, last = (gains[name] for name in sorted(gains, key=lambda name: name != goal.minimises))
    gained = " and ".join(filter(None, [", ".join(first), last]))
    loss = describe_loss(evidence, findings.baseline.doubt)
    return f"The tuned model has {gained}{notice}; {loss}."


def describe_loss(evidence: Evidence, doubt: str | None) -> str:
    """Give the verdict on the metric that is nearest its limit."""
    if evidence.verdict == "unverified" or not evidence.metrics:
        return f"its accuracy is unverified, since {doubt}"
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
    is_shared = result.is_guard or sum(each.name == result.name for each in evidence.metrics) > 1
    output = f' on "{result.output}"' if is_shared else ""
    return (
        f"its {result.name} loss{output} is {loss}, "
        f"{standing.get(verdict, f'{verdict} within')} {result.tolerance:g}{where}"
    )


def describe_evidence(findings: Findings, split: Split, spec: Spec) -> str | None:
    """Say what would settle a verdict short of confirmed, in the samples that a user gives."""
    evidence = findings.judged.evidence
    if not findings.has_model or evidence.verdict in ("confirmed", "rejected"):
        return None
    results = [(f' in bucket "{b.name}"', each) for b in evidence.buckets for each in b.metrics]
    results += [("", each) for each in evidence.metrics]

    def in_all(held_out: int) -> int:
        return int(rounded_up(split.holdout.samples_for(held_out)))

    def most(counts: Iterable[tuple[int | None, str]]) -> str | None:
        count, where = max(((n or math.inf, where) for n, where in counts), default=(math.inf, ""))
        return None if count == math.inf else f"{in_all(int(count)):,} samples{where}"

    if not (weak := [(where, each) for where, each in results if not each.passes(spec.accept)]):
        unsettled = (pair for pair in results if pair[1].verdict != "confirmed")
        needed = most((each.samples_to_confirm, where) for where, each in unsettled)
        return None if evidence.unjudged else needed and f"About {needed} would confirm it."
    level = "likely" if rank(evidence.verdict) >= rank("likely") else "unverified"
    remedy = "give more samples or a looser tolerance"
    if evidence.verdict == "unverified":
        needed = f"{in_all(FEWEST_TO_CONFIRM):,} real samples or more"
        remedy = f"give {needed}" if split.dataset.generated else "see to that"
    elif needed := most((each.samples_to_pass, where) for where, each in weak):
        remedy = f"about {needed} would do"
    if evidence.unjudged and evidence.verdict != "unverified":
        remedy = "let the backend judge more samples with a longer --timeout"
    return f"That is too little evidence to pass: {remedy}, or accept it with --accept {level}."


def list_notes(findings: Findings, harness: Harness, *, lower_io: bool) -> Iterator[str]:
    split, evidence, delivery = harness.split, findings.judged.evidence, findings.judged.delivery
    guards = [f'"{e.output}" by {e.name}' for e in evidence.metrics if e.is_guard]
    if any(each.is_guard for each in harness.requirements):
        held = listed(guards) if guards else "what the metric cannot see"
        yield f"Guards compare {held} with fp32. --ignore-output NAME waives those of an output."
    if findings.baseline.scores and not evidence.metrics:
        yield f"On the calibration set, fp32 scores {', '.join(findings.baseline.scores)}."
    if variants := list(harness.backend.variants):
        yield f"Other machines compute otherwise, so the verdict also covers {listed(variants)}."
    if lower_io and delivery is not None:
        yield f"Now in half precision at the interface: {quoted(delivery.lowered_io)}."
    if fallen := findings.ops_on_cpu:
        why = findings.judged.refusals
        named = [f'"{name}" ({why[name]})' if name in why else f'"{name}"' for name in fallen]
        yield f"ONNX Runtime runs these ops on the CPU, not on the device: {listed(named)}."
    if evidence.unjudged:
        held_out = sum(len(subset.held_out) for subset in split.subsets)
        yield (
            f"The backend had time for {held_out - evidence.unjudged:,} of the {held_out:,} "
            "held-out samples, and only those count. A longer --timeout lets it judge more."
        )
    if not evidence.is_faithful:
        yield "The device computes this model's float ops in fp16, so only it can confirm the loss."
    if len(split.buckets) == 1 and (pooled := split.buckets[0].pooled):
        names = quoted([split.buckets[0].name, *pooled])
        yield f"The buckets {names} have too few samples each, so they were pooled."


def list_warnings(findings: Findings, backend: Backend, spec: Spec) -> Iterator[str]:
    yield from (*findings.baseline.warnings, *findings.listing.warnings)
    yield from filter(None, [backend.caveat])
    if not findings.has_model:
        return
    judged = findings.judged
    for precision in sorted(set(judged.departures.values())):
        names = quoted(name for name, own in judged.departures.items() if own == precision)
        yield (
            f"{backend.target.runtime} runs {names} in {precision}, against the plan. "
            "The loss and the speed were measured that way."
        )
    if judged.timing is not None:
        yield from _timing_warnings(judged.timing, spec.min_speedup)
    if findings.obstacle is not None:
        yield f"This is the best plan so far: {findings.obstacle}."
    if judged.evidence.verdict == "inconclusive":
        yield (
            "More held-out labels changed than the tolerance allows, but not significantly more, "
            "and the smooth estimate of the loss is within it. More samples would settle this."
        )
    if findings.is_check and judged.evidence.verdict == "likely" and not judged.accepted:
        yield f"The samples do not confirm the tolerance at the level of {spec.confidence:g}."
    if spec.from_plan and findings.plan_fault is None and spec.tolerance is None:
        yield "The job has no tolerance, so the given plan would hold at any loss: give one."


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


def _why_unchanged(findings: Findings, goal: Goal, harness: Harness) -> str:
    gain, search, ops = goal.comparative, findings.search, findings.listing.ops
    if findings.obstacle is not None and not (findings.judged.is_made and search):
        return findings.obstacle
    if findings.judged.is_made:
        evidence = findings.judged.evidence
        last = evidence.fault or describe_loss(evidence, findings.baseline.doubt)
        return f"the held-out samples did not bear out any plan (of the last, {last})"
    lowered = [each for each in (search.candidates if search else ()) if each.solution.choices]
    if any(each.trial.passed for each in lowered) or (search and search.passed() and not lowered):
        within = "" if goal.needs_limits else " within the tolerance"
        return f"no plan{within} was measurably {gain}"
    sample, has_choices = findings.baseline.nan_sample, any(each.choices for each in ops)
    # Without a trial, the probes have met the NaN already.
    is_broken = any(each.assessment is None for each in lowered) if lowered else has_choices
    if sample is not None and is_broken:
        return (
            f"the original gives only NaN for sample {sample}, which a quantized op does not pass "
            "on: remove or mend such samples"
        )
    pinned = " that follows the rules" * any(each.pinned for each in ops)
    if pinned or has_choices:
        cause = _binding_guards(findings, harness)
        return f"no plan{pinned} was both within the tolerance and {gain}{cause}"
    return f'no allowed recipe makes any op {gain} on target "{harness.backend.target.name}"'


def _binding_guards(findings: Findings, harness: Harness) -> str:
    """Name the outputs whose guards rule out a plan that the user's own requirements allow."""
    guards = [each for each in harness.requirements if each.is_guard]
    if (search := findings.search) is None or not guards:
        return ""
    is_guard = np.repeat(
        [each.is_guard for each in harness.requirements], len(harness.split.buckets)
    )
    demands = search.demands(search.budgets)
    freer = search.solver.solve(replace(demands, binds=demands.binds & ~is_guard), roughly=True)
    is_over = (freer.cost.errors > demands.budgets).reshape(len(harness.requirements), -1)
    binding = [r for r, over in zip(harness.requirements, is_over, strict=True) if any(over)]
    members = harness.workload.interface.members
    outputs = {name for r in binding if r.is_guard for m in members for name in r.reads(m)}
    return f", because of the guards on {quoted(sorted(outputs))}" if outputs else ""
