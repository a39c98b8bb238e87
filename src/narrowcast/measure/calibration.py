"""Step 3: one pass over calibration samples, which gathers what the recipes ask for."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.batch import Batch
from narrowcast.graph.walk import all_values, name_of
from narrowcast.graph.weights import Array
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.shapes import Scene, operations_per_sample
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.calibration import Observations, ObservationWriter
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.inputs import summarise
from narrowcast.recipes.maths.ranges import Spread
from narrowcast.recipes.ops import Product, Window
from narrowcast.runtime.threads import parallel_map

_CALIBRATING_SHARE = 0.75
"""The other steering samples show how much the repairs overfit."""
_OPERATIONS = 5e11
_FEWEST_SAMPLES, _MOST_SAMPLES = 96, 2048
_FEWEST_ROWS, _MOST_ROWS = 2048, 8192
_MOST_RANGES = 64
_EXPOSED_BYTES = 2**28


@dataclass(frozen=True)
class Wishes:
    products: dict[str, Product]
    """By `rows_key`."""
    ranged: list[str]
    histograms: bool

    @property
    def tensors(self) -> set[str]:
        return {*self.ranged, *(product.source for product in self.products.values())}


def calibration_samples(study: Study, scenes: Sequence[Scene]) -> list[tuple[int, ...]]:
    """For each stratum. A small model gets more samples than a large one."""
    if study.dataset.generated:
        return []
    affordable = _OPERATIONS / operations_per_sample(scenes, study.ops)
    total = min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES)
    return [
        s.steering[: math.ceil(min(_CALIBRATING_SHARE * len(s.steering), total * s.share))]
        for s in study.strata
    ]


def observe(
    study: Study, context: Context, recipes: Sequence[Recipe], scenes: Sequence[Scene]
) -> tuple[Observations, bool]:
    """The observations, and whether they came from the cache."""
    wishes, samples = _wishes(context, recipes), calibration_samples(study, scenes)
    if not samples or not wishes.tensors:
        return Observations(), False
    key = study.key("observations", list(wishes.products), wishes.ranged)
    path = study.job.work_dir / key
    if study.job.cache.fetch(key, path):
        if zipfile.is_zipfile(path):
            return Observations(path), True
        path.unlink()
    batches = _batches(study, samples, _batch_size(study, wishes, scenes))
    _Pass(study, wishes, sum(map(len, samples))).run(batches, ObservationWriter(path))
    if not study.clock.hurried:
        study.job.cache.store(key, path)
    return Observations(path), False


def _wishes(context: Context, recipes: Sequence[Recipe]) -> Wishes:
    visible = [op for op in context.ops if not op.in_body]
    ranged = {name for op in visible for recipe in recipes for name in recipe.ranged(op, context)}
    products = [op.product for op in visible if any(recipe.uses_inputs for recipe in recipes)]
    return Wishes(
        {product.rows_key: product for product in products if product},
        sorted(ranged),
        any(r.uses_histograms for r in recipes),
    )


def _batch_size(study: Study, wishes: Wishes, scenes: Sequence[Scene]) -> int:
    """The deployed size, unless the exposed tensors of such a batch would fill the memory."""
    tensors = wishes.tensors
    per_sample = max(
        4 * sum(math.prod(scene.shapes.get(name, ())) for name in tensors) / scene.samples
        for scene in scenes
    )
    return int(min(max(_EXPOSED_BYTES // max(per_sample, 1), 1), study.spec.batch_size))


def _batches(study: Study, samples: Sequence[Sequence[int]], size: int) -> Iterator[Batch]:
    """The strata take turns, so that a pass that is cut short has still seen each."""
    for turn in zip_longest(*(study.batches(group, size) for group in samples)):
        yield from filter(None, turn)


class _Pass:
    """Sampled rows wait on disk, so that only one covariance per thread is ever in memory."""

    def __init__(self, study: Study, wishes: Wishes, samples: int) -> None:
        self._study, self._wishes, self._samples = study, wishes, samples
        self._folder = Path(tempfile.mkdtemp(prefix="rows-", dir=study.job.work_dir))
        self._paths = {key: self._folder / str(n) for n, key in enumerate(wishes.products)}
        self._ranges: dict[str, list[tuple[Array, Array]]] = {}
        self._exposed: dict[str, list[str]] = {}
        models = {member: self._expose(member, m) for member, m in study.network.models.items()}
        self._runner = write_drafts(models, study.network).open(study.runtime.for_reference)

    def run(self, batches: Iterator[Batch], writer: ObservationWriter) -> None:
        clock = self._study.clock
        spreads: dict[str, Spread] = {}
        done = 0
        for number, (count, seen, rows) in enumerate(parallel_map(self._look, batches)):
            for name, spread in seen.items():
                spreads[name] = spreads[name] | spread if name in spreads else spread
            for key, (sample, low, high) in rows.items():
                self._keep(key, sample, low, high)
            done += count
            clock.advance(0.4 + 0.3 * done / self._samples, "observing the calibration samples")
            if number + 1 >= len(self._study.strata) and clock.should_hurry(0.25):
                break
        del self._runner
        summaries = parallel_map(lambda key: self._summarise(key, writer), list(self._ranges))
        for number, _ in enumerate(summaries):
            clock.check()
            clock.advance(0.7 + 0.3 * number / len(self._ranges), "factorising covariances")
        writer.finish(spreads)
        shutil.rmtree(self._folder)

    def _expose(self, member: str, model: ir.Model) -> ir.Model:
        model, wanted = model.clone(), self._wishes.tensors
        values = [value for value in all_values(model) if value.name in wanted]
        self._exposed[member] = [name_of(value) for value in values]
        model.graph.outputs.extend(value for value in values if not value.is_graph_output())
        return model

    def _look(
        self, batch: Batch
    ) -> tuple[int, dict[str, Spread], dict[str, tuple[Array, Array, Array]]]:
        rng = np.random.default_rng([self._study.spec.seed, batch.samples[0]])
        names = self._exposed[self._runner.member(batch)]
        tensors: Mapping[str, Array] = self._runner.run(batch, names) if names else {}
        tensors = {n: t for n, t in tensors.items() if t.dtype == np.float32 and t.size}
        sampler = rng if self._wishes.histograms else None
        spreads = {n: Spread.of(tensors[n], sampler) for n in self._wishes.ranged if n in tensors}
        rows = {}
        for key, product in self._wishes.products.items():
            if (tensor := tensors.get(product.source)) is not None:
                wanted = min(max(16 * product.weight.shape[1], _FEWEST_ROWS), _MOST_ROWS)
                quota = math.ceil(wanted * len(batch.samples) / self._samples)
                rows[key] = _sample_rows(tensor, product.window, quota, rng)
        return len(batch.samples), spreads, rows

    def _keep(self, key: str, sample: Array, low: Array, high: Array) -> None:
        with self._paths[key].open("ab") as file:
            sample.tofile(file)
        ranges = self._ranges.setdefault(key, [])
        ranges.append((low, high))
        if len(ranges) > _MOST_RANGES:  # the last entry keeps the extremes of all later batches
            lows, highs = zip(ranges.pop(), ranges.pop(), strict=True)
            ranges.append((np.minimum(*lows), np.maximum(*highs)))

    def _summarise(self, key: str, writer: ObservationWriter) -> None:
        groups, inputs, _ = self._wishes.products[key].weight.shape
        # The latest samples go first, where they are held out from the covariance.
        rows = np.fromfile(self._paths[key], np.float32).reshape(-1, groups, inputs)[::-1].copy()
        self._paths[key].unlink()
        lows, highs = map(np.array, zip(*self._ranges[key], strict=True))
        if max(highs.max(), -lows.min()) < 1e15:  # else its squares overflow, or it has a NaN
            writer.add_input(key, *summarise(rows, lows, highs))


def _sample_rows(
    tensor: Array, window: Window | None, quota: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Some rows as the op's matrix sees them, and the range of each channel."""
    if window is None:
        rows = tensor.reshape(-1, tensor.shape[-1])
        chosen = rng.permutation(len(rows))[:quota]
        return rows[chosen], rows.min(0), rows.max(0)
    axes = len(window.kernel)
    margins = zip(window.padding[:axes], window.padding[axes:], strict=True)
    padded = np.pad(tensor, [(0, 0), (0, 0), *margins]) if any(window.padding) else tensor
    spans = [d * (k - 1) + 1 for k, d in zip(window.kernel, window.dilations, strict=True)]
    patches: Any = np.lib.stride_tricks.sliding_window_view(
        padded, spans, tuple(range(2, 2 + axes))
    )
    patches = patches[(..., *(slice(None, None, step) for step in window.dilations))]
    places = (len(tensor), *patches.shape[2 : 2 + axes])
    picked = rng.choice(math.prod(places), min(quota, math.prod(places)), replace=False)
    image, *position = np.unravel_index(picked, places)
    bounds = np.array([tensor.min()]), np.array([tensor.max()])
    return np.ascontiguousarray(patches[(image, slice(None), *position)]), *bounds
