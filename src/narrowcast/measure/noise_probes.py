"""Measure how much each tensor's error matters, with one model and one session.

The probe model adds an input to each tensor of interest. All of them are fed zero but one.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.batch import Batch, Feed, Outputs
from narrowcast.graph.editor import Editor
from narrowcast.graph.expose import expose
from narrowcast.graph.network import Network
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array
from narrowcast.measure.harness import Harness
from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.scoring import drifts_of
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.ranges import Levels
from narrowcast.recipes.ops import FLOAT, Op
from narrowcast.runtime.sessions import RUNTIME_FAULTS
from narrowcast.runtime.threads import parallel_map

_MOST_NOISE_VALUES = 2**18
"""Drawing noise for a large tensor would cost more than the run, so rows of it are repeated."""
_FEWEST_NOISE_ROWS = 16
_SILENCE = np.zeros((), np.float32)


@dataclass(frozen=True)
class NoiseSite:
    """Noise on an op's result gives its gain: the drift per unit of `Recipe.local_error`."""

    tensor: str
    op: Op
    size: float
    """This is the noise's squared norm per row, set to match the op's own rounding error."""

    def disturbance(self, shape: Array, rng: np.random.Generator) -> Array:
        product = self.op.product
        if not len(shape):  # its branch was not run, or it is a scalar
            return np.array(0 if product else math.sqrt(self.size), np.float32)
        axis = 1 if product is not None and product.window is not None else len(shape) - 1
        others = np.delete(shape, axis)
        width, rows = int(shape[axis]), int(others.prod())
        distinct = min(rows, max(_MOST_NOISE_VALUES // max(width, 1), _FEWEST_NOISE_ROWS))
        noise = rng.standard_normal((distinct, width), np.float32)
        if product is not None:
            matrix = product.weight.matrix()
            noise *= np.sqrt(np.einsum("gkn,gkn->gn", matrix, matrix)).ravel()
            if product.window is None:  # the activations' error passes through the weights
                noise += rng.standard_normal((distinct, matrix.shape[1]), np.float32) @ matrix[0]
        energy = float(np.square(noise, dtype=np.float64).sum()) / max(distinct, 1)
        noise *= math.sqrt(self.size / energy) if energy else 0
        if distinct < rows:
            noise = noise[rng.integers(distinct, size=rows)]
            noise *= rng.choice(np.array([-1, 1], np.float32), (rows, 1))
        return np.ascontiguousarray(np.moveaxis(noise.reshape(*others, width), -1, axis))


@dataclass(frozen=True)
class RoundingSite:
    """Rounding a tensor to its calibrated 8-bit levels measures the drift that this causes."""

    tensor: str
    levels: Levels
    size: float = 1.0

    def disturbance(self, values: Array, rng: np.random.Generator) -> Array:
        return np.asarray(self.levels.round(values) - values)


Site = NoiseSite | RoundingSite


class NoiseProbe(NamedTuple):
    site: str
    size: float
    samples: tuple[int, ...]


@dataclass(frozen=True)
class _Tap:
    site: Site
    inlet: str
    outlet: str
    """This model output gives the site the tensor's shape or values, whichever it needs."""


def probe_sites(
    harness: Harness, context: Context, sites: Mapping[str, Site], batches: Sequence[ProbeBatch]
) -> dict[str, Array]:
    """Return each site's drift for each constraint, per unit of the site's size."""
    store, clock = harness.store_for(context), harness.clock
    model = cache(partial(_ProbeModel, harness, context.network, sites))
    totals = {name: np.zeros(harness.constraints) for name in sites}
    covered = np.zeros(harness.constraints)

    def task(batch: Batch, name: str) -> NoiseProbe:
        return NoiseProbe(name, sites[name].size, batch.samples)

    def drifts(batch: Batch, name: str) -> Array:
        return np.array(store.result(task(batch, name), lambda: model().drifts(batch, name)))

    for number, probe in enumerate(batches):
        if number >= len(harness.split.groups) and clock.is_past(0.5):
            break
        if not all(task(probe.batch, name) in store for name in sites):
            model().run_silently(probe.batch)
        results = parallel_map(partial(drifts, probe.batch), sites)
        for index, (name, found) in enumerate(zip(sites, results, strict=True)):
            totals[name] += probe.weigh(found)
            clock.check()
            if index % 16 == 0:
                done = (number + index / len(sites)) / len(batches)
                clock.advance(0.9 * done, f"probing {len(sites)} tensors")
        covered += probe.weigh(np.ones(len(harness.requirements)))
    return {name: total / covered / sites[name].size for name, total in totals.items()}


class _ProbeModel:
    def __init__(self, harness: Harness, network: Network, sites: Mapping[str, Site]) -> None:
        tapped = {graph: _tap(model, sites) for graph, model in network.models.items()}
        drafts = write_drafts({graph: model for graph, (model, _) in tapped.items()}, network)
        self._harness, self._network, self._runner = harness, network, harness.reference(drafts)
        self._taps = {graph: taps for graph, (_, taps) in tapped.items()}
        self._fp32: Outputs = {}
        self._silent_runs: list[tuple[str, Outputs]] = []

    def run_silently(self, batch: Batch) -> None:
        """Run a batch without noise. The probes that follow must be of this batch."""
        runs = self._silent_runs = []

        def run_graph(graph: str, feed: Feed) -> Outputs:
            runs.append((graph, self._runner.run_draft(graph, feed, None, self._silence(graph))))
            return self._runner.as_declared(*runs[-1])

        self._fp32 = self._harness.workload.probe(batch, run_graph)

    def drifts(self, batch: Batch, name: str) -> Array:
        harness, runs = self._harness, self._silent_runs
        if not any(name in self._taps[graph] for graph, _ in runs):
            return np.zeros(len(harness.requirements))
        rng = np.random.default_rng(
            [harness.split.seed, batch.samples[0], zlib.crc32(name.encode())]
        )
        silent_outputs = (outputs for _, outputs in runs)

        def run_graph(graph: str, feed: Feed) -> Outputs:
            inlets, seen = self._silence(graph), next(silent_outputs)
            if tap := self._taps[graph].get(name):
                inlets[tap.inlet] = tap.site.disturbance(seen[tap.outlet], rng)
            wanted = [name_of(value) for value in self._network.models[graph].graph.outputs]
            outputs = self._runner.run_draft(graph, feed, wanted, inlets)
            return self._runner.as_declared(graph, outputs)

        try:
            outputs = harness.workload.probe(batch, run_graph)
        except RUNTIME_FAULTS:
            return np.full(len(harness.requirements), np.inf)
        return drifts_of(harness.requirements, outputs, self._fp32, batch)

    def _silence(self, graph: str) -> dict[str, Array]:
        return {tap.inlet: _SILENCE for tap in self._taps[graph].values()}


def _tap(model: ir.Model, sites: Mapping[str, Site]) -> tuple[ir.Model, dict[str, _Tap]]:
    editor = Editor(model.clone())
    graph, taps = editor.model.graph, {}
    inlets: dict[str, ir.Value] = {}
    for name, site in sites.items():
        if site.tensor not in editor.values:
            continue
        if site.tensor not in inlets:
            inlet = inlets[site.tensor] = ir.val(None, FLOAT)
            editor.rename(inlet, "noise")
            graph.inputs.append(inlet)
            _disturb(editor, editor.values[site.tensor], inlet)
        value = editor.values[site.tensor]
        kind = "Shape" if isinstance(site, NoiseSite) else "Identity"
        dtype = ir.DataType.INT64 if kind == "Shape" else FLOAT
        seen = editor.derive(value, kind, partial(editor.add, kind, value, dtype=dtype))
        outlet = editor.once(seen, partial(expose, editor, seen))
        taps[name] = _Tap(site, name_of(inlets[site.tensor]), outlet)
    return editor.model, taps


def _disturb(editor: Editor, value: ir.Value, inlet: ir.Value) -> None:
    if not value.is_graph_input():
        editor.insert_after(value, lambda clean: editor.add("Add", clean, inlet))
        return
    uses = list(value.uses())  # an input must keep its name
    noisy = editor.derive(value, "noisy", lambda: editor.add("Add", value, inlet))
    for node, index in uses:
        node.replace_input_with(index, noisy)
