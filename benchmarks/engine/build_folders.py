"""Builds the workloads that generate text: a model folder, a user's data and a test split.

    python benchmarks/engine/build_folders.py DATA_DIR OUT_DIR --genai-python PYTHON [--only NAME]

It needs torch, optimum-onnx, onnxruntime and soundfile, in an environment of their own. PYTHON is
that of another one with onnxruntime-genai. docs/benchmarks.md lists what DATA_DIR must hold.
"""

import argparse
import csv
import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import transformers
from optimum.exporters.onnx import main_export

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXTS, TOKENS, SOURCES = 160, 96, 256
Options = argparse.Namespace


def export(repo: str, task: str, folder: Path, **options: bool) -> None:
    main_export(repo, folder / "model", task=f"{task}-with-past", do_validation=False, **options)
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (folder / "model" / name).unlink(missing_ok=True)


def build_with_genai(repo: str, precision: str, folder: Path, options: Options) -> None:
    with tempfile.TemporaryDirectory() as cache:
        builder = [options.genai_python, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        settings = ["--extra_options", "hf_token=false", "shared_embeddings=true"]
        places = ["-m", repo, "-p", precision, "-o", folder, "-c", cache]
        subprocess.run([*builder, *places, *settings], check=True)


def split_paragraphs(repo: str, folder: Path, options: Options, tuning: int = TEXTS) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    with (options.data / "wikitext2-test.txt").open(encoding="utf-8") as lines:
        rows = [tokenizer(line.strip())["input_ids"][:TOKENS] for line in lines]
    whole = np.random.default_rng(0).permutation([row for row in rows if len(row) == TOKENS])
    texts = tokenizer.batch_decode(whole[:tuning], clean_up_tokenization_spaces=False)
    (folder / "tune.txt").write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    np.savez(folder / "test.npz", input_ids=whole[TEXTS : TEXTS + tuning])


def decoder(repo: str, folder: Path, options: Options) -> None:
    export(repo, "text-generation", folder)
    split_paragraphs(repo, folder, options)


def smollm2_chat(folder: Path, options: Options) -> None:
    build_with_genai(SMOLLM2, "int4", folder / "peer", options)
    decoder(SMOLLM2, folder, options)


def smollm2_genai(folder: Path, options: Options) -> None:
    for precision, name in (("int4", "peer"), ("fp32", "model")):
        build_with_genai(SMOLLM2, precision, folder / name, options)
    transformers.AutoConfig.from_pretrained(SMOLLM2).save_pretrained(folder / "model")
    split_paragraphs(SMOLLM2, folder, options)


def smollm2_large(folder: Path, options: Options) -> None:
    build_with_genai(SMOLLM2_LARGE, "int4", folder / "peer", options)
    export(SMOLLM2_LARGE, "text-generation", folder, no_post_process=True)  # that needs over 22 GB
    split_paragraphs(SMOLLM2_LARGE, folder, options, tuning=64)


def whisper_tiny(folder: Path, options: Options) -> None:
    export(repo := "openai/whisper-tiny", "automatic-speech-recognition", folder)
    (folder / "tune").symlink_to((options.data / "speech/tune").absolute())
    with (options.data / "speech/test/metadata.csv").open(encoding="utf-8", newline="") as file:
        _, *clips = csv.reader(file)
    waves = [soundfile.read(options.data / "speech/test" / name)[0] for name, _ in clips]
    processor = transformers.AutoProcessor.from_pretrained(repo, language="en", task="transcribe")
    np.savez(folder / "test.npz", **processor(waves, sampling_rate=16000, return_tensors="np"))
    task = {"prompt": processor.tokenizer.prefix_tokens, "references": [t for _, t in clips]}
    (folder / "test.json").write_text(json.dumps(task))


def t5_small(folder: Path, options: Options) -> None:
    export(repo := "google-t5/t5-small", "text2text-generation", folder)
    with (options.data / "stsb-dev.csv").open(encoding="utf-8", newline="") as file:
        sentences = sorted({row[0] for row in csv.reader(file)})
    order = np.random.default_rng(0).permutation(sentences)[: 2 * SOURCES]
    texts = [f"translate English to German: {sentence}" for sentence in order]
    (folder / "tune.txt").write_text("\n".join(texts[:SOURCES]), encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    cut = {"padding": "max_length", "truncation": True, "max_length": 32, "return_tensors": "np"}
    np.savez(folder / "test.npz", **tokenizer(texts[SOURCES:], **cut))
    (folder / "test.json").write_text(json.dumps({"prompt": [tokenizer.pad_token_id]}))


WORKLOADS: dict[str, Callable[[Path, Options], None]] = {
    "smollm2_chat": smollm2_chat,
    "smollm2_genai": smollm2_genai,
    "smollm2_large": smollm2_large,
    "distilgpt2_chat": partial(decoder, "distilbert/distilgpt2"),
    "whisper_tiny": whisper_tiny,
    "t5_small": t5_small,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--genai-python", required=True)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    for name in options.only:
        if not (options.out / name / "test.npz").exists():
            (options.out / name).mkdir(parents=True, exist_ok=True)
            WORKLOADS[name](options.out / name, options)


if __name__ == "__main__":
    main()
