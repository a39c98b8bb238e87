"""Builds the workloads: each a real fp32 ONNX model with a tuning and a test split.

    python benchmarks/engine/build_workloads.py DATA_DIR OUT_DIR [NAME ...]

It needs torch, transformers, onnx, onnxscript and pillow, in an environment of their own.
docs/benchmarks.md lists the files that DATA_DIR must hold.
"""

import csv
import io
import shutil
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

Arrays = dict[str, np.ndarray]


class OneOutput(torch.nn.Module):
    """A transformers model with positional inputs and a single output."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], output: str) -> None:
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.inputs, args, strict=True)))[self.output]


def export(model: torch.nn.Module, arrays: Arrays, output: str, folder: Path) -> None:
    names = [name for name in arrays if name != "label"]
    example = tuple(torch.from_numpy(arrays[name][:2]) for name in names)
    axes = [{0: "batch", 1: "sequence"} if x.ndim == 2 else {0: "batch"} for x in example]
    program = torch.onnx.export(
        OneOutput(model, names, output).eval(),
        example,
        input_names=names,
        output_names=[output],
        dynamic_shapes=(tuple(axes),),
        opset_version=18,
        verbose=False,
    )
    program.save(folder / "model.onnx", external_data=False)


def save_splits(arrays: Arrays, tune_rows: int, folder: Path) -> None:
    order = np.random.default_rng(0).permutation(len(next(iter(arrays.values()))))
    for split, rows in (("tune", order[:tune_rows]), ("test", order[tune_rows:])):
        np.savez(folder / f"{split}.npz", **{name: a[rows] for name, a in arrays.items()})


def tokenize(repo: str, names: Sequence[str], length: int, *texts: list[str]) -> Arrays:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    encoded = tokenizer(*texts, padding="max_length", truncation=True, max_length=length)
    return {name: np.array(encoded[name], np.int64) for name in names}


def imagenet(data: Path, mean: Sequence[float], std: Sequence[float]) -> Arrays:
    with zipfile.ZipFile(data / "imagenet-1000.zip") as archive:
        images = [Image.open(io.BytesIO(archive.read(n))) for n in sorted(archive.namelist())]
    pixels = np.stack(images).astype(np.float32) / 255
    pixels = (pixels - np.float32(mean)) / np.float32(std)
    return {"pixel_values": pixels.transpose(0, 3, 1, 2), "label": np.arange(len(images))}


def sentence_pairs(data: Path) -> list[list[str]]:
    with (data / "stsb-dev.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def wikitext(data: Path, repo: str, rows: int, length: int) -> Arrays:
    text = (data / "wikitext2-test.txt").read_text(encoding="utf-8")[: rows * length * 8]
    ids = transformers.AutoTokenizer.from_pretrained(repo)(text, verbose=False)["input_ids"]
    return {"input_ids": np.array(ids[: rows * length], np.int64).reshape(rows, length)}


def minilm(data: Path, folder: Path) -> None:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), folder / "model.onnx")
    sentences = sorted({pair[0] for pair in sentence_pairs(data)})[:1400]
    names = ["input_ids", "attention_mask", "token_type_ids"]
    save_splits(tokenize(repo, names, 32, sentences), 512, folder)


def distilbert_sst2(data: Path, folder: Path) -> None:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    lines = [
        line.split("\t")
        for name in ("sst2-dev.tsv", "sst2-test.tsv")
        for line in (data / name).read_text(encoding="utf-8").splitlines()
    ]
    arrays = tokenize(repo, ["input_ids", "attention_mask"], 48, [text for text, _ in lines])
    arrays["label"] = np.array([int(label) for _, label in lines])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repo)
    export(model, arrays, "logits", folder)
    save_splits(arrays, 1024, folder)


def resnet50(data: Path, folder: Path) -> None:
    arrays = imagenet(data, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, arrays, "logits", folder)
    save_splits(arrays, 400, folder)


def language_model(repo: str, data: Path, folder: Path) -> None:
    arrays = wikitext(data, repo, rows=256, length=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        repo, use_cache=False, dtype=torch.float32
    )
    export(model, arrays, "logits", folder)
    save_splits(arrays, 96, folder)


def distilgpt2(data: Path, folder: Path) -> None:
    language_model("distilbert/distilgpt2", data, folder)


def smollm2(data: Path, folder: Path) -> None:
    language_model("HuggingFaceTB/SmolLM2-135M-Instruct", data, folder)


WORKLOADS: dict[str, Callable[[Path, Path], None]] = {
    build.__name__: build for build in (minilm, distilbert_sst2, resnet50, distilgpt2, smollm2)
}


def main(data: Path, out: Path, names: Sequence[str]) -> None:
    for name in names or WORKLOADS:
        folder = out / name
        if not (folder / "test.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            WORKLOADS[name](data, folder)
        print(folder)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(WORKLOADS):
        sys.exit(f"{__doc__}\nNames: {', '.join(WORKLOADS)}")
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
