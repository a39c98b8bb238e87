"""Compute the features that a `preprocessor_config.json` describes, as Hugging Face does."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from narrowcast.data.audio.mel import mel_power
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.errors import DataError
from narrowcast.spec import describe_faults

_Count = Annotated[int, Field(ge=1, le=2**14)]
_HIGHEST_HZ = 8000  # at any sampling rate
_QUIETEST, _DECADES = 1e-10, 8.0


class _Features(BaseModel):
    """The fields have the names of the config's keys."""

    model_config = ConfigDict(frozen=True)

    sampling_rate: int = Field(ge=1, le=384_000)
    padding_value: float = Field(0.0, allow_inf_nan=False)

    def _padded(self, wave: NDArray[Any], samples: int) -> NDArray[Any]:
        return np.pad(wave, (0, samples - len(wave)), constant_values=self.padding_value)


class Wave(_Features):
    """The wave itself, which wav2vec 2.0 (Baevski et al., 2020) takes with unit variance."""

    do_normalize: bool = False

    @property
    def title(self) -> str:
        return "normalised waves" if self.do_normalize else "waves"

    def steps(self, samples: int) -> int:
        return samples

    def compute(self, wave: NDArray[Any], samples: int) -> NDArray[Any]:
        """Return [samples] for a wave that is padded to this length."""
        if self.do_normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        return self._padded(wave, samples)


class LogMel(_Features):
    """Whisper's log-mel spectrogram (Radford et al., 2022), of a window of fixed length."""

    feature_size: _Count
    n_fft: _Count
    hop_length: _Count
    chunk_length: float = Field(ge=0.1, le=3600)

    @property
    def title(self) -> str:
        return "log-mel spectrograms"

    @property
    def window(self) -> int:
        return round(self.chunk_length * self.sampling_rate)

    def steps(self, samples: int) -> int:
        return min(-(-samples // self.hop_length), self.window // self.hop_length)

    def compute(self, wave: NDArray[Any], samples: int) -> NDArray[Any]:
        """Return [bands, steps] for a wave that is padded to this length."""
        centred = np.pad(self._padded(wave, samples), self.n_fft // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.n_fft)
        frames = frames[:: self.hop_length][: self.steps(samples)]
        sounding = frames.any(1)  # most of the window is usually padding
        heard = mel_power(frames[sounding], self.feature_size, self.sampling_rate, _HIGHEST_HZ)
        power = np.zeros((self.feature_size, len(frames)), np.float32)
        power[:, sounding] = heard.T
        levels = np.log10(np.maximum(power, _QUIETEST))
        return np.asarray((np.maximum(levels, levels.max() - _DECADES) + 4) / 4)


Features = Wave | LogMel


def read_features(settings: Mapping[str, Any]) -> Features:
    settings = {key: value for key, value in settings.items() if value is not None}
    kind = str(settings.get("feature_extractor_type", ""))
    try:
        if {"n_fft", "chunk_length"} <= settings.keys():
            return LogMel.model_validate(settings)
        if settings.get("feature_size", 1) in (1, "1") and "num_mel_bins" not in settings:
            return Wave.model_validate({"do_normalize": kind.startswith("Wav2Vec2"), **settings})
    except ValidationError as error:
        raise DataError(
            f"{PREPROCESSOR} does not describe audio features ({describe_faults(error)}): "
            "give the file that came with the model"
        ) from None
    raise DataError(
        f"{PREPROCESSOR} asks for the features of {kind or 'an unnamed extractor'}, but only "
        "Whisper's log-mel spectrogram and the wave itself can be made: give the features as arrays"
    )
