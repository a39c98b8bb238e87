"""Apply a given plan, without a search."""

from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import DataError, SpecError
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.scoring import BrokenOutputError, Scorer
from narrowcast.pipeline import stages
from narrowcast.pipeline.intake import SAMPLING_OPTIONS
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare
from narrowcast.recipes.registry import recipes_for
from narrowcast.report import Report, Requires
from narrowcast.results.deliver import deliver, is_as_reported, record_verdict
from narrowcast.results.publish import publish
from narrowcast.runtime.watchdog import watch_runs
from narrowcast.search.plans import fit_plan, recipes_named
from narrowcast.spec import PLAN_OPTIONS, Plan
from narrowcast.spec.requests import parse_spec

_CHECKED_SAMPLES = 32


@dataclass(frozen=True)
class Converted:
    root: Path
    """This folder holds the result and nothing else."""
    lowered: int
    distance: float | None
    """This is the relative L2 distance from fp32 on a few samples, or None without data."""
    requires: Requires


def convert(job: Job, plan: Plan, report: Report | None = None) -> Converted:
    """Apply a plan, calibrating on the job's data. Only the spec's sampling options are used.

    If that gives the files of the plan's `report` again, they keep its verdict.
    """
    kept = job.spec.model_dump(include=SAMPLING_OPTIONS)
    options = kept | plan.model_dump(include={*PLAN_OPTIONS})
    spec = parse_spec(options | {"metric": "relative_l2", "emulate": True})
    with watch_runs(None), prepare(replace(job, spec=spec), plan) as prepared:
        harness = prepared.harness
        harness.clock.enter("observe", "running the original model")
        subsets = [subset.held_out[:_CHECKED_SAMPLES] for subset in harness.split.subsets]
        scorer = Scorer(harness, prepared.reference, subsets)
        recipes = recipes_named({*plan.recipes.values()}, recipes_for(harness.backend.target))
        try:
            builder = stages.calibrate(prepared, recipes).builder()
        except RUNTIME_FAULTS as error:
            raise DataError(
                f"the original model fails on a calibration sample: {explain_fault(error)}. "
                "Check that the data is prepared for this model"
            ) from None
        harness.clock.enter("verify", "converting")
        choices = [*filter(None, fit_plan(plan, builder.context, must_fit=True)[0].values())]
        distance = _distance(harness, scorer, builder.build(choices))
        delivery = deliver(builder, choices, prepared.folder)
        report = report if report and is_as_reported(delivery, report) else None
        verdict = (report and report.verdict) or "unverified"
        record_verdict(delivery, verdict, report.metrics if report else ())
        root = publish(delivery.root, prepared.folder, prepared.provenance, report)
    measured = None if harness.split.dataset.generated else distance
    return Converted(root, len(choices), measured, delivery.requires)


def _distance(harness: Harness, scorer: Scorer, drafts: ModelFiles) -> float:
    try:
        scores = scorer.score(harness.simulated(drafts).load())
    except BrokenOutputError as error:
        if harness.split.dataset.generated:  # made-up inputs may lie far outside the real range
            return float("inf")
        raise SpecError(f"the plan breaks this model ({error}): tune the model instead") from None
    terms = [column.terms for column in scores.values()]
    return max(map(harness.requirements[0].metric.score, terms), default=0.0)
