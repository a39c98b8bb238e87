"""Write the files that the user gets."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from narrowcast.graph.casts import lower_interface
from narrowcast.graph.normalise import drop_unused
from narrowcast.graph.save import save_copy, save_final
from narrowcast.measure.runner import ModelFiles
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models


@dataclass(frozen=True)
class Delivery:
    files: ModelFiles
    everything: tuple[Path, ...]
    """These are all the files written: the models and their external data."""
    lowered_io: list[str] = field(default_factory=list)


def deliver(
    context: Context, choices: Sequence[Choice], work_dir: Path, *, lower_io: bool
) -> Delivery:
    folder, names = _new_folder(work_dir), context.network.original_names
    written, lowered = [], []
    for name, model in lower_models(choices, context).items():
        if lower_io:
            lowered += [names.get(value, value) for value in lower_interface(model)]
            drop_unused(model)
        written += save_final(model, folder / name, names)
    return _delivery({name: folder / name for name in context.network.models}, written, lowered)


def deliver_original(original: ModelFiles, work_dir: Path) -> Delivery:
    folder = _new_folder(work_dir)
    written = [f for name, path in original.paths.items() for f in save_copy(path, folder / name)]
    return _delivery({name: folder / name for name in original.paths}, written, [])


def _delivery(paths: dict[str, Path], written: list[Path], lowered: list[str]) -> Delivery:
    size = sum(path.stat().st_size for path in written)
    return Delivery(ModelFiles(paths, size), tuple(written), lowered)


def _new_folder(work_dir: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix="result-", dir=work_dir))
