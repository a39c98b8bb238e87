"""A model of MLflow's flavour `onnx`, which `mlflow.pyfunc.load_model` loads."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import yaml

from narrowcast.graph.selection import Name
from narrowcast.graph.signature import ModelInfo, ValueInfo
from narrowcast.layouts.base import Files, Graph, Layout
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS
from narrowcast.targets.base import CPU_PROVIDER


class Mlflow(Layout):
    def obstacle(self, model: ModelInfo) -> str | None:
        if len(model.members) > 1 or (model.is_checkpoint and _has_two_parts(model)):
            return "takes one graph, and this model has several"
        return super().obstacle(model)

    def files(self, graphs: Sequence[Graph], others: Mapping[Name, Path], spec: Spec) -> Files:
        from narrowcast.graph.requires import required_runtime

        ((graph,), target) = graphs, TARGETS[spec.target]
        oldest = required_runtime(graph.path, target=target).onnxruntime
        model = {
            "flavors": {
                "onnx": {
                    "data": "model.onnx",
                    "onnx_version": version("onnx"),
                    "providers": list(dict.fromkeys([*target.providers, CPU_PROVIDER])),
                },
                "python_function": {
                    "loader_module": "mlflow.onnx",
                    "data": "model.onnx",
                    "env": {"virtualenv": "python_env.yaml"},
                },
            },
            "signature": {
                "inputs": _schema(graph.signature.inputs),
                "outputs": _schema(graph.signature.outputs),
            },
        }
        environment = {
            "python": "3.11",
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        }
        runtime = "onnxruntime-gpu" if target.needs_gpu else "onnxruntime"
        return {
            **others,
            **graph.files,
            Name("MLmodel"): yaml.safe_dump(model),
            Name("python_env.yaml"): yaml.safe_dump(environment),
            Name("requirements.txt"): f"mlflow\nonnx\n{runtime}>={oldest}\n",
        }


def _has_two_parts(checkpoint: ModelInfo) -> bool:
    writes = not (checkpoint.config.architecture or "").endswith(("Classification", "Answering"))
    return bool(checkpoint.config.decoder_prompt) and writes and not checkpoint.config.modules


def _schema(values: Sequence[ValueInfo]) -> str:
    def tensor(value: ValueInfo) -> dict[str, object]:
        shape = [dim if isinstance(dim, int) else -1 for dim in value.shape or ()]
        return {"dtype": "object" if value.dtype == "string" else value.dtype, "shape": shape}

    return json.dumps(
        [{"name": v.name, "type": "tensor", "tensor-spec": tensor(v)} for v in values]
    )
