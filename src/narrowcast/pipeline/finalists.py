"""Finish tuning: time a plan, and then check it on the held-out samples."""

from narrowcast.goals import GOALS
from narrowcast.goals.base import LEAST_GAIN
from narrowcast.measure.builder import Builder
from narrowcast.measure.kernels import find_departures
from narrowcast.measure.trials import TrialRunner
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import Prepared
from narrowcast.results.deliver import deliver
from narrowcast.results.findings import Findings
from narrowcast.search.limits import Footprint, Limits
from narrowcast.search.loop import Candidate, Finalist, PlanSearch
from narrowcast.validate.holdout import Evidence, HeldOutTest, count_use


class Finals:
    """All of a job's finalists meet one held-out test, and the first that passes is delivered."""

    def __init__(self, job: Job, prepared: Prepared, findings: Findings) -> None:
        self._job, self._prepared, self._findings = job, prepared, findings
        spec = job.spec
        self.goal = GOALS[spec.objective]
        self.limits = Limits(spec.most_bytes(prepared.original.size), spec.min_speedup or 0)
        self.test = HeldOutTest(prepared.harness, prepared.reference, spec)

    def confirm_best(self, search: PlanSearch, trials: TrialRunner) -> None:
        """Check the best plan, and try safer ones while those could pass where it does not."""
        candidate = next(iter(search.passed()), None)
        is_open = self._findings.obstacle is None or search.ran_out
        if candidate is None and not trials.harness.backend.is_reference and is_open:
            self._findings.obstacle = _provider_fault(trials, search) or self._findings.obstacle
        while candidate is not None and self._time(candidate, trials):
            trials.harness.clock.enter("confirm", "checking the held-out samples")
            evidence = self.confirm(candidate, trials)
            is_settled = not (evidence.is_weak and evidence.safer_may_pass)
            if self.test.is_spent or (self._findings.accepted and is_settled):
                return
            candidate = search.safer_than(candidate)
            if self._findings.accepted and candidate and not candidate.solution.choices:
                return

    def is_a_gain(self, finalist: Finalist, builder: Builder) -> bool:
        """Time a plan, and return whether it is worth more to the user than the original."""
        choices, speedup, original = finalist.solution.choices, None, builder.original.size
        finalist.timing = timing = builder.timing(choices)
        if timing is not None:  # a gain that could be noise counts as none
            speedup = timing.speedup if timing.least_speedup > 1 else min(timing.speedup, 1)
        limits = self.limits.apart_from(self.goal.minimises)
        shortfall = limits.shortfall(Footprint(finalist.size, speedup))
        is_nearer = shortfall < limits.shortfall(Footprint(original, 1)) / LEAST_GAIN
        if is_nearer or self._job.spec.exact_plan is not None:
            return True
        return not (self.goal.needs_limits and shortfall) and self.goal.is_met(
            speedup=speedup,
            size_ratio=finalist.size / original,
            computes_low=any(choice.recipe.computes_low for choice in choices),
        )

    def confirm(self, finalist: Finalist, builder: Builder) -> Evidence:
        """Write a plan's model and judge it. The first that passes, or else the first that is
        accepted, is the job's result."""
        job, prepared, findings = self._job, self._prepared, self._findings
        harness, origin, choices = prepared.harness, prepared.provenance, finalist.solution.choices
        if not self.test.attempts:
            findings.held_out_jobs = count_use(harness, origin.model_sha256, origin.data_sha256)
        delivery = deliver(
            builder.context,
            choices,
            job.work_dir,
            lower_io=job.spec.lower_io,
            batch_size=harness.split.batch_size,
            links=harness.workload.links,
            folder=prepared.folder,
        )
        # A lowered interface takes other feeds.
        runner = harness.deployed(builder.build(choices) if delivery.lowered_io else delivery.files)
        evidence = self.test.judge(runner, is_doubtful=bool(findings.baseline.doubt))
        findings.held_out_plans = self.test.attempts
        if findings.accepted and evidence.is_weak:
            return evidence
        findings.evidence = evidence
        is_wanted = job.spec.exact_plan is not None and evidence.fault is None
        if not (is_wanted or self.test.accepts(evidence.verdict)):
            return evidence
        findings.record_runs(harness, prepared.original, runner, finalist.timing)
        del runner
        findings.departures = find_departures(
            harness, builder.build(choices), builder.context.ops, choices
        )
        findings.accepted, findings.winner, findings.delivery = True, finalist, delivery
        return evidence

    def _time(self, candidate: Candidate, trials: TrialRunner) -> bool:
        """Tell whether a candidate is a gain, and put its time into the record of its trial."""
        trials.harness.clock.advance(1, "timing the finalist")
        is_a_gain = self.is_a_gain(candidate, trials)
        if (timing := candidate.timing) is not None:
            candidate.trial = candidate.trial.model_copy(update={"latency_ms": timing.tuned_ms})
            self._job.on_trial(candidate.trial)
        return is_a_gain


def _provider_fault(trials: TrialRunner, search: PlanSearch) -> str | None:
    """Say so if the provider misses the tolerance in fp32 already, since no plan can then pass."""
    found = trials.trial(len(search.candidates) + 1, ()).assessment
    if found is None or not (misses := search.constraints.exceeded(found.losses)).any():
        return None
    return (
        f"even in fp32 {trials.harness.backend.target.judge} loses "
        f"{found.losses[misses].max():.2g} against exact arithmetic, which is over the tolerance"
    )
