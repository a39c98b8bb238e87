"""Write the files that the user gets."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from narrowcast.errors import SpecError
from narrowcast.graph.casts import lower_interfaces
from narrowcast.graph.folder import ModelFolder
from narrowcast.graph.normalise import drop_unused
from narrowcast.graph.requires import (
    METADATA_KEY,
    features_of,
    required_runtime,
    requirement_of,
    shapes_of,
    why_too_new,
)
from narrowcast.graph.save import save_copy, save_final
from narrowcast.measure.builder import Builder
from narrowcast.measure.runner import ModelFiles
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.report import MetricResult, Report, Requires, Verdict
from narrowcast.targets.base import Target

_VERDICT_KEY, _REQUIREMENT_KEY = "narrowcast.verdict", "narrowcast.tolerance"


@dataclass(frozen=True)
class Delivery:
    paths: Mapping[str, Path]
    everything: tuple[Path, ...]
    """These are the models and their external data."""
    root: Path
    """This folder holds the result and nothing else. A model folder's other files are in it."""
    requires: Requires
    lowered_io: Sequence[str] = ()

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.paths, sum(path.stat().st_size for path in self.everything))


def deliver(builder: Builder, choices: Sequence[Choice], folder: ModelFolder | None) -> Delivery:
    harness, context, lower_io = builder.harness, builder.context, builder.spec.lower_io
    root, paths = _lay_out(context.network.models, harness.work_dir, folder)
    written, lowered, names = [], [], context.network.original_names
    models = lower_models(choices, context)
    features = set(features_of(models.values()))
    # The search offers nothing that is too new, but a plan may be written by hand.
    if fault := why_too_new(features, context.target, context.runtime_version):
        raise SpecError(f"the plan cannot be applied, since {fault}: change either of them")
    requires = requirement_of(features, context.target, harness.split.batch_size)
    if context.target.fixed_shapes:
        requires = requires.model_copy(update={"shapes": shapes_of(models.values())})
    if lower_io:
        graphs = [model.graph for model in models.values()]
        lowered = lower_interfaces(graphs, harness.workload.links, context.network.original_name)
    for name, model in models.items():
        if lower_io:
            drop_unused(model)
        context.network.drop_inferred(model)
        model.metadata_props[METADATA_KEY] = (
            requires.runtime or f"onnxruntime>={requires.onnxruntime}"
        ).lower()
        for key in (_VERDICT_KEY, _REQUIREMENT_KEY):  # those of an earlier job
            model.metadata_props.pop(key, None)
        data_name = None if folder is None else folder.data_name(name)
        written += save_final(model, paths[name], names, data_name=data_name)
    return Delivery(paths, tuple(written), root, requires, lowered)


def record_verdict(delivery: Delivery, verdict: Verdict, metrics: Sequence[MetricResult]) -> None:
    """Joined protocol buffers merge, so the graph that was judged is not rewritten."""
    for path in delivery.paths.values():
        with path.open("ab") as file:
            file.write(_verdict_entries(verdict, metrics))


def is_as_reported(delivery: Delivery, report: Report) -> bool:
    """Tell whether these are the very files of a report, once they have its verdict."""
    if report.verdict is None:
        return False
    for path in delivery.everything:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        if path in delivery.paths.values():
            digest.update(_verdict_entries(report.verdict, report.metrics))
        if digest.hexdigest() not in report.files.values():
            return False
    return True


def _verdict_entries(verdict: Verdict, metrics: Sequence[MetricResult]) -> bytes:
    entries = {_VERDICT_KEY: str(verdict)}
    if metrics:
        entries[_REQUIREMENT_KEY] = f"{metrics[0].name} {metrics[0].tolerance:g}"
    onnx.helper.set_model_props(addition := onnx.ModelProto(), entries)
    return addition.SerializeToString()


def deliver_original(
    original: ModelFiles, target: Target, work_dir: Path, folder: ModelFolder | None
) -> Delivery:
    root, paths = _lay_out(original.paths, work_dir, folder)
    written = []
    for name, source in original.paths.items():
        if folder is None:
            written += save_copy(source, paths[name])
            continue
        written.append(_copy(source, paths[name]))
        written += [_copy(source.parent / f, paths[name].parent / f) for f in folder.data[name]]
    requires = required_runtime(*original.paths.values(), target=target)
    return Delivery(paths, tuple(dict.fromkeys(written)), root, requires)


def _lay_out(
    members: Iterable[str], work_dir: Path, folder: ModelFolder | None
) -> tuple[Path, dict[str, Path]]:
    """Start a result with the folder's companions. Return it, and the path of each member."""
    root = Path(tempfile.mkdtemp(prefix="result-", dir=work_dir))
    if folder is None:
        return root, {name: root / name for name in members}
    for name, file in folder.companions.items():
        _copy(file, root / name)
    for place in folder.graphs.values():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
    return root, {name: root / folder.graphs[name] for name in members}


def _copy(source: Path, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, path)
