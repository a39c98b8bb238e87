"""Time one op on the CPU, kernel by kernel, with ONNX Runtime's profiler."""

import math
import time
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import onnx

from narrowcast.backends.base import KernelRun, Shape
from narrowcast.graph.walk import is_op, made_by
from narrowcast.measure.harness import Harness
from narrowcast.measure.isolate import IsolatedOp, isolate
from narrowcast.measure.op_timers import VIEWS, OpTiming
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import FLOAT, Op
from narrowcast.search.program import OWN

_BORDERS = ("QuantizeLinear", "DequantizeLinear", "Transpose", "ReorderInput", "ReorderOutput")
PER_NODE = 1e-6
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 12, 0.02
"""An op runs this often, or for this long, so that at least one run is undisturbed."""
_IDLE = '<ir_version: 8, opset_import: ["": 17]> idle (float[1] x) => (float[1] y) { y = Neg(x) }'
_FEW_ROWS = 8
_CACHED_WEIGHTS, _LARGEST_CACHE = 2**21, 2**27
"""A model with fewer weights stays in the processor's caches between runs, and none is larger."""
_NEAR = 1.25
"""Products whose depths differ by more than this use the caches differently."""


class KernelTimes:
    """Keep each kernel's best time, since a noisy machine can only make a run slower."""

    def __init__(self) -> None:
        self._best: dict[str, float] = {}
        self._depths: dict[str, tuple[str, int]] = {}

    def record(self, run: KernelRun) -> None:
        self._best[run.signature] = min(self._best.get(run.signature, math.inf), run.seconds)
        if run.op_type == "MatMulIntegerToFloat" and run.inputs[0]:
            self._depths[run.signature] = str(run.outputs), run.inputs[0][-1]

    def __getitem__(self, signature: str) -> float:
        """Return a kernel's best time. Products of similar depth share a time per column."""
        if signature not in self._depths:
            return self._best[signature]
        outputs, depth = self._depths[signature]
        return min(
            self._best[other] * depth / other_depth
            for other, (other_outputs, other_depth) in self._depths.items()
            if other_outputs == outputs
            and max(depth, other_depth) <= _NEAR * min(depth, other_depth)
        )


class Profiler:
    """Time ops as sums of shared kernel times, so recipes differ only by their extra kernels."""

    def __init__(self, harness: Harness, context: Context) -> None:
        self._backend, self._store, self._context = harness.backend, harness.store, context
        self._kernels, self._idle = KernelTimes(), cache(self._time_idle)
        self._uses: dict[OpTiming, list[tuple[str, str]]] = {}
        self._borders: list[tuple[str, float, int]] = []

    def seconds(self, op: Op, choice: Choice | None, trace: Trace) -> dict[str, float]:
        floats = [value for value in op.activations if value.dtype in (FLOAT, None)]
        may_fuse = choice is None or self._context.target.quantizers.absorbs_sums
        is_free = is_op(op.node, "Gather", "Resize", *VIEWS) or (may_fuse and _is_fused(op))
        result = {OWN: 0.0}
        if is_free or not floats or any(trace.shape(value) is None for value in floats):
            return result
        task = OpTiming.of(op, choice, trace, self._backend.threads, self._context)
        if task not in self._uses:
            found = self._store.result(task, partial(self._measure, op, choice, trace))
            self._uses[task] = self._sort_kernels([KernelRun(*run) for run in found], choice)
        for role, kernel in self._uses[task]:
            result[role] = result.get(role, 0) + self._kernels[kernel]
        return result

    def conversion(self, shape: Shape, form: Form) -> float:
        def rate(*op_types: str) -> float:
            own = [border for border in self._borders if border[0] in op_types]
            return sum(seconds for _, seconds, _ in own) / max(sum(size for *_, size in own), 1)

        per_value = rate("QuantizeLinear", "DequantizeLinear")
        if len(shape) > 2:  # integer and float convolutions each want their own memory layout
            per_value += rate("Transpose") + rate("ReorderInput", "ReorderOutput")
        return PER_NODE + per_value * math.prod(shape)

    def _sort_kernels(self, runs: list[KernelRun], choice: Choice | None) -> list[tuple[str, str]]:
        """Note the conversions at the op's borders, and return its other kernels by role."""
        uses = []
        for run in runs:
            self._kernels.record(run)
            if choice is not None and run.node in choice.offer.prepares:
                uses.append((run.node, run.signature))
            elif run.op_type in _BORDERS and not (choice and choice.offer.prepares):
                size = math.prod(run.outputs[0])
                self._borders.append((run.op_type, self._kernels[run.signature], size))
            else:
                uses.append((OWN, run.signature))
        return uses

    def _measure(self, op: Op, choice: Choice | None, trace: Trace) -> list[KernelRun]:
        """Return each node's fastest run, labelled by role."""
        alone = isolate(op, choice, trace, self._context)
        best = self._fastest(alone)
        if self._waits_for_weights(op, trace):
            product = max(self._fastest(alone, cold=True).values(), key=lambda run: run.seconds)
            start = self._idle(cold=True) - self._idle(cold=False) if len(best) == 1 else 0
            best[product.node] = product._replace(seconds=product.seconds - start)
        # The profile does not show a packed weight, whose width decides this kernel's work.
        widths = {} if choice is None else {"MatMulNBits": choice.recipe.precision}
        return [
            run._replace(
                node=alone.roles.get(node, OWN),
                seconds=max(run.seconds - self._idle(cold=False), 0) + PER_NODE,
                signature=run.signature + widths.get(run.op_type, ""),
            )
            for node, run in best.items()
        ]

    def _fastest(self, alone: IsolatedOp, *, cold: bool = False) -> dict[str, KernelRun]:
        # On a busy machine threads wait for each other, so one thread's time is the limit.
        threads = {1, self._backend.threads}
        runs = [run for count in threads for run in self._profile(alone, count, cold=cold)]
        return {run.node: run for run in sorted(runs, key=lambda run: -run.seconds)}

    def _time_idle(self, *, cold: bool) -> float:
        """Return what the profiler adds to a kernel. A cold run's first kernel pays more."""
        path = self._context.network.weights.folder / "idle.onnx"
        onnx.save(onnx.parser.parse_model(_IDLE), path)
        idle = IsolatedOp(path, {"x": np.ones(1, np.float32)}, {})
        return min(run.seconds for run in self._fastest(idle, cold=cold).values())

    def _waits_for_weights(self, op: Op, trace: Trace) -> bool:
        """Return whether fetching its weight, and not arithmetic, sets a product's pace."""
        if op.product is None or self._weight_count < _CACHED_WEIGHTS:
            return False
        return trace.operations(op) <= 2 * _FEW_ROWS * op.product.weight.tensor.size

    @cached_property
    def _weight_count(self) -> int:
        weights = (op.product.weight for op in self._context.ops if op.product)
        return sum({weight.name: weight.tensor.size for weight in weights}.values())

    def _profile(self, alone: IsolatedOp, threads: int, *, cold: bool) -> list[KernelRun]:
        backend = replace(self._backend, threads=threads)
        session = backend.open_timed(alone.path, profile=alone.path.with_suffix(""))
        # A twin with weights of its own brings the kernel's code back, as the last layer would.
        twin = backend.open_timed(alone.path).bind(alone.feed) if cold else None
        # Reading these does to the caches what the rest of the model does, in 8 bits.
        others = np.ones(cold * min(self._weight_count, _LARGEST_CACHE) // 8, np.int64)
        run, seconds = session.bind(alone.feed), 0.0
        for number in range(_MOST_RUNS):
            if number >= _FEWEST_RUNS and seconds > _SECONDS:
                break
            if twin is not None:
                others.sum()
                twin()
            started = time.perf_counter()
            run()
            seconds += time.perf_counter() - started
        return session.kernels()


def _is_fused(op: Op) -> bool:
    """Return whether runtimes fuse this op, at least in fp32, into the convolution before it."""
    follows = any(made_by(value, "Conv") for value in op.node.inputs)
    return follows and is_op(op.node, "Add", "Sigmoid", "LeakyRelu")
