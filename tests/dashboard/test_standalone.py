"""The report as one file, which also shows reports that a small job cannot produce."""

import json
import re

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from narrowcast.cli import app
from narrowcast.cli.summary import print_summary
from narrowcast.report import (
    BucketResult,
    ChangedSample,
    GeneratedText,
    Generation,
    Latency,
    LimitResult,
    OpResult,
    Report,
    Requires,
    TokenSpeed,
)
from narrowcast.service.dashboard.standalone import render_report
from narrowcast.service.jobs.subject import Subject
from tests.dashboard.browsing import (
    HOSTILE,
    PHONE,
    button,
    download,
    overflow,
    region,
    rows,
    wait_for_chart,
)
from tests.service.samples import write_data, write_model

BROKEN_FIGURE = re.compile(r"NaN|undefined|null|Infinity|\[object")


@pytest.fixture
def show(page, job, report, tmp_path):
    """Opens the real job's report, with some fields replaced. Without a frontier it is quick."""

    def show(**changes):
        path = tmp_path / "report.html"
        html = render_report(report.model_copy(update=changes), Subject.of(job))
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        expect(region(page, "Verdict")).to_be_visible()

    return show


def test_a_software_adapter_and_the_ops_that_fell_to_the_cpu_are_named(page, show, report):
    adapter = {"gpu": "llvmpipe, a software adapter", "software_adapter": True}
    environment = report.environment.model_copy(update=adapter)
    show(environment=environment, latency=Latency(), ops_on_cpu=[HOSTILE, "Selu2"], frontier=[])
    expect(page.locator(".figures")).to_contain_text("software adapter, latency not measured")
    page.get_by_text("Options, machine and time").click()
    expect(page.get_by_text(f"{HOSTILE}, Selu2")).to_be_visible()
    expect(page.get_by_text(adapter["gpu"], exact=True)).to_be_visible()
    expect(page.locator("body")).not_to_contain_text("Time saved", use_inner_text=True)


def test_tune_writes_a_page_that_asks_for_nothing_else(page, tmp_path):
    html, plain = tmp_path / "report.html", tmp_path / "report.json"
    arguments = [write_model(tmp_path / "model.onnx"), "--data", write_data(tmp_path / "data.npz")]
    arguments += ["--objective", "size", "--report", html, "--report", plain]
    arguments += ["--precisions", "int8", "--threads", "1", "-o", tmp_path / "tuned.onnx"]
    outcome = CliRunner().invoke(app, ["tune", *map(str, arguments)])
    assert outcome.exit_code == 0, outcome.output
    report = Report.model_validate_json(plain.read_bytes())

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(html.as_uri())
    wait_for_chart(page)
    expect(region(page, "Verdict")).to_contain_text(report.summary)
    expect(page.locator(".heading")).to_contain_text(re.compile(r"model\.onnxdata\.npz · \d{4}-"))
    expect(page.get_by_label("Pin second")).to_have_count(0)
    assert [url for url in requested if not url.startswith(("data:", "blob:"))] == [html.as_uri()]
    plan = download(page, button(page, "Plan"), tmp_path / "plan.json")
    assert json.loads(plan.read_text()) == report.plan.model_dump()


def test_markup_stays_text_in_every_part(page, show, report):
    label = '<a href="#x">m</a>&amp;</script>'
    result = report.metrics[0].model_copy(update={"name": label, "output": HOSTILE})
    bucket = BucketResult(name=HOSTILE, samples=40, share=1, pooled=["tiny"], metrics=[result])
    show(
        summary=f"</noscript>{HOSTILE}",
        warnings=[HOSTILE],
        metrics=[result],
        buckets=[bucket],
        changed_samples=[ChangedSample(index=0, name=HOSTILE, change=0.5)],
    )
    wait_for_chart(page)
    expect(page.locator(".xtitle")).to_contain_text(f"Loss in {label}")
    for name in ("Verdict", "Ops", "Accuracy", "Samples that changed most"):
        expect(region(page, name)).to_contain_text(HOSTILE)
    expect(rows(page, "Accuracy").nth(1)).to_contain_text("pooled with tiny")
    assert page.locator("main :is(script, img, a)").count() == 0


def test_a_reply_s_speed_and_texts(page, show, report, capsys):
    generation = Generation(
        context=256,
        new_tokens=128,
        fp32=TokenSpeed(first_token_ms=600, tokens_per_second=20),
        tuned=TokenSpeed(first_token_ms=400, tokens_per_second=50),
        texts=[GeneratedText(prompt=HOSTILE, fp32="A cat\nsat.", tuned=f"A dog\x1b[2J {HOSTILE}")],
    )
    show(generation=generation, frontier=[])
    card = region(page, "Generation")
    expect(card.locator(".figures > div")).to_have_text(
        [
            "Time to first token400 msfp32: 600 ms · 1.50× the speed",
            "Tokens a second50fp32: 20 · 2.50× the speed",
        ]
    )
    expect(card.locator("td")).to_contain_text([HOSTILE, "A cat sat.", HOSTILE])
    expect(card.locator("mark")).to_contain_text("dog")
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0

    show(generation=generation.model_copy(update={"fp32": None, "tuned": None}), frontier=[])
    expect(card.locator(".figures")).to_have_count(0)
    expect(card).not_to_contain_text(BROKEN_FIGURE)

    print_summary(report.model_copy(update={"generation": generation}))
    printed = " ".join(capsys.readouterr().out.split())
    assert (
        "time to first token 600 ms 400 ms after a prompt of 256 tokens a second 20 50" in printed
    )
    assert r"fp32: A cat\nsat. tuned: A dog\x1b[2J" in printed


def test_5000_ops_can_be_sorted_searched_and_reached(page, show):
    def op(index):
        common = {"name": f"layer.{index}/{'long_' * 12}", "op_type": "MatMul", "reason": "why"}
        if index % 5:
            return OpResult(**common, precision="fp32", recipe="unchanged", precisions=["fp32"])
        gains = {"error_share": index / 2.5e6, "time_saved_ms": 5000 - index}
        return OpResult(**common, **gains, precision="int8", recipe="int8-dynamic")

    show(ops=[op(index) for index in range(5000)], frontier=[])
    card, first = region(page, "Ops"), rows(page, "Ops").first
    expect(card.locator(".op-map i")).to_have_count(5000)
    expect(card.locator('.op-map [data-precision="int8"]')).to_have_count(1000)
    expect(card.get_by_role("status")).to_have_text(re.compile(r"1.12 of 1,000"))
    expect(first).to_contain_text("layer.4995/")
    button(card, "Next").click()
    expect(first).to_contain_text("layer.4935/")
    button(card, "Time saved").click()
    expect(first).to_contain_text("layer.0/")
    button(card, "Time saved").click()
    expect(first).to_contain_text("layer.4995/")
    card.get_by_label("Filter ops").fill("INT8 layer.1235/")
    expect(rows(page, "Ops")).to_have_count(1)

    card.locator(".op-map i").nth(3333).click()  # which both filters hide
    expect(card.locator("tr:focus")).to_contain_text("layer.3333/")
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0


def test_only_a_pass_is_green(page, show, report):
    def expect_outcome(tone, *words):
        badges = region(page, "Verdict").locator(".badge")
        expect(badges).to_have_text(words)
        expect(badges.first).to_have_class(f"badge {tone}")
        assert bool(page.locator(".good").count()) == (tone == "good")

    held = report.metrics[0]
    far = {"verdict": "likely", "loss_upper": 0.03, "samples_to_confirm": 1200}
    guard = held.model_copy(update=far | {"is_guard": True, "output": "y[..., 4:] (variation)"})
    weak = {"verdict": "likely", "metrics": [held, guard], "frontier": []}
    needs = {"compute_capability": "8.9", "batch_size": 1, "graph_optimizations": True}
    show(**weak, requires=Requires(onnxruntime="1.20", **needs), coverage=0)
    expect_outcome("warning", "weak evidence", "likely")
    own, added = rows(page, "Accuracy").all()
    expect(own).not_to_contain_text("guard")
    expect(added).to_contain_text(re.compile(r"guardof y\[..., 4:] \(variation\).*1,200 held-out"))
    expect(page.locator(".requires")).to_have_text(
        "Requires ONNX Runtime 1.20 or later · graph optimizations on · "
        "compute capability 8.9 or later · batches of 1 only"
    )
    expect(page.locator(".figures")).to_contain_text("Weights only2 of 3 ops store narrow weights")
    expect(page.locator(".heading")).to_contain_text("any batch, timed at 1")

    show(**weak, spec=report.spec.model_copy(update={"accept": "likely"}))
    expect_outcome("good", "passed", "likely")

    guessed = held.model_copy(update={"verdict": "unverified", "loss": 0.004})
    show(verdict="unverified", metrics=[guessed], frontier=[])
    expect_outcome("warning", "weak evidence", "unverified")
    expect(page.locator(".figures")).to_contain_text("0.004unverified, tolerance 0.01")

    over = LimitResult(name="tolerance", limit=0.01, measured=0.2, met=False)
    picked = held.model_copy(update={"verdict": "rejected"})
    show(verdict="rejected", metrics=[picked], limits=[over], frontier=[])
    expect_outcome("bad", "limit missed", "rejected")


def test_a_report_without_a_plan(page, show):
    nothing = {name: [] for name in ("metrics", "trials", "frontier", "changed_samples", "ops")}
    show(
        accepted=False,
        verdict=None,
        summary="Unchanged.",
        latency=Latency(),
        warnings=[],
        **nothing,
    )
    expect(page.get_by_role("region")).to_have_text(["no gain Unchanged."])
    expect(page.locator("main")).not_to_contain_text(BROKEN_FIGURE)


@pytest.mark.parametrize("tolerance", [0.01, 0])
def test_losses_of_zero_or_less_and_missing_figures(page, show, report, tolerance):
    chosen = next(point for point in report.frontier if point.chosen)
    other = chosen.model_copy(update={"loss": -0.004, "chosen": False, "speedup": None})
    unknown = dict.fromkeys(["fp32", "tuned", "loss", "loss_lower", "loss_upper"])
    show(
        frontier=[other, chosen.model_copy(update={"loss": 0})],
        metrics=[report.metrics[0].model_copy(update=unknown | {"tolerance": tolerance})],
        latency=Latency(),
    )
    expect(page.locator(".scatterlayer .point")).to_have_count(2)
    expect(rows(page, "Frontier points").first).to_contain_text("−0.004")
    expect(page.locator("main")).not_to_contain_text(BROKEN_FIGURE)
