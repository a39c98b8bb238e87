"""Run a speech recogniser that scores every frame at once, as wav2vec 2.0 does.

Its text is the likeliest token of each frame, without repeats and blanks (Graves et al., 2006).
"""

import re
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from narrowcast.data.batch import Batch, Outputs
from narrowcast.data.dataset import Dataset
from narrowcast.data.settings import MODEL_SETTINGS, TOKENIZER
from narrowcast.errors import ModelError
from narrowcast.graph.config import read_object
from narrowcast.graph.signature import LOGITS, TEXT, ValueInfo
from narrowcast.workloads.base import RunGraph, Usage
from narrowcast.workloads.single import Single

_VOCABULARY, _TOKENIZER_SETTINGS = "vocab.json", "tokenizer_config.json"
_MARK = re.compile(r"<.+>|\[.+\]")
"""A token such as `<s>` or `[UNK]` is no part of the text."""


class Ctc(Single):
    @staticmethod
    def accepts(usage: Usage) -> bool:
        (member, *others), config = usage.model.members, usage.model.config
        scores = member.outputs[0]
        if others or len(scores.shape or ()) != 3 or "sampling_rate" not in config.preprocessor:
            return False
        tokens = (scores.shape or [])[-1]
        fits = tokens == config.vocabulary if isinstance(tokens, int) else scores.name == LOGITS
        return fits and not {_VOCABULARY, TOKENIZER}.isdisjoint(config.companions)

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        (member,) = self.interface.members
        scores, *others = member.outputs
        text = ValueInfo(name=TEXT, dtype="string", shape=["batch"])
        outputs = [scores.model_copy(update={"name": LOGITS}), *others, text]
        members = [member.model_copy(update={"outputs": outputs})]
        self.interface = self.model.model_copy(update={"members": members})
        self._scores = scores.name

    def check(self, dataset: Dataset) -> None:
        if not self._spellings:
            raise ModelError(
                f"the model's {_VOCABULARY} does not map tokens to ids: give the file that came "
                "with the model, and of several languages keep only the one that was exported"
            )

    def probe(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        outputs = dict(super().run(batch, run_graph))
        logits = outputs.pop(self._scores).astype(np.float32)
        if batch.real_tokens is not None:
            frames = logits.shape[1]
            logits[np.arange(frames) >= batch.real_tokens.mean(1, keepdims=True) * frames] = 0
        return {LOGITS: logits, **outputs}

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        outputs = self.probe(batch, run_graph)
        texts = [self._decode(row[row.any(-1)].argmax(-1).tolist()) for row in outputs[LOGITS]]
        return {**outputs, TEXT: np.array(texts)}

    def _decode(self, tokens: list[int]) -> str:
        pieces = (self._spellings.get(token, "") for token, _ in groupby(tokens))
        return " ".join("".join(pieces).split())

    @cached_property
    def _spellings(self) -> dict[int, str]:
        """Map each id to what it adds to the text. The blank is the padding token."""
        config, settings = self._read(MODEL_SETTINGS), self._read(_TOKENIZER_SETTINGS)
        ids = self._read(_VOCABULARY) or self._read(TOKENIZER).get("model", {}).get("vocab", {})
        if isinstance(ids, list):  # Unigram's, with scores
            ids = {token: index for index, (token, _) in enumerate(ids)}
        ids = ids.get(settings.get("target_lang") or "", ids)  # MMS has one for each language
        space = settings.get("word_delimiter_token") or "|"
        return {
            index: " " if token == space else token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")
            for token, index in ids.items()
            if isinstance(index, int)
            and index != config.get("pad_token_id")
            and (token == space or not _MARK.fullmatch(token))
        }

    def _read(self, name: str) -> dict[str, Any]:
        paths = self.model.config.paths
        return read_object(paths[name], name) if name in paths else {}
