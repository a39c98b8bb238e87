"""A model over 2 GB goes through upload, tuning and download. Needs Linux and 20 GB of disk."""

import re
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from benchmarks.service.harness import (
    chosen_database,
    conclude,
    dense_layers,
    open_bench,
    save_model,
)
from narrowcast.client import Client
from narrowcast.spec import Rule, Spec

TABLES, ROWS, WIDTH = 4, 140_000, 1024
KEEP_TABLES = Rule(op_type="Gather", precisions=["fp32"])  # so that the result is over 2 GB too
SPEC = Spec(metric="cosine", batch_size=8, threads=1, rules=[KEEP_TABLES])


def write_model(path: Path) -> None:
    """A recommender in outline: large embedding tables under a few dense layers."""
    nodes, weights = dense_layers("embedded", WIDTH, 4)
    random, names = np.random.default_rng(1), [f"table{number}" for number in range(TABLES)]
    with path.with_suffix(".data").open("wb") as data:
        for name in names:
            values = random.standard_normal((ROWS, WIDTH), dtype=np.float32)
            table = onnx.TensorProto(name=name, dims=values.shape, data_type=onnx.TensorProto.FLOAT)
            table.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": Path(data.name).name, "offset": data.tell()}
            for key, value in (place | {"length": values.nbytes}).items():
                table.external_data.add(key=key, value=str(value))
            data.write(values.data)
            weights.append(table)
    lookups = [helper.make_node("Gather", [name, "ids"], [f"{name}_row"]) for name in names]
    total = helper.make_node("Sum", [f"{name}_row" for name in names], ["embedded"])
    source = helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["batch"])
    save_model(path, [*lookups, total, *nodes], weights, source, WIDTH)


def run(path: Path) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"ids": np.random.default_rng(2).integers(ROWS, size=256)})[0]


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark of resident memory, which no sampling can miss."""
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def main() -> None:
    kind, seconds = chosen_database(__doc__), {}

    @contextmanager
    def timed(step: str):
        started = time.monotonic()
        yield
        seconds[step] = round(time.monotonic() - started, 1)

    with open_bench(kind) as bench:
        original, samples = bench.folder / "large.onnx", bench.folder / "ids.npz"
        write_model(original)
        np.savez(samples, ids=np.random.default_rng(3).integers(ROWS, size=512))
        server = bench.serve()
        client = bench.stack.enter_context(Client(server.url))
        with timed("upload"):
            model = client.upload_model(original)
        with timed("repeated upload"):
            client.upload_model(original)
        with timed("job"):
            job = client.submit(model.id, client.upload_dataset(samples).id, SPEC)
            job = client.wait(job.id, timeout=3600)
        with timed("download"):
            tuned = client.download(job.id, bench.folder / "tuned.onnx")[0]
        peak = peak_bytes(server.popen.pid)
        onnx.checker.check_model(tuned, full_check=True)
        before, after = run(original), run(tuned)

    norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    cosine = float(np.mean(np.sum(before * after, axis=1) / norms))
    figures = {
        "database": kind,
        "uploaded_bytes": model.size_bytes,
        "downloaded_bytes": job.result.size_bytes,
        "api_peak_bytes": peak,
        "seconds": seconds,
        "cosine": round(cosine, 5),
        "summary": job.result.summary,
    }
    claims = {
        "both are over 2 GB": min(model.size_bytes, job.result.size_bytes) > 2**31,
        "the API stays under 300 MB": peak < 300e6,
        "the model was lowered within its tolerance": job.result.accepted and cosine > 0.99,
    }
    conclude(figures, claims)


if __name__ == "__main__":
    main()
