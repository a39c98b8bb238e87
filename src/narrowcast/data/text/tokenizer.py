"""Encodes text as a model's users do: by its folder's configs, or by a lone `tokenizer.json`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.files import File
from narrowcast.data.library import transformers_at_work
from narrowcast.data.settings import TOKENIZER, read_object
from narrowcast.errors import DataError, ModelError
from narrowcast.errors.wording import excerpt
from narrowcast.graph.config import read_object as read_config
from narrowcast.graph.signature import ModelConfig
from narrowcast.graph.vocabulary import Vocabulary

Texts = tuple[str, ...]
"""This is one text, or a pair."""
_TEXTS_AT_ONCE = 256
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")
_SETTINGS = "tokenizer_config.json"
_SET_BY_US = "truncation", "padding"
_NO_LIMIT = 10**9


class Encoded(NamedTuple):
    tokens: NDArray[Any]
    """This is [2, length]: the ids and the type ids, unpadded."""
    spans: NDArray[Any]
    """Each token covers these characters of the sample's last text, or has -1 twice."""


class Tokenizer(ABC):
    max_length: int | None
    pad_id: int

    def encode(
        self, texts: Iterable[Texts], max_length: int, *, adds_marks: bool = True
    ) -> Iterator[Encoded]:
        """Without `adds_marks`, the texts already hold their special tokens."""
        remaining = iter(texts)
        while chunk := list(islice(remaining, _TEXTS_AT_ONCE)):
            try:
                encoded = self._encode(chunk, max_length, adds_marks)
            except Exception as error:  # the libraries raise no narrower type
                raise DataError(
                    f"{self} cannot encode the text ({excerpt(str(error), 120)}): "
                    "check the tokenizer and --max-length"
                ) from None
            yield from (Encoded(t[:, :max_length], s[:max_length]) for t, s in encoded)

    def write_chat(self, messages: list[dict[str, Any]]) -> str:
        raise ValueError(
            "a conversation needs the chat template of the model's own folder, so give that "
            "folder and no other tokenizer"
        )

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """The text of these tokens, without the special ones."""

    @abstractmethod
    def _encode(self, chunk: list[Texts], max_length: int, adds_marks: bool) -> list[Encoded]: ...


class FileTokenizer(Tokenizer):
    def __init__(self, file: File) -> None:
        import tokenizers

        self._name, settings = file.name, read_object(file)
        try:
            self._cut, padding = (dict(settings.get(key) or {}) for key in _SET_BY_US)
            plain = settings | dict.fromkeys(_SET_BY_US)
            self._built = tokenizers.Tokenizer.from_str(json.dumps(plain))
        except Exception as error:
            raise DataError(
                f"{self._name} is not a tokenizer ({excerpt(str(error), 120)}): give the "
                "tokenizer.json that came with the model"
            ) from None
        self.max_length, self.vocabulary = self._cut.get("max_length"), Vocabulary.of(settings)
        known = [padding.get("pad_id"), *map(self._built.token_to_id, _PAD_TOKENS)]
        self.pad_id = next((each for each in known if each is not None), 0)

    def __str__(self) -> str:
        return self._name

    def decode(self, ids: list[int]) -> str:
        return str(self._built.decode(ids)).strip()

    def _encode(self, chunk: list[Texts], max_length: int, adds_marks: bool) -> list[Encoded]:
        side = str(self._cut.get("direction", "right")).lower()
        self._built.enable_truncation(max_length, direction=side)
        texts: Any = [each if len(each) > 1 else each[0] for each in chunk]
        encodings = self._built.encode_batch(texts, add_special_tokens=adds_marks)
        return [_from_encoding(each, len(chunk[0])) for each in encodings]


class FolderTokenizer(Tokenizer):
    """Transformers reads the tokenizer, and sentence-transformers' configs have the last word."""

    def __init__(self, config: ModelConfig) -> None:
        def settings(name: str) -> dict[str, Any]:
            return read_config(config.paths[name], name) if name in config.paths else {}

        own = settings("sentence_bert_config.json")
        shared = settings("config_sentence_transformers.json")
        with transformers_at_work(ModelError, f"{self} cannot be loaded") as transformers:
            self._auto = transformers.AutoTokenizer.from_pretrained(
                config.paths[_SETTINGS].parent, local_files_only=True, trust_remote_code=False
            )
            limit = float(own.get("max_seq_length") or self._auto.model_max_length)
            self._prompt = (shared.get("prompts") or {}).get(shared.get("default_prompt_name"), "")
        self.max_length = int(limit) if limit < _NO_LIMIT else None
        self.pad_id = self._auto.pad_token_id or 0
        self._is_lowered = bool(own.get("do_lower_case"))

    def __str__(self) -> str:
        return "the model's tokenizer"

    def write_chat(self, messages: list[dict[str, Any]]) -> str:
        try:
            return str(self._auto.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # a template may raise anything
            cause = excerpt(str(error), 120) if self._auto.chat_template else "it has none"
            raise ValueError(f"the model's chat template cannot write it ({cause})") from None

    def decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._auto.decode(ids, **options)).strip()

    def _encode(self, chunk: list[Texts], max_length: int, adds_marks: bool) -> list[Encoded]:
        first, *second = map(list, zip(*chunk, strict=True))
        first = [self._prompt + (text.lower() if self._is_lowered else text) for text in first]
        found = self._auto(
            first, *second, truncation=True, max_length=max_length, add_special_tokens=adds_marks
        )
        if found.encodings:
            return [_from_encoding(each, len(chunk[0])) for each in found.encodings]
        # A tokenizer that is written in Python knows no offsets.
        rows = ([ids, [0] * len(ids)] for ids in found["input_ids"])
        return [Encoded(np.array(r, np.int32), np.zeros((len(r[0]), 2), int)) for r in rows]


def model_tokenizer(config: ModelConfig) -> Tokenizer:
    """Read the model folder's own tokenizer. Only a job can: admission has no files."""
    if not config.has_tokenizer:
        raise ModelError(f"the model's folder has no {TOKENIZER}: add the one that came with it")
    if _SETTINGS in config.paths:
        try:
            return FolderTokenizer(config)
        except ModelError:  # such as one whose class is the model's own code
            if TOKENIZER not in config.paths:
                raise
    return FileTokenizer(File(config.paths[TOKENIZER], f"the model's {TOKENIZER}", ".json"))


def _from_encoding(encoding: Any, texts: int) -> Encoded:
    is_of_last = np.array([each == texts - 1 for each in encoding.sequence_ids], bool)
    spans = np.where(is_of_last[:, None], np.reshape(encoding.offsets, (-1, 2)), -1)
    return Encoded(np.array([encoding.ids, encoding.type_ids], np.int32), spans)
