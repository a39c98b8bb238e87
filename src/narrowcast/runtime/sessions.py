"""Opens models in ONNX Runtime, on the target's device or, to emulate it, on the CPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from narrowcast.errors import DeviceError
from narrowcast.runtime.devices import Gpu, core_count, list_gpus
from narrowcast.spec import Spec, TargetName

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
RUNTIME_FAULTS: tuple[type[Exception], ...] = (
    *(e for e in vars(native).values() if isinstance(e, type) and issubclass(e, Exception)),
    RuntimeError,
)
"""What ONNX Runtime raises for a model that it cannot load or run."""
_MOST_LANES = 4
_FATAL_ONLY = 4  # failures arrive as exceptions, so its log would only repeat them
Feed = Mapping[str, Any]


class Session:
    def __init__(self, inner: ort.InferenceSession, gpu: Gpu | None) -> None:
        self.inner, self._gpu = inner, gpu
        self.outputs: list[str] = [value.name for value in inner.get_outputs()]
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = list(outputs or self.outputs)
        return dict(zip(names, self.inner.run(names, dict(feed), self._quiet), strict=True))

    def bind(self, feed: Feed) -> Callable[[], object]:
        """One run, for timing. On a GPU the inputs and outputs stay on the device."""
        plain = all(isinstance(v, np.ndarray) and v.dtype.kind in "fiub" for v in feed.values())
        tensors = all(value.type.startswith("tensor") for value in self.inner.get_outputs())
        if self._gpu is None or not plain or not tensors:
            return lambda: self.inner.run(None, feed, self._quiet)
        binding, index = self.inner.io_binding(), self._gpu.index
        for name, value in feed.items():
            binding.bind_ortvalue_input(
                name, ort.OrtValue.ortvalue_from_numpy(value, "cuda", index)
            )
        for name in self.outputs:
            binding.bind_output(name, "cuda", index)
        return lambda: self.inner.run_with_iobinding(binding)

    def placements(self) -> dict[str, str]:
        """The provider of each node that survived ONNX Runtime's optimizations."""
        return {
            node.name: part.ep_name
            for part in self.inner.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }


@dataclass(frozen=True)
class Runtime:
    target: TargetName
    gpu: Gpu | None = None
    deployed_threads: int = 1

    @property
    def emulated(self) -> bool:
        return self.target != "cpu" and self.gpu is None

    @property
    def lanes(self) -> int:
        """Batches run side by side, which keeps cores busy while Python scores outputs."""
        return 1 if self.gpu else min(core_count(), _MOST_LANES)

    def for_reference(self, path: Path, *, profile: Path | None = None) -> Session:
        """Exact fp32 arithmetic. With `profile`, every node runs as written, and is recorded."""
        options = self._options(math.ceil(core_count() / self.lanes), profile)
        if profile is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        return self._open(path, options, self._providers(CUDA, tf32=False))

    def for_accuracy(self, path: Path) -> Session:
        """The deployment's arithmetic, on every core."""
        options = self._options(math.ceil(core_count() / self.lanes), None)
        return self._open(path, options, self._deployed_providers())

    def for_timing(self, path: Path, *, profile: Path | None = None) -> Session:
        """As deployed. With `profile`, work that ops could share is kept in nodes of its own."""
        options = self._options(self.deployed_threads, profile)
        unfused = [] if profile is None else ["DynamicQuantizeMatMulFusion"]
        return self._open(path, options, self._deployed_providers(), disabled_optimizers=unfused)

    def _options(self, threads: int, profile: Path | None) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        # An idle session's spinning threads would slow down the one that runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self.emulated and self.target == "tensorrt":
            # The CPU's integer kernels may saturate, which TensorRT's do not.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return options

    def _deployed_providers(self) -> list[tuple[str, dict[str, Any]]]:
        return self._providers(TENSORRT if self.target == "tensorrt" else CUDA, tf32=True)

    def _providers(self, first: str, *, tf32: bool) -> list[tuple[str, dict[str, Any]]]:
        if self.gpu is None:
            return [(CPU, {})]
        device = {"device_id": self.gpu.index}
        # TensorRT gets no precision flag, so that it follows the model's own types.
        leading = [(TENSORRT, device)] if first == TENSORRT else []
        return [*leading, (CUDA, device | {"use_tf32": int(tf32)}), (CPU, {})]

    def _open(
        self,
        path: Path,
        options: ort.SessionOptions,
        providers: list[tuple[str, dict[str, Any]]],
        **further: Any,
    ) -> Session:
        inner = ort.InferenceSession(path, options, providers, enable_fallback=False, **further)
        wanted = providers[0][0]
        if wanted not in inner.get_providers():
            raise DeviceError(
                f"ONNX Runtime could not start {wanted} and fell back to "
                f"{inner.get_providers()[0]}: run `narrowcast doctor` to see what is missing"
            )
        return Session(inner, self.gpu)


def choose_runtime(spec: Spec, device_index: int) -> Runtime:
    """The real device where there is one. A GPU that is present but unusable is an error."""
    threads = spec.threads or core_count()
    if spec.target == "cpu" or spec.emulate:
        return Runtime(spec.target, None, threads)
    gpus = list_gpus()
    if device_index < len(gpus):
        load_gpu_libraries()
        return Runtime(spec.target, gpus[device_index], threads)
    if spec.require_device:
        raise DeviceError(
            f'target "{spec.target}" needs GPU {device_index}, but this machine has {len(gpus)} '
            "and require_device forbids emulation: run on a GPU, or drop require_device"
        )
    return Runtime(spec.target, None, threads)


def load_gpu_libraries() -> None:
    """Find CUDA and cuDNN in the wheels that the `cuda` extra installs."""
    if CUDA in ort.get_available_providers():
        ort.preload_dlls()


def explain_fault(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its status code."""
    text = " ".join(str(error).split())
    return text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text
