"""Each kind of metric and of data, through the real search on a small model."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from narrowcast.api import tune
from tests.data.helpers import WORDS, encoded, tokenizer_json, write
from tests.intake.models import WIDTH, classifier, samples
from tests.metrics.helpers import normal

node = helper.make_node


def network(nodes, source, output, **weights):
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info(*each) for each in source],
        [helper.make_tensor_value_info(output[0], TensorProto.FLOAT, output[1])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def shrunk(model, data, **options):
    report = tune(model, data, objective="size", tolerance=0.1, **options).report
    assert report.accepted, report.summary
    assert report.size.ratio < 0.75
    assert all(result.loss <= result.tolerance for result in report.metrics)
    return report


@pytest.mark.parametrize(
    ("names", "labelled"),
    [(("top2", "f1", "auc", "kl"), True), (("allclose", "mae", "spearman", "miou"), False)],
)
def test_several_metrics_hold_at_once(names, labelled):
    data = samples() if labelled else {"x": samples()["x"]}
    further = [{"name": name, "tolerance": 0.1} for name in names[1:]]
    report = shrunk(classifier(), data, metric=names[0], metrics=further)
    assert tuple(result.name for result in report.metrics) == names


def test_a_detector_is_held_to_its_own_boxes():
    anchors = np.float32([[40 * n, 40 * n, 30, 30, 0, 0, 0] for n in range(12)]).T
    model = network(
        [
            node("MatMul", ["x", "w"], ["flat"]),
            node("Reshape", ["flat", "shape"], ["logits"]),
            node("Sigmoid", ["logits"], ["squashed"]),
            node("Add", ["squashed", "anchors"], ["output0"]),
        ],
        [("x", TensorProto.FLOAT, ["batch", WIDTH])],
        ("output0", ["batch", 7, 12]),
        w=normal(0, WIDTH, 84) / 10,
        shape=np.array([-1, 7, 12]),
        anchors=anchors,
    )
    assert shrunk(model, {"x": samples()["x"]}, metric="map").metrics[0].fp32 == 1


def test_a_segmenter_from_a_folder_of_images(tmp_path):
    model = network(
        [node("Conv", ["image", "w"], ["hidden"]), node("Conv", ["hidden", "v"], ["logits"])],
        [("image", TensorProto.FLOAT, ["batch", 3, 8, 8])],
        ("logits", ["batch", 4, 4, 4]),
        w=normal(0, 64, 3, 3, 3),
        v=normal(1, 4, 64, 3, 3),
    )
    pixels = np.random.default_rng(0).integers(0, 256, (60, 9, 12, 3), np.uint8)
    folder = write(tmp_path, {f"{n}.png": Image.fromarray(each) for n, each in enumerate(pixels)})
    report = shrunk(model, folder, preprocessing={"mean": 0.5, "std": 0.25}, quote_samples=True)
    assert report.metrics[0].name == "miou"
    assert report.changed_samples[0].name.endswith(".png")


def test_a_language_model_from_lines_of_text(tmp_path):
    model = network(
        [
            node("Gather", ["table", "input_ids"], ["words"]),
            node("Gather", ["places", "position_ids"], ["positions"]),
            node("Add", ["words", "positions"], ["new"]),
            node("Concat", ["past_key_values.0.key", "new"], ["embedded"], axis=1),
            node("MatMul", ["embedded", "w"], ["hidden"]),
            node("MatMul", ["hidden", "v"], ["logits"]),
        ],
        [
            *(
                (name, TensorProto.INT64, ["batch", "length"])
                for name in ("input_ids", "attention_mask", "position_ids")
            ),
            ("past_key_values.0.key", TensorProto.FLOAT, ["batch", "past", WIDTH]),
        ],
        ("logits", ["batch", "length", len(WORDS)]),
        places=normal(3, 32, WIDTH),
        table=normal(0, len(WORDS), WIDTH),
        w=normal(1, WIDTH, WIDTH) / 10,
        v=normal(2, WIDTH, len(WORDS)) / 10,
    )
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(WORDS[4:], length)) for length in (3, 5, 20, 25) * 80]
    write(tmp_path, {"lines.txt": "\n".join(lines), "tokenizer.json": tokenizer_json()})
    report = shrunk(model, tmp_path / "lines.txt", metric="perplexity", batch_size=4)
    assert [bucket.name for bucket in report.buckets] == ["up to 8", "up to 32"]


@pytest.mark.parametrize(("transcribed", "batch_size"), [(True, 4), (False, 1)])
def test_a_ctc_recogniser_from_a_folder_of_clips(tmp_path, transcribed, batch_size):
    letters, sounds = ["<pad>", "<s>", "|", "A", "B", "L"], normal(0, 6, WIDTH) / 10
    hidden = np.linalg.qr(normal(1, WIDTH, WIDTH))[0]
    model = network(
        [
            node("Reshape", ["input_values", "shape"], ["frames"]),
            node("MatMul", ["frames", "w"], ["hidden"]),
            node("MatMul", ["hidden", "v"], ["scores"]),
        ],
        [("input_values", TensorProto.FLOAT, ["batch", "samples"])],
        ("scores", ["batch", "frames", len(letters)]),
        shape=np.array([0, -1, WIDTH]),
        w=hidden,
        v=(sounds @ hidden).T,
    )
    settings = {"sampling_rate": 16000, "do_normalize": True, "padding_value": 1}
    files = {
        "model.onnx": model.SerializeToString(),
        "config.json": {"vocab_size": len(letters), "pad_token_id": 0},
        "vocab.json": {letter: index for index, letter in enumerate(letters)},
        "preprocessor_config.json": settings,
    }
    spoken = {"Ball.": [1, 4, 4, 3, 5, 0, 5], "A lab": [3, 2, 2, 0, 5, 3, 3, 3, 4, 2, 0, 0]}
    for number, (text, frames) in enumerate([*spoken.items()] * 8):
        write(tmp_path / "clips", {f"{number}.flac": encoded(sounds[frames].ravel(), kind="FLAC")})
        write(tmp_path / "clips", {f"{number}.txt": text} if transcribed else {})
    report = shrunk(write(tmp_path / "model", files), tmp_path / "clips", batch_size=batch_size)
    (result,) = report.metrics
    assert (result.name, result.fp32, result.tuned) == ("wer", 0, 0)
