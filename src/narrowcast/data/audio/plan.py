"""Decide from summaries alone how clips will feed a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.audio.features import Features, LogMel, Wave, read_features
from narrowcast.data.batch import Feed
from narrowcast.data.conversions import convert, fits
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.data.summary import AudioInfo, Guess
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted, shape_text
from narrowcast.graph.signature import ModelInfo, ValueInfo

_MASK_NAMES = ("attention_mask", "padding_mask", "mask")
_RECORDERS_RATE = 44_100
"""Recorders write this rate or more, and few models take it. A lower one was chosen for a model."""
_GIVE_SETTINGS = f"put the model's {PREPROCESSOR} in its folder, or name it with --preprocessor"


@dataclass(frozen=True)
class AudioPlan:
    features: Features
    input: ValueInfo
    mask: ValueInfo | None
    window: int | None
    """The model takes exactly this many samples, if it fixes their number."""
    notes: Sequence[str]

    def feed(self, waves: Sequence[NDArray[Any]]) -> tuple[Feed, NDArray[Any]]:
        """Return the feed for waves that are padded at the end, and which of its steps are real."""
        samples = self.window or max(map(len, waves))
        values = np.stack([self.features.compute(wave, samples) for wave in waves])
        steps = np.array([self.features.steps(len(wave)) for wave in waves])
        real = np.arange(values.shape[-1]) < steps[:, None]
        given = ((self.input, values), (self.mask, real))
        return {v.name: convert(_with_channel(a, v), v) for v, a in given if v is not None}, real


def plan_audio(audio: AudioInfo, model: ModelInfo) -> AudioPlan:
    wanted, mask = _find_inputs(model)
    shape, rates = wanted.shape or [None, None], audio.rates
    takes_wave = len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)
    described = f'input "{wanted.name}" {shape_text(wanted.shape)}'
    notes = []
    if settings := audio.preprocessor or model.config.preprocessor:
        features = read_features(settings)
    elif not takes_wave:
        raise DataError(f"{described} takes features, and nothing says which: {_GIVE_SETTINGS}")
    elif len(rates) > 1:
        raise DataError(
            f"the clips have several sampling rates ({quoted(rates)}), and nothing says which the "
            f'model takes: {_GIVE_SETTINGS}. One that holds {{"sampling_rate": 16000}} will do'
        )
    else:
        features = Wave(sampling_rate=rates[0])
        kind = Guess if rates[0] >= _RECORDERS_RATE else str
        notes.append(kind(f"The clips' own rate is only a guess at the model's: {_GIVE_SETTINGS}."))
    if isinstance(features, LogMel):
        window: int | None = features.window
        made = [features.feature_size, features.steps(features.window)]
        is_fit = wanted.shape is None or fits(shape[1:], made)
    else:
        window, made, is_fit = shape[-1] if isinstance(shape[-1], int) else None, None, takes_wave
    if not is_fit:
        size = f" of {shape_text(made)}" if made else ""
        raise DataError(
            f"{PREPROCESSOR} describes {features.title}{size}, which do not fit {described}: "
            "give the file that came with the model"
        )
    rate, longest = features.sampling_rate, audio.longest
    if window is not None and longest.frames * rate > window * longest.rate:
        raise DataError(
            f"{longest.name} lasts {longest.seconds:.6g} s, longer than the model's window of "
            f"{window / rate:.6g} s: cut it and any other such clip into shorter ones"
        )
    notes.insert(0, f'"{wanted.name}" gets {features.title} of the clips, in mono at {rate:,} Hz.')
    return AudioPlan(features, wanted, mask, window, notes)


def _find_inputs(model: ModelInfo) -> tuple[ValueInfo, ValueInfo | None]:
    inputs = [value for value in model.members[0].inputs if not value.optional]
    mask = next((value for value in inputs if value.name in _MASK_NAMES), None)
    others = [value for value in inputs if value is not mask]
    if len(others) != 1 or not others[0].is_float or others[0].batch_axis:
        raise DataError(
            f"the data is audio, but the model takes {quoted(value.name for value in inputs)}, "
            "where clips can feed one input of floats and its mask: give arrays instead"
        )
    return others[0], mask


def _with_channel(array: NDArray[Any], value: ValueInfo) -> NDArray[Any]:
    return array[:, None] if len(value.shape or ()) > array.ndim else array
