"""A model repository for NVIDIA's Triton Inference Server, with a model for each graph."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from narrowcast.graph.selection import Name
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.layouts.base import Files, Graph, Layout
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS

_CONFIG = Name("config.pbtxt")


class Triton(Layout):
    def files(self, graphs: Sequence[Graph], others: Mapping[Name, Path], spec: Spec) -> Files:
        """Triton takes any folder beside a version for another, so all else goes inside it."""
        files: Files = {}
        for graph in graphs:
            model = Name(graph.path.stem)
            own = {**{n: f for n, f in others.items() if n != _CONFIG}, **graph.files}
            files |= {model / "1" / name: file for name, file in own.items()}
            files[model / _CONFIG] = _config(graph.signature, spec)
        return files


def _config(graph: MemberInfo, spec: Spec) -> str:
    """Clients send whole batches. Without its kind, Triton would move a CPU's model to a GPU."""
    kind = "GPU" if TARGETS[spec.target].needs_gpu else "CPU"
    lines = ['backend: "onnxruntime"', "max_batch_size: 0"]
    lines += [f"input {{ {_tensor(value)} }}" for value in graph.inputs]
    lines += [f"output {{ {_tensor(value)} }}" for value in graph.outputs]
    lines.append(f"instance_group {{ kind: KIND_{kind} }}")
    if spec.threads is not None:
        threads = f'value {{ string_value: "{spec.threads}" }}'
        lines.append(f'parameters {{ key: "intra_op_thread_count" {threads} }}')
    return "\n".join([*lines, ""])


def _tensor(value: ValueInfo) -> str:
    kind = (value.dtype or "").replace("bfloat", "bf").replace("float", "fp").upper()
    dims = [dim if isinstance(dim, int) else -1 for dim in value.shape or ()]
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return f"name: {json.dumps(value.name, ensure_ascii=False)} data_type: TYPE_{kind} {shape}"
