"""A `tokenizer.json`, under the `tokenizers` library before and after its version 1."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.files import File
from narrowcast.data.settings import TOKENIZER, read_object
from narrowcast.errors import DataError, ModelError
from narrowcast.errors.wording import excerpt
from narrowcast.graph.signature import ModelConfig
from narrowcast.graph.vocabulary import Vocabulary

_TEXTS_AT_ONCE = 256
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


class Tokenizer:
    def __init__(self, file: File) -> None:
        self._name, self._settings = file.name, read_object(file)
        self._built = self._build(None)
        truncation, padding = (self._settings.get(key) or {} for key in ("truncation", "padding"))
        self.max_length: int | None = truncation.get("max_length")
        known = [padding.get("pad_id"), *map(self._built.token_to_id, _PAD_TOKENS)]
        self.pad_id: int = next((each for each in known if each is not None), 0)

    def encode(
        self, texts: Iterable[str | tuple[str, ...]], max_length: int
    ) -> Iterator[NDArray[Any]]:
        """For each text or pair, [2, length]: its token ids and its type ids, unpadded."""
        tokenizer, remaining = self._build(max_length), iter(texts)
        while chunk := list(islice(remaining, _TEXTS_AT_ONCE)):
            try:
                encodings = tokenizer.encode_batch(chunk)
            except Exception as error:  # the library raises no narrower type
                raise DataError(
                    f"{self._name} cannot encode the text ({excerpt(str(error), 120)}): "
                    "check the tokenizer and --max-length"
                ) from None
            for each in encodings:
                yield np.array([each.ids, each.type_ids], np.int32)[:, :max_length]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these tokens, without the special ones."""
        return str(self._built.decode([int(each) for each in ids])).strip()

    @property
    def vocabulary(self) -> Vocabulary | None:
        return Vocabulary.of(self._settings)

    def _build(self, max_length: int | None) -> Any:
        import tokenizers

        cut = {"max_length": max_length, "strategy": "LongestFirst", "direction": "Right"}
        settings = {"padding": None, "truncation": cut | {"stride": 0} if max_length else None}
        try:
            for key in settings:
                if not isinstance(self._settings.get(key), dict | None):
                    raise ValueError(f'"{key}" is not an object')
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self._settings | settings))
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:
            raise DataError(
                f"{self._name} is not a tokenizer ({excerpt(str(error), 120)}): give the "
                "tokenizer.json that came with the model"
            ) from None


def model_tokenizer(config: ModelConfig) -> Tokenizer:
    """Read the model folder's own tokenizer. Only a job can: admission has no files."""
    if TOKENIZER not in config.companions:
        raise ModelError(f"the model's folder has no {TOKENIZER}: add the one that came with it")
    return Tokenizer(File(config.paths[TOKENIZER], f"the model's {TOKENIZER}", ".json"))
