"""Run and profile ONNX Runtime's sessions."""

import errno
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

from narrowcast.backends.base import KernelRun, Session
from narrowcast.backends.engines import Engines, covers
from narrowcast.backends.faults import RUNTIME_FAULTS, memory_faults
from narrowcast.data.batch import Feed, are_numbers
from narrowcast.graph.quantized import is_quantized_kernel
from narrowcast.runtime.watchdog import watched
from narrowcast.targets.base import ShapeProfile

GPU_TURN = threading.Lock()
"""One thread uses the GPU at a time, so that its memory holds only one batch."""
_SUFFIX = "_kernel_time"


class OrtSession(Session):
    def __init__(
        self,
        inner: ort.InferenceSession,
        output_place: tuple[str, int] | None,
        engines: Engines | None = None,
    ) -> None:
        """`output_place` is where a timed run on a GPU leaves its outputs, and None on the CPU."""
        self.inner, self._output_place, self._engines = inner, output_place, engines
        self.outputs: list[str] = [value.name for value in inner.get_outputs()]
        self._turn: AbstractContextManager[object] = GPU_TURN if output_place else nullcontext()

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        self._prepare(feed)
        return self._run(feed, list(outputs or self.outputs))

    def bind(self, feed: Feed) -> Callable[[], object]:
        """For a GPU, the inputs are copied to the device ahead."""
        tensors = all(value.type.startswith("tensor") for value in self.inner.get_outputs())
        if (place := self._output_place) is None or not are_numbers(feed) or not tensors:
            return lambda: self.run(feed)
        self._prepare(feed)
        inner = self.inner
        binding = inner.io_binding()
        with memory_faults():
            for name, value in feed.items():
                binding.bind_cpu_input(name, value)
            binding.synchronize_inputs()

        def run() -> None:
            # The last run's outputs may have another shape, so they are bound anew.
            for name in self.outputs:
                binding.bind_output(name, *place)
            with memory_faults():
                watched(partial(inner.run_with_iobinding, binding))

        return run

    def kernels(self) -> list[KernelRun]:
        return _read_profile(Path(self.inner.end_profiling()))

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
        with self._turn, memory_faults():
            values = watched(partial(self.inner.run, names, dict(feed)))
        return dict(zip(names, values, strict=True))


class EngineSession(OrtSession):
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


def _read_profile(path: Path) -> list[KernelRun]:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if not text.rstrip().endswith("\n]"):  # ONNX Runtime says nothing when its write fails
        raise OSError(errno.ENOSPC, "a profile was cut short")
    # Node names are written as they are, control characters included.
    events = json.loads(text, strict=False)
    path.unlink()
    return [
        _read_event(event)
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX)
    ]


def _read_event(event: dict[str, Any]) -> KernelRun:
    details = event["args"]
    sides = [details.get(f"{side}_type_shape", []) for side in ("input", "output")]
    inputs, outputs = (tuple(tuple(*typed.values()) for typed in side) for side in sides)
    return KernelRun(
        node=event["name"].removesuffix(_SUFFIX),
        op_type=details["op_name"],
        seconds=event["dur"] * 1e-6,
        inputs=inputs,
        outputs=outputs,
        signature=f"{details['op_name']} {sides}",
        is_quantized=is_quantized_kernel(details["op_name"]),
    )
