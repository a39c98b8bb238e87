"""Finish tuning: time a plan, judge it on the held-out samples, and deliver it with its report."""

import shutil
from collections.abc import Callable
from dataclasses import replace

from narrowcast.files.archive import walk
from narrowcast.files.hashing import hash_file
from narrowcast.goals import GOALS
from narrowcast.goals.base import LEAST_GAIN
from narrowcast.measure.builder import Builder
from narrowcast.measure.kernels import find_departures
from narrowcast.pipeline.job import Outcome
from narrowcast.pipeline.prepare import Prepared
from narrowcast.report import Size, Trial
from narrowcast.results.deliver import Delivery, deliver, deliver_original, record_verdict
from narrowcast.results.findings import Findings, Judgement
from narrowcast.results.publish import publish
from narrowcast.results.reporting import build_report
from narrowcast.search.limits import Footprint
from narrowcast.search.loop import Candidate, Finalist, PlanSearch
from narrowcast.validate.baseline import Baseline
from narrowcast.validate.holdout import HeldOutTest


class Finals:
    """All of a job's finalists meet one held-out test, and the first that passes is delivered."""

    def __init__(self, prepared: Prepared, on_trial: Callable[[Trial], None]) -> None:
        self._prepared, self._on_trial, self._spec = prepared, on_trial, prepared.spec
        self.goal = GOALS[self._spec.objective]
        samples = prepared.provenance.samples_sha256
        self.test = HeldOutTest(prepared.harness, prepared.reference, self._spec, samples)

    def confirm_best(
        self, search: PlanSearch, builder: Builder, baseline: Baseline, best: Judgement
    ) -> Judgement:
        """Judge the best plan, and then safer ones while those could pass where it does not.

        The first that passes wins, or else the first that is accepted.
        """
        candidate = next(iter(search.passed()), None)
        while candidate is not None and self._time(candidate, builder):
            builder.harness.clock.enter("confirm", "checking the held-out samples")
            judged = self.judge(candidate, builder, baseline, must_pass=best.accepted)
            if judged.accepted or not best.accepted:
                _discard(best.delivery)
                best = judged
            is_settled = not (judged.evidence.is_weak and judged.evidence.safer_may_pass)
            if self.test.is_spent or (best.accepted and is_settled):
                break
            builder.favour(())  # its weights have been delivered, or rejected
            candidate = search.safer_than(candidate)
            if best.accepted and candidate and not candidate.solution.choices:
                break
        return best

    def is_a_gain(self, finalist: Finalist) -> bool:
        """Return whether a timed plan is worth more to the user than the original."""
        speedup, original = None, self._prepared.original.size
        if (timing := finalist.timing) is not None:  # a gain that could be noise counts as none
            speedup = timing.speedup if timing.least_speedup > 1 else min(timing.speedup, 1)
        limits = self._prepared.limits.apart_from(self.goal.minimises)
        shortfall = limits.shortfall(Footprint(finalist.size, speedup))
        is_nearer = shortfall < limits.shortfall(Footprint(original, 1)) / LEAST_GAIN
        is_needed = self._prepared.context.target.quantizers.everywhere  # the original cannot run
        if is_nearer or is_needed or self._spec.exact_plan is not None:
            return True
        return not (self.goal.needs_limits and shortfall) and self.goal.is_met(
            speedup=speedup,
            size_ratio=finalist.size / original,
            computes_low=any(choice.recipe.computes_low for choice in finalist.solution.choices),
        )

    def judge(
        self, finalist: Finalist, builder: Builder, baseline: Baseline, *, must_pass: bool = False
    ) -> Judgement:
        """Write a plan's model, and judge that very file."""
        harness, choices = builder.harness, finalist.solution.choices
        builder.keep_only(choices)
        delivery = deliver(builder, choices, self._prepared.folder)
        # A lowered interface takes other feeds.
        runner = harness.deployed(builder.build(choices) if delivery.lowered_io else delivery.files)
        evidence = self.test.judge(runner, is_doubtful=bool(baseline.doubt))
        is_wanted = self._spec.exact_plan is not None and evidence.fault is None
        is_accepted = is_wanted or self.test.accepts(evidence.verdict)
        if not is_accepted or (must_pass and evidence.is_weak):
            _discard(delivery)
            return Judgement(evidence)
        judged = Judgement(evidence, True, finalist.timing, winner=finalist, delivery=delivery)
        judged = judged.with_runs(harness, builder.original, runner)
        del runner
        departures = find_departures(harness, builder.build(choices), builder.context.ops, choices)
        return replace(judged, departures=departures)

    def conclude(self, findings: Findings) -> Outcome:
        """Report on the winner. Without one, the user's own model is the result."""
        prepared, harness = self._prepared, self._prepared.harness
        harness.clock.enter("confirm", "writing the report")
        if (judged := findings.judged).delivery is not None:
            record_verdict(judged.delivery, judged.evidence.verdict, judged.evidence.metrics)
        delivery = judged.delivery or deliver_original(
            prepared.given, harness.backend.target, harness.work_dir, prepared.folder
        )
        size, origin = Size.of(prepared.original.size, delivery.files.size), prepared.provenance
        report = build_report(
            findings, origin, harness, size, delivery.requires, self.test.use, prepared.context.ops
        )
        root = publish(delivery.root, prepared.folder, origin, report)
        files = {str(name): hash_file(root / name) for name in walk(root)}
        is_folder = prepared.folder is not None or root != delivery.root
        return Outcome(report.model_copy(update={"files": files}), root, is_folder)

    def _time(self, candidate: Candidate, builder: Builder) -> bool:
        """Tell whether a candidate is a gain, and put its time into the record of its trial."""
        builder.harness.clock.advance(1, "timing the finalist")
        candidate.timing = timing = builder.timing(candidate.solution.choices)
        if timing is not None:
            candidate.trial = candidate.trial.model_copy(update={"latency_ms": timing.tuned_ms})
            self._on_trial(candidate.trial)
        return self.is_a_gain(candidate)


def _discard(delivery: Delivery | None) -> None:
    if delivery is not None:  # Windows keeps a file that a session has mapped
        shutil.rmtree(delivery.root, ignore_errors=True)
