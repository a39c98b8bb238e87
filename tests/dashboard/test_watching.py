"""Jobs that have not finished, the lists, and a server that wants a key."""

import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import Route, expect

from narrowcast.client import Client
from narrowcast.service.access.keys import create_key, revoke_key
from narrowcast.spec import Spec
from tests.dashboard.browsing import Outage, button, press_for_new_job, region, rows
from tests.service.samples import write_model
from tests.service.site import Site


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A server with keys and no worker, so that its jobs stay queued."""
    with Site(tmp_path_factory.mktemp("locked"), require_keys=True) as site:
        with site.database.write() as session:
            _, writer = create_key(session, "writer", "read-write")
            _, reader = create_key(session, "reader", "read-only")
        with Client(site.serve().url, api_key=writer) as client:

            def queue(name, count=1):
                model_id = site.store(write_model(site.folder / name, first_name=name))
                return [client.submit(model_id, None, Spec()) for _ in range(count)]

            yield SimpleNamespace(
                site=site, url=site.url, writer=writer, reader=reader, client=client, queue=queue
            )


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_a_running_job_is_followed_through_an_outage_to_its_report(page, console, job, report):
    console.expect_failed_request("ERR_FAILED")
    running = job.model_dump(mode="json") | {
        "status": "running",
        "stage": "probe",
        "progress": 0.5,
        "message": "probing the ops",
        "result": None,
        "started_at": (datetime.now(UTC) - timedelta(minutes=40)).isoformat(),
        "finished_at": None,
    }
    trials = []
    page.route(
        f"**/jobs/{job.id}",
        lambda route: route.fulfill(json=running) if running else route.fallback(),
    )
    page.route(f"**/jobs/{job.id}/trials", lambda route: route.fulfill(json=trials))
    outage = Outage(page)
    page.goto(f"/#/jobs/{job.id}")
    progress = region(page, "Progress")
    expect(progress).to_contain_text(re.compile(r"Probing the ops.*about 4\d min left"))
    expect(progress.locator("[aria-current=step]")).to_have_text("probe")
    expect(progress.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "50")

    button(page, "Cancel job").focus()
    trials.append(report.trials[0].model_dump(mode="json"))
    page.clock.run_for(1000)
    expect(rows(page, "Trials")).to_have_count(1)
    expect(button(page, "Cancel job")).to_be_focused()

    outage.is_on = True
    page.clock.run_for(1000)
    expect(page.get_by_text("The server does not answer")).to_be_visible()
    running.clear()  # from here on, the server's own answer
    outage.end()
    expect(region(page, "Verdict")).to_contain_text(report.summary)
    expect(page.get_by_text("The server does not answer")).to_have_count(0)


def test_workers_show_their_device(page, server_url):
    page.goto("/#/workers")
    expect(rows(page, "Workers")).to_have_count(1)
    [worker] = httpx.get(f"{server_url}/v1/workers").json()["items"]
    expect(rows(page, "Workers")).to_contain_text(worker["hardware"])


def test_what_does_not_exist_says_so(page, console):
    console.expect_failed_request(404)
    page.goto("/#/jobs/missing")
    expect(page.get_by_role("alert")).to_contain_text('there is no job "missing"')
    page.goto("/#/constructor")
    expect(page.get_by_role("alert")).to_have_text("There is no such page.")


def test_signing_in_and_out_with_a_read_only_key(page, console, locked):
    console.expect_failed_request(401)
    [job] = locked.queue("read.onnx")
    assert httpx.get(f"{locked.url}/v1/jobs/{job.id}/report.html").status_code == 401
    page.goto(f"{locked.url}/#/jobs/{job.id}")
    lapsed = page.get_by_text("Your sign-in has expired, or its key was revoked")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked: “narrowcast keys")
    expect(lapsed).to_have_count(0)
    sign_in(page, locked.reader)
    expect(region(page, "Progress")).to_contain_text("queued")
    expect(button(page, "Cancel job")).to_be_hidden()
    expect(page.get_by_role("link", name="New job")).to_be_hidden()

    page.context.clear_cookies()  # as when the sign-in expires
    expect(lapsed).to_be_visible()
    with locked.site.database.write() as session:
        key, secret = create_key(session, "leaver", "read-only")
    sign_in(page, secret)
    expect(region(page, "Progress")).to_be_visible()
    with locked.site.database.write() as session:
        revoke_key(session, key.id)
    page.reload()
    expect(lapsed).to_be_visible()
    sign_in(page, locked.reader)
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    expect(lapsed).to_have_count(0)
    assert page.context.cookies() == []


def test_a_reader_is_offered_no_write_action(page, locked):
    writes = re.compile("Delete|Edit|Use in a job|New job|Tune a model")
    uploads = [f"{key[:-3]}s/{value}" for key, value in locked.site.inputs.items()]
    page.request.post(f"{locked.url}/v1/session", data={"api_key": locked.reader})
    for address in ["models", "datasets", *uploads]:
        page.goto(f"{locked.url}/#/{address}")
        expect(page.get_by_role("table").get_by_role("link", name="Its jobs").first).to_be_visible()
        offered = page.locator("a, button").filter(has_text=writes)
        assert offered.count() > 0 and offered.filter(visible=True).count() == 0, address


def test_the_form_survives_back_and_a_sign_out_in_another_tab(page, locked):
    page.goto(f"{locked.url}/#/new")
    sign_in(page, locked.writer)
    page.get_by_label("Largest size").fill("3 M")
    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_text("No worker has started")).to_be_visible()
    # An answer that wrote to the history could land on the form's entry, just after Back.
    assert page.evaluate("history.state") is None
    page.go_back()
    expect(page.get_by_label("Largest size")).to_have_value("3 M")

    other = page.context.new_page()
    other.goto(f"{locked.url}/#/workers")
    button(other, "Sign out").click()
    sign_in(page, locked.writer)
    expect(page.get_by_label("Largest size")).to_have_value("3 M")
    expect(button(other, "Sign out")).to_be_visible()


def test_a_job_says_that_its_model_was_deleted(page, site, tmp_path):
    model_id = site.store(write_model(tmp_path / "gone.onnx", seed=41))
    job_id = site.submit(model_id=model_id)
    site.http.post(f"/v1/jobs/{job_id}/cancel")
    site.http.delete(f"/v1/models/{model_id}")
    page.goto(f"{site.url}/#/jobs/{job_id}")
    expect(page.get_by_text("The job's model gone.onnx was deleted")).to_be_visible()
    expect(button(page, "Retry")).to_have_count(0)
    page.get_by_role("link", name="Edit and rerun").click()
    expect(page.locator("form")).to_contain_text("The job's model gone.onnx was deleted")


def test_cancel_and_retry_after_a_lost_answer(page, console, locked):
    console.expect_failed_request("ERR_FAILED")
    [job] = locked.queue("cancel.onnx")
    page.goto(f"{locked.url}/#/jobs/{job.id}")
    sign_in(page, locked.writer)
    expect(region(page, "Progress")).to_contain_text(job.message, ignore_case=True)
    page.route(f"**/jobs/{job.id}", lambda route: None)  # only Cancel's own answer can show it
    box = button(page, "Cancel job").bounding_box()
    button(page, "Cancel job").click()
    expect(button(page, "Retry")).to_be_visible()
    under = "(box) => document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)"
    assert page.evaluate(f"(box) => ({under})(box).closest('a, button')", box) is None

    fates = iter([lambda route: (route.fetch(), route.abort()), Route.continue_])
    page.route("**/retry", lambda route: next(fates)(route))
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    retried = press_for_new_job(page, "Retry")
    assert [each.id for each in locked.client.jobs() if each.parent_id == job.id] == [retried]


def test_the_job_list_pages_filters_keeps_its_page_and_stays_fresh(page, locked):
    locked.queue("other.onnx")
    oldest, *_ = locked.queue("many.onnx", 27)
    page.clock.install()
    page.goto(locked.url)
    sign_in(page, locked.writer)
    page.get_by_label("Model", exact=True).select_option(oldest.model_id)
    jobs = rows(page, "Jobs")
    expect(jobs).to_have_count(25)
    button(page, "Older").click()
    expect(jobs).to_have_count(2)

    link = jobs.last.get_by_role("link")
    link.click()
    expect(region(page, "Progress")).to_be_visible()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(jobs).to_have_count(2)

    link.focus()
    locked.client.cancel(oldest.id)
    page.clock.run_for(2000)
    expect(jobs.last).to_contain_text("cancelled")
    expect(link).to_be_focused()
    button(page, "Newer").click()
    expect(jobs).to_have_count(25)
    page.get_by_label("Status").select_option("cancelled")
    expect(jobs).to_have_count(1)
    page.reload()
    expect(jobs).to_have_text([re.compile(oldest.id[-6:])])

    # A search that is left half typed must not write its address over the next page's.
    page.get_by_label("Tag").press_sequentially("half")
    page.evaluate("location.hash = '#/workers'")
    expect(page.get_by_text("No worker has started")).to_be_visible()
    assert page.url.endswith("#/workers")


def test_a_model_is_deleted_only_when_no_job_needs_it(page, console, locked):
    console.expect_failed_request(409)
    [job] = locked.queue("needed.onnx")
    page.goto(f"{locked.url}/#/models")
    sign_in(page, locked.writer)
    button(page, "Delete needed.onnx").click()
    expect(page.get_by_role("alert")).to_contain_text("uses this model")
    locked.client.cancel(job.id)
    button(page, "Delete needed.onnx").click()
    expect(page.get_by_role("link", name="needed.onnx")).to_have_count(0)
    assert locked.client.job(job.id).model_id is None
