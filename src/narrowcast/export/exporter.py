"""Have a child process export a checkpoint, or run it in PyTorch."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from narrowcast.data.batch import Feed, Outputs
from narrowcast.errors import LimitError, ModelError
from narrowcast.errors.wording import excerpt
from narrowcast.export import HOW_TO_INSTALL, REFUSED, can_export
from narrowcast.files.archive import link_or_copy, walk
from narrowcast.graph.load import ModelSet, load_models
from narrowcast.graph.selection import default_build
from narrowcast.measure.cache import Cache

_LIBRARIES = ("narrowcast", "torch", "transformers", "onnxscript")


class Exporter:
    def __init__(self, checkpoint: ModelSet, work_dir: Path, timeout: float | None) -> None:
        if not can_export():
            raise ModelError(
                "the model is a checkpoint, and exporting it to ONNX needs PyTorch: "
                f"{HOW_TO_INSTALL}, or give an ONNX model"
            )
        assert checkpoint.folder is not None
        self._checkpoint, self._companions = checkpoint, checkpoint.folder.companions
        self._timeout, self._scratch = timeout, Path(tempfile.mkdtemp(dir=work_dir)).absolute()
        self.versions = {name: version(name) for name in _LIBRARIES}
        # PyTorch is shown no pickle and no code.
        shown = {n: f for n, f in self._companions.items() if n.suffix not in (".py", ".bin")}
        for name, file in (shown | checkpoint.checkpoint).items():
            link_or_copy(file, self._scratch / "checkpoint" / name)

    def export(self, cache: Cache) -> ModelSet:
        """Return the model folder with graphs in place of the checkpoint's weights."""
        facts = repr((self._checkpoint.sha256, self.versions)).encode()
        key, archive = f"export-{hashlib.sha256(facts).hexdigest()[:40]}", self._scratch / "zip"
        (folder := self._scratch / "exported").mkdir()
        if cache.fetch(key, archive):
            shutil.unpack_archive(archive, folder, "zip")
        else:
            self._call("export", folder)
            with zipfile.ZipFile(archive, "w") as packed:
                for name in walk(folder):
                    packed.write(folder / name, name)
            cache.store(key, archive)
        archive.unlink()
        for name, file in self._companions.items():
            link_or_copy(file, folder / name)
        loaded = load_models(folder, self._scratch)
        assert loaded.folder is not None
        copies = {name: default_build(place) for name, place in loaded.folder.graphs.items()}
        found = replace(loaded.folder, copies=copies)
        return replace(loaded, folder=found, notes=self._checkpoint.notes)

    def run(self, feeds: Sequence[Feed]) -> list[Outputs]:
        """Return what the checkpoint's own forward pass gives for each feed."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        files = [folder / f"{number}.npz" for number in range(len(feeds))]
        for file, feed in zip(files, feeds, strict=True):
            np.savez(file, **feed)
        self._call("run", folder)
        return list(map(_read_arrays, files))

    def _call(self, action: str, folder: Path) -> None:
        command = [sys.executable, "-P", "-m", "narrowcast.export.child", action]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        with (
            tempfile.TemporaryFile("w+", errors="replace", dir=self._scratch) as output,
            subprocess.Popen(
                [*command, self._scratch / "checkpoint", folder],
                stdin=subprocess.PIPE,  # the child ends when this closes, even if we are killed
                stdout=output,
                stderr=output,
                env=environment,
            ) as child,
        ):
            try:
                code = child.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise LimitError(
                    f"the export took longer than the timeout of {self._timeout:g} s: raise that"
                ) from None
            finally:
                child.kill()
            output.seek(0)
            last = (output.read().strip().splitlines() or [""])[-1]
        if code == REFUSED:
            raise ModelError(last)
        if code == -9:  # the kernel kills for want of memory
            raise MemoryError
        if code:
            raise ModelError(
                f"the exporter ended with code {code} ({excerpt(last, 200)}): check that PyTorch "
                "works here, or export the model yourself"
            )


def _read_arrays(file: Path) -> Outputs:
    with np.load(file) as arrays:
        return dict(arrays)
