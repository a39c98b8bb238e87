"""Weak evidence does not pass a gate, and data that is plainly wrong is refused."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

import narrowcast
from tests.engine import checks
from tests.engine.nets import F32, WIDTH, Net
from tests.metrics.helpers import normal

pytestmark = pytest.mark.slow

SMALLER = "tune model.onnx --objective size"


def save(build):
    build(net := Net(np.random.default_rng(0)))
    onnx.save(net.model(), "model.onnx")


def classifier(n):
    n.output(n.dense(n.op("Tanh", n.dense(n.rows())), n_out=4, out="logits"), ["batch", 4])


@pytest.fixture
def job(command):
    """Run a job that must end with a code, and return its report."""
    save(classifier)

    def run(flags, code, **arrays):
        if arrays:
            np.savez("data.npz", **arrays)
        command(f"{SMALLER} {'--data data.npz' * bool(arrays)} {flags} --report r.json", code)
        with open("r.json") as file:  # noqa: PTH123
            report = json.load(file)
        assert report["passed"] == (code == 0)
        return narrowcast.Report.model_validate(report)

    return run


def test_without_data_nothing_passes(job):
    assert "no data was given" in job("", 4).summary
    job("--accept likely", 4)
    assert job("--accept unverified", 0).verdict == "unverified"


def test_two_held_out_samples_bound_nothing(job):
    flags, x = "--metric cosine --precisions fp16", normal(0, 6, WIDTH)
    report = job(flags, 4, x=x)
    (result,) = report.metrics
    assert (result.samples, result.verdict, result.loss_upper) == (2, "likely", None)
    job(f"{flags} --accept likely", 0, x=x)
    enough = int(re.search(r"about (\d+) samples would do", report.summary)[1])
    assert job(flags, 0, x=normal(0, enough, WIDTH)).verdict == "likely"


def test_a_wide_bound_does_not_pass_and_the_summary_says_what_would(job, command):
    report = job("--precisions fp16", 4, x=normal(0, 90, WIDTH))
    assert (report.verdict, report.metrics[0].loss) == ("likely", 0)
    assert report.metrics[0].loss_upper > 0.09
    command("check model.onnx model.tuned.onnx --data data.npz", 4)
    enough = int(re.search(r"about (\d+) samples would do", report.summary)[1])
    assert 280 <= enough <= 330
    assert "would confirm it" in job("--precisions fp16", 0, x=normal(0, enough, WIDTH)).summary


def test_the_verdict_gets_what_the_search_can_spare_and_confirms_the_plan(job):
    report = job("--metric cosine", 0, x=normal(0, 800, WIDTH))
    assert (report.holdout.steering_samples, report.holdout.held_out_samples) == (300, 500)
    assert report.verdict == "confirmed"


def test_equal_samples_count_once(job):
    report = job("--metric cosine", 0, x=np.tile(normal(0, 21, WIDTH), (100, 1)))
    assert (report.holdout.steering_samples, report.holdout.held_out_samples) == (14, 7)
    assert report.verdict == "likely"


def test_one_sample_repeated_is_refused(command):
    save(classifier)
    np.savez("data.npz", x=np.ones((50, WIDTH), np.float32))
    assert "only repeat row 0" in command(f"{SMALLER} --data data.npz", 2)


def test_a_small_bucket_says_what_would_settle_it(command):
    save(lambda n: n.output(n.dense(n.input("x", F32, ["n", WIDTH]), out="hidden"), ["n", WIDTH]))
    feeds = [{"x": normal(seed, 4 if seed < 120 else 40, WIDTH)} for seed in range(150)]
    report = narrowcast.tune("model.onnx", feeds, objective="size").report
    assert (report.passed, report.verdict) == (True, "likely")
    assert re.search(r'About \d+ samples in bucket "up to 64" would confirm it', report.summary)


@pytest.mark.parametrize("metric", ["accuracy", "f1", "auc"])
def test_labels_that_are_no_better_than_chance_are_refused(command, metric):
    def lopsided(n):
        n.output(n.op("Add", n.dense(n.rows(), n_out=2), n.const([1.5, 0]), out="y"), ["batch", 2])

    save(lopsided)
    x = normal(0, 400, WIDTH)
    labels = checks.session("model.onnx").run(None, {"x": x})[0].argmax(1)
    np.savez("data.npz", x=x, label=np.roll(labels, 1))
    assert "no better than chance" in command(f"{SMALLER} --data data.npz --metric {metric}", 2)


def test_a_weak_model_is_not_refused(job):
    x = normal(0, 3000, WIDTH)
    right = checks.session("model.onnx").run(None, {"x": x})[0].argmax(1)
    labels = np.where(np.arange(3000) % 6, np.roll(right, 1), right)
    report = job("--precisions fp16", 0, x=x, label=labels)
    assert "with the labels shuffled" in report.warnings[0]


def test_a_model_of_a_rare_event_is_not_taken_for_chance(job):
    def clicks(n):
        logit = n.op("Sub", n.dense(n.hidden(n.rows()), n_out=1), n.const(4))
        n.output(n.op("Sigmoid", logit, out="probability"), ["batch", 1])

    save(clicks)
    x = normal(0, 1200, WIDTH)
    chances = checks.session("model.onnx").run(None, {"x": x})[0][:, 0]
    labels = (np.random.default_rng(0).random(1200) < chances).astype(int)
    report = job("--precisions fp16", 0, x=x, label=labels)
    assert {"accuracy", "relative_l2"} <= {each.name for each in report.metrics}


def test_an_inconclusive_check_passes_only_where_that_is_accepted(command):
    def shifted(by):
        return lambda n: n.output(n.op("Add", n.rows(), n.const(by * np.eye(WIDTH)[0]), out="y"))

    save(shifted(0.01))
    Path("model.onnx").rename("near.onnx")
    save(shifted(0.0))
    x = normal(0, 60, WIDTH)
    x[0, :2] = 8.995, 9
    np.savez("data.npz", x=x)
    check = "check model.onnx near.onnx --data data.npz --metric agreement --home home"
    assert "inconclusive" in command(f"{check} --accept unverified", 0)
    command(f"{check} --accept likely", 3)


def test_a_score_that_is_undefined_is_refused(command):
    save(classifier)
    np.savez("data.npz", x=normal(0, 20, WIDTH), label=np.zeros(20, int))
    assert "only one class" in command(f"{SMALLER} --data data.npz --metric auc", 2)


def test_an_original_that_gives_nan_is_named_as_the_cause(command):
    save(lambda n: n.output(n.dense(n.op("Sqrt", n.rows()), out="y")))
    np.savez("data.npz", x=normal(0, 20, WIDTH))
    assert "original model gives only NaN" in command(f"{SMALLER} --data data.npz", 2)

    def convolution(n):
        n.output(n.conv(n.op("Sqrt", n.image()), out="y"), ["batch", WIDTH, 8, 8])

    save(convolution)
    x = np.abs(normal(0, 40, 16, 8, 8))
    x[::4] *= -1
    options = {"objective": "coverage", "precisions": "int8", "tolerance": 0.1}
    summary = narrowcast.tune("model.onnx", {"image": x}, **options).report.summary
    assert re.search(r"original gives only NaN for sample \d+", summary)


def test_guessed_pixel_scaling_is_unverified_unless_labels_bear_it_out(job, tmp_path):
    def colours(n):
        means = n.op("Flatten", n.op("GlobalAveragePool", image := n.image(3, 8)))
        rest = n.op("Mul", n.dense(n.op("Flatten", image), 192, 3), n.const(0.01))
        n.output(n.op("Add", means, rest, out="logits"), ["batch", 3])

    save(colours)
    for number in range(90):
        pixels = np.random.default_rng(number).integers(0, 100, (8, 8, 3), np.uint8)
        pixels[..., number % 3] += 150
        (folder := tmp_path / "pics" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    unlabelled = "--data pics --metric cosine --label-column none"
    assert "the pixels' scaling is only a guess" in job(unlabelled, 4).summary
    assert job(f"{unlabelled} --mean 0", 0).verdict == "confirmed"
    assert job("--data pics --tolerance 0.2", 0).verdict == "likely"
    assert job("--data pics --metric cosine", 0).verdict == "confirmed"


@pytest.mark.parametrize(("rate", "code"), [(16_000, 0), (44_100, 4)])
def test_a_recorders_rate_is_not_taken_for_the_models(job, rate, code, tmp_path):
    save(lambda n: n.output(n.dense(n.rows(), out="embedding")))
    (tmp_path / "clips").mkdir()
    for number in range(20):
        soundfile.write(f"clips/{number}.wav", normal(number, WIDTH) / 5, rate)
    assert ("only a guess" in job("--data clips --precisions fp16", code).summary) == bool(code)


def test_a_report_names_no_sample_unless_asked(command, tmp_path):
    def colours(n):
        n.output(n.dense(n.op("Flatten", n.image(3, 8)), 192, out="embedding"))

    save(colours)
    (folder := tmp_path / "pics").mkdir()
    for number in range(30):
        pixels = np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"Ada Lovelace {number}.png")
    (folder / "Ada Lovelace ”30”.heic").write_bytes(b"unread")
    job = f"{SMALLER} --data pics --mean 0 --precisions fp16 --report r.json --report r.html"
    for flag, least in (("", 0), ("--quote-samples", 11)):
        texts = [command(f"{job} {flag}"), *(p.read_text() for p in tmp_path.glob("r.*"))]
        counts = [text.count("Lovelace") for text in texts]
        assert min(counts[1:]) >= least and any(counts) == bool(flag)
        assert "Nothing was read from 1 of the data's files" in texts[0]
