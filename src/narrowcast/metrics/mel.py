"""Compute mel spectra for the distance between waves."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LINEAR_UP_TO_HZ, _HZ_PER_MEL, _LOG_STEP = 1000.0, 200 / 3, np.log(6.4) / 27
"""These define the mel scale of Slaney's Auditory Toolbox."""


def mel_power(frames: NDArray[Any], bands: int, rate: int, highest_hz: float) -> NDArray[Any]:
    """Return the power in [..., frames, bands], for [..., frames, samples] under a Hann window."""
    width = frames.shape[-1]
    spectra = np.fft.rfft(frames * np.hanning(width + 1)[:-1])
    return np.asarray(np.square(np.abs(spectra)) @ _filters(bands, width, rate, highest_hz).T)


@functools.lru_cache(maxsize=4)
def _filters(bands: int, width: int, rate: int, highest_hz: float) -> NDArray[Any]:
    """Return [bands, frequencies]: triangles of equal area, evenly spaced in mels."""
    knee = _LINEAR_UP_TO_HZ / _HZ_PER_MEL
    mels = np.linspace(0, knee + np.log(highest_hz / _LINEAR_UP_TO_HZ) / _LOG_STEP, bands + 2)
    above = _LINEAR_UP_TO_HZ * np.exp(_LOG_STEP * (mels - knee))
    edges = np.where(mels < knee, mels * _HZ_PER_MEL, above)
    hertz = np.fft.rfftfreq(width, 1 / rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])
