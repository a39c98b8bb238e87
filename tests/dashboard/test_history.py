"""A model's page, the search for jobs, and where Compare starts."""

import re

import pytest
from playwright.sync_api import expect

from narrowcast.spec import Spec
from tests.dashboard.browsing import PHONE, button, overflow, region, rows, wait_for_chart
from tests.service.samples import QUICK_JOB, write_model

NAME = "<b>sentiment</b>"


@pytest.fixture(scope="module")
def nights(client, job, tmp_path_factory):
    """Two versions of one model with a job each. The second is deployed in another way."""
    file = tmp_path_factory.mktemp("nights") / "model.onnx"
    models = [client.upload_model(write_model(file, seed=seed), name=NAME) for seed in (71, 72)]
    first = client.submit(models[0].id, job.dataset_id, Spec(**QUICK_JOB), tags="released")
    spec = Spec(**QUICK_JOB | {"batch_size": 4, "threads": 2})
    second = client.submit(models[1].id, job.dataset_id, spec, parent_id=job.id)
    return [client.wait(each.id, timeout=120) for each in (first, second)]


def test_a_models_page_plots_the_jobs_of_all_its_versions(page, client, nights):
    page.goto(f"/#/models/{nights[0].model_id}")
    expect(rows(page, "Versions")).to_have_text([re.compile("v2"), re.compile("v1")])
    expect(region(page, "History").locator(".scatterlayer .point")).to_have_count(6)
    plotted = page.locator("narrowcast-chart > div").evaluate_all(
        "(plots) => plots.map((plot) => plot.data.map((line) => line.y))"
    )
    results = [job.result for job in nights]
    assert plotted == [
        [[result.loss for result in results]],
        [[result.speedup] for result in results],  # two deployments are two lines
        [[result.size_ratio for result in results]],
    ]

    button(page, "Edit name and tags").click()
    page.get_by_label("Tags").fill("live, eu")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="live").first).to_be_visible()
    assert [model.id for model in client.uploads("models", tag="eu")] == [nights[0].model_id]

    page.locator(".scatterlayer .point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(f"{NAME} v1")
    page.mouse.down()
    page.mouse.up()
    expect(page).to_have_url(re.compile(f"#/jobs/{nights[0].id}$"))
    page.set_viewport_size(PHONE)
    page.go_back()
    wait_for_chart(page)
    assert overflow(page) == 0


def test_the_search_narrows_the_list_and_ticks_go_with_their_rows(page, nights):
    def search(label, text):
        page.get_by_role("search").get_by_label(label).fill(text)
        page.keyboard.press("Enter")

    first, second = (re.compile(job.id[-6:]) for job in nights)
    page.goto("/#/jobs")
    search("Model's name", NAME)
    expect(rows(page, "Jobs")).to_have_text([second, first])
    for job in nights:
        page.get_by_label(f"Compare job {job.id[-6:]}").check()
    expect(button(page, "Compare")).to_be_enabled()
    search("Tag", "released")
    expect(rows(page, "Jobs")).to_have_text([first])
    expect(button(page, "Compare")).to_be_disabled()

    search("Tag", "")
    search("Job id", nights[1].id[-6:])
    expect(rows(page, "Jobs")).to_have_text([second])
    expect(rows(page, "Jobs").get_by_role("checkbox")).not_to_be_checked()
    search("Before", "2020-01-01")
    page.reload()
    expect(page.get_by_text("No job matches.")).to_be_visible()


def test_compare_starts_from_the_parent_and_says_what_is_unlike(page, client, job, nights):
    page.goto(f"/#/compare?b={nights[1].id}")
    expect(page.get_by_label("Job A")).to_have_value(job.id)
    warning = page.get_by_text("These jobs differ")
    expect(warning).to_contain_text("their models, batch size and threads, so")

    report = client.report(nights[0].id).model_dump(mode="json")
    report["spec"]["target"] = "cuda"
    page.route(f"**/{nights[0].id}/report", lambda route: route.fulfill(json=report))
    page.get_by_label("Job A").select_option(nights[0].id)
    expect(warning).to_contain_text("their models, target, batch size and threads, so")


def test_the_report_says_what_it_is_of(page, nights, tmp_path):
    job = nights[1]
    with page.expect_download() as started:
        page.goto("/#/models")
        page.evaluate("(url) => { location = url }", f"/v1/jobs/{job.id}/report.html")
    stem = f"b-sentiment-b_v2_b-data_{job.created_at:%Y-%m-%d}_{job.id[-6:]}"
    assert started.value.suggested_filename == f"{stem}.report.html"
    started.value.save_as(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{NAME} v2")
    about = f"{job.dataset_name} · job {job.id} · {job.created_at:%Y-%m-%d %H:%M} UTC"
    expect(page.locator(".heading")).to_contain_text(about)
    assert page.title().startswith(f"{NAME} v2 · {about}")
