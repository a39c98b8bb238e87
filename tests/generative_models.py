"""Tiny language models with random weights, in folders as Optimum exports them."""

import json
import zlib

import numpy as np
import onnx
from onnx import numpy_helper

from tests.engine.nets import BOOL, F32, I64, Net

WIDTH, HEADS, HEAD, VOCABULARY, POSITIONS = 64, 2, 32, 200, 160
START, END = 0, 1
WORDS = ["<s>", "</s>", *(f"w{number}" for number in range(2, VOCABULARY))]
LAYOUTS = {
    "plain": {"model.onnx": "cached"},
    "merged": {"decoder_model_merged.onnx": "merged"},
    "unmerged": {"decoder_model.onnx": "first", "decoder_with_past_model.onnx": "later"},
}


class _Transformer:
    """Builds layers into `net`. A weight's values follow from its name, so graphs share them."""

    def __init__(self, net, outer=None):
        self.net, self.outer = net, outer or net

    def values(self, name, *shape, scale=None):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return (rng.standard_normal(shape) * (scale or shape[0] ** -0.5)).astype(np.float32)

    def store(self, name, values):
        if all(each.name != name for each in self.outer.initializers):
            self.outer.initializers.append(numpy_helper.from_array(values, name))
        return name

    def weight(self, name, *shape, scale=None):
        return self.store(name, self.values(name, *shape, scale=scale))

    def product(self, x, name, inputs=WIDTH, outputs=WIDTH):
        return self.net.op("MatMul", x, self.weight(name, inputs, outputs))

    def norm(self, x, name):
        gain = self.store(name, 1 + self.values(name, WIDTH, scale=0.1))
        return self.net.op("LayerNormalization", x, gain)

    def heads(self, x, name):
        split = self.net.op("Reshape", self.product(x, name), self.net.ints([0, 0, HEADS, HEAD]))
        return self.net.op("Transpose", split, perm=[0, 2, 1, 3])

    def attend(self, x, keys, values, bias, name):
        op = self.net.op
        scores = op("MatMul", self.heads(x, f"{name}.q"), op("Transpose", keys, perm=[0, 1, 3, 2]))
        shares = op("Softmax", op("Add", op("Mul", scores, self.net.const(HEAD**-0.5)), bias))
        mixed = op("Transpose", op("MatMul", shares, values), perm=[0, 2, 1, 3])
        return self.product(op("Reshape", mixed, self.net.ints([0, 0, WIDTH])), f"{name}.o")

    def feed_forward(self, x, name):
        wide = self.product(self.norm(x, f"{name}.norm"), f"{name}.up", WIDTH, 2 * WIDTH)
        narrow = self.product(self.net.op("Relu", wide), f"{name}.down", 2 * WIDTH)
        return self.net.op("Add", x, narrow)

    def length(self, x, axis=1):
        return self.net.op("Gather", self.net.op("Shape", x), self.net.ints(axis))

    def count(self, start, end):
        return self.net.op("Range", start, end, self.net.ints(1))

    def embed(self, positions):
        op, table = self.net.op, self.weight("table", VOCABULARY, WIDTH, scale=0.25)
        places = self.weight("places", POSITIONS, WIDTH, scale=0.25)
        return op("Add", op("Gather", table, "input_ids"), op("Gather", places, positions))

    def bias(self, mask, allowed=None):
        op = self.net.op
        seen = op("Unsqueeze", op("Cast", mask, to=BOOL), self.net.ints([1, 2]))
        return self.hide(seen if allowed is None else op("And", seen, allowed))

    def hide(self, seen):
        return self.net.op("Where", seen, self.net.const(0), self.net.const(-1e4))

    def decode(self, layers, *, has_past, has_encoder):
        """Return the logits and each `present` by name."""
        net, op, made = self.net, self.net.op, {}
        first_past = f"past_key_values.0.{_kinds(has_encoder)[0]}"
        past = self.length(first_past, 2) if has_past else net.ints(0)
        total = op("Add", past, self.length("input_ids"))
        rows = op("Unsqueeze", self.count(past, total), net.ints([1]))
        causal = op("LessOrEqual", self.count(net.ints(0), total), rows)
        if has_encoder:
            x, bias = self.embed(self.count(past, total)), self.hide(causal)
        else:
            x, bias = self.embed("position_ids"), self.bias("attention_mask", causal)
        for layer in range(layers):
            normal, cached = self.norm(x, f"{layer}.norm"), []
            for kind in _kinds(has_encoder):
                old, name = f"past_key_values.{layer}.{kind}", f"{layer}.{kind}"
                if not kind.startswith("encoder"):
                    new = self.heads(normal, name)
                    cached.append(op("Concat", old, new, axis=2) if has_past else new)
                else:
                    cached.append(old if has_past else self.heads("encoder_hidden_states", name))
                if not (has_past and kind.startswith("encoder")):
                    made[f"present.{layer}.{kind}"] = cached[-1]
            x = op("Add", x, self.attend(normal, *cached[:2], bias, f"{layer}.self"))
            if has_encoder:
                normal, across = self.norm(x, f"{layer}.cross"), self.bias("encoder_attention_mask")
                x = op("Add", x, self.attend(normal, *cached[2:], across, f"{layer}.cross"))
            x = self.feed_forward(x, f"{layer}.mlp")
        # The exporter stores the output layer as a transposed copy of the table.
        head = self.store("head", self.values("table", VOCABULARY, WIDTH, scale=0.25).T.copy())
        logits = op("MatMul", self.norm(x, "last"), head)
        if has_encoder:  # each token makes the end likelier
            urge = op("Mul", op("Cast", rows, to=F32), net.const(np.eye(VOCABULARY)[END]))
            logits = op("Add", logits, urge)
        return {"logits": logits} | made


def _kinds(has_encoder):
    sides = ["decoder.", "encoder."] if has_encoder else [""]
    return [side + kind for side in sides for kind in ("key", "value")]


def _shape(name):
    if name == "logits":
        return ["batch_size", "sequence_length", VOCABULARY]
    length = "encoder_sequence_length" if ".encoder." in name else "past_sequence_length"
    return ["batch_size", HEADS, length + " + sequence_length" * name.startswith("present"), HEAD]


def _finish(net, made):
    for name, value in made.items():
        net.output(net.op("Identity", value, out=net.scope + name), _shape(name))


def _decoder(form, layers, has_encoder):
    net, options = Net(None), {"has_encoder": has_encoder}
    net.input("input_ids", I64, ["batch_size", "sequence_length"])
    if has_encoder:
        net.input("encoder_attention_mask", I64, ["batch_size", "encoder_sequence_length"])
    else:
        net.input("attention_mask", I64, ["batch_size", "total_length"])
        net.input("position_ids", I64, ["batch_size", "sequence_length"])
    if has_encoder and form != "later":
        net.input("encoder_hidden_states", F32, ["batch_size", "encoder_sequence_length", WIDTH])
    cache = [f"{layer}.{kind}" for layer in range(layers) for kind in _kinds(has_encoder)]
    for name in [] if form == "first" else (f"past_key_values.{each}" for each in cache):
        net.input(name, F32, _shape(name))
    if form != "merged":
        _finish(net, _Transformer(net).decode(layers, has_past=form != "first", **options))
        return net
    names, branches = ["logits", *(f"present.{each}" for each in cache)], {}
    for branch, has_past in (("then", True), ("else", False)):
        body = net.child(branch)
        made = _Transformer(body, net).decode(layers, has_past=has_past, **options)
        dummy = body.const(np.zeros((0, HEADS, 1, HEAD)))
        _finish(body, {name: made.get(name, dummy) for name in names})
        for output in body.outputs:
            output.type.tensor_type.ClearField("shape")
        branches[f"{branch}_branch"] = body.graph()
    for name in net.op("If", net.input("use_cache_branch", BOOL, [1]), out=names, **branches):
        net.output(name, _shape(name))
    return net


def _encoder(depth):
    net = Net(None)
    layers = _Transformer(net)
    for name in ("input_ids", "attention_mask"):
        net.input(name, I64, ["batch_size", "encoder_sequence_length"])
    x = layers.embed(layers.count(net.ints(0), layers.length("input_ids")))
    for name in (f"encoder.{layer}" for layer in range(depth)):
        normal, bias = layers.norm(x, f"{name}.norm"), layers.bias("attention_mask")
        keys, values = layers.heads(normal, f"{name}.k"), layers.heads(normal, f"{name}.v")
        x = net.op("Add", x, layers.attend(normal, keys, values, bias, name))
        x = layers.feed_forward(x, f"{name}.mlp")
    net.op("Identity", layers.norm(x, "encoder.last"), out="last_hidden_state")
    net.output("last_hidden_state", ["batch_size", "encoder_sequence_length", WIDTH])
    return net


def tokenizer(words=WORDS):
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": words[n], "special": True} | special for n in (0, 1)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(words)},
            "unk_token": words[2],
        },
    }


def _write(folder, nets, **config):
    folder.mkdir(parents=True)
    for name, net in nets.items():
        onnx.save(net.model(), folder / name)
    config |= {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()))
    return folder


def decoder_folder(folder, layout="plain", layers=2):
    return _write(folder, {n: _decoder(form, layers, False) for n, form in LAYOUTS[layout].items()})


def seq2seq_folder(folder, layout="merged", layers=1):
    decoders = {name: _decoder(form, layers, True) for name, form in LAYOUTS[layout].items()}
    nets = {"encoder_model.onnx": _encoder(layers)} | decoders
    return _write(folder, nets, decoder_start_token_id=START, is_encoder_decoder=True)


def write_texts(path, count=24, lengths=(18, 24)):
    rng = np.random.default_rng(0)
    texts = (" ".join(rng.choice(WORDS[2:], rng.integers(*lengths))) for _ in range(count))
    path.write_text("\n".join(texts))
    return path
