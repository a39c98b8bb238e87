"""The backend for OpenVINO on the CPU, with the settings that a user gets by default."""

import functools
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import onnx

from narrowcast.backends.base import Backend, KernelRun, Opener, Session
from narrowcast.backends.faults import memory_faults
from narrowcast.data.batch import Feed
from narrowcast.errors import DeviceError
from narrowcast.graph.load import load_graph
from narrowcast.graph.rounding import round_floats_to_bf16
from narrowcast.graph.save import save_copy, save_draft
from narrowcast.runtime.threads import CORES_PER_TASK, PARALLEL_TASKS
from narrowcast.targets.openvino import OPENVINO

_PRECISION = "INFERENCE_PRECISION_HINT"
_PRODUCT = """
<ir_version: 8, opset_import: ["": 17]>
product (float[8, 64] x, float[64, 64] w) => (float[8, 64] y) { h = MatMul(x, w) y = MatMul(h, w) }
"""
_AS_ONNX = {"FakeQuantize": "QuantizeLinear", "Convert": "DequantizeLinear", "Reorder": "Transpose"}
"""These kernels convert tensors, and are known elsewhere by the names of ONNX's ops."""


class OpenVinoSession(Session):
    def __init__(self, compiled: Any, outputs: Sequence[str], *, is_profiled: bool) -> None:
        self._compiled, self._outputs, self._is_profiled = compiled, outputs, is_profiled
        # OpenVINO drops the inputs that no node reads.
        self._inputs = {name for port in compiled.inputs for name in port.get_names()}
        self._threads = threading.local()
        self._totals: list[dict[str, float]] = [{}]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        if not hasattr(self._threads, "request"):
            self._threads.request = self._compiled.create_infer_request()
        request = self._threads.request
        with memory_faults():
            found = request.infer({name: feed[name] for name in self._inputs & feed.keys()})
        if self._is_profiled:  # it reports each kernel's mean over all runs so far
            runs, means = len(self._totals), request.profiling_info
            self._totals.append({m.node_name: runs * m.real_time.total_seconds() for m in means})
        values = dict(zip(self._outputs, found.to_tuple(), strict=True))
        return {name: values[name] for name in outputs or values}

    def kernels(self) -> list[KernelRun]:
        """A kernel's time goes to the first of the nodes whose work it does."""
        runs = []
        for kernel in self._compiled.get_runtime_model().get_ordered_ops():
            name, facts = kernel.get_friendly_name(), kernel.get_rt_info()
            kind, nodes = (facts[key].astype(str) for key in ("layerType", "originalLayersNames"))
            totals = [each.get(name, 0) for each in self._totals]
            if not totals[-1]:
                continue
            least = min(after - before for before, after in pairwise(totals))
            sides = kernel.inputs(), kernel.outputs()
            inputs, outputs = (
                tuple(tuple(p.get_partial_shape().get_min_shape()) for p in side) for side in sides
            )
            types = [port.get_element_type() for side in sides for port in side]
            for number, node in enumerate(nodes.split(",") if nodes else [name]):
                signature = f"{kind} {inputs} {outputs} {types} {number}"
                seconds, op_type = max(least, 0) * (not number), _AS_ONNX.get(kind, kind)
                is_quantized = facts["runtimePrecision"].astype(str) in ("u8", "i8")
                runs.append(
                    KernelRun(node, op_type, seconds, inputs, outputs, signature, is_quantized)
                )
        return runs


@dataclass(frozen=True)
class OpenVino(Backend):
    def open(self, path: Path, *, profile: Path | None = None, floats: str = "") -> Session:
        lanes = 1 if profile else PARALLEL_TASKS
        settings = {"NUM_STREAMS": lanes, "INFERENCE_NUM_THREADS": lanes * CORES_PER_TASK}
        return _compile(path, settings | ({_PRECISION: floats} if floats else {}), profile)

    def open_timed(self, path: Path, *, profile: Path | None = None) -> Session:
        return _compile(path, {"INFERENCE_NUM_THREADS": self.threads}, profile)

    def open_simulating_bf16(self, path: Path) -> Session:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            copy = save_copy(path, Path(folder, "model.onnx"), limit=0)[0]
            round_floats_to_bf16(model := load_graph(copy))
            save_draft(model, copy)
            return self.open(copy, floats="f32")

    @property
    def variants(self) -> Mapping[str, Opener]:
        """Float ops run in bf16 on a CPU that has it, and in fp32 on the others."""
        variants: dict[str, Opener] = {}
        for name, floats in {"fp32": "f32", "bf16": "bf16"}.items():
            if _floats_with(floats) != floats:
                variants[f"simulated {name}"] = self.open_simulating_bf16
            elif _floats_with("") != floats:
                variants[name] = functools.partial(self.open, floats=floats)
        return variants

    @property
    def versions(self) -> dict[str, str]:
        return {"openvino": metadata.version("openvino")}


def _compile(path: Path, settings: Mapping[str, object], profile: Path | None) -> Session:
    # Pinned threads of several sessions would all take the first cores.
    settings = {**settings, "ENABLE_CPU_PINNING": False, "PERF_COUNT": profile is not None}
    outputs = [value.name for value in onnx.load(path, "protobuf", False).graph.output]
    with memory_faults():
        compiled = _core().compile_model(path, "CPU", settings)
    return OpenVinoSession(compiled, outputs, is_profiled=profile is not None)


@functools.cache
def _floats_with(hint: str) -> str:
    """Return the type in which this CPU multiplies floats: by default, or if asked for one."""
    model = _core().read_model(onnx.parser.parse_model(_PRODUCT).SerializeToString())
    compiled = _core().compile_model(model, "CPU", {_PRECISION: hint} if hint else {})
    kernels = (kernel.get_rt_info() for kernel in compiled.get_runtime_model().get_ordered_ops())
    types = {facts["runtimePrecision"].astype(str) for facts in kernels}
    return next((name for name in ("bf16", "f16") if name in types), "f32")


@functools.cache
def _core() -> Any:
    """Importing OpenVINO sends telemetry, unless it cannot import the package that does so."""
    is_blocked = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        return import_module("openvino").Core()
    except ImportError as error:
        raise DeviceError(f"OpenVINO does not load ({error}): {OPENVINO.remedy}") from None
    finally:
        if is_blocked:
            del sys.modules["openvino_telemetry"]
