import numpy as np
import pytest

from narrowcast.errors import DataError
from tests.data.helpers import (
    admit,
    encoded,
    in_folder,
    signature,
    tokens,
    value,
    whole_batch,
    write,
    writer,
    zipped,
)

SETTINGS = "preprocessor_config.json"
WAVE = value("input_values", ["batch", "samples"])
MEL = value("input_features", ["batch", "bands", "frames"])
WHISPER = {
    "feature_size": 80,
    "n_fft": 400,
    "hop_length": 160,
    "chunk_length": 1,
    "sampling_rate": 16000,
}
WAV2VEC2 = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
TIME = np.arange(8000) / 16000
SIGNAL = (
    0.5 * np.sin(2 * np.pi * (200 * TIME + 6000 * TIME**2))
    + 0.05 * np.sign(np.sin(2 * np.pi * 130.3 * TIME + 0.1))
    + 0.02
)
EXACT = encoded(SIGNAL, subtype="FLOAT")


def tone(rate=16000, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def clips(*names):
    """Each clip's length tells it from the others."""
    return {name: encoded(np.zeros(100 * number)) for number, name in enumerate(names, 1)}


# From WhisperFeatureExtractor of transformers 5.27: four bands at five frames, and the mean of all.
LOG_MELS = {
    80: [
        [1.2381, 0.729, 0.7431, 0.561, -0.6187],
        [0.8132, 0.7028, 0.7042, 0.6857, -0.6187],
        [0.2321, 0.3795, 0.3743, 0.1923, -0.6187],
        [0.0036, 0.0469, 0.0468, 0.504, -0.6187],
    ],
    128: [
        [1.1623, 0.6533, 0.6674, 0.4853, -0.5625],
        [1.0207, 0.0844, 0.1942, 0.6593, -0.5625],
        [0.6383, 1.2647, 0.4002, 0.4431, -0.5625],
        [-0.0071, 0.0464, 0.0485, 0.5077, -0.5625],
    ],
}


@pytest.mark.parametrize(("bands", "mean"), [(80, -0.14233), (128, -0.13256)])
def test_log_mel_features_equal_whispers(tmp_path, read, bands, mean):
    model = in_folder(writer(MEL), tmp_path, {SETTINGS: WHISPER | {"feature_size": bands}})
    folder = write(tmp_path / "data", {"a.wav": EXACT, "b.wav": encoded(tone(seconds=1) / 100)})
    features = whole_batch(read(folder, model)).feed["input_features"]
    assert features.shape == (2, bands, 100) and features.dtype == np.float32
    chosen = features[0][np.ix_([0, 9, 40, bands - 1], [0, 7, 30, 50, 99])]
    np.testing.assert_allclose(chosen, LOG_MELS[bands], atol=2e-4)
    assert features[0].mean() == pytest.approx(mean, abs=2e-5)


def test_a_wave_is_normalised_before_it_is_padded_and_masked(tmp_path, read):
    files = {"a.wav": EXACT, "b.wav": encoded(tone(seconds=1)), SETTINGS: WAV2VEC2}
    model = in_folder(writer(WAVE, *tokens("attention_mask")), tmp_path, {SETTINGS: WHISPER})
    feed = whole_batch(read(write(tmp_path / "data", files), model)).feed
    from_transformers = [0.1376, -0.0053, -0.1427, -0.7728, 0]
    values = feed["input_values"][0, [0, 100, 4000, 7999, 8000]]
    np.testing.assert_allclose(values, from_transformers, atol=1e-4)
    assert feed["attention_mask"].sum(1).tolist() == [8000, 16000]


def test_every_format_rate_and_channel_count_gives_the_same_wave(tmp_path, read):
    files = {
        "a.WAV": encoded(tone(8000), 8000, subtype="PCM_24"),
        "b.flac": encoded(tone(44100)[:, None] * [1.5, 0.5], 44100, "FLAC"),
        "c.ogg": encoded(tone(48000)[:, None] * [1, 1], 48000, "OGG"),
        "d.mp3": encoded(tone(22050), 22050, "MP3"),
        SETTINGS: {"sampling_rate": 16000},
    }
    archive = zipped(write(tmp_path / "data", files), tmp_path / "upload")
    waves = whole_batch(read(archive, signature(value("wave", ["batch", 1, 8000])))).feed["wave"]
    assert np.abs(waves[:, 0] - tone())[:, 400:-400].max(1) == pytest.approx([0] * 4, abs=0.03)


TWO = clips("a.wav", "b.wav")
SPLITS = clips("test/1.wav", "train/1.wav")
TRANSCRIBED = {
    "audiofolder": {**TWO, "metadata.csv": 'file_name,transcription\nb.wav,007\na.wav,"Café, no"'},
    "as Excel saves it": {
        **TWO,
        "Metadata.csv": "File Name;Who;Text\r\nA.WAV;x;Café, no\r\nb.wav;y;007".encode("cp1252"),
    },
    "json lines": {
        **clips("wav/a.wav", "wav/b.wav"),
        "metadata.jsonl": '{"file_name": "wav\\\\b.wav", "text": "007"}\n'
        '{"file_name": "/moved/a.wav", "text": "Café, no"}',
    },
    "without a header or suffixes": {**TWO, "metadata.csv": "a|Café, no\nb|007"},
    "a table of another name": {**TWO, "dev.tsv": "path\tsentence\na.wav\tCafé, no\nb.wav\t007"},
    "names and texts": {**TWO, "1.trans.txt": "a Café, no\nb 007\n"},
    "names with spaces": {**clips("a (1).wav", "b.wav"), "labels.txt": "a (1).wav Café, no\nb 007"},
    "numbered clips and pandas' index": {
        **clips("0.wav", "1.wav"),
        "metadata.csv": ',audio,text\n0,1.wav,007\n1,0.wav,"Café, no"',
    },
    "a table for each split": {
        **SPLITS,
        "test/metadata.csv": 'file_name,text\n1.wav,"Café, no"',
        "train/metadata.csv": "text,file_name\n007,1.wav",
    },
    "beside each": {**SPLITS, "test/1.txt": "\ufeffCafé,\r\nno\r\n", "train/1.wav.txt": "007"},
}


@pytest.mark.parametrize("files", TRANSCRIBED.values(), ids=list(TRANSCRIBED))
def test_each_clip_gets_its_own_transcript(tmp_path, read, files):
    dataset = read(write(tmp_path, files), writer(WAVE))
    assert whole_batch(dataset).labels.tolist() == ["Café, no", "007"]
    assert [dataset.length(index) for index in range(2)] == [100, 200]
    assert admit(tmp_path, writer(WAVE)).metric == "wer"


def test_a_telephone_recording_that_cannot_seek_is_read(tmp_path, read):
    files = dict.fromkeys(("a.wav", "b.wav"), encoded(tone(8000, 0.4), 8000, subtype="GSM610"))
    assert read(write(tmp_path, files), signature(WAVE)).length(0) == 3200


def test_folders_are_classes_but_never_transcripts(tmp_path, read):
    folder = write(tmp_path / "data", clips("no/1.wav", "yes/1.wav", "z.wav"))
    config = {"config.json": {"id2label": {"0": "yes", "1": "no"}}}
    classifier = in_folder(signature(WAVE), tmp_path, config)
    assert whole_batch(read(folder, classifier)).labels.tolist() == [1, 0]
    assert "left out (“z.wav”)" in " ".join(read(folder, classifier).notes)
    assert not read(folder, writer(WAVE)).has_labels


def test_what_is_guessed_empty_or_unread_is_noted(tmp_path, read):
    files = {**TWO, "a.txt": "yes", "b.txt": "", "c.txt": "its clip is gone"}
    notes = " ".join(read(write(tmp_path, files), writer(WAVE)).notes)
    assert "only a guess" in notes and "silence (“b.wav”)" in notes and "(“c.txt”)" in notes


HEADER = "file_name,text\n"
FAULTS = {
    "b.wav does not decode": {"b.wav": b"<html>Not found</html>"},
    "b.m4a does not decode": {"b.m4a": b"\0\0\0\x20ftypM4A " + bytes(64)},
    "b.flac does not decode": {"b.flac": encoded(SIGNAL, kind="FLAC")[:-2000]},
    "b.wav is empty": {"b.wav": b""},
    "b.wav is an empty clip": {"b.wav": encoded(np.zeros(0))},
    "b.wav holds a NaN": {"b.wav": encoded(np.full(9, np.nan), subtype="FLOAT")},
    "b.wav lasts 1.5 s, longer than the model's window of 1 s": {
        "b.wav": encoded(tone(8000, 1.5), 8000)
    },
    'line 4 lists "c.wav"': {"metadata.csv": HEADER + "a.wav,x\nb.wav,y\nc.wav,z"},
    'lists "train/1.wav"': {
        **clips("test/1.wav", "train/2.wav"),
        "metadata.csv": HEADER + "a.wav,x\nb.wav,y\ntrain/1.wav,z\ntrain/2.wav,w",
    },
    'no row of "metadata.csv" lists "b.wav"': {"metadata.csv": HEADER + "a.wav,x"},
    "a.wav has one text in metadata.csv, line 2 and another": {
        "metadata.csv": HEADER + "a.wav,x\nb.wav,y\na.wav,z"
    },
    'beside "b.wav"': {"a.txt": "x"},
    "no column of file names": {"metadata.csv": "id,text\n7,x\n8,y"},
    "ASTFeatureExtractor requires PyTorch": {
        SETTINGS: {"feature_extractor_type": "ASTFeatureExtractor", "num_mel_bins": 128}
    },
    "no .*Mine.*own code is never run": {
        SETTINGS: {"feature_extractor_type": "MineFeatureExtractor"}
    },
    "feature extractor of .* fails": {SETTINGS: WHISPER | {"hop_length": 0}},
    "which do not fit": {SETTINGS: WAV2VEC2},
}


@pytest.mark.parametrize(("cause", "files"), FAULTS.items(), ids=list(FAULTS))
def test_a_fault_names_its_cause(tmp_path, read, cause, files):
    with pytest.raises(DataError, match=cause):
        read(write(tmp_path, {**TWO, SETTINGS: WHISPER, **files}), writer(MEL))


def test_a_model_that_clips_cannot_feed_is_told_what_is_missing(tmp_path):
    write(tmp_path, {"a.wav": EXACT, "b.wav": encoded(tone(), 8000)})
    for model, cause in [
        (signature(MEL), f"nothing says which: put the model's {SETTINGS}"),
        (signature(WAVE), "several sampling rates"),
        (signature(*tokens("input_ids")), 'the data is audio, but the model takes "input_ids"'),
    ]:
        with pytest.raises(DataError, match=cause):
            admit(tmp_path, model)
    with pytest.raises(DataError, match="a single clip"):
        admit(tmp_path / "a.wav", signature(WAVE))
