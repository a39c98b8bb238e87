"""`narrowcast.tune` and `check`: one job, run in this process."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.errors import InputError
from narrowcast.errors.exhaustion import explain_exhaustion
from narrowcast.inputs.destinations import check_destination, check_suits_layout
from narrowcast.inputs.saving import files_under, save_result, with_digests
from narrowcast.inputs.sources import (
    Attached,
    DataSource,
    ModelSource,
    Sources,
    StrPath,
    gather_sources,
)
from narrowcast.measure.cache import Cache, FolderCache, NoCache
from narrowcast.report import Progress, Report
from narrowcast.spec.requests import parse_spec

if TYPE_CHECKING:
    from narrowcast.pipeline.job import Job, Outcome


class Result:
    """A tuned model and its report. The model lies in a temporary folder until `save`."""

    def __init__(self, outcome: "Outcome", inputs: Sequence[Path]) -> None:
        self.report: Report = outcome.report
        self._made = outcome.report
        self._inputs, self._is_folder = inputs, outcome.is_folder
        kept = Path(tempfile.mkdtemp(prefix="narrowcast-"))
        weakref.finalize(self, shutil.rmtree, kept, ignore_errors=True)
        self._root = Path(shutil.move(outcome.root, kept))

    @explain_exhaustion()
    def save(self, path: StrPath, *, force: bool = False) -> list[Path]:
        """Write the model, and return the files written. `report.files` then has their digests.

        A model folder is written as the folder `path`. Otherwise external data, or the members of
        a set of models, go beside `path`. A name that ends in `.zip` gets one zip. The job's own
        inputs are never overwritten, and a folder that is not an earlier result only with `force`.
        """
        destination = Path(path)
        folder = files_under(self._root) if self._is_folder else None
        check_suits_layout(destination, self.report.spec.layout)
        check_destination(destination, self._inputs, folder, force=force)
        written = save_result(self._root, destination, is_folder=self._is_folder, force=force)
        self.report = with_digests(self._made, written, destination)
        return written

    def __repr__(self) -> str:
        return f"<Result: {self.report.summary}>"


def tune(
    model: ModelSource,
    data: DataSource | None = None,
    *,
    metric: str | Callable[..., float] | None = None,
    higher_is_better: bool = True,
    tokenizer: StrPath | None = None,
    preprocessor: StrPath | None = None,
    labels: StrPath | None = None,
    home: StrPath | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Result:
    """Find the best model within a tolerance. If there is none, `report.accepted` is False.

    Args:
        model: An ONNX file, a model folder or checkpoint, a zip, `hf://owner/repo[/path]` or a
            `ModelProto`.
        data: A file, folder or zip; a dict of arrays with samples along axis 0; or a list of such
            dicts, each one complete feed. Without it the result is `unverified`.
        metric: A metric's name, or a function `(output, fp32_output[, label])` that scores one
            sample. The scores are averaged.
        higher_is_better: False if that function measures an error.
        tokenizer: The `tokenizer.json` for text, if it is not beside the data or the model.
        preprocessor: Likewise the `preprocessor_config.json` for images.
        labels: A table of file names and labels for images, or a `.npy` file for arrays.
        home: A folder that keeps statistics and probes for later jobs.
        on_progress: Called as the search moves on.
        options: The other fields of `Spec`, such as `tolerance`, `objective` and `target`.
    """
    settings = _settings(metric, higher_is_better, options, home, on_progress)
    with _scratch() as scratch:
        sources = gather_sources(model, data, scratch, Attached(tokenizer, preprocessor, labels))
        return tune_sources(sources, settings)


def check(
    original: ModelSource,
    tuned: ModelSource,
    data: DataSource,
    *,
    metric: str | Callable[..., float] | None = None,
    higher_is_better: bool = True,
    tokenizer: StrPath | None = None,
    preprocessor: StrPath | None = None,
    labels: StrPath | None = None,
    home: StrPath | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Report:
    """Judge a model from any tool against its original, on this machine and on all the samples.

    The report's `passed` says whether it is within the tolerance and the other limits. The
    arguments are those of `tune`; options that only steer a search are ignored.
    """
    settings = _settings(metric, higher_is_better, options, home, on_progress)
    with _scratch() as scratch:
        attached = Attached(tokenizer, preprocessor, labels)
        sources = gather_sources(original, data, scratch, attached, tuned=tuned)
        return check_sources(sources, settings)


def tune_sources(sources: Sources, settings: dict[str, Any]) -> Result:
    """`settings` are the fields of a `Job` that are not its files."""
    from narrowcast.pipeline.tune import run_tune

    with _scratch() as scratch:
        return Result(run_tune(_job(sources, scratch, settings)), sources.originals)


def check_sources(sources: Sources, settings: dict[str, Any]) -> Report:
    from narrowcast.pipeline.check import run_check

    with _scratch() as scratch:
        return run_check(_job(sources, scratch, settings))


def _settings(
    metric: str | Callable[..., float] | None,
    higher_is_better: bool,
    options: dict[str, Any],
    home: StrPath | None,
    on_progress: Callable[[Progress], None] | None,
) -> dict[str, Any]:
    from narrowcast.metrics.custom import CustomMetric

    custom = CustomMetric(metric, higher_is_better=higher_is_better) if callable(metric) else None
    return {
        "spec": parse_spec(options if custom or metric is None else {"metric": metric, **options}),
        "custom_metric": custom,
        "cache": open_cache(home),
        "on_progress": on_progress or (lambda progress: None),
    }


@contextmanager
def _scratch() -> Iterator[Path]:
    with (
        explain_exhaustion(),
        tempfile.TemporaryDirectory(prefix="narrowcast-", ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)


def _job(sources: Sources, scratch: Path, settings: dict[str, Any]) -> "Job":
    from narrowcast.pipeline.job import Job

    model, tuned, data, source = sources.model, sources.tuned, sources.data, sources.address
    return Job(model=model, tuned=tuned, data=data, source=source, work_dir=scratch, **settings)


@explain_exhaustion()
def open_cache(home: StrPath | None) -> Cache:
    if home is None:
        return NoCache()
    try:
        return FolderCache(Path(home).expanduser() / "cache")
    except OSError as error:
        raise InputError(
            f"cannot keep a cache in {home} ({error.strerror}): choose another home"
        ) from None
