"""Finish tuning: time the best plan, and then check it on the held-out samples."""

from narrowcast.goals.base import LEAST_GAIN
from narrowcast.measure.kernels import find_departures
from narrowcast.measure.trials import TrialRunner
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import Prepared
from narrowcast.results.deliver import deliver
from narrowcast.results.findings import Findings
from narrowcast.results.generation import describe_generation
from narrowcast.search.limits import Footprint
from narrowcast.search.loop import Candidate, PlanSearch
from narrowcast.validate.holdout import HeldOutTest, count_use


def confirm_finalist(job: Job, prepared: Prepared, trials: TrialRunner, findings: Findings) -> None:
    """Check the best plan on the held-out samples, and try safer ones while they reject it."""
    harness, origin, search = prepared.harness, prepared.provenance, findings.search
    assert search is not None
    candidate = next(iter(search.passed()), None)
    if candidate is None and harness.runtime.gpu is not None:
        findings.obstacle = findings.obstacle or _provider_fault(trials, search)
    if candidate is None or not _is_a_gain(job, trials, search, candidate):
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
            del runner
            findings.departures = find_departures(
                harness, trials.build(choices), trials.context.ops, choices
            )
            return
        del runner
        candidate = None if test.is_spent else search.safer_than(candidate)
        if candidate is None or not _is_a_gain(job, trials, search, candidate):
            return


def _provider_fault(trials: TrialRunner, search: PlanSearch) -> str | None:
    """Say so if the provider misses the tolerance in fp32 already, since no plan can then pass."""
    found = trials.trial(len(search.candidates) + 1, ()).assessment
    if found is None or not (misses := search.constraints.exceeded(found.losses)).any():
        return None
    return (
        f"even in fp32 the {trials.harness.runtime.target.title} provider loses "
        f"{found.losses[misses].max():.2g} against exact arithmetic, which is over the tolerance"
    )


def _is_a_gain(job: Job, trials: TrialRunner, search: PlanSearch, candidate: Candidate) -> bool:
    """Time a plan, and return whether it is worth more to the user than the original."""
    choices, speedup, original = candidate.solution.choices, None, trials.original.size
    trials.harness.clock.advance(1, "timing the finalist")
    if (timing := trials.timing(choices)) is not None:
        latency = {"latency_ms": timing.fp32_ms / timing.speedup}
        candidate.timing, candidate.trial = timing, candidate.trial.model_copy(update=latency)
        job.on_trial(candidate.trial)
        # A gain that could be noise counts as none.
        speedup = timing.speedup if timing.least_speedup > 1 else min(timing.speedup, 1)
    shortfall = search.limits.shortfall(Footprint(candidate.size, speedup))
    is_nearer = shortfall < search.limits.shortfall(Footprint(original, 1)) / LEAST_GAIN
    if is_nearer or job.spec.exact_plan is not None:
        return True
    return not (search.goal.needs_limits and shortfall) and search.goal.is_met(
        speedup=speedup,
        size_ratio=candidate.size / original,
        computes_low=any(choice.recipe.computes_low for choice in choices),
    )
