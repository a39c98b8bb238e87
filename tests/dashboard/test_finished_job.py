"""Reading, rerunning and comparing real jobs."""

import re

import pytest
from playwright.sync_api import expect

from narrowcast.spec import Rule, Spec
from tests.dashboard.browsing import (
    FITS,
    HOSTILE,
    PHONE,
    brightness,
    button,
    overflow,
    press_for_new_job,
    press_for_request,
    region,
    rows,
    wait_for_chart,
)

pytestmark = pytest.mark.slow

PIN = (Rule(name="second", precisions=("fp32",)),)


def tab_to(page, control):
    for _ in range(80):
        page.keyboard.press("Tab")
        if control.evaluate("(element) => element === document.activeElement"):
            return
    pytest.fail("the Tab key never reached the control")


def test_every_page_fits_a_phone_keeps_names_as_text_and_asks_no_other_host(page, job, server_url):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size(PHONE)
    for address, texts in [
        (f"jobs?model_id={job.model_id}", ["Created", job.dataset_name]),
        (f"jobs/{job.id}", ["tolerance 0.01", HOSTILE]),
        (f"new?from={job.id}", [FITS, job.model_name]),
        (f"compare?a={job.id}&b={job.id}", ["Chosen by B"]),
        ("models", ["Uploaded"]),
        (f"models/{job.model_id}", ["Size, against fp32", job.model_name]),
        ("datasets", ["Uploaded"]),
        (f"datasets/{job.dataset_id}", ["163 samples", "Uploaded", job.dataset_name]),
        ("workers", ["Last seen"]),
    ]:
        page.goto(f"/#/{address}")
        for text in texts:
            expect(page.locator("main")).to_contain_text(text)
        page.locator("details").evaluate_all("(all) => all.forEach((each) => each.open = true)")
        assert overflow(page) == 0, address
        assert page.locator("main :is(script, img, b)").count() == 0, address
    assert all(url.startswith((server_url, "data:")) for url in requested)


def test_pin_an_op_by_keyboard_then_compare(page, client, job, report):
    page.goto(f"/#/jobs?model_id={job.model_id}&status=succeeded")
    tab_to(page, page.locator(f'a[href="#/jobs/{job.id}"]'))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1, name=job.model_name)).to_be_focused()

    op_map = page.get_by_role("slider", name="Ops in graph order")
    tab_to(page, op_map)
    page.keyboard.press("ArrowRight")
    expect(op_map).to_have_attribute("aria-valuetext", re.compile("^relu Relu"))
    for key in ("End", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(page.get_by_label("Pin second")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(region(page, "Rerun")).to_contain_text("1 op pinned")
    tab_to(page, button(page, "Rerun"))

    pinned = press_for_new_job(page, "Rerun")
    expect(page.get_by_label("Pin second")).to_have_value("fp32")
    rerun = client.report(pinned)
    assert rerun.spec.rules == PIN and rerun.reused_cache
    assert list(rerun.plan.recipes) == [HOSTILE]
    page.get_by_label("Pin second").select_option("auto")
    expect(region(page, "Rerun")).to_contain_text("1 op unpinned")
    button(page, "Discard").click()
    expect(page.get_by_label("Pin second")).to_have_value("fp32")

    page.goto(f"/#/jobs?model_id={job.model_id}")
    for each in (job.id, pinned):
        page.get_by_label(f"Compare job {each[-6:]}").press("Space")
    button(page, "Compare").press("Enter")
    differing = rows(page, "Ops that differ")
    expect(differing.last).to_have_text(re.compile("^secondMatMulint8.*fp32$"))
    # The clock breaks ties between recipes, so the other op may have got another.
    is_other = rerun.plan.recipes[HOSTILE] != report.plan.recipes[HOSTILE]
    expect(differing).to_have_count(1 + is_other)
    expect(rows(page, "Options that differ")).to_have_text([re.compile("^Rule.*name second")])
    wait_for_chart(page)


def test_a_point_and_a_pin_reach_a_rerun_and_survive_back_and_the_form(page, job, report):
    # The plot's first points are the predicted ones. This one is set apart from all others.
    aim = report.frontier[0].model_copy(update={"loss": 0.2, "measured": False, "chosen": False})
    shown = report.model_copy(update={"frontier": [aim, *report.frontier]})
    page.route(
        f"**/{job.id}/report*", lambda route: route.fulfill(json=shown.model_dump(mode="json"))
    )
    page.goto(f"/#/jobs/{job.id}")
    wait_for_chart(page)
    expect(page.locator("narrowcast-chart")).to_contain_text("tolerance 0.01")
    expect(region(page, "Rerun")).to_be_hidden()
    page.locator(".scatterlayer .point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("Loss 0.2")
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_role("radio", name="Predicted, loss 0.2")).to_be_checked()
    rerun = press_for_request(page, "Rerun")
    assert rerun.spec == job.spec.model_copy(update={"exact_plan": aim.plan})

    page.get_by_label("Pin second").select_option("fp32")
    page.get_by_role("link", name="Edit first").click()
    expect(page.get_by_label("Keep the picked plan")).to_be_checked()
    page.go_back()
    expect(region(page, "Rerun")).to_contain_text("1 op pinned")
    button(page, "More").click()
    page.get_by_role("link", name="Edit and rerun").click()
    expect(page.locator(".fit .warning")).to_contain_text("names are matched as the job starts")
    again = press_for_request(page, "Start job")
    assert (again.exact_plan, again.rules) == (aim.plan, PIN)


def test_a_read_only_key_finds_no_write_action_in_the_menu(page, job):
    caller = {"keys_required": True, "access": "read-only", "key_name": "reader"}
    page.route("**/v1/session", lambda route: route.fulfill(json=caller))
    page.goto(f"/#/jobs/{job.id}")
    button(page, "More").click()
    offered = page.locator(".menu :is(a, button)").filter(visible=True)
    expect(offered).to_have_text([re.compile("^Download")] * 6)
    expect(page.get_by_label("Pin second")).to_have_count(0)


def test_the_plot_stops_at_100_percent_hides_no_point_and_follows_the_colours(page, job, report):
    whole = [point.model_copy(update={"coverage": 1.0}) for point in report.frontier]
    shown = report.model_copy(update={"frontier": whole}).model_dump(mode="json")
    page.route(f"**/{job.id}/report*", lambda route: route.fulfill(json=shown))
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    page.goto(f"/#/jobs/{job.id}")
    wait_for_chart(page)
    page.get_by_role("radio", name="Coverage").check()
    expect(page.locator(".ytitle")).to_contain_text("Arithmetic")
    assert max(float(t.strip("%")) for t in page.locator(".ytick").all_text_contents()) == 100
    texts, points = (
        [each.bounding_box() for each in page.locator(f"narrowcast-chart {part}").all()]
        for part in (".infolayer :is(.legend, .annotation)", ".scatterlayer .point")
    )
    assert max(box["y"] + box["height"] for box in texts) <= min(box["y"] for box in points)

    body, plot = page.locator("body"), page.locator(".main-svg").first
    assert brightness(body, "color") > 0.8
    assert brightness(body, "backgroundColor") < 0.2
    assert brightness(plot, "backgroundColor") < 0.2
    page.emulate_media(color_scheme="light")
    expect(plot).to_have_css("background-color", "rgb(255, 255, 255)")
    assert brightness(body, "color") < 0.2


def test_an_emulated_job_shows_no_speed(page, client, job):
    spec = Spec(target="cuda", objective="coverage", precisions=("fp16",), emulate=True)
    emulated = client.submit(job.model_id, job.dataset_id, spec)
    page.goto(f"/#/jobs/{emulated.id}")
    expect(page.locator(".figures")).to_contain_text("emulated, latency not measured")
    wait_for_chart(page)
    expect(page.locator("main")).not_to_contain_text(re.compile(r"×|\d ms|Time saved"))

    page.get_by_role("link", name="Jobs", exact=True).click()
    row = rows(page, "Jobs").filter(has_text=emulated.id[-6:])
    expect(row).to_contain_text("emulated, latency not measured")
