"""Finish tuning: time the best plan, and then check it on the held-out samples."""

from narrowcast.goals import GOALS
from narrowcast.measure.benchmark import benchmark
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.trials import TrialRunner
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import Prepared
from narrowcast.results.deliver import deliver
from narrowcast.results.findings import Findings
from narrowcast.results.generation import describe_generation
from narrowcast.search.loop import Candidate, PlanSearch
from narrowcast.validate.holdout import HeldOutTest, count_use


def confirm_finalist(job: Job, prepared: Prepared, trials: TrialRunner, findings: Findings) -> None:
    """Check the best plan on the held-out samples, and try safer ones while they reject it."""
    harness, origin, search = prepared.harness, prepared.provenance, findings.search
    assert search is not None
    candidate = next(iter(search.passed()), None)
    if candidate is None and harness.runtime.gpu is not None:
        findings.obstacle = findings.obstacle or _provider_fault(trials, search)
    if candidate is None or not _meets_goal(job, prepared.original, trials, candidate):
        return
    harness.clock.enter("confirm", "checking the held-out samples")
    test = HeldOutTest(harness, prepared.original, job.spec.confidence)
    findings.held_out_jobs = count_use(harness, origin.model_sha256, origin.data_sha256)
    while True:
        choices = candidate.solution.choices
        delivery = deliver(
            trials.context,
            choices,
            job.work_dir,
            lower_io=job.spec.lower_io,
            links=harness.workload.links,
            folder=prepared.folder,
        )
        # Under emulation only the emulated model runs, and a lowered interface takes other feeds.
        use_draft = harness.runtime.emulated or delivery.lowered_io
        runner = harness.deployed(trials.build(choices) if use_draft else delivery.files).load()
        is_emulated_half = harness.runtime.emulated and any(c.offer.is_half for c in choices)
        findings.evidence = test.judge(runner, can_confirm=not is_emulated_half)
        findings.held_out_plans = test.attempts
        if test.accepts(findings.evidence.verdict):
            findings.winner, findings.delivery = candidate, delivery
            findings.providers = runner.placements() if harness.runtime.gpu else {}
            findings.generation = describe_generation(
                harness, prepared.original, runner, candidate.timing
            )
            return
        del runner
        candidate = None if test.is_spent else search.safer_than(candidate)
        if candidate is None or not _meets_goal(job, prepared.original, trials, candidate):
            return


def _provider_fault(trials: TrialRunner, search: PlanSearch) -> str | None:
    """Say so if the provider misses the tolerance in fp32 already, since no plan can then pass."""
    found = trials.trial(len(search.candidates) + 1, ()).assessment
    if found is None or not (misses := found.losses > search.constraints.tolerances).any():
        return None
    return (
        f"even in fp32 the {trials.harness.runtime.target.title} provider loses "
        f"{found.losses[misses].max():.2g} against exact arithmetic, which is over the tolerance"
    )


def _meets_goal(job: Job, original: ModelFiles, trials: TrialRunner, candidate: Candidate) -> bool:
    harness, choices, speedup = trials.harness, candidate.solution.choices, None
    if harness.runtime.is_timed:
        harness.clock.advance(1, "timing the finalist")
        timing = benchmark(harness, original, trials.build(choices))
        latency = {"latency_ms": timing.fp32_ms / timing.speedup}
        candidate.timing, candidate.trial = timing, candidate.trial.model_copy(update=latency)
        job.on_trial(candidate.trial)
        # A gain that could be noise counts as none.
        speedup = timing.speedup if timing.least_speedup > 1 else min(timing.speedup, 1)
    return GOALS[job.spec.objective].is_met(
        speedup=speedup,
        size_ratio=candidate.size / original.size,
        computes_low=any(choice.recipe.computes_low for choice in choices),
    )
