"""Signatures, files and a tokenizer for the readers' tests. No model is run."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import soundfile

from narrowcast.data.inspect import inspect_dataset
from narrowcast.data.open import open_dataset, read_source
from narrowcast.data.summary import DatasetInfo
from narrowcast.graph.config import read_config
from narrowcast.graph.signature import MemberInfo, ModelInfo, ValueInfo
from narrowcast.inputs.admission import check_job
from narrowcast.spec.requests import parse_spec

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "very", "a", ",", "café"]
PAD, UNK, CLS, SEP, GOOD, BAD, FILM, VERY, A, COMMA, CAFE = range(len(WORDS))


def value(name, shape, dtype="float32", **fields):
    return ValueInfo(name=name, dtype=dtype, shape=shape, **fields)


def member(*inputs, outputs=None, name="model.onnx"):
    outputs = outputs or [value("logits", ["batch", 2])]
    return MemberInfo(name=name, inputs=list(inputs), outputs=outputs, opset=17, op_counts={})


def model_set(*members):
    return ModelInfo(members=list(members), size_bytes=1, sha256="0")


def signature(*inputs, outputs=None):
    return model_set(member(*inputs, outputs=outputs))


def writer(*inputs, vocabulary=6):
    """The interface of a workload that writes text."""
    logits = value("logits", ["batch", "steps", vocabulary])
    return signature(*inputs, outputs=[logits, value("text", ["batch"], "string")])


def in_folder(model, folder, files):
    """The model as a job sees it when these files lie beside it."""
    write(folder, files)
    return model.model_copy(update={"config": read_config({n: folder / n for n in files})})


def tokens(*names, batch="batch", length="length"):
    return [value(name, [batch, length], "int64") for name in names]


def write(folder, files):
    """`files` maps names to text, bytes, JSON values or Pillow images."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if hasattr(content, "save"):
            content.save(path)
        elif isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            path.write_text(json.dumps(content))
    return Path(folder)


def encoded(wave, rate=16000, kind="WAV", subtype=None):
    soundfile.write(stream := io.BytesIO(), wave, rate, subtype, format=kind)
    return stream.getvalue()


def zipped(folder, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(Path(folder).rglob("*")):
            archive.write(file, file.relative_to(folder))
    return path


def tokenizer_json(**settings):
    def special(token, type_id):
        return {"SpecialToken": {"id": token, "type_id": type_id}}

    single = [special("[CLS]", 0), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]", 0)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]", 1)],
            "special_tokens": {
                token: {"id": token, "ids": [WORDS.index(token)], "tokens": [token]}
                for token in ("[CLS]", "[SEP]")
            },
        },
        "model": {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": {word: index for index, word in enumerate(WORDS)},
        },
    } | settings


def admit(path, model, **options):
    """As a server does it: from the stored summary alone."""
    stored = DatasetInfo.model_validate_json(inspect_dataset(path).model_dump_json())
    model = ModelInfo.model_validate_json(model.model_dump_json())
    return check_job(model, stored, parse_spec(options))


def whole_batch(dataset):
    (batch,) = dataset.batches(range(len(dataset)), len(dataset))
    return batch


def as_lists(batch):
    labels = None if batch.labels is None else batch.labels.tolist()
    return {name: np.asarray(array).tolist() for name, array in batch.feed.items()}, labels


def reader(work_dir):
    def read(path, model, **preprocessing):
        options = {"preprocessing": preprocessing}
        admitted = admit(path, model, metric="cosine", **options)
        dataset = open_dataset(read_source(path, work_dir), model, parse_spec(options))
        assert set(admitted.notes) <= set(dataset.notes), "the server and the job must agree"
        return dataset

    return read
