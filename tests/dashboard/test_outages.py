"""Every page meets an outage in the same way."""

from playwright.sync_api import expect

from tests.dashboard.browsing import FITS, Outage, button, download, rows

SILENT = "The server does not answer"


def test_a_page_waits_out_a_server_that_hangs(page, job):
    outage = Outage(page, hangs=True)
    page.goto("/#/workers")
    expect(rows(page, "Workers")).to_have_count(1)
    outage.is_on = True
    with page.expect_request("**/v1/choices"):
        page.evaluate("(id) => location.hash = `#/new?from=${id}`", job.id)
    page.clock.run_for(10_500)
    expect(page.get_by_text(SILENT)).to_be_visible()
    expect(page.locator("main")).to_have_text("Loading…")
    outage.end()
    expect(page.get_by_text(FITS)).to_be_visible()
    expect(page.get_by_text(SILENT)).to_have_count(0)


def test_a_failed_download_says_so_until_the_next_try(page, console, job, tmp_path):
    console.expect_failed_request("ERR_FAILED")
    outage = Outage(page)
    page.goto(f"/#/jobs/{job.id}")
    model = page.get_by_role("link", name="Download model")
    expect(model).to_be_visible()
    outage.is_on = True
    model.click()
    expect(page.get_by_role("alert")).to_contain_text("The download failed")
    page.get_by_text("Log", exact=True).scroll_into_view_if_needed()
    expect(button(page, "More")).not_to_be_in_viewport()
    expect(page.get_by_text(SILENT)).to_be_in_viewport()

    outage.end()
    expect(page.get_by_text(SILENT)).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("The download failed")
    assert download(page, model, tmp_path / "tuned").stat().st_size == job.result.size_bytes
    expect(page.get_by_role("alert")).to_have_count(0)
