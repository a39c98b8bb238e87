"""Normalise a job's model and apply its exact rewrites, so that its ops can be lowered."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from narrowcast.data.batch import Batch
from narrowcast.errors import SpecError
from narrowcast.files.deadline import loading_deadline
from narrowcast.graph.folder import ModelFolder
from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import FOLDED, WIDENED, Fused, fuse
from narrowcast.graph.requires import features_of, why_too_new
from narrowcast.graph.signature import MemberInfo, ModelInfo
from narrowcast.graph.static import fix_shapes
from narrowcast.measure.builder import Builder
from narrowcast.measure.equivalence import Equivalence
from narrowcast.measure.graph_times import GraphTimes
from narrowcast.measure.harness import Harness
from narrowcast.measure.opsets import can_raise
from narrowcast.measure.reference import Reference
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.shapes import Trace
from narrowcast.pipeline.fusions import FusionTiming, choose_fusions, time_fusions
from narrowcast.pipeline.intake import for_runs, take_in
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.passes import apply_passes, choose_passes, harmful_passes
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import list_ops
from narrowcast.recipes.rules import Restriction, match_rules
from narrowcast.results.reporting import Provenance
from narrowcast.runtime.threads import CORES_PER_TASK
from narrowcast.search.limits import Limits
from narrowcast.search.options import wanted_resources
from narrowcast.search.plans import check_names
from narrowcast.spec import Plan, Spec
from narrowcast.validate.padding import require_harmless_padding


@dataclass(frozen=True)
class Prepared:
    """Hold a job whose model is normalised and whose samples are split."""

    harness: Harness
    context: Context
    original: ModelFiles
    """These files run as the user's do."""
    reference: Reference
    given: ModelFiles
    """These are the user's own files."""
    rules: dict[str, Restriction]
    provenance: Provenance
    folder: ModelFolder | None
    traces: Sequence[Trace] = ()
    """Calibration adds these, and the context's statistics."""

    @property
    def spec(self) -> Spec:
        return self.provenance.spec

    @property
    def limits(self) -> Limits:
        return Limits(self.spec.most_bytes(self.original.size), self.spec.min_speedup or 0)

    def builder(self) -> Builder:
        return Builder(self.harness, self.context, self.spec, self.original)


@contextmanager
def prepare(job: Job, plan: Plan | None = None) -> Iterator[Prepared]:
    """With a plan, the model gets only the fusions that it lists, since it names their nodes."""
    with loading_deadline(job.spec.timeout):
        prepared = _load_and_rewrite(job, plan)
    try:
        # Parallel tasks share the cores, and overflow is a finding here.
        with threadpool_limits(CORES_PER_TASK, user_api="blas"), np.errstate(all="ignore"):
            yield prepared
    finally:
        prepared.harness.store.journals.save()


def _load_and_rewrite(job: Job, plan: Plan | None) -> Prepared:
    spec, intake = job.spec, take_in(job)
    harness, loaded = intake.harness, intake.loaded
    backend, workload, split = harness.backend, harness.workload, harness.split
    (folder := job.work_dir.absolute() / "drafts").mkdir()
    dataset = split.dataset
    firsts = {dataset.member(index): index for index in reversed(range(len(dataset)))}
    fed = {name for first in firsts.values() for name in next(dataset.batches([first], 1)).feed}
    network, original = Network(loaded.models, folder, overridden=fed), for_runs(loaded, folder)
    features = features_of(network.models.values())
    if fault := why_too_new(features, backend.target, spec.runtime_version):
        raise SpecError(
            f"the original model is too new, since {fault}: ask for that release, "
            "or export the model for the older one"
        )

    typical = split.typical_batch(split.subsets[0])
    if backend.target.fixed_shapes:
        require_harmless_padding(harness, original)
        fix_shapes(network, {name: np.shape(array) for name, array in typical.feed.items()})
    if plan is None:
        fused, passes, left_out = _choose_rewrites(network, harness, spec, original, typical)
    else:
        passes, left_out = choose_passes(network, backend, plan), []
        fused = fuse(network, {*backend.target.fusions} & {*(plan.rewrites or ())})
    rules = match_rules(spec.rules, network, fused)
    network.models = dict(fused.models)
    rewrites = fused.counts | apply_passes(network.models, network.weights, passes)
    notes = [*intake.provenance.notes, *left_out]
    origin = replace(intake.provenance, notes=notes, rewrites=rewrites)
    harness = replace(harness, store=harness.store.within(rewrites))
    context = Context(
        network=network,
        ops=list_ops(network, absorb=backend.target.quantizers.absorbs_tails),
        target=backend.target,
        can_raise=functools.cache(
            functools.partial(can_raise, harness, network, spec.runtime_version, notes)
        ),
        full_range_int8=spec.full_range_int8,
        keep_fp32_weights=spec.keep_fp32_weights,
        runtime_version=spec.runtime_version,
        sums_are_real=backend.runs_target,
        single_samples=_takes_single_samples(spec, workload.model, typical),
    )
    if plan is not None:
        check_names(plan, context)
    workload.run_original = harness.reference(original).run_graph
    given, reference = ModelFiles(loaded.paths, loaded.size_bytes), harness.kept_reference(original)
    return Prepared(harness, context, original, reference, given, rules, origin, loaded.folder)


def _choose_rewrites(
    network: Network, harness: Harness, spec: Spec, original: ModelFiles, typical: Batch
) -> tuple[Fused, list[str], list[str]]:
    """Return the fused model, the passes to follow, and a note on each rewrite that is left out."""
    backend, workload, fusions = harness.backend, harness.workload, harness.backend.target.fusions
    # The plan of a job without a gain says nothing about which rewrites pay.
    earlier = spec.from_plan if spec.from_plan and not spec.from_plan.is_empty else None
    passes = choose_passes(network, backend, earlier)
    if earlier is not None:
        fusions = tuple(name for name in fusions if name in (earlier.rewrites or ()))
    elif not workload.fuses and not backend.target.fixed_shapes:
        is_timed = "seconds" in wanted_resources(spec) and backend.target.timing == "profiler"
        is_timed = is_timed and not network.weights.borrows  # it would be timed whole
        times = GraphTimes(backend, workload, typical, harness.work_dir)
        measure = functools.partial(time_fusions, network, fusions, passes, times)
        task = FusionTiming(passes, backend.threads)
        fusions = harness.store.result(task, measure) if is_timed else ()
    check = Equivalence(backend.steering, workload, original, typical)
    fused, faults = choose_fusions(network, fusions, spec, check)
    faults |= {} if WIDENED in fused.counts else harmful_passes(passes, network, check)
    notes = [
        f"No fusion was applied, since {fault}."
        if name == FOLDED
        else f'The rewrite "{name}" was left out, since {fault}.'
        for name, fault in faults.items()
    ]
    return fused, [name for name in passes if name not in faults], notes


def _takes_single_samples(spec: Spec, model: ModelInfo, typical: Batch) -> bool:
    """Return whether the user or the model's own shapes rule out batches of several samples."""

    def is_fixed_at_one(member: MemberInfo) -> bool:
        inputs = (value for value in member.inputs if value.shape is None or value.shape)
        return {value.shape and value.shape[value.batch_axis] for value in inputs} == {1}

    is_declared = spec.batch_size == 1 and not typical.filler_rows
    return is_declared or all(map(is_fixed_at_one, model.members))
