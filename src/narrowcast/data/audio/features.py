"""Turns a clip into the features that a model's settings describe, with Transformers' extractor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.library import transformers_at_work
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.errors import DataError

_KIND = "feature_extractor_type"
_FAILURE = f"the feature extractor of {PREPROCESSOR} fails"


def extractor_name(settings: Mapping[str, Any]) -> str | None:
    """Return the extractor's class, or None where the model takes the wave as it is."""
    if settings.get(_KIND):
        return str(settings[_KIND])
    if {"n_fft", "chunk_length"} <= settings.keys():
        return "WhisperFeatureExtractor"
    if settings.get("feature_size") not in (1, None) or "num_mel_bins" in settings:
        raise DataError(f"{PREPROCESSOR} asks for features, but names no {_KIND}: add that")
    return "Wav2Vec2FeatureExtractor" if settings.get("do_normalize") else None


class Extractor:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._inner, self.padding_value = None, 0.0
        if (name := extractor_name(settings)) is None:
            return
        with transformers_at_work(DataError, _FAILURE) as transformers:
            kind = getattr(transformers, name, None) if name.endswith("FeatureExtractor") else None
            if kind is None:
                raise DataError(
                    f'Transformers has no "{name}", which {PREPROCESSOR} names, and a model\'s own '
                    "code is never run: give the features as arrays"
                )
            self._inner = kind.from_dict({k: v for k, v in settings.items() if v is not None})
        self.padding_value = self._inner.padding_value

    def __call__(self, wave: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return one clip's features, and which of their steps are not padding."""
        if self._inner is None:
            return wave, np.ones(len(wave), bool)
        with transformers_at_work(DataError, _FAILURE):
            made = self._inner(
                [wave],
                sampling_rate=self._inner.sampling_rate,
                return_attention_mask=True,
                return_tensors="np",
            )
            values = np.asarray(made[self._inner.model_input_names[0]][0], np.float32)
        return values, made.get("attention_mask", np.ones((1, len(values))))[0] != 0
