"""Open models in ONNX Runtime, on the target's device or, to emulate it, on the CPU."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from narrowcast.batch import Feed
from narrowcast.errors import DeviceError
from narrowcast.exhaustion import is_out_of_memory
from narrowcast.runtime.engines import Engines, covers
from narrowcast.runtime.machine import core_count
from narrowcast.runtime.threads import CORES_PER_TASK
from narrowcast.runtime.watchdog import FATAL_ONLY, watched
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS
from narrowcast.targets.base import CPU_PROVIDER, Device, Providers, ShapeProfile, Target

RUNTIME_FAULTS: tuple[type[Exception], ...] = (
    *(e for e in vars(native).values() if isinstance(e, type) and issubclass(e, Exception)),
    RuntimeError,
)
"""ONNX Runtime raises these for a model that it cannot load or run."""
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|out.?of.?(device.|host.)?memory|ALLOC(ATION)?_FAILED|bad_alloc"
    r"|is smaller than requested bytes|pthread_create failed"
    r"|\[Invalid Buffer",  # WebGPU only logs a failed allocation, and raises when it is used
    re.IGNORECASE,
)
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: "
)
_CPP_SOURCE = re.compile(
    r"(?<!\S)\S+\.(cc|cpp|cu|h):\d+ (.*? was false\. ?|[^()]*::[^()]*\([^()]*\)( const)? )?"
)
"""This matches a source line, its function and the assertion that failed there."""
_GPU_TURN = threading.Lock()
"""One thread uses the GPU at a time, so that its memory holds only one batch."""

logger = logging.getLogger("narrowcast")

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # the caller may have loaded ONNX Runtime first
    ort.disable_telemetry_events()


class Session:
    def __init__(
        self,
        inner: ort.InferenceSession,
        output_place: tuple[str, int] | None,
        engines: Engines | None = None,
    ) -> None:
        """`output_place` is where a timed run on a GPU leaves its outputs, and None on the CPU."""
        self.inner, self._output_place, self._engines = inner, output_place, engines
        self.outputs: list[str] = [value.name for value in inner.get_outputs()]
        self._turn: AbstractContextManager[object] = _GPU_TURN if output_place else nullcontext()

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        self._prepare(feed)
        return self._run(feed, list(outputs or self.outputs))

    def bind(self, feed: Feed) -> Callable[[], object]:
        """Prepare one run for timing. For a GPU, the inputs are copied to the device ahead."""
        plain = all(isinstance(v, np.ndarray) and v.dtype.kind in "fiub" for v in feed.values())
        tensors = all(value.type.startswith("tensor") for value in self.inner.get_outputs())
        if (place := self._output_place) is None or not plain or not tensors:
            return lambda: self.run(feed)
        self._prepare(feed)
        inner = self.inner
        binding = inner.io_binding()
        with _memory_faults():
            for name, value in feed.items():
                binding.bind_cpu_input(name, value)
            binding.synchronize_inputs()

        def run() -> None:
            # The last run's outputs may have another shape, so they are bound anew.
            for name in self.outputs:
                binding.bind_output(name, *place)
            with _memory_faults():
                watched(partial(inner.run_with_iobinding, binding))

        return run

    def placements(self) -> dict[str, str]:
        """Return the provider of each node that survived ONNX Runtime's optimizations."""
        return {
            node.name: part.ep_name
            for part in self.inner.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }

    def _prepare(self, feed: Feed) -> None:
        if self._engines is not None:
            self._engines.observe(feed)

    def _run(self, feed: Feed, names: list[str]) -> dict[str, Any]:
        with self._turn, _memory_faults():
            values = watched(partial(self.inner.run, names, dict(feed)))
        return dict(zip(names, values, strict=True))


class EngineSession(Session):
    """This session has its engine built once, for all the shapes that its graph is known to get."""

    _engines: Engines

    def __init__(
        self,
        open_for: Callable[[ShapeProfile], ort.InferenceSession | None],
        output_place: tuple[str, int] | None,
        engines: Engines,
    ) -> None:
        """Without a profile, the provider builds nothing for free axes until the first run."""
        super().__init__(open_for({}), output_place, engines)
        self._open_for, self._fitting = open_for, threading.Lock()
        self._profile: ShapeProfile | None = None
        inputs = self.inner.get_inputs()
        self._free = {v.name for v in inputs if not all(isinstance(n, int) for n in v.shape)}

    def _prepare(self, feed: Feed) -> None:
        if not self._free:
            return
        super()._prepare(feed)
        with self._fitting:
            if self._profile is not None and covers(self._profile, feed):
                return
            profile = self._engines.profile(feed, self._free)
            # The provider refuses a profile if it runs only parts of the graph, since it then
            # wants the shapes of the tensors between them too.
            with suppress(*RUNTIME_FAULTS):
                if (inner := self._open_for(profile)) is not None:
                    self.inner, self._profile = inner, profile
                    return
            if self._profile is not None:
                self.inner = self._open_for({})
            self._profile = {}
            # It then widens its engines as shapes come, so it is shown the extremes first.
            for extreme in self._engines.extremes(feed):
                with suppress(*RUNTIME_FAULTS):  # it may be for another model of the set
                    self._run(extreme, self.outputs)


@dataclass(frozen=True)
class Runtime:
    """A runtime is a target together with the device and threads that run it on this machine."""

    target: Target
    gpu: Device | None = None
    deployed_threads: int = 1

    @property
    def emulated(self) -> bool:
        return self.target.needs_gpu and self.gpu is None

    @property
    def is_timed(self) -> bool:
        """Return whether times that are measured here say anything about the target."""
        return not self.emulated and not (self.gpu and self.gpu.is_software)

    @cached_property
    def engines(self) -> Engines | None:
        """Return what the sessions of a provider that builds engines share."""
        return Engines() if self.gpu and self.target.engine_options else None

    def activate(self) -> Self:
        """Load what this process needs before its first session."""
        if self.gpu is not None:
            self.target.device_kind.activate(self.gpu)
            self.target.load_libraries()
        return self

    def for_reference(self, path: Path, *, profile: Path | None = None) -> Session:
        """Open with exact fp32 arithmetic. With `profile`, every node runs as it is written."""
        options = self._task_options(profile)
        if profile is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        providers = self.target.reference_providers
        inner = self._open(path, options, providers)
        return Session(inner, self._output_place(providers), self.engines)

    def for_accuracy(self, path: Path, *, profile: Path | None = None) -> Session:
        """Open with the deployment's arithmetic, to run several batches side by side."""
        return self._deploy(path, lambda: self._task_options(profile))

    def for_timing(self, path: Path, *, profile: Path | None = None) -> Session:
        """Open as deployed. With `profile`, work that ops could share stays in its own nodes."""
        options = partial(self._options, self.deployed_threads, profile)
        unfused = [] if profile is None else ["DynamicQuantizeMatMulFusion"]
        return self._deploy(path, options, disabled_optimizers=unfused)

    def _task_options(self, profile: Path | None) -> ort.SessionOptions:
        options = self._options(CORES_PER_TASK, profile)
        options.enable_mem_pattern = False  # it takes a second copy of a run's memory
        return options

    def _options(self, threads: int, profile: Path | None) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, FATAL_ONLY
        # An idle session's spinning threads would slow down the one that runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for setting in self.target.emulation_config.items() if self.emulated else ():
            options.add_session_config_entry(*setting)
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return options

    def _deploy(
        self, path: Path, options: Callable[[], ort.SessionOptions], **further: Any
    ) -> Session:
        providers, engines = self.target.providers, self.engines
        place, engine_options = self._output_place(providers), self.target.engine_options
        if engines is None or engine_options is None:
            return Session(self._open(path, options(), providers, **further), place)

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
        self, path: Path, options: ort.SessionOptions, providers: Providers, **further: Any
    ) -> ort.InferenceSession:
        gpu = self.gpu if providers else None
        chain = [(name, {**own, **gpu.options}) for name, own in providers.items()] if gpu else []
        wanted = chain[0][0] if chain else CPU_PROVIDER
        if gpu and gpu.plugin_device is not None:
            options.add_provider_for_devices([gpu.plugin_device], chain[0][1])
        else:
            further["providers"] = [*chain, (CPU_PROVIDER, {})]
        with _GPU_TURN if gpu else nullcontext(), _memory_faults():
            inner = ort.InferenceSession(path, options, enable_fallback=False, **further)
        if wanted not in inner.get_providers():
            raise DeviceError(
                f"ONNX Runtime could not start {wanted} and fell back to "
                f"{inner.get_providers()[0]}: {self.target.remedy}"
            )
        return inner


def choose_runtime(spec: Spec, device_index: int) -> Runtime:
    """Use the target's real device, unless the job asks for emulation."""
    target, threads = TARGETS[spec.target], spec.threads or core_count()
    if not target.needs_gpu or spec.emulate:
        return Runtime(target, None, threads)
    kind = target.device_kind
    if device_index < len(gpus := kind.discover()):
        return Runtime(target, gpus[device_index], threads).activate()
    lack = f"this machine has only {len(gpus)}" if gpus else kind.if_absent
    raise DeviceError(
        f'target "{target.name}" needs {kind.address(device_index)}, but {lack}: run where there '
        "is one, or tune with --emulate for a verdict that is never confirmed"
    )


@contextmanager
def _memory_faults() -> Iterator[None]:
    """Raise `DeviceError` on lack of memory, so it ends the job and no recipe is blamed."""
    try:
        yield
    except RUNTIME_FAULTS as error:
        if _OUT_OF_MEMORY.search(str(error)) is None and not is_out_of_memory(error):
            raise
        logger.info("ONNX Runtime: %s", explain_fault(error))
        raise DeviceError(
            "the device ran out of memory: lower the batch size, or free the device of other work"
        ) from error


def explain_fault(error: Exception) -> str:
    """Return ONNX Runtime's message on one line, without its status code or its C++."""
    text = _FAILED_NODE.sub(r'\1 node "\2": ', _CPP_SOURCE.sub("", " ".join(str(error).split())))
    return text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text
