"""Normalise a job's model and split its samples, as the first steps of every command."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from narrowcast.data.buckets import make_buckets
from narrowcast.data.open import fingerprint, read_source
from narrowcast.data.split import split_samples
from narrowcast.graph.folder import ModelFolder
from narrowcast.graph.inspect import describe_models
from narrowcast.graph.load import ModelSet, load_models
from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import WIDENED, fuse
from narrowcast.graph.save import save_mapped
from narrowcast.measure.clock import Clock
from narrowcast.measure.equivalence import Equivalence
from narrowcast.measure.graph_times import GraphTimes
from narrowcast.measure.harness import Harness
from narrowcast.measure.opsets import can_raise
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.store import Journals, Store
from narrowcast.metrics.requirements import Requirement, resolve_requirements
from narrowcast.pipeline.fusions import FusionTiming, choose_fusions, time_fusions
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.passes import apply_passes, choose_passes, without_harmful
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import list_ops
from narrowcast.recipes.rules import Restriction, match_rules
from narrowcast.results.reporting import Provenance
from narrowcast.runtime.machine import describe_environment
from narrowcast.runtime.memory import LARGE_MODEL_BYTES, release_memory
from narrowcast.runtime.sessions import choose_runtime
from narrowcast.runtime.threads import CORES_PER_TASK
from narrowcast.search.options import wanted_resources
from narrowcast.spec import Plan, Spec
from narrowcast.workloads import choose_workload
from narrowcast.workloads.base import Usage

SAMPLING_OPTIONS = {
    "batch_size",
    "seed",
    "holdout",
    "preprocessing",
    "context",
    "new_tokens",
    "state",
}
"""These options decide which runs a job makes of its data."""
_FEWEST_NAMED, _FEWEST_SMOOTH, _FEWEST_COUNTED = 8, 16, 120
"""A bucket needs this many samples: if the user named it, or else by its kind of metric."""


@dataclass(frozen=True)
class Prepared:
    """This holds a prepared job. The pipeline hands each step only the parts that it reads."""

    harness: Harness
    context: Context
    original: ModelFiles
    """These files run as the user's do."""
    given: ModelFiles
    """These are the user's own files."""
    rules: dict[str, Restriction]
    provenance: Provenance
    notes: list[str]
    resources: ExitStack
    folder: ModelFolder | None


@contextmanager
def prepare(job: Job, plan: Plan | None = None) -> Iterator[Prepared]:
    """With a plan, the model gets only the fusions that it lists, since it names their nodes."""
    spec, clock = job.spec, Clock(job.spec.timeout, job.on_progress)
    clock.enter("normalise", "reading the model and the data")
    runtime = choose_runtime(spec, job.device_index)
    loaded = load_models(job.model, job.work_dir)
    source = None if job.data is None else read_source(job.data, job.work_dir)
    summary = None if source is None else source.info
    workload = choose_workload(Usage(describe_models(loaded), spec, summary))
    model = workload.interface
    dataset = workload.open(source)
    workload.check(dataset)
    requirements, notes = resolve_requirements(
        spec, model, has_labels=dataset.has_labels, custom=job.custom_metric
    )
    (folder := job.work_dir.absolute() / "drafts").mkdir()
    firsts = {dataset.member(index): index for index in reversed(range(len(dataset)))}
    fed = {name for first in firsts.values() for name in next(dataset.batches([first], 1)).feed}
    network = Network(loaded.models, folder, overridden=fed)

    clock.enter("split", f"splitting {len(dataset)} samples")
    buckets = make_buckets(dataset, spec.buckets, fewest=_fewest_samples(spec, requirements))
    split = split_samples(dataset, buckets, spec)
    original = _for_runs(loaded, folder)
    hashes = loaded.sha256, None if job.data is None else fingerprint(job.data)
    environment, options = describe_environment(runtime.gpu), {"target", *SAMPLING_OPTIONS}
    facts = hashes, spec.model_dump(include=options), split.groups, environment.model_dump()
    store = Store(Journals(job.cache, job.work_dir)).within(*facts)

    passes = choose_passes(network, runtime, plan)
    fusions, typical = runtime.target.fusions, split.typical_batch(split.groups[0])
    if plan is not None:
        fused = fuse(network, {*fusions} & {*(plan.rewrites or ())})
    else:
        if not workload.fuses:
            is_timed = "seconds" in wanted_resources(spec) and runtime.target.timing == "profiler"
            times = GraphTimes(runtime, workload, typical, job.work_dir)
            measure = functools.partial(time_fusions, network, fusions, passes, times)
            task = FusionTiming(passes, runtime.deployed_threads)
            fusions = store.result(task, measure) if is_timed else ()
        check = Equivalence(runtime, workload, original, typical)
        fused = choose_fusions(network, fusions, spec.rules, check, notes)
        if WIDENED not in fused.counts:
            passes = without_harmful(passes, network, check, notes)
        del check  # its recorded runs keep their sessions' memory
    rules = match_rules(spec.rules, network, fused)
    network.models = dict(fused.models)
    rewrites = fused.counts | apply_passes(network.models, network.weights, passes)
    origin, store = Provenance(spec, environment, *hashes, rewrites), store.within(rewrites)
    harness = Harness(runtime, workload, split, requirements, clock, store, job.work_dir)
    notes = [*loaded.notes, *workload.notes, *dataset.notes, *notes]
    context = Context(
        network=network,
        ops=list_ops(network, absorb=runtime.target.int8.integer_regions),
        target=runtime.target,
        can_raise=functools.cache(functools.partial(can_raise, harness, network, notes)),
        full_range_int8=spec.full_range_int8,
        keep_fp32_weights=spec.keep_fp32_weights,
        emulated=runtime.emulated,
    )
    workload.run_original = harness.reference(original).run_graph
    # NumPy's threads are limited, so that parallel tasks share the cores.
    with ExitStack() as resources, threadpool_limits(CORES_PER_TASK, user_api="blas"):
        resources.callback(store.journals.save)
        resources.enter_context(np.errstate(all="ignore"))  # overflow is a finding here
        given = ModelFiles(loaded.paths, loaded.size_bytes)
        yield Prepared(
            harness, context, original, given, rules, origin, notes, resources, loaded.folder
        )


def _for_runs(loaded: ModelSet, folder: Path) -> ModelFiles:
    paths = dict(loaded.paths)
    for number, (name, path) in enumerate(loaded.paths.items()):
        if not loaded.data[name] and path.stat().st_size > LARGE_MODEL_BYTES:
            release_memory()
            paths[name] = save_mapped(path, folder / f"original{number}.onnx")
    return ModelFiles(paths, loaded.size_bytes)


def _fewest_samples(spec: Spec, requirements: Sequence[Requirement]) -> int:
    if isinstance(spec.buckets, dict):
        return _FEWEST_NAMED
    noisy = any(r.metric.counts_labels or r.metric.needs_labels for r in requirements)
    return _FEWEST_COUNTED if noisy else _FEWEST_SMOOTH
