"""Sets llama.cpp's builds of a chat model beside GenAI's int4 and a tuned one, and prints a table.

    python -m benchmarks.engine.llama_peers FOLDERS/NAME TUNED REPOSITORY --source LLAMA_CPP

It needs llama-cpp-python, compiled on this machine, and torch and transformers for the converter in
llama.cpp's source.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
from huggingface_hub import snapshot_download

from benchmarks.engine.replies import ROUNDS, TITLES, cells, judge_decoder

KINDS = "Q8_0", "Q4_K_M", "Q4_0"


def build(repository: str, source: Path, folder: Path) -> None:
    checkpoint = snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole.gguf")
        converter = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint]
        subprocess.run([*converter, "--outfile", whole], check=True)
        for kind in KINDS:
            (folder / kind).mkdir(exist_ok=True)
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            quantized = folder / kind / "model.gguf"
            if llama_cpp.llama_model_quantize(bytes(whole), bytes(quantized), settings):
                sys.exit(f"llama.cpp could not make {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tuned", type=Path)
    parser.add_argument("repository")
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--texts", type=int)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    folder = options.folder
    if not (folder / KINDS[-1]).exists():
        build(options.repository, options.source, folder)
    builds = [folder / "model", folder / "peer", options.tuned, *(folder / kind for kind in KINDS)]
    rows = cells(builds, *judge_decoder(folder, builds, options.texts, options.rounds))
    names = "GenAI, int4", "**Narrowcast**", *(f"llama.cpp, {kind}" for kind in KINDS)
    print(f"| Workload | Build | {' | '.join(TITLES)} |\n{'|---' * 8}|")
    for name, row in zip(names, rows, strict=True):
        print(f"| `{folder.name}` | {' | '.join([name, *row])} |")


if __name__ == "__main__":
    main()
