"""What a caller hands to the search, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from narrowcast.measure.cache import Cache, NoCache
from narrowcast.metrics.base import Metric
from narrowcast.report import Progress, Report, Trial
from narrowcast.spec import Spec


def _ignore(event: object) -> None:
    """The default listener."""


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Path
    """An ONNX file (external data beside it) or a zip. It is recognised by content, not name."""
    data: Path | None
    spec: Spec
    work_dir: Path
    """An empty folder for scratch files and the result. The caller removes it."""
    cache: Cache = field(default_factory=NoCache)
    device_index: int = 0
    custom_metric: Metric | None = None
    """Takes the place of `spec.metric`. Only the library offers this."""
    on_progress: Callable[[Progress], None] = _ignore
    on_trial: Callable[[Trial], None] = _ignore
    """Called again with the same trial number when a finalist has been timed."""


@dataclass(frozen=True)
class Outcome:
    report: Report
    files: tuple[Path, ...]
    """In one folder under `work_dir`: one self-contained model, a model followed by its external
    data, or a set of models. More than one file travels as a zip."""
