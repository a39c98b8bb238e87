"""The first two steps: a job's model, normalised, and its samples, split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from narrowcast.batch import Batch
from narrowcast.data.buckets import Bucket, make_buckets
from narrowcast.data.dataset import Dataset
from narrowcast.data.open import fingerprint, open_dataset
from narrowcast.data.split import Stratum, split_samples
from narrowcast.graph.inspect import describe_models
from narrowcast.graph.load import load_models
from narrowcast.graph.network import Network
from narrowcast.measure.clock import Clock
from narrowcast.measure.runner import Files
from narrowcast.measure.store import Ledger, cache_key
from narrowcast.metrics.requirements import Requirement, needs_labels, resolve_requirements
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.passes import apply_passes
from narrowcast.recipes.ops import Op, list_ops
from narrowcast.recipes.rules import Restriction, match_rules
from narrowcast.report import Environment
from narrowcast.runtime.machine import describe_environment
from narrowcast.runtime.sessions import Runtime, choose_runtime
from narrowcast.spec import Spec

_FEWEST_NAMED, _FEWEST_SMOOTH, _FEWEST_COUNTED = 8, 16, 120
"""The samples that a bucket needs: one that the user named, or an automatic one by its metric."""


@dataclass(frozen=True)
class Study:
    """What every later step reads."""

    job: Job
    clock: Clock
    runtime: Runtime
    environment: Environment
    original: Files
    external_data: tuple[Path, ...]
    model_sha256: str
    data_sha256: str | None
    network: Network
    ops: list[Op]
    rewrites: dict[str, int]
    restrictions: dict[str, Restriction]
    dataset: Dataset
    requirements: list[Requirement]
    buckets: list[Bucket]
    strata: list[Stratum]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)

    @property
    def spec(self) -> Spec:
        return self.job.spec

    def member(self, stratum: Stratum) -> str:
        return stratum.member or next(iter(self.network.models))

    def batches(self, samples: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        return self.dataset.batches(samples, size or self.spec.batch_size)

    def typical_batch(self, stratum: Stratum) -> Batch:
        """Steering samples of middling length, repeated if they do not fill a batch."""
        by_length = sorted(stratum.steering, key=self.dataset.length)
        size = self.spec.batch_size
        start = max((len(by_length) - size) // 2, 0)
        chosen = [by_length[(start + offset) % len(by_length)] for offset in range(size)]
        batches = list(self.batches(chosen))
        return batches[len(batches) // 2]

    def key(self, kind: str, *facts: object) -> str:
        """For a measurement on this model, data, split, hardware and runtime."""
        shaping = {"target", "batch_size", "seed", "holdout", "preprocessing"}
        given = self.model_sha256, self.data_sha256, self.spec.model_dump(include=shaping)
        return cache_key(kind, *given, self.strata, self.environment.model_dump(), *facts)

    def ledger(self, kind: str, *facts: object) -> Ledger:
        return Ledger(self.job.cache, self.key(kind, *facts), self.job.work_dir)


def prepare_study(job: Job, clock: Clock) -> Study:
    spec = job.spec
    clock.enter("normalise", "reading the model and the data")
    runtime = choose_runtime(spec, job.device_index)
    loaded = load_models(job.model, job.work_dir)
    described = describe_models(loaded)
    dataset = open_dataset(job.data, described, spec, job.work_dir, needs_labels=needs_labels(spec))
    requirements, notes = resolve_requirements(
        spec, described, has_labels=dataset.has_labels, custom=job.custom_metric
    )
    (folder := job.work_dir.absolute() / "drafts").mkdir()
    firsts = {dataset.member(index): index for index in reversed(range(len(dataset)))}
    fed = {name for first in firsts.values() for name in next(dataset.batches([first], 1)).feed}
    network = Network(loaded.models, folder, overridden=fed)
    restrictions = match_rules(spec.rules, network)
    rewrites = apply_passes(network, runtime)

    clock.enter("split", f"splitting {len(dataset)} samples")
    buckets = make_buckets(dataset, spec.buckets, fewest=_fewest_samples(spec, requirements))
    return Study(
        job=job,
        clock=clock,
        runtime=runtime,
        environment=describe_environment(runtime.gpu),
        original=Files(loaded.paths, size=loaded.size_bytes),
        external_data=loaded.external_data,
        model_sha256=loaded.sha256,
        data_sha256=None if job.data is None else fingerprint(job.data),
        network=network,
        ops=list_ops(network, absorb=runtime.target.int8.integer_regions),
        rewrites=rewrites,
        restrictions=restrictions,
        dataset=dataset,
        requirements=requirements,
        buckets=buckets,
        strata=split_samples(dataset, buckets, holdout=spec.holdout, seed=spec.seed),
        notes=[*dataset.notes, *notes],
    )


def _fewest_samples(spec: Spec, requirements: Sequence[Requirement]) -> int:
    if isinstance(spec.buckets, dict):
        return _FEWEST_NAMED
    noisy = any(r.metric.counts_labels or r.metric.needs_labels for r in requirements)
    return _FEWEST_COUNTED if noisy else _FEWEST_SMOOTH
