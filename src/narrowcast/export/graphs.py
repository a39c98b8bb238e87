"""Export a model as the graphs, inputs and outputs that Optimum and transformers.js expect."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import transformers
from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

from narrowcast.data.audio.features import Extractor
from narrowcast.data.images.processor import ImageProcessor
from narrowcast.errors import ModelError
from narrowcast.export.writing import merge_decoders, tidy
from narrowcast.graph.config import PREPROCESSOR, read_config

Tensors = dict[str, Any]
Example = tuple[Any, Mapping[int, str]]
"""This is a tensor to trace with, and the names of its free axes."""
_OPSET = 18
_BATCH, _LENGTH, _PAST = "batch_size", "sequence_length", "past_sequence_length"
_SOURCE_LENGTH = "encoder_sequence_length"
_ROWS, _TOKENS, _EARLIER_TOKENS = 2, 5, 3
"""Tracing takes a size of 1, or two equal sizes, for a rule."""
_SIDE_OUTPUTS = ("encoder_", "loss")
_ENCODED = "encoder_hidden_states"


class _Function(torch.nn.Module):  # type: ignore[misc]
    """The exporter takes a module, whose weights are here those of `model`."""

    def __init__(self, model: Any, compute: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        # The exporter casts the inputs to the first parameter's type, which may be a stored one.
        self.in_fp32 = torch.nn.Parameter(torch.zeros(()))
        self.model, self._compute = model, compute

    def forward(self, **feed: Any) -> Tensors:
        return self._compute(feed)


def export_graphs(model: Any, tokenizer: Any, folder: Path) -> Iterator[tuple[str, ir.Model]]:
    """Yield each graph with the name of its file."""
    if not model.can_generate():
        inputs = _raw_inputs(model, tokenizer, folder, _LENGTH)
        yield "model.onnx", _trace(model, lambda feed: tensors_of(model(**feed)), inputs)
    elif not model.config.is_encoder_decoder:
        yield "model.onnx", _decoder(model)
    else:
        encoder = model.get_encoder()
        inputs = _raw_inputs(model, tokenizer, folder, _SOURCE_LENGTH)

        def encode(feed: Tensors) -> Tensors:
            return {"last_hidden_state": encoder(**feed).last_hidden_state}

        yield "encoder_model.onnx", _trace(encoder, encode, inputs)
        with torch.no_grad():
            encoded = encoder(**{name: tensor for name, (tensor, _) in inputs.items()})[0]
        is_masked = "attention_mask" in inputs
        yield "decoder_model_merged.onnx", _cross_decoder(model, encoded, is_masked=is_masked)


def accepted(model: Any, feed: Tensors) -> Tensors:
    names = inspect.signature(model.forward).parameters
    return {name: value for name, value in feed.items() if name in names}


def tensors_of(outputs: Mapping[str, Any]) -> Tensors:
    """Return a model's answer, without the hidden states that a model with a head also gives."""
    found = {
        n: v for n, v in outputs.items() if torch.is_tensor(v) and not n.startswith(_SIDE_OUTPUTS)
    }
    of_head = {n: v for n, v in found.items() if "logits" in n or n.startswith("pred")}
    return of_head if of_head and "logits_per_image" not in found else found


def _raw_inputs(model: Any, tokenizer: Any, folder: Path, length: str) -> dict[str, Example]:
    """Return examples of what the model's tokenizer or processor gives."""
    main, rows = model.main_input_name, {0: _BATCH}
    takes = inspect.signature(model.forward).parameters
    settings = read_config({file.name: file for file in folder.iterdir()}).preprocessor
    inputs: dict[str, Example] = {}
    if main == "input_ids":
        given = getattr(tokenizer, "model_input_names", ()) if tokenizer else ("token_type_ids",)
        inputs = {
            name: (_ids(_TOKENS + 2), rows | {1: length}) for name in (main, "attention_mask")
        }
        inputs[main][0][:, -1] = _end_token(model)  # BART classifies by that token
        if "token_type_ids" in given and "token_type_ids" in takes:
            inputs["token_type_ids"] = _ids(_TOKENS + 2) * 0, rows | {1: length}
        if "pixel_values" not in takes or model.can_generate():
            return inputs
        rows = {0: "image_batch_size"}  # as CLIP compares any texts with any images
    if not settings:
        raise ModelError(f"the checkpoint has no {PREPROCESSOR}: save its processor beside it")
    if "pixel_values" in takes:
        process, channels = ImageProcessor(settings), getattr(model.config, "num_channels", 3)
        wide, tall = (
            process(np.zeros((*s, channels), np.uint8))[0] for s in ((480, 640), (640, 480))
        )
        free = () if wide.shape == tall.shape else ("height", "width")
        pixels = torch.from_numpy(np.stack([wide] * (_ROWS + len(inputs)))).float()
        inputs["pixel_values"] = pixels, rows | dict(enumerate(free, 2))
        if "pixel_mask" in takes and free:
            inputs["pixel_mask"] = (
                torch.ones_like(pixels[:, 0]).long(),
                rows | dict(enumerate(free, 1)),
            )
        return inputs
    extract, noise = Extractor(settings), np.random.default_rng(0).normal(size=32_000)
    (short, _), (long, _) = (extract(noise[:n].astype(np.float32)) for n in (16_000, None))
    axes = rows if short.shape == long.shape else rows | {1: length}
    inputs[main] = torch.from_numpy(np.stack([short] * _ROWS)), axes
    if settings.get("return_attention_mask") and len(axes) > 1:
        inputs["attention_mask"] = _ids(len(short)), axes
    return inputs


def _ids(length: int) -> Any:
    return torch.ones(_ROWS, length, dtype=torch.int64)


def _end_token(model: Any) -> int:
    token = getattr(model.config, "eos_token_id", None)
    return token if isinstance(token, int) else 1


def _decoder(model: Any) -> ir.Model:
    def step(feed: Tensors) -> Tensors:
        cache = _cache(feed, "")
        logits = model(**accepted(model, feed), past_key_values=cache, use_cache=True).logits
        return {"logits": logits, **_presents(cache, "")}

    with torch.no_grad():
        earlier = model(input_ids=_ids(_EARLIER_TOKENS), use_cache=True).past_key_values
    inputs = {
        "input_ids": (_ids(_TOKENS), {0: _BATCH, 1: _LENGTH}),
        "attention_mask": (_ids(_EARLIER_TOKENS + _TOKENS), {0: _BATCH, 1: f"{_PAST} + {_LENGTH}"}),
        "position_ids": (_ids(_TOKENS), {0: _BATCH, 1: _LENGTH}),
    }
    return _trace(model, step, accepted(model, inputs) | _pasts(earlier, "", _PAST))


def _cross_decoder(model: Any, encoded: Any, *, is_masked: bool) -> ir.Model:
    """The first step computes the encoder's keys and values, and later steps are given them."""

    def step(feed: Tensors) -> Tensors:
        own, crossed = _cache(feed, "decoder."), _cache(feed, "encoder.")
        is_first = not crossed.layers
        logits = model(
            decoder_input_ids=feed["input_ids"],
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(feed[_ENCODED]),
            past_key_values=transformers.EncoderDecoderCache(own, crossed),
            use_cache=True,
            **({"attention_mask": feed["encoder_attention_mask"]} if is_masked else {}),
        ).logits
        made = _presents(crossed, "encoder.") if is_first else {}
        return {"logits": logits, **_presents(own, "decoder."), **made}

    source = {0: _BATCH, 1: _SOURCE_LENGTH}
    inputs = {
        "input_ids": (_ids(_TOKENS), {0: _BATCH, 1: f"decoder_{_LENGTH}"}),
        _ENCODED: (encoded, source),
        **({"encoder_attention_mask": (_ids(encoded.shape[1]), source)} if is_masked else {}),
    }
    with torch.no_grad():
        outputs = transformers.modeling_outputs.BaseModelOutput(encoded)
        cache = model(
            decoder_input_ids=_ids(_EARLIER_TOKENS), encoder_outputs=outputs, use_cache=True
        ).past_key_values
    pasts = _pasts(cache.self_attention_cache, "decoder.", f"past_decoder_{_LENGTH}")
    pasts |= _pasts(cache.cross_attention_cache, "encoder.", f"{_SOURCE_LENGTH}_out")
    return merge_decoders(_trace(model, step, inputs), _trace(model, step, inputs | pasts))


def _layers(cache: Any, part: str) -> Iterator[tuple[str, Any]]:
    for number, layer in enumerate(getattr(cache, "layers", None) or [None]):
        if getattr(layer, "keys", None) is None:
            raise ModelError(
                "the model keeps another state than keys and values, which is not exported here: "
                "export it to ONNX yourself"
            )
        assert layer is not None
        yield f"{number}.{part}key", layer.keys
        yield f"{number}.{part}value", layer.values


def _presents(cache: Any, part: str) -> Tensors:
    return {f"present.{name}": tensor for name, tensor in _layers(cache, part)}


def _pasts(cache: Any, part: str, length: str) -> dict[str, Example]:
    axes = {0: _BATCH, 2: length}
    return {f"past_key_values.{n}": (t.contiguous(), axes) for n, t in _layers(cache, part)}


def _cache(feed: Tensors, part: str) -> Any:
    """Return a cache that keeps every token, also for layers that attend to a window."""
    cache = transformers.DynamicCache()
    while f"{(start := f'past_key_values.{len(cache.layers)}.{part}')}key" in feed:
        cache.layers.append(layer := transformers.cache_utils.DynamicLayer())
        layer.lazy_initialization(feed[f"{start}key"], feed[f"{start}value"])
        layer.keys, layer.values = feed[f"{start}key"], feed[f"{start}value"]
    return cache


def _trace(
    model: Any, compute: Callable[[Tensors], Tensors], inputs: Mapping[str, Example]
) -> ir.Model:
    arguments = {name.replace(".", "_"): name for name in inputs}
    function = _Function(model, lambda feed: compute({arguments[n]: feed[n] for n in feed})).eval()
    examples = {argument: inputs[name][0] for argument, name in arguments.items()}
    free = {a: dict.fromkeys(inputs[n][1], torch.export.Dim.AUTO) for a, n in arguments.items()}
    config = OnnxConfig(dynamic_shapes=free, opset_version=_OPSET)
    graph: ir.Model = OnnxExporter().export(function, examples, config).program
    for value in graph.graph.inputs:
        value.name = arguments[value.name or ""]
    return tidy(graph, {name: axes for name, (_, axes) in inputs.items()})
