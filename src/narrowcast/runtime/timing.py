"""Time models against each other on a machine whose speed drifts."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Run = Callable[[], object]
WARM_UPS = 2
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 300


def interleave(
    contenders: Sequence[Sequence[tuple[float, Run]]], *, seconds: float
) -> NDArray[np.float64]:
    """Time contenders in turns for about `seconds`. Return weighted times [rounds, contenders]."""
    for _ in range(WARM_UPS):
        for runs in contenders:
            _weighted_time(runs)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline
    ):
        row = [0.0] * len(contenders)
        for offset in range(len(contenders)):
            turn = (len(rounds) + offset) % len(contenders)
            row[turn] = _weighted_time(contenders[turn])
        rounds.append(row)
    return np.array(rounds)


def median_bounds(ratios: NDArray[np.float64]) -> tuple[float, float]:
    """Return the one-sided 95% bounds on the median, from the order statistics."""
    rank = max(math.floor((len(ratios) - 1.645 * math.sqrt(len(ratios))) / 2), 0)
    low, high = np.sort(ratios)[[rank, -1 - rank]]
    return float(low), float(high)


def _weighted_time(runs: Sequence[tuple[float, Run]]) -> float:
    total = 0.0
    for weight, run in runs:
        start = time.perf_counter()
        run()
        total += weight * (time.perf_counter() - start)
    return total
