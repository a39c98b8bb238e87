"""Run the original model once for each batch, and keep its outputs on disk while they fit."""

import hashlib
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.data.batch import Batch, Outputs
from narrowcast.data.dataset import Dataset
from narrowcast.errors import DataError, ModelError
from narrowcast.measure.runner import Runner

MOST_KEPT_BYTES = 8 * 2**30


class Reference:
    def __init__(
        self, open_original: Callable[[], Runner], dataset: Dataset, work_dir: Path
    ) -> None:
        self._open, self._dataset = open_original, dataset
        self._original, self._kept_bytes = open_original(), 0
        self._folder = Path(tempfile.mkdtemp(prefix="outputs-", dir=work_dir))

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
        # Private scratch, written and read by this process alone.
        path = self._folder / hashlib.sha256(repr(batch.samples).encode()).hexdigest()
        if path.exists():
            with path.open("rb") as file:
                kept: Outputs = pickle.load(file)
            return kept
        outputs = self._run(batch)
        if self._kept_bytes <= MOST_KEPT_BYTES:
            with path.open("wb") as file:
                pickle.dump(outputs, file, protocol=5)
                self._kept_bytes += file.tell()
        return outputs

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
