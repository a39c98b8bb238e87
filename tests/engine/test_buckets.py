import zipfile
from functools import partial

import numpy as np
import onnx
import pytest

import narrowcast
from tests.engine import checks, models
from tests.engine.nets import Net

SHORT, LONG, TOLERANCE = 4, 64, 0.05
tune = partial(narrowcast.tune, metric="relative_l2", tolerance=TOLERANCE, objective="size")


def write_lstm(path, length="tokens"):
    net = Net(np.random.default_rng(7))
    models.lstm_language_model(net, length)
    onnx.save(net.model(), path)
    return path


def sequences(length, count, seed=0):
    rng = np.random.default_rng([seed, length])
    return [{"input_ids": rng.integers(0, 200, (1, length))} for _ in range(count)]


def test_one_model_holds_in_each_bucket(tmp_path):
    model, tuned = write_lstm(tmp_path / "model.onnx"), tmp_path / "tuned.onnx"
    tune(model, sequences(SHORT, 200)).save(tuned)
    assert checks.distance(model, tuned, sequences(LONG, 40, seed=1)) > TOLERANCE

    result = tune(model, sequences(SHORT, 200) + sequences(LONG, 40))
    result.save(tuned)
    assert [(b.name, b.samples) for b in result.report.buckets] == [
        ("up to 4", 200),
        ("up to 64", 40),
    ]
    assert result.report.size.ratio < 0.5
    for length in (SHORT, LONG):
        assert checks.distance(model, tuned, sequences(length, 40, seed=1)) <= TOLERANCE


def test_an_exact_plan_that_is_over_in_one_bucket_misses_its_tolerance(tmp_path):
    model, data = write_lstm(tmp_path / "model.onnx"), sequences(SHORT, 200) + sequences(24, 8)
    plan = {"target": "cpu", "recipes": {"LSTM2": "fp16-weights"}}
    options = {"precisions": "fp16", "buckets": {"short": SHORT, "long": LONG}}
    report = tune(model, data, exact_plan=plan, tolerance=0.0011, **options).report
    overall, worst = report.metrics[0], report.buckets[1].metrics[0]
    assert overall.loss < 0.0011 < worst.loss
    assert not report.passed and report.limits[0].measured == worst.loss


def test_a_zip_of_graphs_gets_one_decision_per_weight(tmp_path):
    lengths = {"short.onnx": SHORT, "long.onnx": LONG}
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name, length in lengths.items():
            archive.write(write_lstm(tmp_path / name, length), name)
    result = tune(tmp_path / "set.zip", sequences(SHORT, 200) + sequences(LONG, 40))
    result.save(tmp_path / "tuned.zip")
    with zipfile.ZipFile(tmp_path / "tuned.zip") as archive:
        assert sorted(archive.namelist()) == sorted(lengths)
        archive.extractall(tmp_path / "out")
    plans, weights = {name: {} for name in lengths}, []
    for qualified, recipe in result.report.plan.recipes.items():
        member, _, node = qualified.partition(":")
        plans[member][node] = recipe
    for name, length in lengths.items():
        source, tuned = tmp_path / name, tmp_path / "out" / name
        checks.assert_valid_with_same_interface(source, tuned)
        assert checks.distance(source, tuned, sequences(length, 40, seed=1)) <= TOLERANCE
        stored = onnx.load(tuned).graph.initializer
        weights.append({t.raw_data for t in stored if len(t.raw_data) > 4000})
    assert plans["short.onnx"] == plans["long.onnx"] != {}
    assert weights[0] == weights[1]
    sets = tmp_path / "set.zip", tmp_path / "tuned.zip"
    report = narrowcast.check(*sets, sequences(SHORT, 4), metric="cosine")
    assert report.verdict == "unverified" and 'goes to "long.onnx"' in report.summary
    assert result.report.passed


def test_named_buckets_and_pooling(tmp_path):
    model = write_lstm(tmp_path / "model.onnx")
    data = sequences(4, 30) + sequences(10, 3) + sequences(40, 12)
    report = tune(model, data, buckets={"words": 4, "phrases": 16, "pages": 64}).report
    assert [(b.name, b.pooled) for b in report.buckets] == [("words", []), ("pages", ["phrases"])]
    with pytest.raises(narrowcast.SpecError, match="has length 40"):
        tune(model, data, buckets={"words": 16})
