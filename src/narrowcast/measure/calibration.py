"""Gather the statistics that the recipes ask for, in one pass over the calibration samples."""

import math
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.data.split import Split
from narrowcast.graph.editor import Editor
from narrowcast.graph.expose import expose
from narrowcast.graph.network import Network
from narrowcast.graph.weights import Array
from narrowcast.measure.harness import Harness
from narrowcast.measure.shapes import Trace, operations_per_sample
from narrowcast.measure.store import Store
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.calibration import Calibration, input_arrays, range_arrays
from narrowcast.recipes.context import Context
from narrowcast.recipes.maths.inputs import summarise
from narrowcast.recipes.maths.ranges import Distribution
from narrowcast.recipes.ops import Op, Product, Window
from narrowcast.runtime.threads import parallel_map

_CALIBRATING_SHARE = 0.75
"""At most this share of the steering samples calibrates. The rest reveal overfitting."""
_OPERATIONS, _FEWEST_SAMPLES, _MOST_SAMPLES = 5e11, 96, 2048
"""A small model gets as many samples as this much arithmetic pays for, within the two bounds."""
_FEWEST_ROWS, MOST_ROWS = 2048, 8192
"""A covariance wants 16 rows for each channel. Fewer overfit, and more fill the disk."""
_MOST_RANGES = 64
"""Each batch adds a range for every channel, which would fill the memory without this bound."""
_EXPOSED_BYTES = 2**28
"""All tensors of a batch are outputs here, so a large deployed batch is cut down to this."""
_Rows = tuple[Array, Array, Array]
"""These are sampled rows of an input, and the lowest and highest value of each channel."""


class CalibrationTask(NamedTuple):
    products: list[str]
    """Input rows are sampled for these products, each named by its `Product.rows_key`."""
    ranged: list[str]
    histograms: bool


class InputTask(NamedTuple):
    """Each input's statistics are kept as they are ready, so a killed job goes on from there."""

    rows_key: str


def calibration_samples(
    split: Split, traces: Sequence[Trace], ops: Sequence[Op]
) -> list[tuple[int, ...]]:
    """Return the indexes of the calibration samples in each subset."""
    if split.dataset.generated:
        return []
    total = min(
        max(_OPERATIONS / operations_per_sample(traces, ops), _FEWEST_SAMPLES), _MOST_SAMPLES
    )
    return [
        s.steering[: math.ceil(min(_CALIBRATING_SHARE * len(s.steering), total * s.share))]
        for s in split.subsets
    ]


def calibrate(
    harness: Harness, context: Context, recipes: Sequence[Recipe], traces: Sequence[Trace]
) -> Calibration:
    visible = [op for op in context.ops if not op.in_loop]
    ranged = {name for op in visible for recipe in recipes for name in recipe.ranged(op, context)}
    wants_rows = any(recipe.uses_inputs for recipe in recipes)
    products = [op.product for op in visible if op.product and wants_rows]
    samples = calibration_samples(harness.split, traces, context.ops)
    if not samples or not (ranged or products):
        return Calibration()
    keys = list(dict.fromkeys(product.rows_key for product in products))
    task = CalibrationTask(keys, sorted(ranged), any(r.uses_histograms for r in recipes))
    store = harness.store.anywhere.within(task)
    inputs = {key: path for key in keys if (path := store.find_arrays(InputTask(key)))}
    if len(inputs) == len(keys) and (ranges := store.find_arrays(task)):
        return Calibration(inputs, ranges, store.key(task))
    collector = _Collector(harness, context.network, task, products, samples)
    return collector.collect(store, traces, inputs)


class _Collector:
    """Collect statistics, with sampled rows on disk so that each thread holds one covariance."""

    def __init__(
        self,
        harness: Harness,
        network: Network,
        task: CalibrationTask,
        products: Sequence[Product],
        samples: Sequence[Sequence[int]],
    ) -> None:
        self._harness, self._task = harness, task
        self._products = {product.rows_key: product for product in products}
        self._sources = dict.fromkeys((product.rows_key, product.source) for product in products)
        self._samples, self._count = samples, sum(map(len, samples))
        self._tensors = {*task.ranged, *(product.source for product in products)}
        self._folder = Path(tempfile.mkdtemp(prefix="rows-", dir=harness.work_dir))
        self._paths = {key: self._folder / str(n) for n, key in enumerate(self._products)}
        self._ranges: dict[str, list[tuple[Array, Array]]] = {}
        self._outlets: dict[str, str] = {}
        self._declared = {v.name for each in network.models.values() for v in each.graph.outputs}
        models = {name: self._expose(model) for name, model in network.models.items()}
        self._runner = harness.drafted(models, network).load()

    def collect(
        self, store: Store, traces: Sequence[Trace], known: Mapping[str, Path]
    ) -> Calibration:
        """Add to the inputs that are `known`. A pass that the timeout cuts short is not cached."""
        clock, done = self._harness.clock, 0
        distributions: dict[str, Distribution] = {}
        sightings = parallel_map(self._look, self._batches(traces))
        for number, (count, seen, rows) in enumerate(sightings, 1):
            _merge(distributions, seen)
            for key in rows.keys() - known.keys():
                self._keep(key, *rows[key])
            done += count
            clock.advance(0.4 + 0.3 * done / self._count, "running the calibration samples")
            if number >= len(self._samples) and clock.is_past(0.25):
                break
        del self._runner
        store, inputs = store if done == self._count else store.uncached, dict(known)

        def keep(key: str) -> tuple[str, Path]:
            return key, store.keep_arrays(InputTask(key), self._summarise(key))

        for key, path in parallel_map(keep, [key for key in self._products if key not in known]):
            inputs[key], count = path, len(self._products)
            clock.check()
            clock.advance(0.7 + 0.3 * len(inputs) / count, "factorising covariances")
        shutil.rmtree(self._folder)
        ranges = store.keep_arrays(self._task, range_arrays(distributions))
        return Calibration(inputs, ranges, store.scope and store.key(self._task))

    def _batches(self, traces: Sequence[Trace]) -> Iterator[Batch]:
        """Alternate between the subsets' batches, so that a shortened pass still sees each."""
        split = self._harness.split
        per_sample = max(
            4 * sum(math.prod(trace.shapes.get(name, ())) for name in self._tensors) / trace.samples
            for trace in traces
        )
        size = int(min(max(_EXPOSED_BYTES // max(per_sample, 1), 1), split.batch_size))
        turns = zip_longest(*(split.batches(subset, size) for subset in self._samples))
        return filter(None, chain.from_iterable(turns))

    def _expose(self, model: ir.Model) -> ir.Model:
        editor = Editor(model.clone())
        for name in sorted(self._tensors & editor.values.keys()):
            self._outlets[expose(editor, editor.values[name])] = name
        return editor.model

    def _look(self, batch: Batch) -> tuple[int, dict[str, Distribution], dict[str, _Rows]]:
        """Observe a batch. Its runs, such as a prompt and its steps, share one quota of rows."""
        seed = [self._harness.split.seed, batch.samples[0]]
        rng = np.random.default_rng(seed)
        seen: dict[str, Distribution] = {}
        runs: dict[str, list[_Rows]] = {}

        def quota(key: str) -> int:
            wanted = min(max(16 * self._products[key].weight.shape[1], _FEWEST_ROWS), MOST_ROWS)
            return math.ceil(wanted * len(batch.samples) / self._count)

        def observe(outputs: Outputs) -> Outputs:
            exposed = {self._outlets[n]: outputs[n] for n in self._outlets.keys() & outputs.keys()}
            usable = {n: t for n, t in exposed.items() if t.dtype == np.float32 and t.size}
            _merge(seen, self._distributions(usable, seed))
            for key, source in self._sources:
                if source in usable:
                    rows = _sample_rows(usable[source], self._products[key].window, quota(key), rng)
                    runs.setdefault(key, []).append(rows)
            return {name: value for name, value in outputs.items() if name in self._declared}

        def run_graph(graph: str, feed: Feed) -> Outputs:
            parts = map(observe, self._runner.run_draft_in_parts(graph, feed))
            return self._runner.as_declared(graph, {n: v for p in parts for n, v in p.items()})

        self._runner.visit_ops(batch, run_graph)
        return len(batch.samples), seen, {k: _join(own, quota(k), rng) for k, own in runs.items()}

    def _distributions(self, tensors: Outputs, seed: list[int]) -> dict[str, Distribution]:
        # Each histogram draws by itself, so other recipes' needs do not change what is sampled.
        return {
            name: Distribution.of(tensors[name], [*seed, zlib.crc32(name.encode())])
            if self._task.histograms
            else Distribution.range_of(tensors[name])
            for name in self._task.ranged
            if name in tensors
        }

    def _keep(self, key: str, sample: Array, low: Array, high: Array) -> None:
        with self._paths[key].open("ab") as file:
            sample.tofile(file)
        ranges = self._ranges.setdefault(key, [])
        ranges.append((low, high))
        if len(ranges) > _MOST_RANGES:  # the last entry keeps the extremes of all later batches
            lows, highs = zip(ranges.pop(), ranges.pop(), strict=True)
            ranges.append((np.minimum(*lows), np.maximum(*highs)))

    def _summarise(self, key: str) -> dict[str, Array]:
        """Return nothing for an input that no row reached, or whose values cannot be used."""
        if key not in self._ranges:
            return {}
        groups, inputs, _ = self._products[key].weight.shape
        # The latest samples go first, where they are held out from the covariance.
        rows = np.array(
            np.memmap(self._paths[key], np.float32, "r").reshape(-1, groups, inputs)[::-1]
        )
        self._paths[key].unlink()
        lows, highs = map(np.array, zip(*self._ranges[key], strict=True))
        is_usable = max(highs.max(), -lows.min()) < 1e15  # else its squares overflow, or are NaN
        return input_arrays(*summarise(rows, lows, highs)) if is_usable else {}


def _merge(into: dict[str, Distribution], seen: Mapping[str, Distribution]) -> None:
    into |= {name: into[name] | own if name in into else own for name, own in seen.items()}


def _join(runs: Sequence[_Rows], quota: int, rng: np.random.Generator) -> _Rows:
    samples, lows, highs = zip(*runs, strict=True)
    rows = np.concatenate(samples) if samples[1:] else samples[0]
    chosen = rng.permutation(len(rows))[:quota] if len(rows) > quota else slice(None)
    return rows[chosen], np.min(lows, axis=0), np.max(highs, axis=0)


def _sample_rows(
    tensor: Array, window: Window | None, quota: int, rng: np.random.Generator
) -> _Rows:
    """Sample rows of the op's input (patches for a convolution), and return the range too."""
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
