"""The form files its uploads only with a job, and changes no stored record."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import FITS, button, choose, press_for_new_job, region
from tests.dashboard.test_new_job import write_graph
from tests.service.samples import WIDTH, write_data, write_model
from tests.service.site import Site
from tests.service.test_uploads import read_in_this_process


@pytest.fixture
def site(tmp_path, monkeypatch):
    read_in_this_process(monkeypatch, tmp_path)
    with Site(tmp_path, max_queued_jobs=3) as site:
        yield site.serve()


def models(site):
    return sorted((each["name"], each["version"]) for each in site.get("/v1/models")["items"])


def test_names_and_versions_through_a_rerun_a_check_and_a_refusal(page, console, site, tmp_path):
    for status in (422, 429):
        console.expect_failed_request(status)
    first, name = site.submit(), page.get_by_label("Model's name")
    (tmp_path / "new").mkdir()
    export = tmp_path / "new/model.onnx"

    page.goto(f"{site.url}/#/new?from={first}")
    name.fill("ranker")
    second = press_for_new_job(page, "Start job")
    assert models(site) == [("model.onnx", 1), ("ranker", 1)]
    assert [site.job(each)["model_name"] for each in (first, second)] == ["model.onnx", "ranker"]

    page.goto(f"{site.url}/#/new?from={second}")
    choose(page, "Model", write_model(export, seed=1))
    expect(name).to_have_attribute("placeholder", "ranker")
    page.get_by_text("Check a tuned model instead").click()
    wider = f"g (float[n, {WIDTH}] x) => (float[n, {2 * WIDTH}] y) {{ y = Concat<axis=1>(x, x) }}"
    choose(page, "Tuned model", write_graph(tmp_path / "wider.onnx", wider))
    expect(page.locator(".fit .bad")).to_contain_text("[batch, 128] in the original but [n, 256]")
    choose(page, "Tuned model", write_model(export, seed=2))
    expect(page.locator(".fit .good")).to_contain_text("This job is a check of model.onnx")
    check = site.job(press_for_new_job(page, "Start job"))
    assert (check["model_name"], check["model_version"]) == ("ranker", 2)
    page.get_by_role("link", name="model.onnx for ranker").click()
    expect(page).to_have_url(f"{site.url}/#/models/{check['tuned_model_id']}")
    filed = [("model.onnx", 1), ("model.onnx for ranker", 1), ("ranker", 1), ("ranker", 2)]
    assert models(site) == [*filed, ("wider.onnx", 0)]

    page.goto(f"{site.url}/#/new?from={first}")
    name.fill("refused")
    expect(page.get_by_text(FITS)).to_be_visible()
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("the queue is at its limit")
    assert models(site) == [*filed, ("wider.onnx", 0)]


def test_a_reload_keeps_the_form(page, site, tmp_path):
    page.goto(f"{site.url}/#/new")
    choose(page, "Model", write_model(tmp_path / "dense.onnx"))
    choose(page, "Data", write_data(tmp_path / "samples.npz"))
    page.get_by_label("Model's name").fill("ranker")
    page.get_by_role("radio", name="Size").check()
    page.get_by_role("checkbox", name="int4").uncheck()
    page.get_by_text("More options").click()
    page.get_by_label("Job's tags").fill("a, b")
    page.get_by_label("Accept").select_option("Any likely verdict")
    button(page, "Add a rule").click()
    page.get_by_label("Op type").fill("MatMul")
    page.get_by_label("Allowed precisions").fill("fp32, int8")
    page.reload()

    expect(region(page, "Data")).to_contain_text("160 samples")
    with page.expect_request("**/v1/jobs") as sent:
        job = site.job(press_for_new_job(page, "Start job"))
    assert (job["model_name"], job["dataset_name"]) == ("ranker", "samples.npz")
    given = {name: value for name, value in sent.value.post_data_json.items() if value}
    assert given == {
        "model_id": job["model_id"],
        "dataset_id": job["dataset_id"],
        "model_name": "ranker",
        "objective": "size",
        "target": "cpu",
        "precisions": ["fp16", "int8"],
        "accept": "likely",
        "layout": "hub",
        "tags": ["a", "b"],
        "rules": [{"op_type": "MatMul", "precisions": ["fp32", "int8"]}],
    }
