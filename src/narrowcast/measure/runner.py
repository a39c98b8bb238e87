"""Runs a batch on whichever model of a set takes it."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from narrowcast.batch import Batch
from narrowcast.graph.network import Network
from narrowcast.graph.save import save_draft
from narrowcast.runtime.sessions import Session


@dataclass(frozen=True)
class Files:
    """Models on disk, by member."""

    paths: Mapping[str, Path]
    prefixed: bool = False
    """Drafts of a set have each member's name before the names of its values."""
    size: int = 0

    def open(self, opener: Callable[[Path], Session]) -> "Runner":
        return Runner({member: opener(path) for member, path in self.paths.items()}, self.prefixed)


@dataclass(frozen=True)
class Runner:
    sessions: Mapping[str, Session]
    prefixed: bool

    def member(self, batch: Batch) -> str:
        return batch.member or next(iter(self.sessions))

    def feed(self, batch: Batch) -> dict[str, Any]:
        prefix = self._prefix(batch)
        return {prefix + name: value for name, value in batch.feed.items()}

    def run(
        self,
        batch: Batch,
        outputs: Sequence[str] | None = None,
        further: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The outputs under the names that the draft gives them."""
        feed = self.feed(batch) | dict(further or {})
        return self.sessions[self.member(batch)].run(feed, outputs)

    def answer(self, batch: Batch) -> dict[str, Any]:
        return self.as_declared(batch, self.run(batch))

    def as_declared(self, batch: Batch, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(self._prefix(batch)): value for name, value in outputs.items()}

    def bind(self, batch: Batch) -> Callable[[], object]:
        return self.sessions[self.member(batch)].bind(self.feed(batch))

    def _prefix(self, batch: Batch) -> str:
        return f"{batch.member}:" if self.prefixed else ""


def write_drafts(models: Mapping[str, ir.Model], network: Network) -> Files:
    paths, size = {}, 0
    for member, model in models.items():
        with tempfile.NamedTemporaryFile(
            suffix=".onnx", dir=network.weights.folder, delete=False
        ) as file:
            paths[member] = Path(file.name)
        size += save_draft(model, paths[member])
    return Files(paths, len(network.models) > 1, size)
