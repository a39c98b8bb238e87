import io

import numpy as np
import pytest
import soundfile

from narrowcast.data.open import open_dataset, read_source
from narrowcast.errors import DataError
from narrowcast.spec import Spec
from tests.data.helpers import signature, value, write

SETTINGS = '{"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}'


def clip(kind):
    soundfile.write(
        file := io.BytesIO(), np.random.default_rng(0).random(48000), 16000, format=kind
    )
    return file.getvalue()


def lengths(folder, name, content):
    files = {"a.wav": clip("WAV"), name: content, "preprocessor_config.json": SETTINGS}
    model = signature(value("input_values", ["batch", "samples"]))
    dataset = open_dataset(read_source(write(folder / "data", files), folder), model, Spec())
    return [dataset.length(index) for index in range(len(dataset))]


@pytest.mark.parametrize("kind", ["WAV", "OGG", "MP3"])
def test_a_clip_that_is_cut_short_is_refused(tmp_path, kind):
    whole, name = clip(kind), f"b.{kind.lower()}"
    assert lengths(tmp_path, name, whole) == [48000, 48000]
    with pytest.raises(DataError, match=f"{name} is cut short"):
        lengths(tmp_path, name, whole[: len(whole) * 3 // 5])


def test_a_wave_from_a_pipe_states_no_length(tmp_path):
    piped = bytearray(clip("WAV"))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert lengths(tmp_path, "b.wav", bytes(piped)) == [48000, 48000]
