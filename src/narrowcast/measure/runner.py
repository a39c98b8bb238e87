"""Run a workload on one version of its models: the original, a candidate or a probe."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from narrowcast.backends.base import Opener, Session
from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.graph.cutting import cut_into_blocks
from narrowcast.graph.editor import Editor
from narrowcast.graph.formulas import restore_formulas
from narrowcast.graph.network import Network
from narrowcast.graph.noise import save_repeatable
from narrowcast.graph.save import save_draft
from narrowcast.graph.signature import NOISE
from narrowcast.graph.weights import WeightFile
from narrowcast.recipes.context import Memo
from narrowcast.runtime.memory import LARGE_MODEL_BYTES, release_memory, return_pages
from narrowcast.workloads.base import Phase, RunGraph, Workload


@dataclass(frozen=True)
class ModelFiles:
    paths: Mapping[str, Path]
    """This maps each graph's name to its file."""
    size: int
    prefixed: bool = False
    """In the drafts of a set of models, each value's name starts with its graph's."""


class Runner:
    """Run a workload on one set of files, opening each graph's session when first needed.

    A graph with random ops is opened as a copy whose noise each feed selects, so that any two
    versions of a model draw the same. With `stays_random`, it is opened as it is.
    """

    def __init__(
        self,
        files: ModelFiles,
        workload: Workload,
        opener: Opener,
        *,
        variants: Mapping[str, Opener] | None = None,
        stays_random: bool = False,
    ) -> None:
        self._files, self._workload, self._opener = files, workload, opener
        self._repeatable = set() if stays_random else workload.random_graphs
        self._sessions, self._variants = Memo(), variants or {}

    def variants(self) -> Iterator[tuple[str, "Runner"]]:
        """Yield the same files in each other arithmetic that they meet when deployed."""
        for name, opener in self._variants.items():
            yield name, Runner(self._files, self._workload, opener).load()

    def session(self, graph: str) -> Session:
        return self._sessions.get(graph, lambda: self._open(graph))

    def load(self) -> Self:
        """Open every graph now. Memory that a pool's thread takes is not reused by the others."""
        for graph in self._files.paths:
            self.session(graph)
        return self

    def run(self, batch: Batch) -> Outputs:
        return self._workload.run(batch, self._workload.with_noise(batch, self.run_graph))

    def lead(self, batch: Batch) -> Outputs:
        return self._workload.lead(batch, self._workload.with_noise(batch, self.run_graph))

    def probe(self, batch: Batch, run_graph: RunGraph | None = None) -> Outputs:
        """A caller that observes or disturbs the runs gives its own way to make them."""
        noisy = self._workload.with_noise(batch, run_graph or self.run_graph)
        return self._workload.probe(batch, noisy)

    def visit_ops(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return self._workload.visit_ops(batch, self._workload.with_noise(batch, run_graph))

    def phases(self, batch: Batch) -> list[Phase]:
        return self._workload.phases(batch, self.run_graph)

    def run_draft(
        self,
        graph: str,
        feed: Feed,
        outputs: Sequence[str] | None = None,
        further: Feed | None = None,
    ) -> dict[str, Any]:
        """Run one graph. `outputs`, the further inputs and the result have the draft's names."""
        return self.session(graph).run(self.draft_feed(graph, feed) | dict(further or {}), outputs)

    def run_draft_in_parts(self, graph: str, feed: Feed) -> Iterator[dict[str, Any]]:
        return self.session(graph).run_in_parts(self.draft_feed(graph, feed))

    def draft_feed(self, graph: str, feed: Feed) -> dict[str, Any]:
        own = {self._prefix(graph) + name: value for name, value in feed.items() if name != NOISE}
        if graph in self._repeatable:
            own[NOISE] = np.array(feed.get(NOISE, 0), np.int64)
        return own

    def as_declared(self, graph: str, outputs: Outputs) -> Outputs:
        return {name.removeprefix(self._prefix(graph)): value for name, value in outputs.items()}

    def placements(self) -> dict[str, str]:
        """Return each node's provider. In a set of models, a node is named `GRAPH:NODE`."""
        is_set = len(self._files.paths) > 1
        return {
            f"{graph}:{node.removeprefix(f'{graph}:')}" if is_set else node: provider
            for graph in self._files.paths
            for node, provider in self.session(graph).placements().items()
            if not node.startswith(NOISE)
        }

    def refusals(self) -> dict[str, str]:
        return {
            n: why
            for graph in self._files.paths
            for n, why in self.session(graph).refusals().items()
        }

    def is_faithful(self) -> bool:
        return all(self.session(graph).is_faithful() for graph in self._files.paths)

    def run_graph(self, graph: str, feed: Feed) -> Outputs:
        return self.as_declared(graph, self.run_draft(graph, feed))

    def _open(self, graph: str) -> Session:
        path, is_large = self._files.paths[graph], self._files.size > LARGE_MODEL_BYTES
        with ExitStack() as stack:
            if graph in self._repeatable:
                folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                path = save_repeatable(path, Path(stack.enter_context(folder)))
            if is_large:
                release_memory()
                stack.callback(return_pages)  # opening leaves free pages, but no cycles
            return self._opener(path)

    def _prefix(self, graph: str) -> str:
        return f"{graph}:" if self._files.prefixed else ""


def write_drafts(
    models: Mapping[str, ir.Model],
    network: Network,
    *,
    as_delivered: bool = False,
    for_reference: bool = False,
) -> ModelFiles:
    """Write the graphs alone, pointing into the file of weights. `as_delivered` changes them.

    Only the reference can read a large model's weights where the user has them.
    """
    paths, size, weights = {}, 0, network.weights
    for name, model in models.items():
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=weights.folder, delete=False) as file:
            paths[name] = Path(file.name)
        if as_delivered:
            network.drop_inferred(model)
        draft = _with_stored_weights(model, weights, for_reference) if weights.borrows else model
        size += save_draft(draft, paths[name])
    return ModelFiles(paths, size, prefixed=len(network.models) > 1)


def _with_stored_weights(model: ir.Model, weights: WeightFile, may_borrow: bool) -> ir.Model:
    restore_formulas(editor := Editor(model.clone()))
    draft = editor.finish()
    if not (may_borrow and cut_into_blocks(draft)):
        for value in draft.graph.initializers.values():
            value.const_value = value.const_value and weights.own(value.const_value)
    return draft
