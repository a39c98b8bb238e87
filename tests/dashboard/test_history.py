"""A model's page, the search for jobs, and where Compare starts."""

import re
import threading
from dataclasses import replace
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from narrowcast.client import Client
from narrowcast.service.jobs import lifecycle
from narrowcast.service.retention import delete_expired
from narrowcast.service.storage.tables import JobRow
from narrowcast.spec import Spec
from tests.dashboard.browsing import PHONE, button, overflow, region, rows, wait_for_chart
from tests.service.samples import QUICK_JOB, write_data, write_model

NAME = "<b>sentiment</b>"


@pytest.fixture(scope="module")
def local(site):
    with Client(site.url) as client:
        yield client


@pytest.fixture(scope="module")
def nights(site, local, job, report):
    """Two versions of one model with a job each, which end with copies of a real job's report.

    The second has weak evidence, another deployment, and a job of another model as its parent.
    """
    dataset_id = site.store(write_data(site.folder / "<b>data.npz"))

    def night(seed, name, options, **links):
        model_id = site.store(write_model(site.folder / "model.onnx", seed=seed))
        sha256 = site.http.patch(f"/v1/models/{model_id}", json={"name": name}).json()["sha256"]
        spec = Spec(**QUICK_JOB | options)
        job_id = local.submit(model_id, dataset_id, spec, **links).id
        loss = [report.metrics[0].model_copy(update={"loss": seed / 1000})]
        own = report.model_copy(update={"spec": spec, "model_sha256": sha256, "metrics": loss})
        figures = {"sha256": sha256, "speedup": 1 + seed / 10, "size_ratio": seed / 10}
        weak = {"passed": False, "verdict": "likely"} if seed == 3 else {}
        result = job.result.model_copy(update=figures | weak)
        with site.database.write() as session:
            lifecycle.succeed(session, session.get(JobRow, job_id), own, result)
        return local.job(job_id)

    parent = night(1, "other", {})
    first = night(2, NAME, {}, tags="released")
    return [first, night(3, NAME, {"batch_size": 4, "threads": 2}, parent_id=parent.id)]


def test_a_models_page_plots_the_jobs_of_all_its_versions(page, site, local, nights):
    page.goto(f"{site.url}/#/models/{nights[0].model_id}")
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
    points = page.locator("narrowcast-chart").first.locator(".scatterlayer .point")
    expect(points.first).to_have_css("fill", "rgb(19, 113, 61)")
    expect(points.last).to_have_css("stroke", "rgb(133, 87, 0)")

    button(page, "Edit name and tags").click()
    local.tag("models", nights[0].model_id, add="meanwhile")
    page.get_by_label("Tags").fill("live, eu")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="live").first).to_be_visible()
    [tagged] = local.uploads("models", tag="eu")
    assert (tagged.id, tagged.tags) == (nights[0].model_id, ["eu", "live", "meanwhile"])
    button(page, "Edit name and tags").click()
    page.get_by_label("Tags").fill("live meanwhile")
    page.keyboard.press("Enter")
    expect(button(page, "Edit name and tags")).to_be_visible()
    assert site.get(f"/v1/models/{tagged.id}")["tags"] == ["live", "meanwhile"]

    page.locator(".scatterlayer .point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(f"{NAME} v1")
    page.mouse.down()
    page.mouse.up()
    expect(page).to_have_url(re.compile(f"#/jobs/{nights[0].id}$"))
    page.set_viewport_size(PHONE)
    page.go_back()
    wait_for_chart(page)
    assert overflow(page) == 0


def test_the_search_narrows_the_list_and_ticks_outlast_it(page, site, nights):
    def search(label, text):
        page.get_by_role("search").get_by_label(label).fill(text)
        page.keyboard.press("Enter")

    first, second = (re.compile(job.id[-6:]) for job in nights)
    page.goto(f"{site.url}/#/jobs")
    search("Model's name", ">SENTI")
    expect(rows(page, "Jobs")).to_have_text([second, first])
    page.get_by_label(f"Compare job {nights[1].id[-6:]}").check()
    page.route(
        "**/v1/jobs?*",
        lambda route: route.continue_(url=re.sub(r"limit=\d+", "limit=1", route.request.url)),
    )
    button(page, "Older").click()
    expect(rows(page, "Jobs")).to_have_text([first])
    page.unroute("**/v1/jobs?*")
    search("Tag", "released")
    expect(rows(page, "Jobs")).to_have_text([first])
    page.get_by_label(f"Compare job {nights[0].id[-6:]}").check()
    expect(button(page, "Compare")).to_be_enabled()

    search("Tag", "")
    search("Job id", nights[1].id[-6:])
    expect(rows(page, "Jobs")).to_have_text([second])
    expect(rows(page, "Jobs").get_by_role("checkbox")).to_be_checked()
    expect(rows(page, "Jobs").locator(".badge")).to_have_text(["weak evidence", "likely"])
    expect(page.locator("main .good")).to_have_count(0)
    button(page, "Clear").click()
    expect(rows(page, "Jobs").get_by_role("checkbox")).not_to_be_checked()
    expect(button(page, "Compare")).to_be_disabled()
    search("Before", "2020-01-01")
    page.reload()
    expect(page.get_by_text("No job matches.")).to_be_visible()


def test_compare_starts_from_the_parent_and_says_what_is_unlike(page, site, local, nights):
    page.goto(f"{site.url}/#/compare?b={nights[1].id}")
    expect(page.get_by_label("Job A")).to_have_value(nights[1].parent_id)
    warning = page.get_by_text("These jobs differ")
    expect(warning).to_contain_text("their models, batch size and threads, so")

    report = local.report(nights[0].id).model_dump(mode="json")
    report["spec"]["target"] = "cuda"
    page.route(f"**/{nights[0].id}/report*", lambda route: route.fulfill(json=report))
    page.get_by_label("Job A").select_option(nights[0].id)
    expect(warning).to_contain_text("their models, target, batch size and threads, so")
    expect(page.get_by_label("Job A").locator(":checked")).to_have_text(
        re.compile(rf"{NAME} v1 · size on cpu, tolerance 0.01 · released · \d+ \w+ \d{{4}}")
    )

    # A job that found no gain has no metrics in its report.
    miss = "The size of 131 kB is 4 times max_size 30 kB."
    limit = {"name": "max_size", "limit": 3e4, "met": False, "bound_by": "recipes", "message": miss}
    report |= {"accepted": False, "passed": False, "verdict": None, "metrics": [], "summary": miss}
    report |= {
        "limits": [limit],
        "notes": ["It read /srv/run/worker-cpu-0/scratch/1f/model/m.onnx."],
        "warnings": ["--ignore-output NAME waives it."],
    }
    report["spec"] |= {"metric": None, "rules": [{"name": "second", "precisions": ["fp32"]}]}
    page.reload()
    expect(rows(page, "Results").nth(1)).to_contain_text("limit missed no gain")
    expect(warning).to_contain_text("batch size and threads, so")
    page.goto(f"{site.url}/#/jobs/{nights[0].id}")
    verdict = region(page, "Verdict")
    expect(verdict).to_contain_text(
        "limit missed no gain The size of 131 kB is 4 times “Largest size”"
    )
    expect(verdict).to_contain_text("Pins held the search back: second to fp32.")
    expect(verdict).to_contain_text("“Outputs to ignore” waives it.It read m.onnx.")
    report["spec"]["exact_plan"] = report["plan"]
    page.reload()
    expect(verdict).to_contain_text("The picked plan was kept")


def test_pages_say_when_a_worker_will_delete_a_record(page, site, nights):
    sweeper = replace(
        site.backend, settings=site.settings.model_copy(update={"retention_days": 30})
    )
    delete_expired(sweeper, threading.Event())
    job = nights[1]
    day = (job.finished_at + timedelta(days=30)).astimezone()
    for address in (f"jobs?id={job.id}", f"models/{job.model_id}", f"jobs/{job.id}"):
        page.goto(f"{site.url}/#/{address}")
        expect(page.locator("main")).to_contain_text(f"Will be deleted on {day.day} {day:%b}")
    button(page, "Edit tags").click()
    page.get_by_label("Tags").fill("keep")
    page.keyboard.press("Enter")
    expect(button(page, "Edit tags")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("Will be deleted")


def test_the_report_says_what_it_is_of(page, site, nights, tmp_path):
    job = nights[1]
    with page.expect_download() as started:
        page.goto(f"{site.url}/#/models")
        page.evaluate("(url) => { location = url }", f"/v1/jobs/{job.id}/report.html")
    stem = f"b-sentiment-b_v2_b-data_{job.created_at:%Y-%m-%d}_{job.id[-6:]}"
    assert started.value.suggested_filename == f"{stem}.report.html"
    started.value.save_as(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{NAME} v2")
    about = f"{job.dataset_name} · job {job.id} · {job.created_at:%Y-%m-%d %H:%M} UTC"
    expect(page.locator(".heading")).to_contain_text(about)
    assert page.title().startswith(f"{NAME} v2 · {about}")
