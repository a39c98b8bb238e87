"""The backend for ONNX Runtime's providers. It is also the reference for every other backend."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import onnx
import onnxruntime as ort

from narrowcast.backends.base import Backend, Session
from narrowcast.backends.blockwise import BlockwiseSession, blocks_of, is_large_file
from narrowcast.backends.engines import Engines
from narrowcast.backends.faults import memory_faults
from narrowcast.backends.ort_sessions import GPU_TURN, EngineSession, OrtSession
from narrowcast.errors import DeviceError
from narrowcast.graph.load import load_graph
from narrowcast.graph.rounding import round_halves
from narrowcast.graph.save import to_proto
from narrowcast.runtime.threads import CORES_PER_TASK
from narrowcast.runtime.watchdog import FATAL_ONLY
from narrowcast.targets.base import CPU_PROVIDER, Providers, ShapeProfile
from narrowcast.targets.cpu import CPU

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # the caller may have loaded ONNX Runtime first
    ort.disable_telemetry_events()


@dataclass(frozen=True)
class OnnxRuntime(Backend):
    @cached_property
    def engines(self) -> Engines | None:
        """Return what the sessions of a provider that builds engines share."""
        return Engines() if self.gpu and self.target.engine_options else None

    @property
    def is_reference(self) -> bool:
        return self.gpu is None

    @property
    def versions(self) -> dict[str, str]:
        plugin = self.gpu and self.gpu.plugin_device
        return {plugin.ep_name: plugin.ep_metadata.get("version", "")} if plugin else {}

    def activate(self) -> Self:
        if self.gpu is not None:
            self.target.device_kind.activate(self.gpu)
            self.target.load_libraries()
        return self

    def open(self, path: Path, *, profile: Path | None = None) -> Session:
        keeps_peak = self.gpu is not None or not is_large_file(path)
        return self._deploy(path, lambda: self._task_options(profile, keeps_peak=keeps_peak))

    def open_timed(self, path: Path, *, profile: Path | None = None) -> Session:
        """With `profile`, work that ops could share stays in its own nodes."""
        options = partial(self._options, self.threads, profile)
        unfused = [] if profile is None else ["DynamicQuantizeMatMulFusion"]
        return self._deploy(path, options, disabled_optimizers=unfused)

    def open_exact(
        self, path: Path, *, profile: Path | None = None, halves: bool = False
    ) -> Session:
        """Open with exact fp32 arithmetic. With `profile`, every node runs as it is written.

        With `halves`, tensors in half precision are truly rounded. A large model runs block by
        block.
        """
        providers, numbers = self.target.reference_providers, count()

        def open_model(source: Path | onnx.ModelProto, *, is_block: bool = False) -> OrtSession:
            prefix = profile and Path(f"{profile}{next(numbers)}")
            options = self._task_options(prefix, keeps_peak=not is_block)
            if profile is not None:
                options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
                options.add_session_config_entry("session.disable_prepacking", "1")
            inner = self._open(_located(source, path, options), options, providers)
            return OrtSession(inner, self._output_place(providers), self.engines)

        def time_block(block: onnx.ModelProto) -> OrtSession:
            options = self._options(self.threads, None)
            return OrtSession(self._open(_located(block, path, options), options, {}), None)

        if not providers and (blocks := blocks_of(path, round_halves if halves else id)):
            return BlockwiseSession(blocks, partial(open_model, is_block=True), time_block)
        if halves and round_halves(model := load_graph(path)):
            return open_model(to_proto(model))
        return open_model(path)

    def open_baseline(self, path: Path) -> Session:
        is_cut = self.is_reference and bool(blocks_of(path))
        return self.open_exact(path) if is_cut else self.open_timed(path)

    def _task_options(self, profile: Path | None, *, keeps_peak: bool) -> ort.SessionOptions:
        """A session that keeps the memory of its largest run is a little faster."""
        options = self._options(CORES_PER_TASK, profile)
        options.enable_cpu_mem_arena = keeps_peak
        options.enable_mem_pattern = False  # it takes a second copy of a run's memory
        return options

    def _options(self, threads: int, profile: Path | None) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, FATAL_ONLY
        # An idle session's spinning threads would slow down the one that runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return options

    def _deploy(
        self, path: Path, options: Callable[[], ort.SessionOptions], **further: Any
    ) -> Session:
        providers, engines = self.target.providers, self.engines
        place, engine_options = self._output_place(providers), self.target.engine_options
        if engines is None or engine_options is None:
            return OrtSession(self._open(path, options(), providers, **further), place)

        def open_for(profile: ShapeProfile) -> ort.InferenceSession | None:
            added = engine_options(profile, engines.folder_for(path), engines.folder)
            if added is None:
                return None
            first = next(iter(providers))
            chain = {**providers, first: {**providers[first], **added}}
            return self._open(path, options(), chain, **further)

        return EngineSession(open_for, place, engines)

    def _output_place(self, providers: Providers) -> tuple[str, int] | None:
        if self.gpu is None or not providers:
            return None
        memory = self.target.device_kind.output_memory
        return memory, 0 if memory == "cpu" else self.gpu.index

    def _open(
        self, path: Path | bytes, options: ort.SessionOptions, providers: Providers, **further: Any
    ) -> ort.InferenceSession:
        gpu = self.gpu if providers else None
        chain = [(name, {**own, **gpu.options}) for name, own in providers.items()] if gpu else []
        wanted = chain[0][0] if chain else CPU_PROVIDER
        if gpu and gpu.plugin_device is not None:
            options.add_provider_for_devices([gpu.plugin_device], chain[0][1])
        else:
            further["providers"] = [*chain, (CPU_PROVIDER, {})]
        with GPU_TURN if gpu else nullcontext(), memory_faults():
            inner = ort.InferenceSession(path, options, enable_fallback=False, **further)
        if wanted not in inner.get_providers():
            raise DeviceError(
                f"ONNX Runtime could not start {wanted} and fell back to "
                f"{inner.get_providers()[0]}: {self.target.remedy}"
            )
        return inner


def _located(
    source: Path | onnx.ModelProto, path: Path, options: ort.SessionOptions
) -> Path | bytes:
    """Let a model that was made from the file at `path` find that file's weights."""
    if isinstance(source, Path):
        return source
    folder = str(path.parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return source.SerializeToString()


def reference_for(backend: Backend) -> OnnxRuntime:
    """Return the backend whose `open_exact` gives fp32's outputs, calibrates and probes."""
    return backend.steering if isinstance(backend.steering, OnnxRuntime) else OnnxRuntime(CPU)
