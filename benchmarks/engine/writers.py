"""Generates text from a model folder with a runtime alone, so the product judges nothing."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from benchmarks.engine.compare import open_model
from benchmarks.engine.scoring import Feed


class Writer(ABC):
    """One text at a time: `start` begins it, and each call of `read` extends it."""

    @abstractmethod
    def start(self, source: Feed | None = None) -> None: ...

    @abstractmethod
    def read(self, tokens: list[int]) -> np.ndarray:
        """The logits that follow each of these tokens."""

    def write(self, prompt: list[int], most: int, end: int | None = None) -> list[int]:
        tokens = [int(self.read(prompt)[-1].argmax())]
        while len(tokens) < most and tokens[-1] != end:
            tokens.append(int(self.read(tokens[-1:])[-1].argmax()))
        return tokens


def open_writer(folder: Path, threads: int) -> Writer:
    """With 0 threads it takes all cores, and is for scoring."""
    return (LlamaWriter if any(folder.glob("*.gguf")) else OnnxWriter)(folder, threads)


class OnnxWriter(Writer):
    def __init__(self, folder: Path, threads: int) -> None:
        self.sessions = {p.stem: open_model(p, threads) for p in folder.glob("*.onnx")}
        self.encoder = self.sessions.pop("encoder_model", None)
        (self.decoder,) = self.sessions.values()
        head_size = None
        if (genai := folder / "genai_config.json").exists():
            head_size = json.loads(genai.read_text())["model"]["decoder"]["head_size"]
        self.inputs = [value.name for value in self.decoder.get_inputs()]
        self.outputs = [value.name for value in self.decoder.get_outputs()]
        self.empty = {
            value.name: np.zeros((1, value.shape[1], 0, head_size or value.shape[3]), np.float32)
            for value in self.decoder.get_inputs()
            if value.name.startswith("past_key_values")
        }

    def start(self, source: Feed | None = None) -> None:
        self.known, self.length = dict(self.empty), 0
        if self.encoder is not None:
            self.known["encoder_hidden_states"] = self.encoder.run(None, source)[0]
            self.known["encoder_attention_mask"] = source.get("attention_mask")

    def read(self, tokens: list[int]) -> np.ndarray:
        is_later, places = self.length > 0, self.length + np.arange(len(tokens))
        self.length += len(tokens)
        self.known |= {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": places[None],
            "cache_position": places,
            "use_cache_branch": np.array([is_later]),
        }
        logits, *presents = self.decoder.run(None, {n: self.known[n] for n in self.inputs})
        for name, present in zip(self.outputs[1:], presents, strict=True):
            if not (is_later and ".encoder." in name):
                self.known[name.replace("present", "past_key_values")] = present
        return logits[0]


class LlamaWriter(Writer):
    """Unless it scores, it computes only a prompt's last logits, as llama.cpp does in use."""

    def __init__(self, folder: Path, threads: int) -> None:
        from llama_cpp import Llama

        (file,), self.scores = folder.glob("*.gguf"), not threads
        cores = dict.fromkeys(["n_threads", "n_threads_batch"], threads or os.cpu_count())
        self.model = Llama(str(file), logits_all=self.scores, verbose=False, **cores)

    def start(self, source: Feed | None = None) -> None:
        self.model.reset()

    def read(self, tokens: list[int]) -> np.ndarray:
        from llama_cpp import llama_get_logits

        self.model.eval(tokens)
        shape = len(tokens) if self.scores else 1, self.model.n_vocab()
        return np.ctypeslib.as_array(llama_get_logits(self.model.ctx), shape).copy()
