"""Load a job's model and split its samples, as the first steps of every command."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from narrowcast.backends import choose_backend
from narrowcast.backends.blockwise import blocks_of
from narrowcast.data.buckets import make_buckets
from narrowcast.data.dataset import Dataset
from narrowcast.data.distinct import distinct_samples
from narrowcast.data.open import fingerprint, read_source
from narrowcast.data.split import Holdout, split_samples
from narrowcast.export.exporter import Exporter
from narrowcast.graph.inspect import describe_models
from narrowcast.graph.load import ModelSet, load_models
from narrowcast.graph.save import save_mapped
from narrowcast.layouts import check_layout
from narrowcast.measure.clock import Clock
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles
from narrowcast.measure.store import Journals, Store
from narrowcast.metrics.bounds import FEWEST_TO_BOUND
from narrowcast.metrics.choice import LabelForm
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.resolve import resolve_requirements
from narrowcast.metrics.retrieval import Ranking
from narrowcast.pipeline.exporting import check_export
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.room import require_room, require_room_for_texts
from narrowcast.results.reporting import Provenance
from narrowcast.runtime.machine import describe_environment
from narrowcast.runtime.memory import LARGE_MODEL_BYTES, release_memory
from narrowcast.spec import Spec
from narrowcast.workloads import choose_workload
from narrowcast.workloads.base import Usage

SAMPLING_OPTIONS = {
    "batch_size",
    "seed",
    "holdout",
    "group_column",
    "preprocessing",
    "context",
    "new_tokens",
    "state",
}
"""These options decide which runs a job makes of its data."""
_FEWEST_NAMED, _FEWEST_SMOOTH, _FEWEST_LABELLED = 8, 16, 120
"""A bucket needs this many samples: if the user named it, or else by its kind of metric."""
_RULE_OF_THREE = 3.2
"""If none of n labels changes, the bound on the share that could is about this over n."""
_LABEL_EXAMPLES = 64
_IN_BLOCKS = (
    "The original is large, so it ran block by block. Its time is that of one block of each kind, "
    "times their number."
)


@dataclass(frozen=True)
class Intake:
    harness: Harness
    loaded: ModelSet
    provenance: Provenance


def take_in(job: Job) -> Intake:
    spec, clock = job.spec, Clock(job.spec.timeout, job.on_progress)
    clock.enter("normalise", "reading the model and the data")
    backend = choose_backend(spec, job.device_index)
    given = loaded = load_models(job.model, job.work_dir)
    require_room(given, job.work_dir, is_check=job.tuned is not None)
    source = None if job.data is None else read_source(job.data, job.work_dir)
    exporter = Exporter(given, job.work_dir, spec.timeout) if given.checkpoint else None
    if exporter is not None:
        clock.enter("export", "exporting the checkpoint to ONNX")
        loaded = exporter.export(job.cache)
    summary = None if source is None else source.info
    model = describe_models(loaded)
    if job.tuned is None:
        check_layout(spec, model)
    workload = choose_workload(Usage(model, spec, summary))
    dataset = workload.open(source)
    workload.check(dataset)
    require_room_for_texts(loaded, workload, dataset, job.work_dir, is_check=job.tuned is not None)
    labels = _label_form(dataset)
    requirements, notes = resolve_requirements(
        spec,
        workload.interface,
        labels=labels,
        group_column=None if dataset.grouping is None else dataset.grouping.column,
        custom=job.custom_metric,
    )

    clock.enter("split", f"splitting {len(dataset)} samples")
    by_group = any(isinstance(each.metric, Ranking) for each in requirements)
    samples = distinct_samples(dataset, by_group=by_group)
    if len(samples) < len(dataset):
        notes.append(
            f"Equal samples count once, which leaves {len(samples):,} of {len(dataset):,}."
        )
    has_one_label = labels is not None and math.prod(labels.shape) == 1
    by_labels = any(each.metric.needs_labels and each.metric.counts_labels for each in requirements)
    holdout = Holdout(1.0 if job.tuned else spec.holdout, has_one_label and by_labels)
    fewest = _fewest_samples(spec, requirements, holdout.share(len(samples)))
    buckets = make_buckets(dataset, samples, spec.buckets, fewest=fewest)
    split = split_samples(dataset, buckets, spec, holdout)
    hashes = loaded.sha256, None if job.data is None else fingerprint(job.data)
    environment = describe_environment(backend.gpu, backend.versions)
    options = {"target", "runtime_version", "shape", *SAMPLING_OPTIONS}
    facts = hashes, spec.model_dump(include=options), split.subsets, environment.versions
    store = Store(Journals(job.cache, job.work_dir), machine=environment.model_dump_json())
    store = store.within(*facts, type(workload).__name__)
    notes = [*loaded.notes, *workload.notes, *dataset.notes, *notes]
    if workload.is_large and backend.is_reference and any(map(blocks_of, loaded.paths.values())):
        notes.append(_IN_BLOCKS)
    harness = Harness(backend, workload, split, requirements, clock, store, job.work_dir)
    if exporter is not None:
        clock.advance(0.5, "comparing the export with PyTorch")
        notes.append(check_export(exporter, harness, ModelFiles(loaded.paths, loaded.size_bytes)))
    data_format = None if summary is None else summary.format
    origin = Provenance(spec, environment, given.sha256, hashes[1], notes, job.source, data_format)
    return Intake(harness, loaded, origin)


def for_runs(loaded: ModelSet, folder: Path) -> ModelFiles:
    """Return files that run as the user's do. A large one is copied, to take less memory."""
    paths = dict(loaded.paths)
    for number, (name, path) in enumerate(loaded.paths.items()):
        if not loaded.data[name] and path.stat().st_size > LARGE_MODEL_BYTES:
            release_memory()
            paths[name] = save_mapped(path, folder / f"original{number}.onnx")
    return ModelFiles(paths, loaded.size_bytes)


def _label_form(dataset: Dataset) -> LabelForm | None:
    if not dataset.has_labels:
        return None
    spread = range(0, len(dataset), math.ceil(len(dataset) / _LABEL_EXAMPLES))
    return LabelForm.of([b.labels for b in dataset.batches(spread, 1) if b.labels is not None])


def _fewest_samples(spec: Spec, requirements: Sequence[Requirement], held_out: float) -> int:
    """Return the size from which a bucket's own verdict can pass."""
    if isinstance(spec.buckets, dict):
        return _FEWEST_NAMED
    sizes = [_FEWEST_SMOOTH, FEWEST_TO_BOUND / held_out]
    for each in requirements:
        sizes += [_FEWEST_LABELLED] * (each.metric.needs_labels or each.metric.counts_labels)
        if each.metric.counts_labels and each.tolerance:
            sizes.append(_RULE_OF_THREE / each.tolerance / held_out)
    return math.ceil(max(sizes))
