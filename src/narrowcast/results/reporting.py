"""Puts a job's findings into its report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from narrowcast.measure.scoring import Examiner
from narrowcast.metrics.warnings import mixed_scale_warning, preprocessing_warning
from narrowcast.pipeline.job import Outcome
from narrowcast.pipeline.prepare import Study
from narrowcast.report import HoldoutUse, Latency, Plan, Report, Size
from narrowcast.results.deliver import deliver_original
from narrowcast.results.explain import explain_ops
from narrowcast.results.frontier import coverage_of, trace_frontier
from narrowcast.search.loop import Candidate, Verifier
from narrowcast.search.options import Menu
from narrowcast.validate.holdout import Confirmation, Evidence
from narrowcast.validate.verdicts import DEFAULT_CONFIDENCE
from narrowcast.wording import quoted

EMULATED = "emulated, latency not measured"
_GAINS = {"latency": "faster", "size": "smaller", "coverage": "lower in precision"}
_EXAMPLES = 4


@dataclass
class Findings:
    """Filled in step by step, so that a search that ends early can still report."""

    menus: Sequence[Menu] = ()
    verifier: Verifier | None = None
    confirmation: Confirmation = field(default_factory=Confirmation)
    baselines: list[str] = field(default_factory=list)
    reused_cache: bool = False
    obstacle: str | None = None
    """What ended the search before it was done."""


def review_baseline(study: Study, examiner: Examiner, findings: Findings) -> None:
    if study.dataset.generated:
        return
    for index, requirement in enumerate(study.requirements):
        examples = islice(examiner.examples(), _EXAMPLES)
        pairs = [requirement.pairs(outputs, outputs, batch) for batch, outputs in examples]
        found = [mixed_scale_warning(requirement, pairs)]
        for output, pair in list(pairs[0].items())[:1]:
            if pair is not None:
                score = requirement.metric.score(examiner.fp32[index, output].terms)
                found.append(preprocessing_warning(requirement, score, pair))
                if requirement.metric.needs_labels or requirement.metric.name == "perplexity":
                    findings.baselines.append(f"{requirement.metric.name} {score:.4g}")
        study.warnings.extend(filter(None, found))


def conclude(study: Study, findings: Findings) -> Outcome:
    spec, verifier, confirmation = study.spec, findings.verifier, findings.confirmation
    winner, evidence = confirmation.winner, confirmation.evidence or Evidence("rejected")
    delivery = confirmation.delivery or deliver_original(study)
    choices = [] if winner is None else winner.solution.choices
    size = Size(
        fp32_bytes=study.original.size,
        tuned_bytes=delivery.files.size,
        ratio=delivery.files.size / study.original.size,
    )
    coverage = coverage_of(winner.solution.cost, verifier.solver) if winner and verifier else 0.0
    notes = list(study.notes)
    if findings.baselines and not evidence.metrics:
        notes.append(f"On the steering samples, fp32 scores {', '.join(findings.baselines)}.")
    if spec.lower_io and winner is not None:
        notes.append(f"Now in half precision at the interface: {quoted(delivery.lowered_io)}.")
    if len(study.buckets) == 1 and (pooled := study.buckets[0].pooled):
        names = quoted([study.buckets[0].name, *pooled])
        notes.append(f"The buckets {names} have too few samples each, so they were pooled.")
    menus = findings.menus or [Menu(op, reason=findings.obstacle) for op in study.ops]
    report = Report(
        accepted=winner is not None,
        verdict=None if winner is None else evidence.verdict,
        summary=_failure(study, findings)
        if winner is None
        else _success(study, winner, evidence, size, coverage),
        warnings=[*study.warnings, *_warnings(study, findings, evidence)],
        notes=notes,
        emulated=study.runtime.emulated,
        confidence=spec.confidence or DEFAULT_CONFIDENCE,
        metrics=evidence.metrics,
        buckets=evidence.buckets,
        latency=_latency(winner),
        size=size,
        coverage=coverage,
        ops=explain_ops(
            study, menus, verifier, winner.solution if winner else None, delivery.providers
        ),
        rewrites={} if winner is None else study.rewrites,
        plan=Plan(
            target=spec.target,
            recipes={choice.op.name: choice.recipe.name for choice in choices},
            full_range_int8=spec.full_range_int8,
            keep_fp32_weights=spec.keep_fp32_weights,
            lower_io=spec.lower_io,
        ),
        trials=[] if verifier is None else [each.trial for each in verifier.candidates],
        frontier=[]
        if verifier is None
        else trace_frontier(study, verifier.solver, verifier, winner),
        changed_samples=evidence.changed,
        holdout=HoldoutUse(
            steering_samples=sum(len(stratum.steering) for stratum in study.strata),
            held_out_samples=sum(len(stratum.held_out) for stratum in study.strata),
            candidates=confirmation.attempts,
            jobs=confirmation.jobs,
        ),
        spec=spec,
        environment=study.environment,
        model_sha256=study.model_sha256,
        data_sha256=study.data_sha256,
        reused_cache=findings.reused_cache,
        stage_seconds=study.clock.stage_seconds(),
        seconds=study.clock.elapsed,
    )
    study.clock.enter("confirm", "writing the report")
    study.clock.advance(1, "done")
    return Outcome(report, delivery.everything)


def _latency(winner: Candidate | None) -> Latency:
    if winner is None or winner.speedup is None or (tuned := winner.trial.latency_ms) is None:
        return Latency()
    return Latency(fp32_ms=tuned * winner.speedup, tuned_ms=tuned, speedup=winner.speedup)


def _success(
    study: Study, winner: Candidate, evidence: Evidence, size: Size, coverage: float
) -> str:
    gains = [f"{size.ratio:.0%} of the size"]
    if winner.speedup is not None:
        gains.insert(study.spec.objective == "size", f"{winner.speedup:.2f}× the speed")
    if study.runtime.emulated or study.spec.objective == "coverage":
        gains.insert(0, f"{coverage:.0%} of the arithmetic in low precision")
    sentence = f"The tuned model has {', '.join(gains[:-1])} and {gains[-1]}"
    if study.runtime.emulated:
        sentence += f" ({EMULATED})"
    if evidence.verdict == "unverified" or not evidence.metrics:
        return f"{sentence}; without data its accuracy is unverified."
    result = evidence.metrics[0]
    where = " in every bucket" if evidence.buckets else ""
    standing = {
        "confirmed": f"confirmed within {result.tolerance:g}{where}",
        "likely": f"likely within {result.tolerance:g}{where}",
        "inconclusive": f"inconclusive against {result.tolerance:g}",
    }[evidence.verdict]
    return f"{sentence}; its {result.name} loss is {result.loss:.2g}, {standing}."


def _failure(study: Study, findings: Findings) -> str:
    gain, verifier = _GAINS[study.spec.objective], findings.verifier
    if findings.confirmation.attempts:
        cause = "the held-out samples did not bear out any plan"
    elif findings.obstacle is not None:
        cause = findings.obstacle
    elif verifier is not None and verifier.passed():
        cause = f"no plan within the tolerance was measurably {gain}"
    elif any(menu.pinned for menu in findings.menus):
        cause = f"no plan that follows the rules was both within the tolerance and {gain}"
    elif any(menu.choices for menu in findings.menus):
        cause = f"no plan was both within the tolerance and {gain}"
    else:
        cause = f'no allowed recipe makes any op {gain} on target "{study.spec.target}"'
    notice = f" ({EMULATED})" if study.runtime.emulated else ""
    return f"The model is unchanged{notice}: {cause}."


def _warnings(study: Study, findings: Findings, evidence: Evidence) -> list[str]:
    warnings = []
    if study.runtime.emulated:
        warnings.append(
            f'Target "{study.spec.target}" was {EMULATED}: accuracy was checked on the CPU with '
            "true rounding, and costs were estimated. Time the model on your GPU."
        )
    if findings.confirmation.winner is None:
        return warnings
    if findings.obstacle is not None:
        warnings.append(f"This is the best plan so far: {findings.obstacle}.")
    if evidence.verdict == "inconclusive":
        warnings.append(
            "More held-out labels changed than the tolerance allows, but not significantly more, "
            "and the smooth estimate of the loss is within it. More samples would settle this."
        )
    if evidence.verdict == "unverified":
        warnings.append("No data was given, so nothing is known about the accuracy on real inputs.")
    return warnings
