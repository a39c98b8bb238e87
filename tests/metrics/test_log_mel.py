import numpy as np
import pytest

from narrowcast.data.batch import Batch
from narrowcast.errors import SpecError
from narrowcast.metrics.base import MismatchError
from narrowcast.metrics.choice import choose_metric
from tests.data.helpers import signature, value
from tests.metrics.helpers import Scoring, normal, requirement_for

HISS = 0.1 * normal(0, 4, 1, 8000)


def test_a_decibel_is_an_eightieth_at_any_loudness():
    for waves in HISS, 1e-4 * HISS:
        scoring = Scoring("log_mel", waves)
        assert scoring.score(waves) == 0
        assert scoring.score(waves * 10 ** (1 / 20)) == pytest.approx(1 / 80, rel=1e-3)


def test_phase_does_not_count_but_pitch_does():
    def tone(hertz, phase=0.0):
        wave = np.sin(2 * np.pi * hertz * np.arange(22_050) / 22_050 + phase) * np.hanning(22_050)
        return wave[None].astype(np.float32)

    scoring = Scoring("log_mel", tone(440))
    assert scoring.score(tone(440, phase=2)) < 0.003
    assert scoring.score(tone(466)) > 0.015


def test_another_length_has_a_price_and_a_nan_fails():
    requirement, batch = requirement_for("log_mel", {"y": HISS}), Batch({}, (0,))

    def pair(tuned):
        return requirement.pairs({"y": tuned}, {"y": HISS[:1]}, batch)["y"]

    lengths = HISS[:1, :, :4000], HISS[:1, :, :7900], np.dstack([HISS[:1], HISS[1:2]])
    half, nearly, double = (requirement.metric.terms(pair(waves)).item() for waves in lengths)
    assert 0 < nearly < 0.2 * min(half, double)
    for broken in np.nan * lengths[0], HISS[:2]:
        with pytest.raises(MismatchError):
            pair(broken)


def test_an_output_with_its_channels_last_is_refused():
    with pytest.raises(SpecError, match="time as the last axis, but this is float32"):
        requirement_for("log_mel", {"y": HISS.transpose(0, 2, 1)})


@pytest.mark.parametrize(
    ("name", "shape", "producer", "is_wave"),
    [
        ("waveform", [1, "samples"], None, True),
        ("enhanced_audio", ["batch", 2, 48_000], None, True),
        ("output", ["batch", "time", 1, "samples"], "Tanh", True),
        ("output", ["batch", 1, "height", "width"], "Tanh", False),
        ("output", ["batch", 1, "samples"], "Conv", False),
        ("audio", ["batch", 80, "frames"], None, False),
        ("audio", ["batch", 512], None, False),
        ("audio_features", ["batch", 1024], None, False),
    ],
)
def test_it_is_the_default_only_for_a_plain_waveform(name, shape, producer, is_wave):
    output = value(name, shape, producer=producer)
    member = signature(value("x", ["batch", 8]), outputs=[output]).members[0]
    member = member.model_copy(update={"op_counts": {"ConvTranspose": 1}})
    assert (choose_metric(member, output, None)[0] == "log_mel") == is_wave
