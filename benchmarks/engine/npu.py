"""Tunes for Qualcomm's NPU beside ONNX Runtime's own tool, judges all results, and prints a table.

python -m benchmarks.engine.npu WORKLOADS_DIR OUT_DIR
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers import qnn
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

import narrowcast
from benchmarks.engine.compare import WORKLOADS, open_model
from benchmarks.engine.peers import CALIBRATION_SAMPLES, Reader
from benchmarks.engine.scoring import Batch, read_batches, relative_loss, sample_scores
from narrowcast.backends import choose_backend
from narrowcast.backends.base import Backend, Session
from narrowcast.backends.faults import RUNTIME_FAULTS

ON_BACKEND = {"minilm": 48, "distilbert_sst2": 16, "resnet50": 8}
"""Qualcomm's backend runs so many test samples, and the CPU provider many more."""
SIMULATED = 600
PEERS = {8: QuantType.QUInt8, 16: QuantType.QUInt16}


def ours(folder: Path, out: Path) -> None:
    workload = WORKLOADS[folder.name]
    job = {"target": "qnn", "metric": workload.metric, "tolerance": workload.tolerance}
    result = narrowcast.tune(folder / "model.onnx", folder / "tune.npz", **job)
    result.save(out)
    out.with_suffix(".json").write_text(result.report.model_dump_json())


def peer(bits: int, folder: Path, out: Path) -> None:
    """ONNX Runtime's documented way to the NPU, with its default unsigned weights."""
    calibration = read_batches(folder / "tune.npz", 1)[:CALIBRATION_SAMPLES]
    model, fixed = onnx.load(folder / "model.onnx"), out.with_suffix(".fixed")
    for name, array in calibration[0][0].items():
        make_input_shape_fixed(model.graph, name, array.shape)
    onnx.save(onnx.version_converter.convert_version(model, 21), fixed)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := out.with_suffix(".folded"))
    ort.InferenceSession(fixed, options, providers=["CPUExecutionProvider"])
    source = fixed if qnn.qnn_preprocess_model(folded, fixed, fuse_layernorm=True) else folded
    config = qnn.get_qnn_qdq_config(source, Reader(calibration), activation_type=PEERS[bits])
    quantize(source, out, config)
    fixed.unlink()
    folded.unlink()


def loss(session: Session, metric: str, batches: list[Batch], fp32: list[np.ndarray]) -> float:
    scores = []
    for batch, expected in zip(batches, fp32, strict=False):
        found = next(iter(session.run(batch[0]).values()))
        scores.append([sample_scores(metric, batch, own, expected) for own in (found, expected)])
    return relative_loss(metric, *np.mean(scores, axis=(0, 2)))


def judge_on(
    backend: Backend, path: Path, metric: str, batches: list[Batch], fp32: list[np.ndarray]
) -> tuple[str, str]:
    """The loss, and the number of pieces on the NPU."""
    try:
        session = backend.open(path)
    except RUNTIME_FAULTS:
        return "does not compile", ""
    parts = session.inner.get_provider_graph_assignment_info()
    pieces = sum(part.ep_name.startswith("QNN") for part in parts)
    return f"{loss(session, metric, batches, fp32):.4f}", str(pieces)


def narrow_share(path: Path) -> float:
    """The share of the products' weights that meet 8-bit activations."""
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    pairs = {n.output[0]: n.input for n in graph.node if n.op_type == "DequantizeLinear"}
    sizes = np.zeros(2)
    for node in (node for node in graph.node if node.op_type in ("MatMul", "Gemm", "Conv")):
        x, weight = (pairs.get(name, [name]) for name in node.input[:2])
        if weight[0] in stored:
            is_narrow = len(x) > 2 and stored[x[2]].data_type == onnx.TensorProto.UINT8
            sizes[int(is_narrow)] += np.prod(stored[weight[0]].dims)
    return sizes[1] / sizes.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=ON_BACKEND, default=list(ON_BACKEND))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    backend = choose_backend(narrowcast.Spec(target="qnn"), 0)
    tools = {"**Narrowcast**": ours}
    tools |= {f"`get_qnn_qdq_config`, {bits} bits": partial(peer, bits) for bits in PEERS}
    print("| Workload | Tool | Loss on the backend | Simulated loss | Pieces | In 8 bits | Time |")
    print("|---|---|---|---|---|---|---|")
    for name in options.only:
        folder, metric = options.workloads / name, WORKLOADS[name].metric
        test = read_batches(folder / "test.npz", 1)[:SIMULATED]
        original = open_model(folder / "model.onnx", 0)
        fp32 = [original.run(None, feed)[0] for feed, _ in test]
        for number, (tool, make) in enumerate(tools.items()):
            started, path = time.perf_counter(), options.out / f"{name}-npu{number}.onnx"
            make(folder, path)
            seconds = time.perf_counter() - started
            on_backend, pieces = judge_on(backend, path, metric, test[: ON_BACKEND[name]], fp32)
            cells = [
                *(f"`{name}`", tool, on_backend),
                f"{loss(backend.steering.open(path), metric, test, fp32):.4f}",
                *(pieces, f"{narrow_share(path):.0%}", f"{seconds:.0f} s"),
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
