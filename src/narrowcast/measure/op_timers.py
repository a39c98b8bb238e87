"""Three ways to time one op: a CPU's profiler, a GPU's wall clock, and an estimate."""

import math
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.batch import Feed
from narrowcast.graph.walk import inputs_of, is_op, made_by, name_of
from narrowcast.measure.isolate import isolate, signature
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.shapes import Scene
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import FLOAT, Op, stored_behind
from narrowcast.runtime.kernel_times import KernelTimes
from narrowcast.runtime.profile import KernelRun, Shape, finish_profile
from narrowcast.runtime.sessions import RUNTIME_FAULTS, Runtime, explain_fault
from narrowcast.runtime.timing import Run, interleave
from narrowcast.targets.base import CPU_PROVIDER

OWN = ""
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_BYTES: dict[Form, int] = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "fp8": 1}


class UnfitError(Exception):
    """The target does not run a choice."""


class Meter(ABC):
    @abstractmethod
    def seconds(self, op: Op, choice: Choice | None, scene: Scene) -> dict[str, float]:
        """One run, by role, without the conversions at its borders."""

    @abstractmethod
    def conversion(self, shape: Shape, form: Form) -> float: ...


def choose_meter(runtime: Runtime, context: Context, known: dict[str, Any]) -> Meter:
    """`known` holds earlier measurements, and gains the new ones."""
    if runtime.target.timing == "profiler":
        return ProfilerMeter(runtime, context, known)
    return Roofline() if runtime.emulated else WallClockMeter(runtime, context, known)


class Roofline(Meter):
    """Bytes moved plus arithmetic, at the proportions of a mid-range inference GPU."""

    _BYTES_PER_SECOND = 600e9
    _FP32_PER_SECOND = 50e12
    _PER_NODE = 1e-10

    def seconds(self, op: Op, choice: Choice | None, scene: Scene) -> dict[str, float]:
        if is_op(op.node, *_VIEWS):
            return {OWN: 0.0}
        offer = None if choice is None else choice.offer
        forms = {} if offer is None else {**offer.reads, **offer.writes}
        width = min((_BYTES[form] for form in forms.values()), default=4)
        moved = 0.0
        for value in [*inputs_of(op.node), *op.node.outputs]:
            if (stored := stored_behind(value)) is None:
                moved += scene.elements(value) * _BYTES[forms.get(name_of(value), "fp32")]
            elif not is_op(op.node, "Gather"):
                encoding = None if offer is None else offer.weights.get(name_of(stored))
                moved += scene.elements(stored) * width if encoding is None else encoding.size
        arithmetic = scene.operations(op) / self._FP32_PER_SECOND * width / 4
        if choice is not None and choice.recipe.precision in ("int4", "int8") and width > 1:
            arithmetic *= 1.5  # the weights are unpacked on the way
        roles = {} if offer is None else offer.prepares
        shared = self.conversion(scene.shape(op.node.inputs[0]) or (), "fp32")
        return {OWN: moved / self._BYTES_PER_SECOND + arithmetic} | dict.fromkeys(roles, shared)

    def conversion(self, shape: Shape, form: Form) -> float:
        return math.prod(shape) * (4 + _BYTES[form]) / self._BYTES_PER_SECOND + self._PER_NODE


class WallClockMeter(Roofline):
    """Heavy ops are timed on the device. Each kind of light op is only checked for a kernel."""

    _PER_NODE = 3e-6

    def __init__(self, runtime: Runtime, context: Context, known: dict[str, Any]) -> None:
        self._runtime, self._context, self._known = runtime, context, known

    def seconds(self, op: Op, choice: Choice | None, scene: Scene) -> dict[str, float]:
        estimate, heavy = super().seconds(op, choice, scene), class_of(op.node) == "low"
        if not heavy and (choice is None or self._runtime.target.compiles_graph):
            return estimate
        key = (
            f"{signature(op, scene) if heavy else op.node.op_type} {choice and choice.recipe.name}"
        )
        if key not in self._known:
            self._known[key] = self._measure(op, choice, scene, timed=heavy)
        if isinstance(found := self._known[key], str):
            raise UnfitError(found)
        if not heavy:
            return estimate
        forms = {} if choice is None else {**choice.offer.reads, **choice.offer.writes}
        borders = sum(self.conversion(scene.shapes.get(t, ()), form) for t, form in forms.items())
        return estimate | {OWN: max(found - borders, found / 4)}

    def _measure(self, op: Op, choice: Choice | None, scene: Scene, *, timed: bool) -> float | str:
        editor, feed = isolate(op, choice, scene, self._context)
        (path,) = write_drafts({"": editor.model}, self._context.network).paths.values()
        try:
            session = self._runtime.for_timing(path)
            if (
                choice is not None
                and self._runtime.gpu
                and CPU_PROVIDER in session.placements().values()
            ):
                return f"this GPU has no kernel for it in {choice.recipe.precision}"
            if not timed:
                return 0.0
            return float(np.median(interleave([[(1.0, session.bind(feed))]], seconds=0.02)))
        except RUNTIME_FAULTS as error:
            return 0.0 if choice is None else f"it does not run alone: {explain_fault(error)}"


class ProfilerMeter(Meter):
    """Each kernel counts with its best time over all recipes that use it.

    Two recipes with the same product thus differ by exactly their repairs, however noisy the
    machine is.
    """

    _LAYOUT = ("Transpose", "ReorderInput", "ReorderOutput")
    _BORDERS = ("QuantizeLinear", "DequantizeLinear", *_LAYOUT)
    _PER_NODE = 1e-6
    _FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 12, 0.02

    def __init__(self, runtime: Runtime, context: Context, known: dict[str, Any]) -> None:
        self._runtime, self._context = runtime, context
        self._uses: dict[str, list[list[str]] | str] = known.setdefault("uses", {})
        self._kernels = KernelTimes(known)
        self._rates: dict[str, list[float]] = known.setdefault("rates", {})

    def seconds(self, op: Op, choice: Choice | None, scene: Scene) -> dict[str, float]:
        if is_op(op.node, "Gather", "Resize", *_VIEWS) or (choice is None and _is_fused(op)):
            return {OWN: 0.0}
        floats = [value for value in op.activations if value.dtype in (FLOAT, None)]
        if not floats or any(scene.shape(value) is None for value in floats):
            return {OWN: 0.0}
        key = f"{signature(op, scene)} {choice and choice.recipe.name}"
        if key not in self._uses:
            self._uses[key] = self._measure(op, choice, scene)
        if isinstance(uses := self._uses[key], str):
            raise UnfitError(uses)
        result = {OWN: 0.0}
        for role, kernel in uses:
            result[role] = result.get(role, 0) + self._kernels[kernel]
        return result

    def conversion(self, shape: Shape, form: Form) -> float:
        def rate(*op_types: str) -> float:
            totals = [self._rates[name] for name in op_types if name in self._rates]
            return sum(t[0] for t in totals) / max(sum(t[1] for t in totals), 1)

        per_value = rate("QuantizeLinear", "DequantizeLinear")
        if len(shape) > 2:  # integer and float convolutions each want their own memory layout
            per_value += rate("Transpose") + rate("ReorderInput", "ReorderOutput")
        return self._PER_NODE + per_value * math.prod(shape)

    def _measure(self, op: Op, choice: Choice | None, scene: Scene) -> list[list[str]] | str:
        editor, feed = isolate(op, choice, scene, self._context)
        (path,) = write_drafts({"": editor.model}, self._context.network).paths.values()
        try:
            # On a busy machine threads wait for each other, so one thread's time is the limit.
            for threads in dict.fromkeys([1, self._runtime.deployed_threads]):
                kernels = self._profile(
                    replace(self._runtime, deployed_threads=threads), path, feed
                )
        except RUNTIME_FAULTS as error:
            return [] if choice is None else f"it does not run alone: {explain_fault(error)}"
        uses = []
        for run in kernels:
            role = editor.roles.get(run.node, OWN)
            is_shared = choice is not None and role in choice.offer.prepares
            if is_shared or run.op_type not in self._BORDERS:
                uses.append([role if is_shared else OWN, run.signature])
            else:
                seconds, values = self._rates.get(run.op_type, (0.0, 0.0))
                size = math.prod(run.outputs[0])
                self._rates[run.op_type] = [seconds + self._kernels[run.signature], values + size]
        return uses

    def _profile(self, runtime: Runtime, path: Path, feed: Feed) -> list[KernelRun]:
        """Each node's best run. The kernels' best times are updated."""
        session = runtime.for_timing(path, profile=path.with_suffix(""))
        busy = self._exercise(session.bind(feed))
        slowest_first = sorted(finish_profile(session), key=lambda run: -run.seconds)
        best = list({run.node: run for run in slowest_first}.values())
        # Time during which another process held the core is not the kernels' own.
        own_share = min(busy / max(sum(run.seconds for run in best), 1e-9), 1)
        for run in best:
            self._kernels.record(run, run.seconds * own_share)
        return best

    def _exercise(self, run: Run) -> float:
        """Run a few times. Returns the least processor time of a run, where that can be known."""
        spent: list[float] = []
        while len(spent) < self._FEWEST_RUNS or (
            len(spent) < self._MOST_RUNS and sum(spent) < self._SECONDS
        ):
            start = time.thread_time()
            run()
            spent.append(time.thread_time() - start)
        return min(spent) if all(spent) and sys.platform != "win32" else math.inf


def _is_fused(op: Op) -> bool:
    """In fp32, ONNX Runtime computes these inside the convolution before them."""
    follows = any(made_by(value, "Conv") for value in op.node.inputs)
    return follows and is_op(op.node, "Add", "Sigmoid", "LeakyRelu")
