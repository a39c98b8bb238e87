"""Writes the files that the user gets."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowcast.errors import DeviceError
from narrowcast.graph.casts import lower_interface
from narrowcast.graph.normalise import drop_unused
from narrowcast.graph.save import save_final
from narrowcast.measure.runner import Files, Runner
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.targets.base import CPU_PROVIDER


@dataclass(frozen=True)
class Delivery:
    files: Files
    everything: tuple[Path, ...]
    """The models and their external data."""
    lowered_io: list[str] = field(default_factory=list)
    providers: dict[str, str] = field(default_factory=dict)
    """On a real GPU, where each node ran."""

    def placed(self, study: Study, runner: Runner) -> "Delivery":
        if study.runtime.gpu is None:
            return self
        providers = {
            node: provider
            for session in runner.sessions.values()
            for node, provider in session.placements().items()
        }
        if providers and set(providers.values()) == {CPU_PROVIDER}:
            raise DeviceError(
                "ONNX Runtime ran the whole model on the CPU: run `narrowcast doctor` to see why"
            )
        return replace(self, providers=providers)


def deliver(study: Study, context: Context, choices: Sequence[Choice]) -> Delivery:
    folder, names = _new_folder(study), study.network.original_names
    paths, written, lowered = {}, [], []
    for member, model in lower_models(choices, context).items():
        if study.spec.lower_io:
            lowered += [names.get(name, name) for name in lower_interface(model)]
            drop_unused(model)
        paths[member] = folder / member
        written += save_final(model, paths[member], names)
    size = sum(path.stat().st_size for path in written)
    return Delivery(Files(paths, size=size), tuple(written), lowered)


def deliver_original(study: Study) -> Delivery:
    """A lone file is copied byte for byte. External data is gathered, as for a tuned model."""
    if study.external_data:
        return _gathered(study)
    folder = _new_folder(study)
    paths = {
        member: Path(shutil.copyfile(path, folder / member))
        for member, path in study.original.paths.items()
    }
    return Delivery(Files(paths, size=study.original.size), tuple(paths.values()))


def _gathered(study: Study) -> Delivery:
    folder, network = _new_folder(study), study.network
    written = [
        path
        for member, model in network.models.items()
        for path in save_final(model.clone(), folder / member, network.original_names)
    ]
    size = sum(path.stat().st_size for path in written)
    return Delivery(Files({m: folder / m for m in network.models}, size=size), tuple(written))


def _new_folder(study: Study) -> Path:
    return Path(tempfile.mkdtemp(prefix="result-", dir=study.job.work_dir))
