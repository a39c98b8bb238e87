"""Metrics that an operator installs as Python entry points. A job only ever names one."""

import socket
from importlib.metadata import entry_points

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean, quoted
from narrowcast.metrics.base import Array, Metric, Pair
from narrowcast.metrics.custom import CustomMetric

GROUP = "narrowcast.metrics"


def installed_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def may_be_installed(name: str) -> bool:
    """Return whether this machine has the metric, or a name like `acme.psnr` says another may."""
    owner, _, own = name.replace("-", "_").partition(".")
    return (owner.isidentifier() and own.isidentifier()) or name in installed_names()


def load_installed(name: str) -> Metric:
    entry = next(iter(entry_points(group=GROUP, name=name)), None)
    if entry is None:
        return AbsentMetric(name)
    try:
        function = entry.load()
    except Exception as error:
        raise SpecError(
            f'the metric "{name}" is installed on {socket.gethostname()} but {entry.value} does '
            f"not load ({type(error).__name__}: {error}): repair its package"
        ) from error
    metric = CustomMetric(function, higher_is_better=getattr(function, "higher_is_better", True))
    metric.name, metric.always_absolute = name, getattr(function, "absolute", False)
    return metric


class AbsentMetric(Metric):
    """This machine lacks the metric. A server may admit its job, since a worker may have it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def terms(self, pair: Pair) -> Array:
        raise self.error()

    def score(self, terms: Array) -> float:
        raise self.error()

    def error(self) -> SpecError:
        known = installed_names()
        return SpecError(
            f'the metric "{self.name}" is not installed on {socket.gethostname()}'
            f'{did_you_mean(self.name, known)}, whose entry points in "{GROUP}" hold '
            f"{quoted(known)}: install its package there, or choose a worker that has it "
            "with --device"
        )
