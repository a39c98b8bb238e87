"""Define what a caller hands to the search, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from narrowcast.measure.cache import Cache, NoCache
from narrowcast.metrics.base import Metric
from narrowcast.report import Progress, Report, Trial
from narrowcast.spec import Spec


def _ignore(event: object) -> None:
    """Ignore an event, as the default listener."""


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Path
    """This is an ONNX file (external data beside it), a zip or a model folder."""
    data: Path | None
    spec: Spec
    work_dir: Path
    """This empty folder takes scratch files and the result. The caller removes it."""
    tuned: Path | None = None
    """A check judges this model against `model`."""
    source: str | None = None
    """The model came from this address on the Hub."""
    cache: Cache = field(default_factory=NoCache)
    device_index: int = 0
    custom_metric: Metric | None = None
    """This metric replaces `spec.metric`. Only the Python library offers it."""
    on_progress: Callable[[Progress], None] = _ignore
    on_trial: Callable[[Trial], None] = _ignore
    """This is called after each trial, and again for the same trial once it has been timed."""


@dataclass(frozen=True)
class Outcome:
    report: Report
    root: Path
    """This folder under `work_dir` holds the result. More than one file travels as a zip."""
    is_folder: bool
    """`root` is the result as a whole: a model folder with its configs, or another layout."""
