"""Compare waveforms by their log-mel spectrograms, which like the ear hardly notice phase."""

import re

import numpy as np

from narrowcast.data.batch import Batch, Outputs
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import TINY, Array, Metric, Pair
from narrowcast.metrics.mel import mel_power
from narrowcast.metrics.pairing import make_pair
from narrowcast.metrics.selection import Selection

_RATE, _WINDOW, _HOP, _BANDS = 22_050, 1024, 256, 80
"""These are HiFi-GAN's (Kong et al., 2020). A graph does not state its rate, and another one only
moves the bands."""
_DECADES = 8.0
"""Levels reach 80 dB below the loudest of fp32's."""
_WAVE_NAMES = re.compile(r"(audio|wave?|waveform|pcm)s?([_\W]?(out|output|values|\d+))*$", re.I)


class LogMelDistance(Metric):
    """The mean over samples of the RMS difference of the levels, as a share of their 80 dB."""

    name = "log_mel"
    higher_is_better = False
    always_absolute = True
    drift_power = 0.5

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        is_number = output.is_float or output.dtype == "int16"
        if output.kind == "tensor" and is_number and _may_hold_waves(output):
            return None
        found = f"{output.dtype} {shape_text(output.shape)}" if output.shape else output.dtype
        return f"it reads waves of floats or int16, with time as the last axis, but this is {found}"

    def own_pairs(
        self, tuned: Outputs, fp32: Outputs, batch: Batch, output: str | None
    ) -> dict[str, Pair] | None:
        """Pad the shorter of two waves with silence, so that a changed length has a price."""
        name = output or next(iter(fp32))
        if (waves := _same_length(tuned.get(name), fp32.get(name))) is None:
            return None
        return {name: make_pair(*waves, batch, Selection(name, name), None)}

    def terms(self, pair: Pair) -> Array:
        return np.sqrt(self.drift(pair))[:, None]

    def score(self, terms: Array) -> float:
        return float(terms.mean())

    def drift(self, pair: Pair) -> Array:
        return np.array(list(map(_squared_distance, pair.tuned, pair.fp32)))


def looks_like_wave(model: MemberInfo, output: ValueInfo) -> bool:
    """Go by the output's name, or else by a vocoder's end: upsampling, one channel and Tanh."""
    *others, length = output.shape or [None]
    is_long = not isinstance(length, int) or length >= _WINDOW
    if output.kind != "tensor" or not output.is_float or not is_long:
        return False
    if _WAVE_NAMES.search(output.name):
        return all(not isinstance(dim, int) or dim <= 2 for dim in others[1:])
    return (
        output.producer == "Tanh" and others[1:][-1:] == [1] and "ConvTranspose" in model.op_counts
    )


def _may_hold_waves(output: ValueInfo) -> bool:
    length = None if output.shape is None else (output.shape or [1])[-1]
    return not isinstance(length, int) or length > 2


def _same_length(tuned: object, fp32: object) -> tuple[Array, Array] | None:
    """Return both waves at the longer one's length, or None unless just their lengths differ."""
    if not isinstance(tuned, np.ndarray) or not isinstance(fp32, np.ndarray):
        return None
    if tuned.shape == fp32.shape or tuned.ndim != fp32.ndim or tuned.shape[:-1] != fp32.shape[:-1]:
        return None
    length = max(tuned.shape[-1], fp32.shape[-1])
    return _padded(tuned, 0, length - tuned.shape[-1]), _padded(fp32, 0, length - fp32.shape[-1])


def _padded(waves: Array, before: int, after: int) -> Array:
    return np.pad(waves, [*[(0, 0)] * (waves.ndim - 1), (before, after)])


def _squared_distance(tuned: Array, fp32: Array) -> float:
    if np.array_equal(tuned, fp32):
        return 0.0
    own, expected = _power(tuned), _power(fp32)
    floor = max(expected.max() / 10**_DECADES, TINY)
    ratios = np.maximum(own, floor) / np.maximum(expected, floor)
    return float(np.square(np.log10(ratios) / _DECADES).mean())


def _power(waves: Array) -> Array:
    centred = _padded(np.atleast_1d(waves), _WINDOW // 2, _WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(centred, _WINDOW, axis=-1)[..., ::_HOP, :]
    return mel_power(frames, _BANDS, _RATE, _RATE / 2)
