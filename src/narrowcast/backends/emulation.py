"""The backend that stands in for an absent GPU, on ONNX Runtime's CPU provider."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from narrowcast.backends.base import Session
from narrowcast.backends.onnx_runtime import OnnxRuntime
from narrowcast.errors.wording import EMULATED


@dataclass(frozen=True)
class Emulation(OnnxRuntime):
    best_verdict = "likely"  # a GPU's own kernels may add to the loss
    runs_target = False

    def open(self, path: Path, *, profile: Path | None = None) -> Session:
        return self.open_exact(path, halves=True)

    @property
    def why_untimed(self) -> str:
        return EMULATED

    @property
    def caveat(self) -> str:
        return (
            f'Target "{self.target.name}" was {EMULATED}: accuracy was checked on the CPU with '
            "true rounding, and costs were estimated. The GPU's kernels may add to the loss, so "
            "tune or check on the device to confirm it."
        )

    def _options(self, threads: int, profile: Path | None) -> ort.SessionOptions:
        options = super()._options(threads, profile)
        for setting in self.target.emulation_config.items():
            options.add_session_config_entry(*setting)
        return options
