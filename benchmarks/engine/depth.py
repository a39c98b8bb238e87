"""Tunes Llamas of a 7B model's width with random weights, and prints how cost grows with depth.

    python -m benchmarks.engine.depth OUT [LAYERS ...]

It needs the `export` extra, Linux, and 20 GB of disk.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.engine.footprint import resident_bytes

WIDTHS = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
TEXTS, TOKENS = 24, 32
OPTIONS = "--metric kl --tolerance 0.1 --batch-size 1 --threads 1 --new-tokens 16 --max-trials 1"


def write_checkpoint(folder: Path, layers: int) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**WIDTHS, num_hidden_layers=layers)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def tune(layers: int, report: Path, scratch: Path) -> list[str]:
    model, data = scratch / "model", scratch / "texts.npz"
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_checkpoint, model, layers).result()
    ids = np.random.default_rng(0).integers(WIDTHS["vocab_size"], size=(TEXTS, TOKENS))
    np.savez(data, input_ids=ids)
    command = [sys.executable, "-m", "narrowcast", "tune", model, "--data", data, *OPTIONS.split()]
    command += ["-o", scratch / "tuned", "--report", report, "--home", scratch / "home"]
    started, peak = cpu_seconds(), 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes())
            time.sleep(0.1)
    tuned_bytes = json.loads(report.read_text())["size"]["tuned_bytes"]
    amounts = peak, tuned_bytes, peak - tuned_bytes
    return [*(f"{each / 1e9:.2f} GB" for each in amounts), f"{(cpu_seconds() - started) / 60:.1f}"]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("layers", type=int, nargs="*", default=[4, 8])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"| Layers | Memory | Result | Memory beyond it | CPU-minutes |\n{'|---' * 5}|")
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            row = tune(layers, options.out / f"depth-{layers}.json", Path(scratch))
        print(f"| {layers} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
