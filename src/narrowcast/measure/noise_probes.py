"""Measures how much each tensor's error matters, with one model and one session.

The probe model adds an input to each tensor of interest. All of them are fed zero but one.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array
from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.runner import Runner, write_drafts
from narrowcast.measure.scoring import drifts_of
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.maths.ranges import Levels
from narrowcast.recipes.ops import FLOAT, Op
from narrowcast.runtime.sessions import RUNTIME_FAULTS
from narrowcast.runtime.threads import parallel_map

_MOST_NOISE_VALUES = 2**18
_FEWEST_NOISE_ROWS = 16
_SILENCE = np.zeros((), np.float32)


@dataclass(frozen=True)
class NoiseSite:
    """An op's result. Its probe gives a gain: drift per unit of `Recipe.local_error`."""

    tensor: str
    op: Op
    size: float
    """The squared noise in one row. It is as large as the op's own errors, to act as they do."""

    def disturbance(self, shape: Array, rng: np.random.Generator) -> Array:
        product = self.op.product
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
    """A tensor with fixed levels. Its probe gives the drift of really rounding it."""

    tensor: str
    levels: Levels
    size: float = 1.0

    def disturbance(self, values: Array, rng: np.random.Generator) -> Array:
        return np.asarray(self.levels.round(values) - values)


Site = NoiseSite | RoundingSite


@dataclass(frozen=True)
class _Tap:
    site: Site
    inlet: str
    outlet: str
    """The output that tells the site what it needs: a shape, or the values."""


def probe_sites(
    study: Study, sites: Mapping[str, Site], samples: Sequence[ProbeBatch]
) -> dict[str, Array]:
    if not sites:
        return {}
    tapped = {member: _tap(model, sites) for member, model in study.network.models.items()}
    drafts = write_drafts({member: model for member, (model, _) in tapped.items()}, study.network)
    runner, buckets = drafts.open(study.runtime.for_reference), len(study.buckets)
    totals = {name: np.zeros(len(study.requirements) * buckets) for name in sites}
    covered = np.zeros(buckets)
    for number, sample in enumerate(samples):
        if number >= len(study.strata) and study.clock.should_hurry(0.5):
            break
        taps = tapped[runner.member(sample.batch)][1]
        probe = _Prober(study, runner, taps, sample)
        results = parallel_map(probe.drifts, taps)
        for index, (name, drifts) in enumerate(zip(taps, results, strict=True)):
            totals[name] += sample.spread(drifts, buckets)
            study.clock.check()
            if index % 16 == 0:
                done = (number + index / len(taps)) / len(samples)
                study.clock.advance(0.9 * done, f"probing {len(sites)} tensors")
        covered[sample.bucket] += sample.weight
    whole = np.tile(covered, len(study.requirements))
    return {name: total / whole / sites[name].size for name, total in totals.items()}


class _Prober:
    def __init__(
        self,
        study: Study,
        runner: Runner,
        taps: Mapping[str, _Tap],
        sample: ProbeBatch,
    ) -> None:
        self._study, self._runner, self._taps = study, runner, taps
        self._batch = sample.batch
        model = study.network.models[runner.member(self._batch)]
        self._outputs = [name_of(value) for value in model.graph.outputs]
        self._silence = {tap.inlet: _SILENCE for tap in taps.values()}
        self._seen = runner.run(self._batch, None, self._silence)
        self._fp32 = self._declared(self._seen)

    def drifts(self, name: str) -> Array:
        tap, batch, study = self._taps[name], self._batch, self._study
        rng = np.random.default_rng([study.spec.seed, batch.samples[0], zlib.crc32(name.encode())])
        seen = self._seen[tap.outlet]
        if isinstance(tap.site, NoiseSite) and not len(seen):
            seen = np.ones(1, np.int64)
        feed = self._silence | {tap.inlet: tap.site.disturbance(seen, rng)}
        try:
            outputs = self._declared(self._runner.run(batch, self._outputs, feed))
        except RUNTIME_FAULTS:
            return np.full(len(study.requirements), np.inf)
        return drifts_of(study.requirements, outputs, self._fp32, batch)

    def _declared(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._runner.as_declared(self._batch, {n: outputs[n] for n in self._outputs})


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
        outlet = editor.derive(value, kind, partial(editor.add, kind, value))
        if not outlet.is_graph_output():
            graph.outputs.append(outlet)
        taps[name] = _Tap(site, name_of(inlets[site.tensor]), name_of(outlet))
    return editor.model, taps


def _disturb(editor: Editor, value: ir.Value, inlet: ir.Value) -> None:
    if not value.is_graph_input():
        editor.insert_after(value, lambda clean: editor.add("Add", clean, inlet))
        return
    uses = list(value.uses())  # an input must keep its name
    noisy = editor.derive(value, "noisy", lambda: editor.add("Add", value, inlet))
    for node, index in uses:
        node.replace_input_with(index, noisy)
