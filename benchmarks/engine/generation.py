"""Tunes the models that generate text, judges each through its own cache, and prints a table.

python -m benchmarks.engine.generation FOLDERS OUT --optimum-python PYTHON --genai-python PYTHON
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

from benchmarks.engine.compare import run
from benchmarks.engine.replies import (
    CONTEXT,
    NEW_TOKENS,
    TITLES,
    cells,
    in_turns,
    judge_decoder,
    seconds_of,
)
from benchmarks.engine.writers import OnnxWriter, Writer
from narrowcast.data.files import File
from narrowcast.data.text.tokenizer import Tokenizer

CHAT = "--metric perplexity --tolerance 0.02 --batch-size 1"
CHAT += f" --context {CONTEXT} --new-tokens {NEW_TOKENS}"
JOBS = {  # the first word names the workload
    "smollm2_chat": CHAT,
    "smollm2_genai": CHAT,
    "smollm2_large": CHAT,
    "distilgpt2_chat": CHAT,
    "whisper_tiny": "--metric wer --tolerance 0.01",
    "whisper_tiny size": "--metric wer --tolerance 0.01 --objective size",
    "t5_small": "--metric wer --tolerance 0.05",
    "t5_small size": "--metric wer --tolerance 0.05 --objective size",
}


def peer_of(folder: Path) -> Path:
    """GenAI's int4 build where it has one, and else ONNX Runtime's unchecked int8."""
    if not (peer := folder / "peer").exists():
        from onnxruntime.quantization import quantize_dynamic

        peer.mkdir()
        options = {"op_types_to_quantize": ["MatMul", "Gather"]}
        for graph in (folder / "model").glob("*.onnx"):
            quantize_dynamic(
                graph, peer / graph.name, **options, extra_options={"EnableSubgraph": 1}
            )
    return peer


def judge_seq2seq(folder: Path, builds: Sequence[Path]) -> tuple[list[float], np.ndarray]:
    task, arrays = (
        json.loads((folder / "test.json").read_text()),
        dict(np.load(folder / "test.npz")),
    )
    rows = zip(*arrays.values(), strict=True)
    sources = [{n: a[None] for n, a in zip(arrays, row, strict=True)} for row in rows]
    end = json.loads((folder / "model/config.json").read_text())["eos_token_id"]
    tokenizer = Tokenizer(File(folder / "model/tokenizer.json", "tokenizer.json", ".json"))

    def write(writer: Writer, source: dict) -> list[int]:
        writer.start(source)
        return writer.write(task["prompt"], 64, end)

    def words(text: str) -> list[str]:
        return re.findall(r"[\w']+", text.lower())

    def reply(writer: Writer, turn: int) -> tuple[float, float]:
        encoding = seconds_of(writer.start, sources[turn])
        first = encoding + seconds_of(writer.read, task["prompt"])
        return first, seconds_of(writer.write, [0], max(len(written[0][turn]) - 1, 1))

    written = [[write(w, s) for s in sources] for w in (OnnxWriter(build, 0) for build in builds)]
    texts = [[words(tokenizer.decode(tokens)) for tokens in own] for own in written]
    references = list(map(words, task["references"])) if "references" in task else texts[0]
    errors = [sum(map(Levenshtein.distance, references, own)) for own in texts]
    losses = [(count - errors[0]) / sum(map(len, references)) for count in errors]
    return losses, in_turns([OnnxWriter(build, 1) for build in builds], reply)


def judge(folder: Path, tuned: Path) -> list[list[str]]:
    """The cells of the peer's row, and of the tuned model's."""
    builds = [folder / "model", peer_of(folder), tuned]
    measure = judge_seq2seq if (folder / "test.json").exists() else judge_decoder
    return cells(builds, *measure(folder, builds))


def load_at_home(folder: Path, tuned: Path, options: argparse.Namespace) -> str:
    """What the tuned folder writes in Optimum or in GenAI."""
    is_genai = (tuned / "genai_config.json").exists()
    python = options.genai_python if is_genai else options.optimum_python
    clips = sorted(folder.glob("tune/*.wav"))[:1]
    command = [python, Path(__file__).with_name("load_folder.py"), tuned, *clips]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return printed.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--optimum-python", required=True)
    parser.add_argument("--genai-python", required=True)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"| Workload | Build | {' | '.join(TITLES)} | Reported | Time | Memory |\n{'|---' * 11}|")
    for job in options.only:
        folder, tuned = options.folders / job.split()[0], options.out / job.replace(" ", "-")
        report = tuned.with_suffix(".json")
        with tempfile.TemporaryDirectory() as empty_home:
            command = [sys.executable, "-m", "narrowcast", "tune", folder / "model", "-o", tuned]
            command += ["--data", next(folder.glob("tune*")), "--threads", 1, "--report", report]
            tuning = run(job, [*command, "--home", empty_home, *JOBS[job].split()], report, 3600)
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's
            peer, own = pool.submit(judge, folder, tuned).result()
        speedup = json.loads(report.read_text())["latency"]["speedup"] or 1
        own += [f"{speedup:.2f}×", f"{tuning.seconds:.0f} s", f"{tuning.peak_bytes / 1e9:.2f} GB"]
        for build, row in (("**Narrowcast**", own), ("peer", [*peer, "", "", ""])):
            print(f"| `{job}` | {' | '.join([build, *row])} |", flush=True)
        print(f"{job} writes: {load_at_home(folder, tuned, options)}", file=sys.stderr)


if __name__ == "__main__":
    main()
