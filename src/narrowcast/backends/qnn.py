"""The backend for Qualcomm's NPU. Without one, Qualcomm's own build for the host computes."""

import json
import re
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir
import onnxruntime as ort

from narrowcast.backends.base import Backend, Session
from narrowcast.backends.emulation import Emulation
from narrowcast.backends.onnx_runtime import OnnxRuntime
from narrowcast.backends.ort_sessions import OrtSession
from narrowcast.errors import DeviceError
from narrowcast.files.stdout import stdout_silenced
from narrowcast.graph.load import load_graph
from narrowcast.graph.types import infer_types, tensor_type
from narrowcast.targets.base import Device
from narrowcast.targets.plugins import register_plugin
from narrowcast.targets.qnn import PROVIDER

_PAIRS = ("QuantizeLinear", "DequantizeLinear")
_EXACT = (*_PAIRS, "Transpose", "Reshape", "Cast")  # the runtime adds these by itself
_OWN_CONVERSION = "Convert", "OrtNodeUnit"
_RENAMED = re.compile(r"_token_\d+$")


class QnnSession(OrtSession):
    def __init__(
        self, inner: ort.InferenceSession, path: Path, trace: dict[str, Any], device: Device
    ) -> None:
        """The provider's trace lists the kernels that it made, and the nodes that it left."""
        super().__init__(inner, ("cpu", 0))
        parts = inner.get_provider_graph_assignment_info()
        self._types = {node.name: node.op_type for part in parts for node in part.get_nodes()}
        self._path, self._device = path, device
        self._left = trace.get("unsupported_nodes") or ()
        pieces = trace.get("subgraph_traces") or ()
        self._kernels = [kernel for piece in pieces for kernel in piece["op_mappings"]]

    def is_faithful(self) -> bool:
        """An NPU computes floats in fp16, and the host in fp32."""
        if not self._device.is_software:
            return True
        infer_types(model := load_graph(self._path))
        sources = ([s["name"] for s in k["sources"] if s["type"] == "OP"] for k in self._kernels)
        without_pairs = {names[0] for names in sources if len(names) == 1}
        on_integers = {
            node.name
            for node in model.graph
            if all(tensor_type(value) != ir.DataType.FLOAT for value in node.inputs)
        }
        return all(
            self._types.get(name) in _EXACT or _RENAMED.sub("", name) in on_integers
            for name in without_pairs
        )

    def placements(self) -> dict[str, str]:
        """The CPU always quantizes the inputs and dequantizes the outputs, which is left out."""
        placed = super().placements().items()
        return {_RENAMED.sub("", n): own for n, own in placed if self._types[n] not in _PAIRS}

    def refusals(self) -> dict[str, str]:
        """The provider also takes an op by computing it in floats, or by rounding an operand."""
        found = {
            _RENAMED.sub("", node["node_name"]): node["reason"].partition(".")[0]
            for node in self._left
            if node["op_type"] not in _PAIRS
        }
        for kernel in self._kernels:
            if kernel["dst_qnn_op_type"] == "Dequantize":
                found[kernel["dst_name"]] = "It would be computed in floats"
            elif (kernel["dst_qnn_op_type"], kernel["node_group_type"]) == _OWN_CONVERSION:
                found[kernel["dst_name"]] = "An operand would be converted"
        return found


@dataclass(frozen=True)
class Qnn(OnnxRuntime):
    is_slow = True

    def activate(self) -> Self:
        if not (devices := register_plugin(self.target.package, PROVIDER)):
            raise DeviceError(f"the QNN provider lists no device: {self.target.remedy}")
        npu = next((each for each in devices if each.device.type.name == "NPU"), None)
        if npu is None:
            name = "Qualcomm's NPU backend, built for this CPU"
            return replace(self, gpu=Device(0, name, plugin_device=devices[0], is_software=True))
        name = npu.device.metadata.get("Description") or "Qualcomm NPU"
        return replace(self, gpu=Device(0, name, plugin_device=npu))

    def open(self, path: Path, *, profile: Path | None = None) -> Session:
        assert self.gpu is not None
        with tempfile.TemporaryDirectory() as folder, stdout_silenced():
            settings = {
                "backend_path": import_module(self.target.package).get_qnn_htp_path(),
                "enable_framework_op_trace": "1",
                "framework_op_trace_dir": folder,
            }
            inner = self._open(path, self._options(self.threads, None), {PROVIDER: settings})
            traces = [json.loads(file.read_bytes()) for file in Path(folder).glob("*.json")]
        return QnnSession(inner, path, next(iter(traces), {}), self.gpu)

    def open_timed(self, path: Path, *, profile: Path | None = None) -> Session:
        return self.open(path)

    @cached_property
    def steering(self) -> Backend:
        return Emulation(self.target, None, self.threads)

    @property
    def is_reference(self) -> bool:
        return False

    @property
    def versions(self) -> dict[str, str]:
        return {"onnxruntime-qnn": metadata.version("onnxruntime-qnn")}

    @property
    def why_untimed(self) -> str | None:
        return "no device ran it, latency not measured" if super().why_untimed else None

    @property
    def caveat(self) -> str | None:
        if self.is_timed:
            return None
        return (
            "No device ran in this job. Qualcomm's NPU backend, built for this machine's CPU, "
            "stood in for one, and costs were estimated. Time the model on your device."
        )
