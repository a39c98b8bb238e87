"""Apply a given plan, without a search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.errors import SpecError
from narrowcast.measure.calibration import calibrate
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import BrokenOutputError, Scorer
from narrowcast.measure.shapes import trace_shapes
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import SAMPLING_OPTIONS, prepare
from narrowcast.recipes.base import NEEDS_CALIBRATION, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.recipes.ops import Op
from narrowcast.recipes.registry import recipes_for
from narrowcast.report import Plan
from narrowcast.results.deliver import deliver
from narrowcast.results.explain import UNCHANGED
from narrowcast.spec import parse_spec
from narrowcast.wording import did_you_mean

_CHECKED_SAMPLES = 32


@dataclass(frozen=True)
class Converted:
    root: Path
    """This folder holds the result and nothing else."""
    lowered: int
    distance: float | None
    """This is the relative L2 distance from fp32 on a few samples, or None without data."""


def convert(job: Job, plan: Plan) -> Converted:
    """Apply a plan, calibrating on the job's data. Only the spec's sampling options are used."""
    kept = job.spec.model_dump(include=SAMPLING_OPTIONS)
    options = kept | plan.model_dump(exclude={"format_version", "recipes", "rewrites"})
    spec = parse_spec(options | {"metric": "relative_l2", "emulate": True})
    with prepare(replace(job, spec=spec), plan) as prepared:
        harness, context = prepared.harness, prepared.context
        wanted = _read(plan, context)
        harness.clock.enter("observe", "running the original model")
        groups = [group.held_out[:_CHECKED_SAMPLES] for group in harness.split.groups]
        scorer = Scorer(harness, prepared.original, groups)
        recipes = list(dict.fromkeys(recipe for named in wanted.values() for recipe in named))
        calibration = calibrate(harness, context, recipes, trace_shapes(harness, context.network))
        context = replace(context, calibration=prepared.resources.enter_context(calibration))
        harness.clock.enter("verify", "converting")
        choices = [_choose(op, named, context) for op, named in wanted.items()]
        distance = _check(harness, scorer, choices, context)
        links, folder = harness.workload.links, prepared.folder
        root = deliver(
            context, choices, job.work_dir, lower_io=plan.lower_io, links=links, folder=folder
        ).root
    return Converted(root, len(choices), None if harness.split.dataset.generated else distance)


def _read(plan: Plan, context: Context) -> dict[Op, list[Recipe]]:
    """Return each planned op's possible recipes. An entry may name a recipe or a precision."""
    ops = {op.name: op for op in context.ops}
    usable = recipes_for(context.target)
    wanted = {}
    for node, name in plan.recipes.items():
        if node not in ops:
            raise SpecError(
                f'the plan names node "{node}" but the model has no such op'
                f"{did_you_mean(node, ops)}: a plan fits only models of the same structure"
            )
        if name in ("fp32", UNCHANGED):
            continue
        wanted[ops[node]] = [recipe for recipe in usable if name in (recipe.name, recipe.precision)]
        if not wanted[ops[node]]:
            names = [recipe.name for recipe in usable]
            raise SpecError(
                f'the plan gives node "{node}" the recipe "{name}", which target "{plan.target}" '
                f"does not have{did_you_mean(name, names)}: choose from {', '.join(names)}"
            )
    return wanted


def _choose(op: Op, recipes: Sequence[Recipe], context: Context) -> Choice:
    reason = f"it is not for this {op.node.op_type}"
    for recipe in recipes:
        if isinstance(offer := recipe.offer(op, context), str):
            reason = offer
        elif offer is not None:
            return Choice(op, recipe, offer)
    remedy = "give --data" if reason == NEEDS_CALIBRATION else "change or remove that entry"
    raise SpecError(f'{recipes[0].name} cannot apply to node "{op.name}", since {reason}: {remedy}')


def _check(harness: Harness, scorer: Scorer, choices: Sequence[Choice], context: Context) -> float:
    drafts = write_drafts(lower_models(choices, context, emulate=True), context.network)
    try:
        scores = scorer.score(harness.deployed(drafts).load())
    except BrokenOutputError as error:
        if harness.split.dataset.generated:  # made-up inputs may lie far outside the real range
            return float("inf")
        raise SpecError(f"the plan breaks this model ({error}): tune the model instead") from None
    terms = [column.terms for column in scores.values()]
    return max(map(harness.requirements[0].metric.score, terms), default=0.0)
