"""Small text models in folders whose configs name their task."""

import json

import numpy as np
import onnx

from tests.data.helpers import tokenizer_json, write
from tests.engine.nets import I64, WIDTH, Net

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "##s", *(f"w{number}" for number in range(5, 300))]
TOKENS = ["batch", "length"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tokenizer_files(**settings):
    pieces = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    pieces |= {"max_input_chars_per_word": 99, "vocab": {w: n for n, w in enumerate(WORDS)}}
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True, **settings}
    return {"tokenizer.json": tokenizer_json(model=pieces), "tokenizer_config.json": config}


def text_folder(folder, head, files=(), **config):
    """`head` gives the outputs, from the net and the tokens' vectors."""
    net = Net(np.random.default_rng(0))
    ids, _ = (net.input(name, I64, TOKENS) for name in ("input_ids", "attention_mask"))
    head(
        net, net.hidden(net.hidden(net.op("Gather", net.weight(len(WORDS), WIDTH, fan_in=1), ids)))
    )
    write(folder, {"onnx/model.onnx": net.model().SerializeToString(), "config.json": config})
    onnx.checker.check_model(folder / "onnx/model.onnx")
    return write(folder, tokenizer_files() | dict(files))


def tagger(folder):
    def head(net, vectors):
        net.output(net.dense(vectors, n_out=len(TAGS), out="logits"), [*TOKENS, len(TAGS)])

    names = dict(enumerate(TAGS))
    return text_folder(folder, head, architectures=["BertForTokenClassification"], id2label=names)


def reader(folder):
    def head(net, vectors):
        for name in ("start_logits", "end_logits"):
            net.output(net.op("MatMul", vectors, net.weight(WIDTH), out=name), TOKENS)

    return text_folder(folder, head, architectures=["BertForQuestionAnswering"])


def encoder(folder, *steps, files=()):
    def head(net, vectors):
        net.output(net.dense(vectors, out="last_hidden_state"), [*TOKENS, WIDTH])

    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(["Transformer", "Pooling", *steps])
    ]
    pooling = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    own = {"modules.json": modules, "1_Pooling/config.json": pooling, **dict(files)}
    return text_folder(folder, head, own, architectures=["BertModel"])


def sentences(count, seed=0, lengths=(4, 12)):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[5:], rng.integers(*lengths))) for _ in range(count)]


def json_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path
