"""Check that a rewritten model computes what the original does, run by run."""

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from narrowcast.backends.base import Backend, Opener
from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.backends.onnx_runtime import reference_for
from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.data.implied import MASK
from narrowcast.graph.network import Models, Network
from narrowcast.graph.signature import MemberInfo, is_batch_symbol
from narrowcast.measure.runner import ModelFiles, Runner, write_drafts
from narrowcast.metrics.base import Array
from narrowcast.workloads.base import Workload

_RUNS_PER_GRAPH = 3
_KEPT_VALUES = 2**14
_SAME, _SAME_IN_HALF = 1e-3, 5e-2
"""Rounding stays well below these relative distances, in fp32 and for an fp16 original."""


class _Run(NamedTuple):
    graph: str
    feed: Feed
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, Array]
    """These are a sample of each output's values."""
    is_padded: bool


class Equivalence:
    """Repeat the original's first runs of a batch on other models, also with padded rows."""

    def __init__(
        self, backend: Backend, workload: Workload, original: ModelFiles, batch: Batch
    ) -> None:
        self._workload, self._original, self._batch = workload, original, batch
        has_exact_mode = bool(backend.target.reference_providers)
        self._open_original = exact = reference_for(backend).open_exact
        self._is_on_cpu = not backend.gpu and not has_exact_mode
        self._open: Opener = backend.open if backend.gpu and not has_exact_mode else exact

    def fault(
        self,
        models: Models,
        network: Network,
        *,
        with_padding: bool = False,
        may_round: bool = False,
    ) -> str | None:
        """Return how these models differ from the original, or None if they do not."""
        files = write_drafts(models, network, for_reference=self._is_on_cpu)
        try:
            runs, runner = self._runs, Runner(files, self._workload, self._open)
            for run in (run for run in runs if with_padding or not run.is_padded):
                outputs = runner.as_declared(run.graph, runner.run_draft(run.graph, run.feed))
                for name, values in run.values.items():
                    has_shape = np.shape(outputs[name]) == run.shapes[name]
                    limit = _SAME_IN_HALF if may_round or values.dtype == np.float16 else _SAME
                    if not has_shape or not _is_close(_sample(outputs[name]), values, limit):
                        return f'output "{name}" would change'
        except RUNTIME_FAULTS as error:
            return f"it fails: {explain_fault(error)}"
        return None

    @cached_property
    def _runs(self) -> list[_Run]:
        runner, runs = Runner(self._original, self._workload, self._open_original), list[_Run]()

        def record(graph: str, feed: Feed, *, is_padded: bool = False) -> Outputs:
            outputs = runner.run_draft(graph, feed)
            shapes = {name: np.shape(value) for name, value in outputs.items()}
            values = {name: _sample(value) for name, value in outputs.items()}
            runs.append(_Run(graph, feed, shapes, values, is_padded))
            return outputs

        def record_first(graph: str, feed: Feed) -> Outputs:
            is_early = sum(run.graph == graph for run in runs) < _RUNS_PER_GRAPH
            return (record if is_early else runner.run_draft)(graph, feed)

        runner.probe(self._batch, record_first)
        for graph, feed, *_ in [run for run in runs if any(n.endswith(MASK) for n in run.feed)]:
            with suppress(*RUNTIME_FAULTS):  # not every original takes such a batch
                record(graph, _padded(feed, self._workload.model.member(graph)), is_padded=True)
        return runs


def _padded(feed: Feed, graph: MemberInfo) -> Feed:
    """Return the feed's first row twice over: once padded on the left, and once on the right."""
    batched = [v.name for v in graph.inputs if v.shape and is_batch_symbol(v.shape[0])]
    rows = {name: feed[name][[0, 0]] for name in batched if name in feed}
    for mask in (rows[name] for name in rows if name.endswith(MASK) and rows[name].ndim == 2):
        pad = mask.shape[1] // 3
        mask[0, :pad] = mask[1, mask.shape[1] - pad :] = 0
    return {**feed, **rows}


def _sample(output: Any) -> Array:
    values = np.ravel(output)
    places = np.random.default_rng(0).integers(values.size or 1, size=_KEPT_VALUES)
    return np.asarray(values[places] if values.size > _KEPT_VALUES else values)


def _is_close(found: Array, expected: Array, limit: float) -> bool:
    found, expected = (each[np.isfinite(expected)].astype(float) for each in (found, expected))
    return bool(np.linalg.norm(found - expected) <= limit * np.linalg.norm(expected))
