"""A workload turns a batch of samples into runs of graphs.

It opens no session itself. Calibration, probes, trials and timing each hand it their own way to
run a graph, and so see every run that it makes.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.data.dataset import Dataset
from narrowcast.data.fit import fit_dataset
from narrowcast.data.fixed import FixedDataset, sized_for_reading
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.open import open_dataset
from narrowcast.data.split import Split
from narrowcast.data.summary import DatasetInfo
from narrowcast.errors import ModelError, SpecError
from narrowcast.graph import weights
from narrowcast.graph.signature import NOISE, ModelInfo
from narrowcast.metrics.resolve import needs_labels
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS

RunGraph = Callable[[str, Feed], Outputs]
"""Such a function runs the graph that has the given file name, and returns its outputs."""


class Phase(NamedTuple):
    """A phase is a run that stands for `repeats` runs of about the same cost in each batch."""

    graph: str
    feed: Feed
    repeats: float = 1.0


class Feedback(NamedTuple):
    """This names an output of a graph, and the input that it comes back as."""

    graph: str
    output: str
    input: str


class Unmeasured(NamedTuple):
    """This names the state whose drift the samples cannot show."""

    warning: str | None = None
    exact: Sequence[Feedback] = ()
    """All that this state depends on stays fp32."""
    loops: Sequence[Feedback] = ()
    """If the model's feedback is given here, only the loops that carry that state stay fp32."""


@dataclass(frozen=True)
class Usage:
    """A usage holds all that decides how a model is run. A server knows it before a job starts."""

    model: ModelInfo
    spec: Spec
    data: DatasetInfo | None


class Workload(ABC):
    runs_once = False
    """A sample is one run of one graph, so its shapes can be fixed."""
    fuses = False
    """The target's fusions are applied to this kind of model."""
    follows_original = False
    """Other models follow what the original has written, so each job must run the original."""
    probe_runs = 1
    """`probe` runs a graph about this many times for one sample."""
    run_original: RunGraph
    """The pipeline sets this before any run. It opens a session only if it is called."""

    def __init__(self, usage: Usage) -> None:
        """Raise `InputError` if the model is of this kind but cannot be run so."""
        self.model = usage.model
        self.interface = usage.model
        """Data feeds this model's inputs, and metrics read its outputs."""
        self.links: dict[str, str] = {}
        """This maps each input that an output is fed to, to that output."""
        self.notes: list[str] = []
        self.is_large = weights.are_many(sum(each.parameters for each in usage.model.members))
        self.random_graphs = {member.name for member in usage.model.members if member.is_random}
        self._usage, target = usage, TARGETS[usage.spec.target]
        if (provider := usage.model.config.provider) and provider.lower() != target.name:
            remedy = (
                f"give --target {provider.lower()}, or" if provider.lower() in TARGETS else "give"
            )
            raise ModelError(
                f'genai_config.json runs this model on "{provider}", where a verdict for target '
                f'"{target.name}" would not hold: {remedy} a folder that was built for that target'
            )
        self._is_fixed = target.fixed_shapes
        if self._is_fixed:
            if not self.runs_once:
                raise ModelError(
                    f'target "{target.name}" takes one graph that runs once for each sample, '
                    "without a cache or a state: export such a graph, or choose another target"
                )
            if usage.data is None:
                raise SpecError(f'target "{target.name}" needs samples to fix ranges: give data')
            self.interface = sized_for_reading(usage.model, usage.spec)
        if self.random_graphs:
            self.notes.append(
                "The model has random ops. Each sample got its own noise, the same in fp32 and in "
                "the tuned model, only while they were compared: the model itself is still random."
            )

    @staticmethod
    @abstractmethod
    def accepts(usage: Usage) -> bool: ...

    def fit(self) -> Fit:
        """Tell from the data's summary how it will be read, or raise `InputError`."""
        data, spec = self._usage.data, self._usage.spec
        return fit_dataset(data, self.interface, spec, needs_labels=needs_labels(spec))

    def open(self, source: Format | None) -> Dataset:
        spec = self._usage.spec
        dataset = open_dataset(source, self.interface, spec, needs_labels=needs_labels(spec))
        return FixedDataset(dataset, self.model.members[0], spec) if self._is_fixed else dataset

    def unmeasured(self, split: Split) -> Unmeasured:
        return Unmeasured()

    def check(self, dataset: Dataset) -> None:  # noqa: B027
        """Raise `InputError` if these samples cannot be run. This is called before any run."""

    def with_noise(self, batch: Batch, run_graph: RunGraph, step: int = 0) -> RunGraph:
        """Add to each feed of a random graph the number that selects the noise of that run.

        It does not depend on the fed values, which a model's own state changes. Shapes tell a
        decoder's runs apart. A workload whose runs have equal shapes calls this for each `step`.
        """

        def run(graph: str, feed: Feed) -> Outputs:
            if graph in self.random_graphs and NOISE not in feed:
                shapes = sorted(v.shape for v in feed.values() if isinstance(v, np.ndarray))
                facts = self._usage.spec.seed, int(batch.samples[0]), graph, shapes, step
                feed = {**feed, NOISE: zlib.crc32(repr(facts).encode()) // 4}  # within int32
            return run_graph(graph, feed)

        return run

    @abstractmethod
    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Return what the metrics score. Whatever is fed back must come from `run_graph`."""

    def lead(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Run the original model, before any other has seen the batch. Others may follow it."""
        return self.run(batch, run_graph)

    def probe(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Run cheaply, and with the same runs for every model."""
        return self.run(batch, run_graph)

    def visit_ops(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Probe with no more runs than it takes to show every op its inputs."""
        return self.probe(batch, run_graph)

    def in_one_pass(self, batch: Batch, run_graph: RunGraph) -> tuple[Feed, Outputs]:
        """Return a feed for the checkpoint's own forward pass, and what the graphs make of it.

        Scores may cover only the last steps, and are zero where they do not count.
        """
        return batch.feed, run_graph(self.model.members[0].name, batch.feed)

    @abstractmethod
    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        """Return the runs whose times add up to the batch's latency."""
