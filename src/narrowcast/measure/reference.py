"""Run the original model once for each batch, and keep its outputs on disk while they fit."""

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.data.batch import Batch, Outputs, are_numbers
from narrowcast.data.dataset import Dataset
from narrowcast.errors import DataError, ModelError
from narrowcast.measure.runner import Runner
from narrowcast.measure.store import Store

MOST_KEPT_BYTES = 8 * 2**30
_PICKLE = ".pickle"
_OUTPUT = "output "
"""This keeps a model's names apart from those of `savez`'s own arguments."""


class OutputsTask(NamedTuple):
    samples: tuple[int, ...]


class Reference:
    def __init__(self, open_original: Callable[[], Runner], dataset: Dataset, store: Store) -> None:
        self._open, self._dataset, self._store = open_original, dataset, store
        self._original, self._kept_bytes = open_original(), 0
        self._paths: dict[OutputsTask, Path] = {}

    def load(self) -> None:
        try:
            self._original.load()
        except RUNTIME_FAULTS as error:
            fault = explain_fault(error)
            raise ModelError(f"ONNX Runtime cannot load the model: {fault}") from None

    def release(self) -> None:
        """Free the model's memory until it is needed again."""
        self._original = self._open()

    def outputs(self, batch: Batch) -> Outputs:
        task = OutputsTask(batch.samples)
        if task in self._paths:
            return _read(self._paths[task])
        if self._kept_bytes > MOST_KEPT_BYTES:
            return self._run(batch)
        cached = self._store.find_arrays(task)
        outputs = _read(cached) if cached else self._run(batch)
        self._paths[task] = path = cached or self._keep(task, outputs)
        self._kept_bytes += path.stat().st_size
        return outputs

    def _keep(self, task: OutputsTask, outputs: Outputs) -> Path:
        """Only plain arrays go to a cache. A pickle is read by this process alone."""
        if self._store.scope is not None and are_numbers(outputs):
            return self._store.keep_arrays(task, {_OUTPUT + n: v for n, v in outputs.items()})
        folder = self._store.journals.folder
        with tempfile.NamedTemporaryFile(suffix=_PICKLE, dir=folder, delete=False) as file:
            pickle.dump(outputs, file, protocol=5)
        return Path(file.name)

    def _run(self, batch: Batch) -> Outputs:
        try:
            return self._original.lead(batch)
        except RUNTIME_FAULTS as error:
            raise DataError(
                f"the original model fails on the batch that starts with sample "
                f"{self._dataset.name(batch.samples[0])}: {explain_fault(error)}. "
                "Check that the data is prepared for this model: its tokenizer, its longest "
                "input, its image size"
            ) from None


def _read(path: Path) -> Outputs:
    if path.suffix == _PICKLE:
        with path.open("rb") as file:
            outputs: Outputs = pickle.load(file)
        return outputs
    with np.load(path) as arrays:
        return {name.removeprefix(_OUTPUT): arrays[name] for name in arrays}
