"""Tunes for the WebGPU provider, judges each result there on the test split, and prints a table.

scripts/software-gpu python -m benchmarks.engine.webgpu WORKLOADS_DIR OUT_DIR
"""

import argparse
from pathlib import Path

import numpy as np

import narrowcast
from benchmarks.engine.compare import WORKLOADS, open_model
from benchmarks.engine.scoring import read_batches, relative_loss, sample_scores
from narrowcast.backends import choose_backend

TEST_BATCHES = 16
JOBS = (  # the workload, its samples, the objective, the precisions and the tolerance
    ("minilm", 160, "coverage", "fp16", 0.001),
    ("minilm", 160, "size", "fp16,int8,int4", 0.01),
    ("smollm2", 48, "coverage", "fp16", 0.02),
)


def loss_on_provider(folder: Path, tuned: Path, spec: narrowcast.Spec) -> float:
    """The loss against fp32 on the CPU."""
    metric, scores = WORKLOADS[folder.name].metric, []
    original = open_model(folder / "model.onnx", 0)
    on_device = choose_backend(spec, 0).open(tuned).inner
    for batch in read_batches(folder / "test.npz", spec.batch_size)[:TEST_BATCHES]:
        outputs = [session.run(None, batch[0])[0] for session in (on_device, original)]
        scores.append([sample_scores(metric, batch, output, outputs[1]) for output in outputs])
    return relative_loss(metric, *np.mean(scores, axis=(0, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    print("| Workload | Samples | Job | Reported loss | Test loss | Coverage | Size | Time |")
    print("|---|---|---|---|---|---|---|---|")
    for name, samples, objective, precisions, tolerance in JOBS:
        folder, workload = options.workloads / name, WORKLOADS[name]
        with np.load(folder / "tune.npz") as arrays:
            data = {key: array[:samples] for key, array in arrays.items()}
        job = {"objective": objective, "precisions": precisions, "tolerance": tolerance}
        job |= {"metric": workload.metric, "batch_size": workload.batch_size}
        result = narrowcast.tune(folder / "model.onnx", data, target="webgpu", **job)
        (tuned,), report = result.save(options.out / f"{name}-{objective}.onnx"), result.report
        cells = [
            *(f"`{name}`", samples, f"{objective} at {tolerance}, {precisions}"),
            f"{report.metrics[0].loss:.2g}, {report.verdict}",
            f"{loss_on_provider(folder, tuned, report.spec):.2g}",
            *(f"{report.coverage:.0%}", f"{report.size.ratio:.3f}", f"{report.seconds:.0f} s"),
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
