"""The best time seen for each kernel, which a noisy machine can only make too long."""

import math
from typing import Any

from narrowcast.runtime.profile import KernelRun

_PRODUCTS = ("MatMulIntegerToFloat",)
_NEAR = 1.25
"""Products whose depths differ by more than this use the caches differently."""


class KernelTimes:
    def __init__(self, known: dict[str, Any]) -> None:
        """`known` holds earlier measurements as JSON, and gains the new ones."""
        self._best: dict[str, float] = known.setdefault("kernels", {})
        self._depths: dict[str, tuple[str, int]] = known.setdefault("depths", {})

    def record(self, run: KernelRun, seconds: float) -> None:
        self._best[run.signature] = min(self._best.get(run.signature, math.inf), seconds)
        if run.op_type in _PRODUCTS and run.inputs[0]:
            self._depths[run.signature] = f"{run.op_type} {run.outputs}", run.inputs[0][-1]

    def __getitem__(self, signature: str) -> float:
        """Products that differ by a few columns share one time per column.

        Their true difference is smaller than the noise between two timings.
        """
        if signature not in self._depths:
            return self._best[signature]
        family, depth = self._depths[signature]
        return min(
            self._best[other] * depth / other_depth
            for other, (other_family, other_depth) in self._depths.items()
            if other_family == family and max(depth, other_depth) <= _NEAR * min(depth, other_depth)
        )
