"""Apply a given plan, without a search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import DataError, SpecError
from narrowcast.measure.calibration import calibrate
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import BrokenOutputError, Scorer
from narrowcast.measure.shapes import trace_shapes
from narrowcast.pipeline.intake import SAMPLING_OPTIONS
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.report import Requires
from narrowcast.results.deliver import deliver
from narrowcast.runtime.watchdog import watch_runs
from narrowcast.search.plans import choose, read_plan
from narrowcast.spec import PLAN_OPTIONS, Plan, parse_spec

_CHECKED_SAMPLES = 32


@dataclass(frozen=True)
class Converted:
    root: Path
    """This folder holds the result and nothing else."""
    lowered: int
    distance: float | None
    """This is the relative L2 distance from fp32 on a few samples, or None without data."""
    requires: Requires


def convert(job: Job, plan: Plan) -> Converted:
    """Apply a plan, calibrating on the job's data. Only the spec's sampling options are used."""
    kept = job.spec.model_dump(include=SAMPLING_OPTIONS)
    options = kept | plan.model_dump(include={*PLAN_OPTIONS})
    spec = parse_spec(options | {"metric": "relative_l2", "emulate": True})
    with watch_runs(None), prepare(replace(job, spec=spec), plan) as prepared:
        harness, context = prepared.harness, prepared.context
        wanted = read_plan(plan, context)
        harness.clock.enter("observe", "running the original model")
        subsets = [subset.held_out[:_CHECKED_SAMPLES] for subset in harness.split.subsets]
        scorer = Scorer(harness, prepared.reference, subsets)
        recipes = list(dict.fromkeys(recipe for named in wanted.values() for recipe in named))
        try:
            traces = trace_shapes(harness, context.network)
            calibration = calibrate(harness, context, recipes, traces)
        except RUNTIME_FAULTS as error:
            raise DataError(
                f"the original model fails on a calibration sample: {explain_fault(error)}. "
                "Check that the data is prepared for this model"
            ) from None
        context = replace(context, calibration=prepared.resources.enter_context(calibration))
        harness.clock.enter("verify", "converting")
        choices = [choose(op, named, context) for op, named in wanted.items()]
        distance = _check(harness, scorer, choices, context)
        delivery = deliver(
            context,
            choices,
            job.work_dir,
            lower_io=plan.lower_io,
            batch_size=harness.split.batch_size,
            links=harness.workload.links,
            folder=prepared.folder,
        )
    measured = None if harness.split.dataset.generated else distance
    return Converted(delivery.root, len(choices), measured, delivery.requires)


def _check(harness: Harness, scorer: Scorer, choices: Sequence[Choice], context: Context) -> float:
    drafts = write_drafts(
        lower_models(
            choices,
            context,
        ),
        context.network,
    )
    try:
        scores = scorer.score(harness.simulated(drafts).load())
    except BrokenOutputError as error:
        if harness.split.dataset.generated:  # made-up inputs may lie far outside the real range
            return float("inf")
        raise SpecError(f"the plan breaks this model ({error}): tune the model instead") from None
    terms = [column.terms for column in scores.values()]
    return max(map(harness.requirements[0].metric.score, terms), default=0.0)
