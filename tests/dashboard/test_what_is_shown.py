"""The model that is downloaded is the one that the page showed."""

import numpy as np
import pytest
from playwright.sync_api import expect

from narrowcast.spec import Spec
from tests.dashboard.browsing import choose, download, press_for_new_job, region, rows
from tests.engine import checks, models
from tests.engine.nets import build_case
from tests.service.samples import write_data, write_model

pytestmark = pytest.mark.slow


def finish(client, model, data, **options):
    ids = client.upload_model(model).id, client.upload_dataset(data).id
    return client.wait(client.submit(*ids, Spec(threads=1, **options)).id, timeout=120)


def download_model(page, path):
    return download(page, page.get_by_role("link", name="Download model", exact=True), path)


def test_a_pin_holds_as_onnx_runtime_runs_the_download(page, client, tmp_path):
    model, data = build_case(models.residual_convnet, tmp_path)
    options = {"objective": "coverage", "precisions": "int8", "metric": "relative_l2"}
    job = finish(client, model, data, tolerance=0.3, **options)
    page.goto(f"/#/jobs/{job.id}")
    assert checks.integer_kernels(download_model(page, tmp_path / "first.onnx"))["Conv"] == 3
    page.get_by_label("Pin Conv3").select_option("fp32")
    press_for_new_job(page, "Rerun")
    nodes = checks.optimized(download_model(page, tmp_path / "pinned.onnx"))
    assert [node.op_type for node in nodes if "Conv" in node.op_type].count("QLinearConv") == 2
    assert not [node for node in nodes if "Conv3" in node.name and "QLinear" in node.op_type]


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "cosine", "metrics": [{"name": "relative_l2", "tolerance": 0.02}]},
        {"metric": "accuracy", "tolerance": 0.03},
    ],
    ids=["two metrics", "accuracy"],
)
def test_a_picked_point_gives_a_file_of_its_size(options, page, client, tmp_path):
    model = write_model(tmp_path / "model.onnx", seed=31, width=256)
    x = np.random.default_rng(3).standard_normal((400, 256), np.float32)
    np.savez(
        data := tmp_path / "labelled.npz",
        x=x,
        label=checks.session(model).run(None, {"x": x})[0].argmax(1),
    )
    job = finish(client, model, data, objective="size", batch_size=50, **options)
    points = client.report(job.id).frontier
    others = [index for index, point in enumerate(points) if not point.chosen]
    assert points[others[0]].size_ratio > 1.5 * points[others[-1]].size_ratio
    for index in others[0], others[-1]:
        page.goto(f"/#/jobs/{job.id}")
        row = rows(page, "Frontier points").nth(index)
        expect(row).to_contain_text(f"{points[index].size_ratio:.0%}")
        row.get_by_role("radio").check()
        picked = press_for_new_job(page, "Rerun")
        ratio = download_model(page, tmp_path / "picked.onnx").stat().st_size / model.stat().st_size
        assert ratio == pytest.approx(points[index].size_ratio, abs=0.004)
        assert client.report(picked).plan == points[index].plan
        result, verdict = client.job(picked).result, region(page, "Verdict")
        expect(verdict).to_contain_text(result.verdict)
        assert verdict.locator(".good").count() == result.passed
        assert result.tolerance == job.result.tolerance
    # The smallest point loses more than the user allowed.
    assert (result.passed, result.missed_limits[0]) == (False, "tolerance")
    expect(verdict).to_contain_text("limit missed")


def test_the_form_asks_for_the_least_loss_within_a_size(page, console, client, tmp_path):
    console.expect_failed_request(422)
    model = client.upload_model(write_model(tmp_path / "model.onnx", seed=32))
    data = client.upload_dataset(write_data(tmp_path / "data.npz", samples=164))
    page.goto(f"/#/new?model_id={model.id}&dataset_id={data.id}")
    page.get_by_role("radio", name="Accuracy").check()
    expect(page.get_by_label("Tolerance", exact=True)).to_have_value("")
    expect(page.locator(".fit")).to_contain_text("give “Largest size” or “Least speed-up”")
    page.get_by_label("Largest size").fill("2 kB")
    job = client.wait(press_for_new_job(page, "Start job"), timeout=120)
    assert (job.spec.tolerance, job.spec.max_size) == (None, 2000)
    assert job.result.missed_limits == ["max_size"]
    expect(region(page, "Verdict")).to_contain_text("limit missed")
    expect(region(page, "Verdict")).to_contain_text("the allowed recipes reach only about")


def test_the_form_starts_from_a_job_and_checks_a_model(page, client, tmp_path):
    model = write_model(tmp_path / "model.onnx", seed=33)
    data = write_data(tmp_path / "data.npz", samples=165)
    first = finish(client, model, data, objective="size", tolerance=0.05)
    page.goto(f"/#/new?model_id={first.model_id}&dataset_id={first.dataset_id}")
    page.get_by_label("Tolerance", exact=True).fill("0.0005")
    page.get_by_text("More options").click()
    entry = page.get_by_role("option", name=first.id[-6:]).text_content()
    assert entry.startswith(f"model.onnx v{first.model_version} · size on cpu")
    page.get_by_label("Start from").select_option(label=entry)
    expect(page.get_by_role("radio", name="Size")).to_be_checked()
    second = press_for_new_job(page, "Start job")
    asked = client.job(second).spec
    assert (asked.objective, asked.threads, asked.tolerance) == ("size", 1, 0.0005)
    before = client.report(first.id).plan.recipes["first"]
    expect(rows(page, "Changes to the given plan").first).to_contain_text(before)

    [coarse] = client.download(first.id, tmp_path / "coarse.onnx")
    page.goto(f"/#/new?from={second}")
    page.get_by_text("Check a tuned model instead").click()
    choose(page, "Tuned model", coarse)
    expect(region(page, "Tuned model")).to_contain_text("coarse.onnx")
    press_for_new_job(page, "Start job")
    expect(region(page, "Verdict")).to_contain_text("rejected")
    expect(region(page, "Verdict")).to_contain_text("Loss in relative_l2")
    expect(page.locator(".heading")).to_contain_text("check of coarse.onnx")
    expect(page.get_by_role("link", name="Download model")).to_have_count(0)
