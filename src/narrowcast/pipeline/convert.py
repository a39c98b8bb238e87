"""Applies a given plan, without a search."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.errors import SpecError
from narrowcast.measure.calibration import observe
from narrowcast.measure.clock import Clock
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import BrokenOutputError, Examiner
from narrowcast.measure.shapes import trace_scenes
from narrowcast.metrics.base import Array
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import Study, prepare_study
from narrowcast.pipeline.tune import make_context, share_cores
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
    files: tuple[Path, ...]
    lowered: int
    distance: float | None
    """The relative L2 distance from fp32 on a few samples. None without data."""


def convert(job: Job, plan: Plan) -> Converted:
    """Of `job.spec`, only what shapes the samples counts. The data calibrates the recipes."""
    kept = job.spec.model_dump(include={"batch_size", "seed", "holdout", "preprocessing"})
    options = kept | plan.model_dump(exclude={"format_version", "recipes"})
    spec = parse_spec(options | {"metric": "relative_l2", "emulate": True})
    with ExitStack() as resources:
        study = prepare_study(replace(job, spec=spec), Clock(None, job.on_progress))
        share_cores(study, resources)
        wanted = _read(plan, study)
        study.clock.enter("observe", "running the original model")
        groups = [each.held_out[:_CHECKED_SAMPLES] for each in study.strata]
        examiner = Examiner(study, groups, lambda done: None)
        recipes = list(dict.fromkeys(recipe for named in wanted.values() for recipe in named))
        context = make_context(study)
        observations, _ = observe(study, context, recipes, trace_scenes(study))
        context = replace(context, observations=resources.enter_context(observations))
        study.clock.enter("verify", "converting")
        choices = [_choose(op, named, context) for op, named in wanted.items()]
        distance = _check(study, examiner, choices, context)
        files = deliver(study, context, choices).everything
    return Converted(files, len(choices), None if study.dataset.generated else distance)


def _read(plan: Plan, study: Study) -> dict[Op, list[Recipe]]:
    """An entry may name a precision instead of a recipe: the first recipe that fits is taken."""
    ops = {op.name: op for op in study.ops}
    usable = recipes_for(study.runtime.target)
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


def _check(study: Study, examiner: Examiner, choices: Sequence[Choice], context: Context) -> float:
    drafts = write_drafts(lower_models(choices, context, emulate=True), study.network)
    try:
        scores = examiner.score(drafts.open(study.runtime.for_accuracy), lambda done: None)
    except BrokenOutputError as error:
        if study.dataset.generated:  # made-up inputs may lie far outside the real range
            return float("inf")
        raise SpecError(f"the plan breaks this model ({error}): tune the model instead") from None
    terms: list[Array] = [column.terms for column in scores.values()]
    return max(map(study.requirements[0].metric.score, terms), default=0.0)
