"""Judge a given model against its original, on all samples, without a search."""

from dataclasses import replace

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import ModelError
from narrowcast.graph.counterpart import as_counterpart
from narrowcast.graph.load import load_models
from narrowcast.graph.requires import required_runtime
from narrowcast.measure.benchmark import benchmark
from narrowcast.measure.harness import Harness
from narrowcast.measure.placement import rehearse_benchmark
from narrowcast.measure.reference import Reference
from narrowcast.measure.runner import ModelFiles
from narrowcast.pipeline.intake import take_in
from narrowcast.pipeline.job import Job
from narrowcast.report import Report, Size
from narrowcast.results.findings import Findings
from narrowcast.results.reporting import build_report
from narrowcast.runtime.watchdog import watch_runs
from narrowcast.spec import Spec
from narrowcast.validate.baseline import review_baseline
from narrowcast.validate.holdout import Evidence, HeldOutTest, count_use
from narrowcast.validate.survey import with_guards

_SAME_MODEL = (
    "The tuned model is the original itself. Of several builds in a folder or a repository, the "
    "most precise is taken: name the file to judge."
)


def run_check(job: Job) -> Report:
    """Judge `job.tuned`. Options that only steer a search are ignored."""
    assert job.tuned is not None
    spec = job.spec.for_check(has_data=job.data is not None)
    intake = take_in(replace(job, spec=spec))
    harness, findings = intake.harness, Findings(intake.notes, is_check=True)
    loaded = load_models(job.tuned, job.work_dir)
    origin = replace(intake.provenance, checked_sha256=loaded.sha256)
    original = ModelFiles(intake.loaded.paths, intake.loaded.size_bytes)
    findings.requires = required_runtime(
        *loaded.models.values(), target=harness.backend.target, batch_size=harness.split.batch_size
    )
    paths = as_counterpart(loaded, intake.loaded, job.work_dir, findings.notes)
    if loaded.graphs_sha256 == intake.loaded.graphs_sha256:
        findings.warnings.append(_SAME_MODEL)
    tuned = ModelFiles(paths, loaded.size_bytes)
    del intake, loaded  # they hold both models' weights

    harness.workload.run_original = harness.reference(original).run_graph
    harness.clock.lift_deadline()  # every sample counts, so the timeout only ends an endless run
    with (
        watch_runs(spec.timeout) as watchdog,
        np.errstate(all="ignore"),
        harness.clock.scheduled({"confirm": 0.06}, end=0.95),
    ):
        watchdog.allow_overtime()
        harness.clock.enter("confirm", "checking the samples")
        reference = harness.kept_reference(original)
        harness = with_guards(harness, reference, spec.ignore_output)
        _examine(harness, spec, original, reference, tuned, findings)
    findings.held_out_jobs = count_use(harness, origin.model_sha256, origin.data_sha256)
    harness.store.journals.save()
    harness.clock.advance(1, "done")
    return build_report(findings, origin, harness, None, Size.of(original.size, tuned.size))


def _examine(
    harness: Harness,
    spec: Spec,
    original: ModelFiles,
    reference: Reference,
    tuned: ModelFiles,
    findings: Findings,
) -> None:
    try:
        runner = harness.deployed(tuned).load()
    except RUNTIME_FAULTS as error:
        fault = explain_fault(error)
        raise ModelError(
            f"{harness.backend.target.runtime} cannot load the tuned model: {fault}"
        ) from None
    test = HeldOutTest(harness, reference, spec, error_shares=[1.0])
    findings.baseline = review_baseline(harness, test.scorer)
    unmeasured = harness.workload.unmeasured(harness.split)
    findings.warnings += filter(None, [unmeasured.warning])
    if unmeasured.exact and not unmeasured.loops:  # a search would keep that state in fp32
        doubt = "single steps cannot show how its state drifts: give streams"
        findings.baseline = replace(findings.baseline, doubt=doubt)
    if not harness.backend.is_reference:
        rehearse_benchmark(harness, original)
    findings.evidence = test.judge(runner, is_doubtful=bool(findings.baseline.doubt))
    findings.held_out_plans = 1
    # No trial speaks for this model, so a loss over the tolerance is never excused.
    verdict = findings.evidence.verdict
    findings.accepted = test.accepts(verdict) and verdict != "inconclusive"
    if findings.evidence.fault is not None:
        return
    timing = None
    if harness.backend.is_timed:
        harness.clock.advance(1, "timing both models")
        try:
            timing = benchmark(harness, original, tuned, spec.min_speedup)
        except RUNTIME_FAULTS as error:  # a deployed batch or prompt may be longer than any sample
            fault = f"it fails as it would be deployed: {explain_fault(error)}"
            findings.evidence, findings.accepted = Evidence("rejected", fault=fault), False
            return
    findings.record_runs(harness, original, runner, timing)
