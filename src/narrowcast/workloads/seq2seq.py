"""Run an encoder once, and then its decoder token by token, as Whisper, T5 and BART write."""

from functools import cached_property
from statistics import median_high

import numpy as np

from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.data.dataset import Dataset
from narrowcast.data.implied import MASK
from narrowcast.data.settings import TOKENIZER
from narrowcast.errors import ModelError, SpecError
from narrowcast.errors.wording import quoted
from narrowcast.graph.signature import LOGITS, TEXT, TOKENS, MemberInfo, ValueInfo
from narrowcast.workloads.base import Phase, RunGraph, Usage
from narrowcast.workloads.decoding import Array, DecoderGraphs, Decoding
from narrowcast.workloads.generative import Generative

_ENCODED, _ENCODER_MASK = "encoder_hidden_states", f"encoder_{MASK}"
_LONGEST_TEXT = 256
_PROBE_STEPS = 2
_RUNAWAY = 2, 16
"""A candidate that loops is stopped at this multiple of the original's length, plus so many."""


class Seq2Seq(Generative):
    """Its logits follow the original's tokens, so that they compare. Its text is its own."""

    follows_original = True

    @staticmethod
    def accepts(usage: Usage) -> bool:
        members = usage.model.members
        decoders = [member for member in members if _is_decoder(member)]
        reads = {value.name for member in decoders for value in member.inputs}
        return _ENCODED in reads and len(members) - len(decoders) == 1

    def __init__(self, usage: Usage) -> None:
        members = usage.model.members
        (self._encoder,) = (member for member in members if not _is_decoder(member))
        graphs = DecoderGraphs.find(list(filter(_is_decoder, members)), usage.model.config)
        if graphs is None:
            raise ModelError(
                f"{quoted(member.name for member in members)} hold no decoder that both starts and "
                "continues a text through a cache: add decoder_model_merged.onnx, or both "
                "decoder_model.onnx and decoder_with_past_model.onnx (Optimum's tasks that end "
                'in "-with-past" export them)'
            )
        super().__init__(usage, graphs)
        if unknown := {v.name for v in graphs.further_inputs} - {_ENCODED, _ENCODER_MASK}:
            raise ModelError(f"no encoder or earlier step gives the decoder {quoted(unknown)}")
        if not self.config.decoder_prompt:
            raise ModelError(
                "the decoder's first token is unknown: give the model's whole folder, with the "
                "config.json that holds its decoder_start_token_id"
            )
        if usage.spec.state:
            raise SpecError("an encoder-decoder's only state is its cache: leave out state")
        text = ValueInfo(name=TEXT, dtype="string", shape=["batch"])
        self.interface = self.offer(
            self._encoder, self._encoder.inputs, outputs=[self.logits, text]
        )
        self.links[_ENCODED] = self._encoder.outputs[0].name
        self._start, self._new_tokens = len(self.config.decoder_prompt), usage.spec.new_tokens
        if self._new_tokens is not None:
            self.check_fits(self._start, self._new_tokens)
        if usage.spec.context is not None:
            self.notes.append("The encoder is timed on the data's lengths, so context is not used.")
        self._most = min(
            max(_LONGEST_TEXT, self._new_tokens or 0),
            (self.config.positions or 2**31) - self._start,
        )
        self._tokens: dict[tuple[int, int], Array] = {}
        """The original's prompt and text for each row of each sample, with the end token."""

    def check(self, dataset: Dataset) -> None:
        if dataset.has_labels and self._tokenizer is None:
            raise ModelError(
                f"the data has reference texts, but the model's folder has no {TOKENIZER} to "
                "write texts with: add it, or leave the references out to compare with fp32"
            )

    @cached_property
    def reply(self) -> tuple[None, int]:
        """Unless another length is asked for, it is that of the original's median text."""
        written = [len(tokens) - self._start - 1 for tokens in self._tokens.values()]
        steps = self._new_tokens or median_high(written)
        return None, min(max(steps, 1), self._most)

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        start = self._encode(batch, run_graph)
        return self._follow(start, self._original(batch, start))

    def probe(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Nearly all of the original's text is given as one prompt, which costs one step."""
        state = self._encode(batch, run_graph)
        tokens, real = self._original(batch, state)
        cut, logits = max(tokens.shape[1] - 1 - _PROBE_STEPS, self._start), []
        for ids in np.split(tokens[:, :-1], range(cut, tokens.shape[1] - 1), axis=1):
            logits.append((state := state.after(ids)).logits)
        return {LOGITS: np.hstack(logits)[:, self._start - 1 :] * real[..., None]}

    def in_one_pass(self, batch: Batch, run_graph: RunGraph) -> tuple[Feed, Outputs]:
        tokens, _ = self._original(batch, self._encode(batch, run_graph))
        feed = {**self._source(batch), f"decoder_{TOKENS}": tokens[:, :-1]}
        return feed, self.probe(batch, run_graph)

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        start = self._encode(batch, run_graph)
        tokens, _ = self._original(batch, start)
        context, steps = self._start, self.reply[1]
        middle = start.after(tokens[:, : context + steps // 2])
        return [
            Phase(self._encoder.name, self._source(batch)),
            start.phase(tokens[:, :context]),
            middle.phase(middle.likeliest, repeats=steps),
        ]

    def example(self, batch: Batch, run_graph: RunGraph) -> tuple[None, str]:
        return None, str(self.run(batch, run_graph)[TEXT][0])

    def _source(self, batch: Batch) -> Feed:
        if TOKENS in batch.feed and any(value.name == MASK for value in self._encoder.inputs):
            return {MASK: np.ones_like(batch.feed[TOKENS]), **batch.feed}
        return batch.feed

    def _encode(self, batch: Batch, run_graph: RunGraph) -> Decoding:
        encoded = run_graph(self._encoder.name, self._source(batch))[self.links[_ENCODED]]
        mask = batch.feed.get(MASK, np.ones(encoded.shape[:2], np.int64))
        constants = {_ENCODED: encoded, _ENCODER_MASK: mask}
        return Decoding(self.graphs, run_graph, constants, self._suppressed)

    def _suppressed(self, length: int) -> list[int]:
        first = self.config.suppressed_first if length == self._start else []
        return [*self.config.suppressed_tokens, *first]

    def _original(self, batch: Batch, start: Decoding) -> tuple[Array, Array]:
        """Return the original's tokens, and which of those after the prompt are not padding.

        The first model to see a sample writes them. That is the original, or an exact rewrite.
        """
        rows = len(start.constants[_ENCODED])
        per_sample = (rows - batch.filler_rows) // len(batch.samples)
        own = [(sample, row) for sample in batch.samples for row in range(per_sample)]
        keys = [own[row % len(own)] for row in range(rows)]
        if not self._tokens.keys() >= {*keys}:
            prompt = self._prompt(start, rows)
            written = start.after(prompt).write(self.config.end_tokens, self._most)
            for key, first, text in zip(keys, prompt, written, strict=True):
                ends = np.flatnonzero(np.isin(text, self.config.end_tokens))
                self._tokens.setdefault(key, np.r_[first, text[: min(ends + 1, default=None)]])
        texts = [self._tokens[key] for key in keys]
        lengths = np.array(list(map(len, texts)))
        padded = [np.pad(text, (0, lengths.max() - len(text)), "edge") for text in texts]
        return np.stack(padded), np.arange(self._start, lengths.max()) < lengths[:, None]

    def _prompt(self, start: Decoding, rows: int) -> Array:
        prompt = np.empty((rows, 0), np.int64)
        for token in self.config.decoder_prompt:
            column = np.full((rows, 1), token or 0)
            if token is None:
                scores = start.after(prompt).logits[:, -1:]
                offered = np.array(self.config.languages or range(scores.shape[-1]))
                column = offered[scores[..., offered].argmax(-1)]
            prompt = np.hstack([prompt, column])
        return prompt

    def _follow(self, state: Decoding, original: tuple[Array, Array]) -> Outputs:
        """Feed the original's tokens one by one, and write freely from where a model disagrees."""
        tokens, real = original
        state, expected = state.after(tokens[:, : self._start]), tokens[:, self._start :]
        written, logits = expected, []
        for step in range(expected.shape[1]):
            state = state.after(expected[:, step - 1, None]) if step else state
            logits.append(state.logits[:, -1] * real[:, step, None])
            disagrees = (state.likeliest[:, 0] != expected[:, step]) & real[:, step]
            if written is expected and disagrees.any():
                most = min(_RUNAWAY[0] * expected.shape[1] + _RUNAWAY[1], self._most)
                written = state.write(self.config.end_tokens, most, expected[:, :step])
        return {LOGITS: np.stack(logits, 1), TEXT: np.array(list(map(self.text_of, written)))}


def _is_decoder(member: MemberInfo) -> bool:
    return any(value.name == _ENCODED or ".encoder." in value.name for value in member.inputs)
