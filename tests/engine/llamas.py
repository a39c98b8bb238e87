"""Tiny rotary decoders, spelled as PyTorch's exporter and as GenAI's builder spell them."""

import json
from dataclasses import dataclass

import numpy as np
import onnx

from tests import generative_models as tiny
from tests.engine.nets import BOOL, F32, I64, MS, Net

LAYERS, END = 2, 2**63 - 1
TOKENS = ["batch_size", "sequence_length"]
KINDS = "key", "value"


@dataclass(frozen=True)
class Style:
    groups: int = 2
    copies: int = 2
    size: int = 16
    rotated: int = 16
    mask: str = "guarded"
    """A "guarded" mask adds −inf and zeroes NaN; others are "added", "replaced" or "per head"."""
    window: int = 10**6
    scales_scores: bool = False
    stacks_heads: bool = False
    opset: int = 18
    halves_differ: bool = False

    @property
    def width(self):
        return self.groups * self.copies * self.size

    @classmethod
    def random(cls, rng):
        def pick(*options):
            return options[rng.integers(len(options))]

        size, mask = pick(8, 16), pick("guarded", "added", "replaced", "per head")
        copies = 1 if mask == "per head" else pick(1, 2, 3)
        rest = pick(4, 10**6), pick(False, True), pick(False, True), pick(13, 17, 18)
        return cls(pick(1, 2, 3), copies, size, pick(0, size // 2, size), mask, *rest)


class _Export:
    def __init__(self, style):
        self.style, self.net = style, Net(np.random.default_rng(0))
        self.op, self.ints = self.net.op, self.net.ints
        self.net.opsets[""] = style.opset

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.ints(axis))

    def shape(self, *sizes):
        parts = (self.ints([s]) if isinstance(s, int) else self.new_axes(s, 0) for s in sizes)
        return self.op("Concat", *parts, axis=0)

    def new_axes(self, x, *axes):
        return self.op("Unsqueeze", x, self.ints(axes))

    def cut(self, x, start, end):
        return self.op("Slice", x, self.shape(start), self.shape(end), self.ints([3]))

    def product(self, x, inputs, outputs):
        return self.op("MatMul", x, self.net.weight(inputs, outputs))

    def norm(self, x):
        op, const = self.op, self.net.const
        squares = op("Pow", x := op("Cast", x, to=F32), const(2))
        if self.style.opset < 18:
            mean = op("ReduceMean", squares, axes=[-1])
        else:
            mean = op("ReduceMean", squares, self.ints([-1]))
        scaled = op("Mul", x, op("Div", const(1), op("Sqrt", op("Add", mean, const(0.01)))))
        return op("Mul", const(1 + self.net.normal(self.style.width, scale=0.1)), scaled)

    def heads(self, x, count):
        shape = self.shape(self.size(x, 0), self.size(x, 1), -1, self.style.size)
        flat = self.product(x, self.style.width, count * self.style.size)
        return self.op("Transpose", self.op("Reshape", flat, shape), perm=[0, 2, 1, 3])

    def rotate(self, whole, angles):
        op, rotated = self.op, self.style.rotated
        if not rotated:
            return whole
        x = whole if rotated == self.style.size else self.cut(whole, 0, rotated)
        half = op("Div", self.size(x, 3), self.ints(2))
        swapped = op("Concat", op("Neg", self.cut(x, half, END)), self.cut(x, 0, half), axis=-1)
        cos, sin = (self.new_axes(op(name, angles), 1) for name in ("Cos", "Sin"))
        turned = op("Add", op("Mul", x, cos), op("Mul", swapped, sin))
        return turned if x is whole else op("Concat", turned, self.cut(whole, rotated, END), axis=3)

    def repeat(self, x):
        if (copies := self.style.copies) == 1:
            return x
        batch, groups, *rest = (self.size(x, axis) for axis in range(4))
        wide = self.op("Expand", self.new_axes(x, 2), self.shape(batch, groups, copies, *rest))
        heads = self.op("Mul", groups, self.ints(copies))
        return self.op("Reshape", wide, self.shape(batch, heads, *rest))

    def stack(self, x):
        if not self.style.stacks_heads:
            return x
        rows = self.op("Mul", self.size(x, 0), self.size(x, 1))
        return self.op("Reshape", x, self.shape(rows, -1, self.size(x, 3)))

    def unstack(self, x, query):
        if not self.style.stacks_heads:
            return x
        return self.op("Reshape", x, self.shape(*(self.size(query, axis) for axis in range(3)), -1))

    def attend(self, query, key, value, visible):
        op, const, style = self.op, self.net.const, self.style
        visible, order = self.cut(visible, 0, self.size(key, 2)), [0, 1, 3, 2]
        key = op("Transpose", self.stack(key), perm=[0, 2, 1] if style.stacks_heads else order)
        if style.scales_scores:
            scores = op("Div", op("MatMul", self.stack(query), key), const(3))
        else:
            scores = op("MatMul", *(op("Mul", x, const(0.6)) for x in (self.stack(query), key)))
        scores = self.unstack(scores, query)
        lowest = const(-np.inf if style.mask == "guarded" else np.finfo(np.float32).min)
        if style.mask == "replaced":
            scores = op("Where", visible, scores, lowest)
        else:
            seen = self.net.normal(style.groups, 1, 1) if style.mask == "per head" else 0
            scores = op("Add", scores, op("Where", visible, const(seen), lowest))
        shares = op("Softmax", self.stack(scores), axis=-1)
        if style.mask == "guarded":
            shares = op("Where", op("IsNaN", shares), const(0), shares)
        return self.unstack(op("MatMul", shares, self.stack(value)), query)

    def visible(self, x):
        op, past = self.op, self.size("past_key_values.0.key", 2)
        total = op("Add", past, self.size(x, 1))
        rows, columns = (op("Range", start, total, self.ints(1)) for start in (past, self.ints(0)))
        age = op("Sub", self.new_axes(rows, 1), columns)
        near = op("Less", age, self.ints(self.style.window))
        real = self.new_axes(op("Cast", "attention_mask", to=BOOL), 1, 2)
        return op("And", op("And", op("GreaterOrEqual", age, self.ints(0)), near), real)

    def build(self):
        net, op, style, width = self.net, self.op, self.style, self.style.width
        _declare(net, F32, style.groups, style.size)
        net.input("position_ids", I64, TOKENS)
        x = op("Gather", net.weight(tiny.VOCABULARY, width, fan_in=1), "input_ids")
        speeds = np.geomspace(1, 0.01, style.rotated // 2)
        speeds = net.const(np.r_[speeds, speeds / (1 + style.halves_differ)])
        angles = op("Mul", self.new_axes(op("Cast", "position_ids", to=F32), 2), speeds)
        visible = self.visible(x)
        for layer in range(LAYERS):
            normal = self.norm(x)
            query = self.rotate(self.heads(normal, style.groups * style.copies), angles)
            new = (
                self.rotate(self.heads(normal, style.groups), angles),
                self.heads(normal, style.groups),
            )
            key, value = (
                self.repeat(
                    op("Concat", f"past_key_values.{name}", own, axis=-2, out=f"present.{name}")
                )
                for name, own in zip((f"{layer}.{kind}" for kind in KINDS), new, strict=True)
            )
            mixed = self.attend(query, key, value, visible)
            shape = self.shape(self.size(normal, 0), self.size(normal, 1), -1)
            flat = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), shape)
            x = op("Add", x, self.product(flat, width, width))
        op("MatMul", self.norm(x), net.weight(width, tiny.VOCABULARY), out="logits")
        return net


def _declare(net, dtype, groups, size):
    net.input("input_ids", I64, TOKENS)
    net.input("attention_mask", I64, ["batch_size", "total_length"])
    net.output("logits", [*TOKENS, tiny.VOCABULARY], dtype)
    for name in (f"{layer}.{kind}" for layer in range(LAYERS) for kind in KINDS):
        net.input(f"past_key_values.{name}", dtype, ["batch_size", groups, "past_length", size])
        net.output(f"present.{name}", ["batch_size", groups, "total_length", size], dtype)


def _genai(dtype):
    net, (width, groups, size) = Net(np.random.default_rng(0)), (64, 2, 16)
    net.opsets, net.ir_version, op = {"": 22, MS: 1}, 10, net.op
    _declare(net, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), groups, size)
    real = op("ReduceSum", "attention_mask", net.ints([1]), keepdims=0)
    lengths = op("Sub", real, net.ints(1)), op("Gather", op("Shape", "attention_mask"), net.ints(1))
    lengths = [op("Cast", each, to=onnx.TensorProto.INT32) for each in lengths]
    angles = np.outer(np.arange(tiny.POSITIONS), np.geomspace(1, 0.01, size // 2))
    tables = net.const(np.cos(angles), dtype), net.const(np.sin(angles), dtype)
    gain = net.const(1 + net.normal(width, scale=0.1), dtype)
    x = op("Gather", net.weight(tiny.VOCABULARY, width, fan_in=1, dtype=dtype), "input_ids")
    normal = op("SimplifiedLayerNormalization", x, gain, axis=-1)
    for layer in range(LAYERS):
        packed = op("MatMul", normal, net.weight(width, width + 2 * groups * size, dtype=dtype))
        pasts = (f"past_key_values.{layer}.{kind}" for kind in KINDS)
        made = [f"mixed{layer}", *(f"present.{layer}.{kind}" for kind in KINDS)]
        heads = {"num_heads": width // size, "kv_num_heads": groups, "do_rotary": 1}
        inputs = packed, "", "", *pasts, *lengths, *tables
        op("GroupQueryAttention", *inputs, out=made, domain=MS, **heads)
        update = op("MatMul", made[0], net.weight(width, width, dtype=dtype))
        made = [f"normal{layer}", "", "", f"sum{layer}"]
        normal, *_, x = op("SkipSimplifiedLayerNormalization", x, update, gain, out=made, domain=MS)
    op("MatMul", normal, net.weight(width, tiny.VOCABULARY, dtype=dtype), out="logits")
    return net


def _write(folder, net):
    folder.mkdir()
    onnx.save(net.model(), folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"eos_token_id": tiny.END}))
    (folder / "tokenizer.json").write_text(json.dumps(tiny.tokenizer()))
    return folder


def exported_folder(folder, style):
    return _write(folder, _Export(style).build())


def genai_folder(folder, dtype):
    return _write(folder, _genai(dtype))


def feed(session, rows, tokens, past, *, padded=True, first_position=0):
    """The first row is padded on the left, and any second one on the right."""
    rng, mask = np.random.default_rng(0), np.ones((rows, past + tokens), np.int64)
    if padded:
        mask[0, :2] = mask[1:2, -1:] = 0
    positions = first_position + np.maximum(mask.cumsum(1) - 1, 0)[:, past:]
    ids = rng.integers(tiny.VOCABULARY, size=(rows, tokens))
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {
        value.name: given[value.name]
        if value.name in given
        else rng.standard_normal((rows, value.shape[1], past, value.shape[3])).astype(
            np.float16 if "float16" in value.type else np.float32
        )
        for value in session.get_inputs()
    }
