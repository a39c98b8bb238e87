"""What the browser tests share."""

import base64
import re
from pathlib import Path

from playwright.sync_api import Locator, Page, Route, expect

from narrowcast.client.resources import JobRequest

HOSTILE = '<script>alert("x")</script><!--<img src=x onerror=alert(1)>'
FITS = "The data fits the model"
PATIENCE_MS = 60_000
"""Only keeps a broken run from hanging."""
PHONE = {"width": 320, "height": 740}


class Console:
    """Collects a page's errors, and any alert, which only injected markup would raise."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self._expected: list[str] = []

    def expect_failed_request(self, cause: int | str) -> None:
        """Chromium logs every request that fails, even one that the page handles."""
        self._expected.append(str(cause))

    def watch(self, page: Page) -> None:
        page.on("console", self._on_message)
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        page.on("dialog", self._on_dialog)

    def _on_message(self, message) -> None:
        failed_request = message.text.startswith("Failed to load resource")
        if failed_request and any(cause in message.text for cause in self._expected):
            return
        if message.type == "error":
            self.errors.append(message.text)

    def _on_dialog(self, dialog) -> None:
        if dialog.type != "confirm":
            self.errors.append(f"{dialog.type}: {dialog.message}")
        dialog.accept()


class Outage:
    """Keeps requests from the API while `is_on`.

    The route stays, since removing one races with the requests that it is handling.
    """

    def __init__(self, page: Page, *, hangs: bool = False) -> None:
        self.is_on, self._hangs, self._page = False, hangs, page
        page.clock.install()
        page.route("**/v1/**", self._meet)

    def end(self) -> None:
        self.is_on = False
        self._page.clock.run_for(2000)  # until the next try

    def _meet(self, route: Route) -> None:
        if not self.is_on:
            route.fallback()
        elif not self._hangs:
            route.abort()


def region(page: Page, name: str) -> Locator:
    return page.get_by_role("region", name=name, exact=True)


def rows(page: Page, table: str) -> Locator:
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def wait_for_chart(page: Page) -> None:
    expect(page.locator(".scatterlayer .point").first).to_be_visible()


def press_for_new_job(page: Page, name: str) -> str:
    """Presses a button that queues a job, and gives the id of the job whose page then opens."""
    before = page.url
    expect(button(page, name)).to_be_enabled()
    button(page, name).press("Enter")
    page.wait_for_url(lambda url: url != before and "#/jobs/" in url)
    job_id = page.url.rpartition("/")[2]
    expect(page.locator(".heading")).to_contain_text(f"Job {job_id[-6:]}")
    return job_id


def press_for_request(page: Page, name: str) -> JobRequest:
    """Gives the job that a button asks for. The server admits it, but no worker gets it."""
    page.route("**/v1/jobs", lambda route: None)
    with page.expect_request("**/v1/jobs") as sent:
        button(page, name).click()
    admission = page.request.post(f"{sent.value.url}/check", data=sent.value.post_data_json)
    assert admission.ok, admission.text()
    return JobRequest(**sent.value.post_data_json)


def choose(page: Page, section: str, files, *, label: str = "Choose files") -> None:
    with page.expect_file_chooser() as dialog:
        button(region(page, section), label).click()
    dialog.value.set_files(files)


def drop(page: Page, section: str, path: Path) -> None:
    transfer = page.evaluate_handle(
        """([name, encoded]) => {
            const transfer = new DataTransfer();
            const bytes = Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt(0));
            transfer.items.add(new File([bytes], name));
            return transfer;
        }""",
        [path.name, base64.b64encode(path.read_bytes()).decode()],
    )
    region(page, section).dispatch_event("drop", {"dataTransfer": transfer})


def download(page: Page, control: Locator, path: Path) -> Path:
    with page.expect_download() as started:
        control.click()
    started.value.save_as(path)
    return path


def overflow(page: Page) -> int:
    """How far the page can be scrolled sideways."""
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def brightness(locator: Locator, style: str) -> float:
    """From 0 for black to 1 for white."""
    colour = locator.evaluate("(element, style) => getComputedStyle(element)[style]", style)
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765
