"""Decide from summaries alone how clips will feed a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from narrowcast.data.audio.features import extractor_name
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.data.summary import AudioInfo, Guess
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted, shape_text
from narrowcast.graph.signature import ModelInfo, ValueInfo
from narrowcast.spec.faults import describe_faults

_MASK_NAMES = ("attention_mask", "padding_mask", "mask")
_RECORDERS_RATE = 44_100
"""Recorders write this rate or more, and few models take it. A lower one was chosen for a model."""
_GIVE_SETTINGS = f"put the model's {PREPROCESSOR} in its folder, or name it with --preprocessor"


class _Timing(BaseModel):
    """The fields have the names of the settings."""

    sampling_rate: int = Field(16_000, ge=1, le=384_000)
    chunk_length: float | None = Field(None, ge=0.1, le=3600)


@dataclass(frozen=True)
class AudioPlan:
    settings: Mapping[str, Any]
    rate: int
    input: ValueInfo
    mask: ValueInfo | None
    wave_length: int | None
    """The model takes a wave of exactly this many samples, if it fixes their number."""
    notes: Sequence[str]


def plan_audio(audio: AudioInfo, model: ModelInfo) -> AudioPlan:
    wanted, mask = _find_inputs(model)
    shape, rates = wanted.shape or [None, None], audio.rates
    takes_wave = len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)
    notes, settings = [], audio.preprocessor or model.config.preprocessor
    extractor = extractor_name(settings)
    if not (takes_wave or extractor):
        described = f'input "{wanted.name}" {shape_text(wanted.shape)}'
        raise DataError(f"{described} takes features, and nothing says which: {_GIVE_SETTINGS}")
    if not extractor and settings.get("sampling_rate") is None:
        if len(rates) > 1:
            raise DataError(
                f"the clips have several sampling rates ({quoted(rates)}), and nothing says which "
                f'the model takes: {_GIVE_SETTINGS}. One with {{"sampling_rate": 16000}} will do'
            )
        settings, kind = {"sampling_rate": rates[0]}, Guess if rates[0] >= _RECORDERS_RATE else str
        notes.append(kind(f"The clips' own rate is only a guess at the model's: {_GIVE_SETTINGS}."))
    timing = _read_timing(settings, extractor)
    rate, longest = timing.sampling_rate, audio.longest
    length = shape[-1] if takes_wave and isinstance(shape[-1], int) else None
    window = length or (timing.chunk_length and round(timing.chunk_length * rate))
    if window and longest.frames * rate > window * longest.rate:
        raise DataError(
            f"{longest.name} lasts {longest.seconds:.6g} s, longer than the model's window of "
            f"{window / rate:.6g} s: cut it and any other such clip into shorter ones"
        )
    made = f"what {extractor} makes" if extractor else "waves"
    notes.insert(0, f'"{wanted.name}" gets {made} of the clips, in mono at {rate:,} Hz.')
    return AudioPlan(settings, rate, wanted, mask, length, notes)


def _read_timing(settings: Mapping[str, Any], extractor: str | None) -> _Timing:
    defaults = {"chunk_length": 30} if extractor == "WhisperFeatureExtractor" else {}
    try:
        return _Timing.model_validate(
            defaults | {k: v for k, v in settings.items() if v is not None}
        )
    except ValidationError as error:
        raise DataError(
            f"{PREPROCESSOR} does not describe audio features ({describe_faults(error)}): "
            "give the file that came with the model"
        ) from None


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
