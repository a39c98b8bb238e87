"""Runs Narrowcast and its peers on each workload, judges all of them together, and prints a table.

PEERS/bin/python -m benchmarks.engine.compare WORKLOADS_DIR OUT_DIR
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.engine.scoring import Batch, Feed, read_batches, relative_loss, sample_scores

os.environ["CI"] = "true"  # this declines the telemetry of OpenVINO and NNCF
TIMING_ROUNDS = 31
UNCHECKED = {"cpu": "unchecked", "openvino": "openvino"}
"""For each target, this peer is the speed to beat."""
WEAK_EVIDENCE = 4
"""With this exit code the model is written, and the test split can judge it."""
PEERS = {
    "unchecked": "ONNX Runtime, unchecked int8",
    "fused": "ONNX Runtime, fusions and dynamic int8",
    "openvino": "OpenVINO with NNCF's int8",
    "static": "ONNX Runtime, `quantize_static` defaults",
    "nncf": "OpenVINO with NNCF's accuracy control",
}
OPENVINO_PEERS = ("openvino", "nncf")


@dataclass(frozen=True)
class Workload:
    metric: str
    batch_size: int
    tolerance: float
    further: tuple[str, ...] = ()
    """Narrowcast's options in the jobs after the first, which has only the tolerance."""
    is_transformer: bool = True

    @property
    def jobs(self) -> list[str]:
        return [f"--tolerance {self.tolerance}", *self.further]


WORKLOADS = {
    "minilm": Workload(
        "cosine",
        8,
        0.01,
        (
            *("--tolerance 0.001", "--max-size 0.27", "--max-size 0.19", "--objective size"),
            "--objective accuracy --max-size 0.2",
        ),
    ),
    "distilbert_sst2": Workload("accuracy", 8, 0.01),
    "resnet50": Workload("accuracy", 1, 0.01, is_transformer=False),
    "distilgpt2": Workload("perplexity", 1, 0.01, ("--objective size",)),
    "smollm2": Workload("perplexity", 1, 0.02, ("--tolerance 0.02 --objective size",)),
}


@dataclass
class Row:
    tool: str
    model: Path
    seconds: float
    peak_bytes: int
    failure: str | None
    loss: float = np.nan
    speedup: float = np.nan
    against_unchecked: float = np.nan


def run(tool: str, command: list[object], model: Path, cap: float) -> Row:
    model.unlink(missing_ok=True)
    start = time.perf_counter()
    with model.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        timer = threading.Timer(cap, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
    seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    has_failed = process.returncode not in (0, WEAK_EVIDENCE)
    failure = f"no result in {cap:.0f} s" if seconds >= cap else "failed" if has_failed else None
    return Row(tool, model, seconds, usage.ru_maxrss * 1024, failure)


def produce(name: str, options: argparse.Namespace) -> list[Row]:
    workload, folder, rows = WORKLOADS[name], options.workloads / name, []
    in_openvino = options.target == "openvino"
    for number, flags in enumerate(workload.jobs[:1] if in_openvino else workload.jobs):
        model = options.out / f"{name}-{number}.onnx"
        with tempfile.TemporaryDirectory() as empty_home:
            command = [
                *(options.narrowcast, "tune", folder / "model.onnx"),
                *("--data", folder / "tune.npz", "--metric", workload.metric, "--threads", 1),
                *(*flags.split(), "--home", empty_home, "--target", options.target),
                *("--batch-size", workload.batch_size, "-o", model),
                *("--report", model.with_suffix(".json")),
            ]
            rows.append(run(f"**Narrowcast**, `{flags}`", command, model, 3600))
    usual = OPENVINO_PEERS if in_openvino else [*PEERS][:-1]
    for tool in dict.fromkeys([UNCHECKED[options.target], *(options.peers or usual)]):
        if tool == "fused" and not workload.is_transformer:
            continue
        model = options.out / f"{name}-{tool}.{'xml' if tool in OPENVINO_PEERS else 'onnx'}"
        command = [sys.executable, "-m", "benchmarks.engine.peers", tool, folder]
        command += [workload.metric, workload.batch_size, workload.tolerance, model]
        rows.append(run(PEERS[tool], command, model, options.cap))
    return rows


def open_model(path: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def runner(path: Path, threads: int, target: str) -> Callable[[Feed], np.ndarray]:
    """Gives the model's first output, from the target's runtime or the one that its file needs."""
    if path.suffix == ".onnx" and target == "cpu":
        session = open_model(path, threads)
        return lambda feed: session.run(None, feed)[0]
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda feed: compiled(feed, share_outputs=True)[0]


def score(paths: list[Path], metric: str, batches: list[Batch], target: str) -> list[float]:
    """Each model's loss against the first, which runs in fp32."""
    models = [runner(path, 0, target if at else "cpu") for at, path in enumerate(paths)]
    columns = [[] for _ in paths]
    for batch in batches:
        outputs = [model(batch[0]) for model in models]
        for column, output in zip(columns, outputs, strict=True):
            column.extend(sample_scores(metric, batch, output, outputs[0]))
    return [relative_loss(metric, np.mean(column), np.mean(columns[0])) for column in columns]


def time_in_turns(paths: list[Path], batch: Batch, target: str) -> np.ndarray:
    """[models, rounds], on one thread."""
    models = [runner(path, 1, target) for path in paths]
    seconds = np.empty((len(paths), TIMING_ROUNDS + 2))
    for turn in range(TIMING_ROUNDS + 2):
        for index in np.roll(range(len(paths)), turn):
            start = time.perf_counter()
            models[index](batch[0])
            seconds[index, turn] = time.perf_counter() - start
    return seconds[:, 2:]


def pass_seconds(model: Path, batches: list[Batch]) -> float:
    session, start = open_model(model, 0), time.perf_counter()
    for feed, _ in batches:
        session.run(None, feed)
    return time.perf_counter() - start


def judge(name: str, rows: list[Row], options: argparse.Namespace) -> list[str]:
    workload, folder = WORKLOADS[name], options.workloads / name
    original = folder / "model.onnx"
    made = [row for row in rows if row.failure is None]
    paths = [original, *(row.model for row in made)]
    test = read_batches(folder / "test.npz", workload.batch_size)
    one_pass = pass_seconds(original, read_batches(folder / "tune.npz", workload.batch_size))
    losses = score(paths, workload.metric, test, options.target)
    fp32, *times = time_in_turns(paths, test[0], options.target)
    unchecked = times[[row.tool for row in made].index(PEERS[UNCHECKED[options.target]])]
    for row, loss, own in zip(made, losses[1:], times, strict=True):
        row.loss, row.speedup = loss, np.median(fp32 / own)
        row.against_unchecked = np.median(unchecked / own)
    record = {"pass_seconds": one_pass, "rows": [asdict(row) for row in rows]}
    (options.out / f"{name}.json").write_text(json.dumps(record, default=str, indent=1))
    return [format_row(name, row, one_pass, original.stat().st_size) for row in rows]


def format_row(name: str, row: Row, one_pass: float, fp32_bytes: int) -> str:
    cells = [row.failure, *[""] * 5]
    if row.failure is None:
        files = row.model, row.model.with_suffix(".bin")
        cells = [
            f"{row.loss:.4f}" if row.loss < 1 else f"{row.loss:,.0f}",
            f"{row.speedup:.2f}×",
            f"{row.against_unchecked:.2f}",
            f"{sum(file.stat().st_size for file in files if file.exists()) / fp32_bytes:.3f}",
            f"{row.seconds:.0f} s ({row.seconds / one_pass:.1f})",
            f"{row.peak_bytes / 1e9:.1f} GB",
        ]
    return f"| {' | '.join([f'`{name}`', row.tool, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--narrowcast", default=".venv/bin/narrowcast", help="the command")
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--target", choices=UNCHECKED, default="cpu")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cap", type=float, default=600, help="seconds for each peer")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("| Workload | Tool | Loss | Speed | Against unchecked | Size | Time (passes) | Memory |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.only:
        rows = produce(name, options)
        # In a process of its own, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            print(*pool.submit(judge, name, rows, options).result(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
