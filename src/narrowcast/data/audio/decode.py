"""Decode clips with soundfile, and resample them with soxr."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from narrowcast.data.files import File
from narrowcast.data.summary import ClipInfo
from narrowcast.errors import DataError, LimitError
from narrowcast.files import sniff

_MOST_SECONDS, _MOST_VALUES = 3600, 2**29
"""A small file can stand for more sound than fits in memory."""
_DATA_BYTES = re.compile(r"(?:data|SSND|Riff size) : (\d+) \(should be (\d+)\)")
"""libsndfile reads a cut file as far as it goes, and only its log tells."""
_NO_END = "lacks an end-of-stream bit"
_UNKNOWN_BYTES = 0x7FFF0000
"""A program that writes to a pipe cannot know the length, and states this much or more."""
_LEAST_DECODED = 0.95
"""The length of an MP3 without a header of its own is only an estimate."""


def describe_clip(file: File) -> ClipInfo:
    """Read only the header."""
    with _opened(file) as sound:
        clip = ClipInfo(name=file.name, frames=sound.frames, rate=sound.samplerate)
        if not clip.frames:
            raise _empty(file)
        sizes = (map(int, found) for found in _DATA_BYTES.findall(sound.extra_info))
        if _NO_END in sound.extra_info or any(held + 1 < n < _UNKNOWN_BYTES for n, held in sizes):
            raise _cut_short(file)
        if clip.seconds > _MOST_SECONDS or clip.frames * sound.channels > _MOST_VALUES:
            raise LimitError(
                f"{file.name} is too long to decode ({clip.seconds:,.0f} s in {sound.channels} "
                "channels, by its header): cut it into shorter clips"
            )
    return clip


def decode_clip(file: File, rate: int) -> NDArray[Any]:
    """Return the mean of the channels, as float32 at `rate`."""
    with _opened(file) as sound:
        wave = sound.read(sound.frames, dtype="float32", always_2d=True).mean(1)
        if len(wave) < _LEAST_DECODED * sound.frames:
            raise _cut_short(file)
        if not np.isfinite(wave).all():
            raise DataError(f"{file.name} holds a NaN or an infinity: export the clip again")
        if sound.samplerate != rate:
            wave = soxr.resample(wave, sound.samplerate, rate)
    if not len(wave):
        raise _empty(file)
    return np.asarray(wave)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    sniff.read_head(file.path, file.name, DataError)
    try:
        # Given a path, soundfile fails on a name that is not UTF-8.
        with file.path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            yield sound
    except soundfile.LibsndfileError:  # its messages mislead: a cut MP3 "does not exist"
        raise DataError(
            f"{file.name} does not decode as audio (it is damaged, or in another format): "
            "save it as WAV, FLAC, OGG or MP3, or remove it"
        ) from None


def _cut_short(file: File) -> DataError:
    return DataError(
        f"{file.name} is cut short of what its header says, so part of its sound is missing: copy "
        "or export it again, or remove it"
    )


def _empty(file: File) -> DataError:
    return DataError(f"{file.name} is an empty clip, without any sound: remove it")
