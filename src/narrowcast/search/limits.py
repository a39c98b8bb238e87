"""Put the user's limits on size and speed into the solver's terms, by what has been measured."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from narrowcast.goals.base import Resource
from narrowcast.search.evaluator import Timing
from narrowcast.search.solver import Cost

_SPEED_MARGIN = 1.02
"""Plans aim this far above the least speedup, or noise would fail every second one."""


class Footprint(NamedTuple):
    size: float
    speedup: float | None


@dataclass(frozen=True)
class Forecast:
    """A forecast turns a predicted cost into a footprint, by its difference from a known plan's."""

    known: Cost
    size: float
    known_seconds: float
    speedup: float
    op_seconds: float
    fp32_seconds: float
    """These are fp32's times: of the ops that have a choice, as costs hold them, and in all."""

    @classmethod
    def of_fp32(cls, cost: Cost, size: float) -> Self:
        return cls(cost, size, cost.seconds, 1.0, cost.seconds, cost.seconds or 1.0)

    def after(self, cost: Cost, size: float, timing: Timing | None) -> Self:
        """Return the forecast that starts from this measured plan."""
        sized = replace(self, known=cost, size=size)
        if timing is None:
            return sized
        # Ops' times are best cases, and a busy machine stretches fp32's. What the plan saves in
        # the first, over the share that it really saves, does not depend on the second.
        whole = max(self.op_seconds, timing.fp32_ms / 1000 * (1 - timing.waiting))
        saved, share = self.op_seconds - cost.seconds, 1 - 1 / timing.speedup
        if saved * share > 0:
            whole = min(max(saved / share, self.op_seconds), whole)
        return replace(
            sized, known_seconds=cost.seconds, speedup=timing.speedup, fp32_seconds=whole or 1.0
        )

    def footprint(self, cost: Cost) -> Footprint:
        time_share = 1 / self.speedup + (cost.seconds - self.known_seconds) / self.fp32_seconds
        return Footprint(self.size + cost.size - self.known.size, 1 / max(time_share, 0.05))


@dataclass(frozen=True)
class Limits:
    size: float = math.inf
    speedup: float = 0.0

    def apart_from(self, minimised: Resource) -> "Limits":
        """Leave out the limit on what is minimised anyway, since it cannot change the plan."""
        size = math.inf if minimised == "size" else self.size
        return Limits(size, 0.0 if minimised == "seconds" else self.speedup)

    @property
    def resources(self) -> list[Resource]:
        limited: dict[Resource, bool] = {"size": self.size < math.inf, "seconds": self.speedup > 0}
        return [resource for resource in limited if limited[resource]]

    def shortfall(self, footprint: Footprint) -> float:
        """Add up the shares by which a model misses the limits. An unknown speed misses none."""
        slow = 0 if footprint.speedup is None else self.speedup / footprint.speedup - 1
        return max(footprint.size / self.size - 1, 0) + max(slow, 0)

    def caps(self, forecast: Forecast) -> dict[Resource, float]:
        """Return the largest predicted costs that keep within the limits."""
        caps: dict[Resource, float] = {}
        if self.size < math.inf:
            caps["size"] = forecast.known.size + self.size - forecast.size
        if self.speedup:
            room = 1 / (self.speedup * _SPEED_MARGIN) - 1 / forecast.speedup
            caps["seconds"] = forecast.known_seconds + room * forecast.fp32_seconds
        return caps
