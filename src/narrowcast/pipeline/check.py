"""Judge a given model against its original, on all samples, without a search."""

from dataclasses import replace

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import ModelError, SpecError
from narrowcast.errors.wording import quoted
from narrowcast.graph.counterpart import as_counterpart
from narrowcast.graph.load import ModelSet, load_models
from narrowcast.graph.requires import METADATA_KEY, required_runtime, shapes_of
from narrowcast.measure.benchmark import benchmark
from narrowcast.measure.harness import Harness
from narrowcast.measure.placement import rehearse_benchmark
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.measure.scoring import Scorer
from narrowcast.pipeline.intake import take_in
from narrowcast.pipeline.job import Job
from narrowcast.report import Report, Size
from narrowcast.results.findings import Findings, Judgement
from narrowcast.results.reporting import build_report
from narrowcast.runtime.watchdog import watch_runs
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS
from narrowcast.validate.baseline import Baseline, review_baseline
from narrowcast.validate.holdout import Evidence, HeldOutTest
from narrowcast.validate.padding import require_harmless_padding
from narrowcast.validate.survey import with_guards

_SAME_MODEL = (
    "The tuned model is the original itself. Of several builds in a folder or a repository, the "
    "most precise is taken: name the file to judge."
)


def run_check(job: Job) -> Report:
    """Judge `job.tuned`. Options that only steer a search are ignored."""
    assert job.tuned is not None
    spec = job.spec.for_check(has_data=job.data is not None)
    loaded = load_models(job.tuned, job.work_dir)
    if TARGETS[spec.target].fixed_shapes:
        spec = spec.model_copy(update={"shape": _fixed_shapes(loaded, spec)})
    else:
        _refuse_fixed_result(loaded)
    intake = take_in(replace(job, spec=spec))
    harness = intake.harness
    origin = replace(intake.provenance, checked_sha256=loaded.sha256)
    original = ModelFiles(intake.loaded.paths, intake.loaded.size_bytes)
    requires = required_runtime(
        *loaded.models.values(), target=harness.backend.target, batch_size=harness.split.batch_size
    ).model_copy(update={"shapes": spec.shape})
    paths = as_counterpart(loaded, intake.loaded, job.work_dir, origin.notes)
    warnings = [_SAME_MODEL] * (loaded.graphs_sha256 == intake.loaded.graphs_sha256)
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
        if harness.backend.target.fixed_shapes:
            require_harmless_padding(harness, original)
        reference = harness.kept_reference(original)
        harness = with_guards(harness, reference, spec.ignore_output)
        runner = _open(harness, tuned)
        test = HeldOutTest(harness, reference, spec, origin.samples_sha256, error_shares=[1.0])
        baseline = _review(harness, test.scorer, warnings)
        if not harness.backend.is_reference:
            rehearse_benchmark(harness, original)
        evidence, timing = test.judge(runner, is_doubtful=bool(baseline.doubt)), None
        if evidence.fault is None and harness.backend.is_timed:
            harness.clock.advance(1, "timing both models")
            try:
                timing = benchmark(harness, original, tuned, spec.min_speedup)
            except RUNTIME_FAULTS as error:  # a deployed batch may be longer than any sample
                fault = f"it fails as it would be deployed: {explain_fault(error)}"
                evidence = Evidence("rejected", fault=fault)
        # No trial speaks for this model, so only the user can excuse a loss over the tolerance.
        is_excused = evidence.verdict != "inconclusive" or spec.accept == "unverified"
        is_accepted = test.accepts(evidence.verdict) and is_excused
        judged = Judgement(evidence, is_accepted, timing)
        judged = judged if evidence.fault else judged.with_runs(harness, original, runner)
    harness.store.journals.save()
    findings = Findings(baseline, judged=judged, is_check=True)
    size = Size.of(original.size, tuned.size)
    return build_report(findings, origin, harness, size, requires, test.use)


def _fixed_shapes(tuned: ModelSet, spec: Spec) -> dict[str, tuple[int, ...]]:
    shapes = shapes_of(tuned.models.values())
    if free := [name for name, shape in shapes.items() if shape is None]:
        raise ModelError(
            f'target "{spec.target}" needs fixed shapes, but the tuned model leaves those of '
            f"{quoted(free)} free: tune it for that target"
        )
    if other := [name for name, shape in spec.shape.items() if shapes.get(name) != shape]:
        raise SpecError(f"the tuned model has other shapes at {quoted(other)}: leave out shape")
    return {name: shape for name, shape in shapes.items() if shape}


def _refuse_fixed_result(tuned: ModelSet) -> None:
    needs = {model.metadata_props.get(METADATA_KEY) for model in tuned.models.values()}
    for target in TARGETS.values():
        if target.fixed_shapes and target.runtime.lower() in needs:
            raise SpecError(
                f'the tuned model was made for target "{target.name}": give that target'
            )


def _open(harness: Harness, tuned: ModelFiles) -> Runner:
    try:
        return harness.deployed(tuned).load()
    except RUNTIME_FAULTS as error:
        runtime, fault = harness.backend.target.runtime, explain_fault(error)
        raise ModelError(f"{runtime} cannot load the tuned model: {fault}") from None


def _review(harness: Harness, scorer: Scorer, warnings: list[str]) -> Baseline:
    baseline, state = review_baseline(harness, scorer), harness.workload.unmeasured(harness.split)
    if state.exact and not state.loops:  # a search would keep that state in fp32
        doubt = "single steps cannot show how its state drifts: give streams"
        baseline = replace(baseline, doubt=doubt)
    warnings = [*baseline.warnings, *warnings, *filter(None, [state.warning])]
    return replace(baseline, warnings=warnings)
