"""Put a job's findings into its report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from narrowcast.goals import GOALS
from narrowcast.measure.harness import Harness
from narrowcast.metrics.bounds import DEFAULT_CONFIDENCE
from narrowcast.recipes.lowering import Choice, recipe_names
from narrowcast.recipes.ops import Op
from narrowcast.report import Environment, HoldoutUse, Latency, Report, Requires, Size
from narrowcast.results.changes import compare_plans
from narrowcast.results.explain import explain_ops
from narrowcast.results.findings import Findings
from narrowcast.results.frontier import trace_frontier
from narrowcast.results.limits import review_limits
from narrowcast.results.summary import describe_evidence, list_notes, list_warnings, summarise
from narrowcast.spec import PLAN_OPTIONS, Plan, Spec


@dataclass(frozen=True)
class Provenance:
    """Provenance records what a result was made from."""

    spec: Spec
    environment: Environment
    model_sha256: str
    data_sha256: str | None
    notes: list[str]
    """These tell of choices that were made for the user."""
    source: str | None
    data_format: str | None
    checked_sha256: str | None = None
    rewrites: dict[str, int] = field(default_factory=dict)

    @property
    def samples_sha256(self) -> str:
        return self.data_sha256 or self.model_sha256  # generated inputs follow from the model


def build_report(
    findings: Findings,
    origin: Provenance,
    harness: Harness,
    size: Size,
    requires: Requires,
    holdout: HoldoutUse,
    model_ops: Sequence[Op] = (),
) -> Report:
    spec, search, judged = origin.spec, findings.search, findings.judged
    winner, evidence = judged.winner, judged.evidence
    rewrites, latency = {} if winner is None else origin.rewrites, Latency()
    if (timing := judged.timing) is not None:
        latency = Latency(
            fp32_ms=timing.fp32_ms,
            tuned_ms=timing.tuned_ms,
            speedup=timing.speedup,
            speedup_lower=timing.least_speedup,
            speedup_upper=timing.most_speedup,
        )
    limits = list(review_limits(findings, spec, size, requires, harness.requirements))
    ops = explain_ops(findings, model_ops, harness.backend.target, spec)

    def plan_of(choices: Sequence[Choice], rewrites: Iterable[str] = origin.rewrites) -> Plan:
        options = spec.model_dump(include={*PLAN_OPTIONS})
        return Plan(recipes=recipe_names(choices), rewrites=list(rewrites), **options)

    plan = plan_of(() if winner is None else winner.solution.choices, rewrites)
    from_plan = spec.from_plan and compare_plans(spec.from_plan, plan, ops, findings.plan_fault)
    sentences = [summarise(findings, GOALS[spec.objective], harness, size.ratio)]
    sentences += filter(None, [describe_evidence(findings, harness.split, spec)])
    if findings.has_model:
        sentences.append(requires.sentence())
    sentences += [limit.message for limit in limits if not limit.met]
    report = Report(
        accepted=judged.accepted,
        verdict=evidence.verdict if findings.has_model else None,
        summary=" ".join(sentences + ([from_plan.message] if from_plan else [])),
        warnings=list(list_warnings(findings, harness.backend, spec)),
        notes=[*origin.notes, *list_notes(findings, harness, lower_io=spec.lower_io)],
        emulated=spec.is_emulated,
        confidence=spec.confidence or DEFAULT_CONFIDENCE,
        metrics=evidence.metrics,
        buckets=evidence.buckets,
        latency=latency,
        generation=judged.generation,
        size=size,
        requires=requires,
        limits=limits,
        coverage=0 if winner is None else winner.coverage,
        ops=ops,
        ops_on_cpu=findings.ops_on_cpu,
        rewrites=rewrites,
        plan=plan,
        from_plan=from_plan,
        trials=[] if search is None else [each.trial for each in search.candidates],
        frontier=[] if search is None else trace_frontier(search, winner, size.fp32_bytes, plan_of),
        changed_samples=evidence.changed,
        holdout=holdout.model_copy(
            update={"held_out_samples": holdout.held_out_samples - evidence.unjudged}
        ),
        spec=spec,
        environment=origin.environment,
        source=origin.source,
        model_sha256=origin.model_sha256,
        data_sha256=origin.data_sha256,
        checked_sha256=origin.checked_sha256,
        reused_cache=harness.store.journals.reused,
        stage_seconds=harness.clock.stage_seconds(),
        seconds=harness.clock.elapsed,
    )
    harness.clock.advance(1, "done")
    return report if spec.quote_samples else report.without_quotes()
