"""Disturb any of a model's tensors, with one model and one session.

The probe model adds an input to each tensor of interest. It is fed zero unless it is probed.
"""

import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.backends.faults import RUNTIME_FAULTS
from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.graph.blocks import Block
from narrowcast.graph.editor import Editor
from narrowcast.graph.expose import expose
from narrowcast.graph.network import Network
from narrowcast.graph.signature import ValueInfo
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array
from narrowcast.measure.harness import Harness
from narrowcast.measure.scoring import drifts_of
from narrowcast.measure.sites import NoiseSite, Site
from narrowcast.metrics.base import TINY
from narrowcast.recipes.ops import FLOAT

_SILENCE = np.zeros((), np.float32)


class _Tap(NamedTuple):
    inlet: str
    outlet: str
    """This output shows the tensor's shape or its values, whichever is needed."""


class _Taps(NamedTuple):
    """These are the inputs and outputs that were added to one graph."""

    sites: dict[str, _Tap]
    exits: dict[str, _Tap]
    switch: str
    """While this input is True, each block's exits are replaced by what their inlets are fed."""


class ProbeModel:
    def __init__(
        self, harness: Harness, network: Network, sites: Mapping[str, Site], exits: Collection[str]
    ) -> None:
        tapped = {graph: _tap(model, sites, exits) for graph, model in network.models.items()}
        models = {graph: model for graph, (model, _) in tapped.items()}
        self._harness, self._network, self._sites = harness, network, sites
        self._runner = harness.drafted(models, network).load()
        self._taps = {graph: taps for graph, (_, taps) in tapped.items()}
        self._fp32: Outputs = {}
        self._floats: list[tuple[ValueInfo, Array]] = []
        self._silent_runs: list[tuple[str, Outputs]] = []

    def run_silently(self, batch: Batch) -> None:
        """Run a batch without noise. The probes that follow must be of this batch."""
        runs = self._silent_runs = []

        def run_graph(graph: str, feed: Feed) -> Outputs:
            runs.append((graph, self._runner.run_draft(graph, feed, None, self._silence(graph))))
            return self._runner.as_declared(graph, runs[-1][1])

        fp32 = self._fp32 = self._runner.visit_ops(batch, run_graph)
        declared = self._harness.workload.interface.member(batch.member).outputs
        floats = (v for v in declared if v.is_float and isinstance(fp32.get(v.name), np.ndarray))
        self._floats = [(value, fp32[value.name]) for value in floats]

    def reach(self, name: str) -> float:
        """Return the share of the outputs' rows that passed through a site in the silent run."""
        site, rows = self._sites[name], 0
        for graph, silent in self._silent_runs:
            if (tap := self._taps[graph].sites.get(name)) and (seen := silent[tap.outlet]).size:
                if not (isinstance(site, NoiseSite) and site.op.is_routed and site.op.linear):
                    return 1.0
                rows += math.prod(seen[:-1])
        return min(rows / max([1, *(math.prod(own.shape[:-1]) for _, own in self._floats)]), 1)

    def drifts(self, batch: Batch, names: Sequence[str]) -> Array:
        """Disturb these sites together. Return each requirement's drift, and last the share of
        the samples or tokens that changed, which a gate may keep small."""
        try:
            outputs = self._run(batch, names)
        except RUNTIME_FAULTS:
            return np.append(np.full(len(self._harness.requirements), np.inf), 1)
        drifts = drifts_of(self._harness.requirements, outputs, self._fp32, batch)
        changes = (_changed_share(outputs[v.name], own, v) for v, own in self._floats)
        return np.append(drifts, max(changes, default=1) or drifts.any())

    def exit_errors(self, batch: Batch, names: Sequence[str], blocks: Sequence[Block]) -> Array:
        """Return the error at the end of each block, when each starts from fp32's values."""
        errors = np.zeros(len(blocks))

        def compare(taps: _Taps, outputs: Outputs, silent: Outputs) -> None:
            for number, block in enumerate(blocks):
                for outlet in (taps.exits[n].outlet for n in block.exits if n in taps.exits):
                    errors[number] += _row_errors(outputs[outlet], silent[outlet])

        try:
            self._run(batch, names, compare)
        except RUNTIME_FAULTS:
            errors[:] = np.inf
        return errors

    def _run(
        self,
        batch: Batch,
        names: Sequence[str],
        on_exits: Callable[[_Taps, Outputs, Outputs], None] | None = None,
    ) -> Outputs:
        seed = [self._harness.split.seed, batch.samples[0]]
        rngs = {name: np.random.default_rng([*seed, zlib.crc32(name.encode())]) for name in names}
        silent_runs, is_disturbed = (run for _, run in self._silent_runs), False

        def run_graph(graph: str, feed: Feed) -> Outputs:
            nonlocal is_disturbed
            taps, inlets, silent = self._taps[graph], self._silence(graph), next(silent_runs)
            reached = {n: t for n in names if (t := taps.sites.get(n)) and silent[t.outlet].size}
            if not reached and (on_exits or not is_disturbed):  # as for a decoder's encoder
                return self._runner.as_declared(graph, silent)
            is_disturbed = True
            for name, tap in reached.items():
                noise = self._sites[name].disturbance(silent[tap.outlet], rngs[name])
                inlets[tap.inlet] = inlets[tap.inlet] + noise
            wanted = [name_of(value) for value in self._network.models[graph].graph.outputs]
            if on_exits:
                inlets |= {tap.inlet: silent[tap.outlet] for tap in taps.exits.values()}
                inlets[taps.switch] = np.array(True)
                wanted += [tap.outlet for tap in taps.exits.values()]
            outputs = self._runner.run_draft(graph, feed, wanted, inlets)
            if on_exits:
                on_exits(taps, outputs, silent)
            return self._runner.as_declared(graph, outputs)

        return self._runner.visit_ops(batch, run_graph)

    def _silence(self, graph: str) -> dict[str, Array]:
        taps = self._taps[graph]
        inlets = (tap.inlet for tap in (*taps.sites.values(), *taps.exits.values()))
        return dict.fromkeys(inlets, _SILENCE) | {taps.switch: np.array(False)}


def _changed_share(noisy: Array, clean: Array, declared: ValueInfo) -> float:
    """Return the share of an output's rows that changed. Rows run along its leading free axes."""
    if noisy.shape != clean.shape or not clean.size:
        return 1.0
    free = takewhile(lambda dim: not isinstance(dim, int), (declared.shape or [])[:-1])
    rows = math.prod(clean.shape[: len(list(free))])
    return float((noisy != clean).reshape(rows, -1).any(1).mean())


def _row_errors(noisy: Array, clean: Array) -> float:
    """Sum the rows' relative errors. A norm that follows makes huge rows tolerate huge errors."""
    if not clean.size:
        return 0.0
    errors, energies = (
        np.square(np.atleast_1d(a), dtype=float).sum(-1) for a in (noisy - clean, clean)
    )
    return float((errors / np.maximum(energies, np.median(energies) + TINY)).sum())


def _tap(
    model: ir.Model, sites: Mapping[str, Site], exits: Collection[str]
) -> tuple[ir.Model, _Taps]:
    editor = Editor(model.clone())

    def new_input(dtype: ir.DataType = FLOAT) -> ir.Value:
        editor.rename(value := ir.val(None, dtype), f"probe{len(editor.model.graph.inputs)}")
        editor.model.graph.inputs.append(value)
        return value

    def show(value: ir.Value, kind: str) -> str:
        dtype = ir.DataType.INT64 if kind == "Shape" else FLOAT
        seen = editor.derive(value, kind, partial(editor.add, kind, value, dtype=dtype))
        return editor.once(seen, partial(expose, editor, seen))

    switch, inlets = new_input(ir.DataType.BOOL), dict[str, ir.Value]()
    own = {name: site for name, site in sites.items() if site.tensor in editor.values}
    for tensor in dict.fromkeys(site.tensor for site in own.values()):
        _disturb(editor, editor.values[tensor], inlets.setdefault(tensor, new_input()))
    taps = _Taps({}, {}, name_of(switch))
    for tensor in filter(editor.values.__contains__, exits):
        value, clean = editor.values[tensor], new_input()
        editor.insert_after(value, partial(editor.add, "Where", switch, clean))
        taps.exits[tensor] = _Tap(name_of(clean), show(value, "Identity"))
    for name, site in own.items():
        kind = "Shape" if isinstance(site, NoiseSite) else "Identity"
        taps.sites[name] = _Tap(
            name_of(inlets[site.tensor]), show(editor.values[site.tensor], kind)
        )
    return editor.model, taps


def _disturb(editor: Editor, value: ir.Value, inlet: ir.Value) -> None:
    if not value.is_graph_input():
        editor.insert_after(value, lambda clean: editor.add("Add", clean, inlet))
        return
    uses = list(value.uses())  # an input must keep its name
    noisy = editor.derive(value, "noisy", lambda: editor.add("Add", value, inlet))
    for node, index in uses:
        node.replace_input_with(index, noisy)
