"""From a user's files to a downloaded model."""

import json
import re
import zipfile

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image
from playwright.sync_api import expect

from narrowcast.spec import Spec
from narrowcast.spec.preprocessing import Preprocessing
from tests.dashboard.browsing import (
    FITS,
    button,
    choose,
    download,
    drop,
    press_for_new_job,
    press_for_request,
    region,
    rows,
    wait_for_chart,
)
from tests.data.helpers import write
from tests.intake.models import FOLDER_RESULT, model_folder
from tests.service.samples import QUICK_JOB, build_model, cosine_between, write_data, write_model


def write_graph(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}'), path)
    return path


def test_every_option_has_a_field_as_its_schema_says(page):
    page.goto("/#/new")
    expect(page.get_by_label("Threads")).to_have_attribute("placeholder", "All cores")
    expect(page.get_by_label("Threads")).to_have_attribute("max", "1024")
    expect(page.get_by_label("Threads")).to_have_accessible_description(
        Spec.model_fields["threads"].description
    )
    laid_out = page.evaluate("import('/static/form/options.js').then((m) => m.fieldLabels())")
    options = {*Spec.model_fields, *Preprocessing.model_fields}
    assert options - dict(laid_out).keys() == {"from_plan", "preprocessing"}


def test_openvino_is_offered_as_a_target_on_a_cpu(page, job):
    page.goto(f"/#/new?model_id={job.model_id}&dataset_id={job.dataset_id}")
    page.get_by_role("radio", name="OpenVINO").check()
    expect(page.get_by_text("Runs in OpenVINO on a CPU.")).to_be_visible()
    page.get_by_role("checkbox", name="int4").uncheck()
    asked = press_for_request(page, "Start job")
    assert (asked.target, asked.precisions) == ("openvino", ("fp16", "bf16", "int8"))
    phrases = page.evaluate("""import("/static/common/format.js").then((format) => [
        format.deployment({ target: "openvino" }),
        format.needs({ runtime: "OpenVINO", onnxruntime: "1.17", graph_optimizations: true }),
    ])""")
    assert phrases == ["openvino, any batch, timed at 1, all cores", ["OpenVINO"]]


def test_an_npu_job_is_given_its_shape(page, job):
    page.goto(f"/#/new?model_id={job.model_id}&dataset_id={job.dataset_id}")
    page.get_by_role("radio", name="Qualcomm NPU").check()
    page.get_by_label("Fixed shapes").fill("x=4x128")
    page.get_by_role("checkbox", name="int8").uncheck()
    asked = press_for_request(page, "Start job")
    assert (asked.target, asked.shape, asked.precisions) == ("qnn", {"x": (4, 128)}, ("int16",))
    shown = page.evaluate("""import("/static/common/format.js").then((format) => [
        format.deployment({ target: "qnn" }),
        ...format.needs({ runtime: "QNN", shapes: { x: [4, 128] } }),
    ])""")
    assert shown == ["qnn, fixed shapes", "QNN", "x [4, 128]"]


def test_from_upload_to_download(page, client, tmp_path):
    model = write_model(tmp_path / "dense.onnx", seed=11)
    page.goto("/")
    page.get_by_role("link", name="New job").click()
    expect(button(page, "Start job")).to_be_disabled()
    drop(page, "Model", model)
    expect(rows(page, "Inputs")).to_have_text(["xfloat32[batch, 128]"])
    expect(page.get_by_text("the result will be unverified")).to_be_visible()
    choose(page, "Data", write_data(tmp_path / "samples.npz"))
    expect(region(page, "Data")).to_contain_text("160 samples")
    page.get_by_role("radio", name="Size").check()
    page.get_by_label("Metric", exact=True).select_option("cosine")
    page.get_by_label("Tolerance", exact=True).fill("0.002")
    page.get_by_role("checkbox", name="int4").uncheck()
    region(page, "Model").get_by_label("Model's name").fill("ranker")
    expect(page.get_by_text(f"{FITS}, and will be scored by cosine")).to_be_visible()

    job_id = press_for_new_job(page, "Start job")
    expect(region(page, "Verdict")).to_contain_text("confirmed")
    expect(page.get_by_role("heading", level=1)).to_have_text("ranker v1")
    wait_for_chart(page)
    report = client.report(job_id)
    asked = Spec(objective="size", metric="cosine", tolerance=0.002, precisions=("fp16", "int8"))
    assert report.spec == asked
    expect(region(page, "Verdict")).to_contain_text(report.summary)
    expect(rows(page, "Trials")).to_have_count(len(report.trials))
    changed, index = rows(page, "Samples that changed most").first, report.changed_samples[0].index
    expect(changed).to_contain_text(f"row {index}")  # the data's own name for it

    def save(label, name):
        return download(page, page.get_by_role("link", name=label), tmp_path / name)

    def save_from_menu(label, name):
        button(page, "More").click()
        return save(label, name).read_text()

    tuned = save("Download model", "tuned.onnx")
    assert tuned.stat().st_size < model.stat().st_size / 1.5
    assert cosine_between(model, tuned) > 0.998
    assert json.loads(save_from_menu("Download plan", "plan")) == report.plan.model_dump()
    assert json.loads(save_from_menu("report (JSON)", "json")) == report.model_dump(mode="json")
    assert "MatMul" in save_from_menu("Download ops", "ops.csv")
    save_from_menu("report (HTML)", "report.html")

    button(page, "More").click()
    button(page, f"Delete job {job_id[-6:]}").click()
    expect(page.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
    assert job_id not in [each.id for each in client.jobs()]

    page.goto((tmp_path / "report.html").as_uri())
    expect(region(page, "Verdict")).to_contain_text(report.summary)
    expect(changed).to_contain_text(f"sample {index}")


def test_errors_show_in_place_and_go_when_mended(page, console, tmp_path):
    console.expect_failed_request(422)
    page.goto("/#/new")
    choose(page, "Model", write(tmp_path, {"page.onnx": "<html>Not found</html>"}) / "page.onnx")
    expect(region(page, "Model").get_by_role("alert")).to_contain_text("page.onnx")
    expect(button(page, "Start job")).to_be_disabled()

    files = [tmp_path / "split.onnx", tmp_path / "split.onnx.data"]
    onnx.save(build_model(), files[0], save_as_external_data=True, location=files[1].name)
    choose(page, "Model", files)
    choose(page, "Data", write_data(tmp_path / "narrow.npz", width=5))
    expect(page.locator(".fit").get_by_role("alert")).to_contain_text("[160, 5]")
    expect(region(page, "Model")).to_contain_text(re.compile(r"split\.zip.*32,768 parameters"))
    choose(page, "Data", write_data(tmp_path / "right.npz"))
    expect(page.get_by_text(FITS)).to_be_visible()
    page.get_by_label("Batch size").fill("0")
    expect(page.get_by_role("alert")).to_contain_text("Batch size")
    page.get_by_label("Batch size").fill("4")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_text("More options").click()
    page.get_by_label("State", exact=True).fill("y=x, h")
    expect(page.get_by_role("alert")).to_contain_text("write each pair as OUT=IN")


def test_an_upload_shows_progress_and_can_be_given_up(page, tmp_path):
    page.route("**/v1/models?draft=*", lambda route: None)  # never answered
    page.goto("/#/new")
    choose(page, "Model", write_model(tmp_path / "model.onnx"))
    expect(page.get_by_role("progressbar", name="Upload")).to_be_visible()
    expect(button(page, "Start job")).to_be_disabled()
    button(region(page, "Model"), "Remove").click()
    expect(page.get_by_role("progressbar")).to_have_count(0)
    expect(page.get_by_text("Choose a model to begin")).to_be_visible()


@pytest.mark.slow
def test_a_model_folder_goes_up_and_comes_back(page, client, tmp_path):
    folder = write(model_folder(tmp_path / "tiny"), {".git/lfs/object": bytes(10**6)})
    page.goto("/#/new")
    choose(page, "Model", folder, label="Choose a folder")
    expect(region(page, "Model")).to_contain_text("config.json, tokenizer.json")
    expect(region(page, "Model")).to_contain_text(re.compile(r"tiny\.zip [\d.]+ kB"))
    page.get_by_role("radio", name="Size").check()
    page.get_by_label("Context").fill("256")
    page.get_by_label("New tokens").fill("128")

    asked = client.job(press_for_new_job(page, "Start job")).spec
    assert (asked.context, asked.new_tokens) == (256, 128)
    result = download(page, page.get_by_role("link", name="Download model"), tmp_path / "result")
    with zipfile.ZipFile(result) as archive:
        assert archive.namelist() == FOLDER_RESULT
    button(page, "More").click()
    result = download(
        page, page.get_by_role("link", name="Download for Triton"), tmp_path / "triton"
    )
    with zipfile.ZipFile(result) as archive:
        assert {"model/config.pbtxt", "model/1/model.onnx_data"} <= {*archive.namelist()}


def test_a_folder_of_images_with_preprocessing(page, client, tmp_path):
    graph = """g (float[batch, 3, 4, 4] pixels) => (float[batch, 3] logits) {
        logits = ReduceMean<axes=[2, 3], keepdims=0>(pixels) }"""
    images = {
        f"{name}/{index}.png": Image.new("RGB", (9, 6), tuple(np.roll([200, index, 0], place)))
        for place, name in enumerate(["ant", "bee", "cat"])
        for index in range(3)
    }
    folder = write(tmp_path / "pets", images | {"preprocessor_config.json": {"image_std": [0.5]}})
    page.goto("/#/new")
    choose(page, "Data", write_graph(tmp_path / "image.onnx", graph))  # the wrong zone
    choose(page, "Data", folder, label="Choose a folder")
    expect(region(page, "Data")).to_contain_text("9 samples (images) · with labels")
    page.get_by_label("Resize").fill("4x4")
    page.get_by_label("Mean").fill("0.1, 0.2, 0.3")
    page.get_by_label("Blue first").select_option("No")
    expect(page.locator(".fit")).to_contain_text(FITS)

    asked = client.job(press_for_new_job(page, "Start job")).spec.preprocessing
    given = {"resize": (4, 4), "mean": (0.1, 0.2, 0.3), "bgr": False}
    assert asked.model_dump(exclude_none=True) == given
    # Nothing in this model can be lowered.
    expect(region(page, "Verdict")).to_contain_text("no gain")
    expect(page.get_by_role("link", name="Download model")).to_have_count(0)


def test_the_form_keeps_every_option_of_a_failed_job(page, client, job, tmp_path):
    model = build_model()
    model.graph.node.append(onnx.helper.make_node("Identity", ["hidden"], ["a, b"]))
    model.graph.output.add(name="a, b", type=model.graph.output[0].type)
    onnx.save(model, path := tmp_path / "two outputs.onnx")
    spec = Spec(
        **QUICK_JOB | {"target": "cuda", "precisions": ["bf16", "int8"]},
        tolerance=0.03,
        absolute=True,
        output="y[..., 4:]",
        metrics=[{"name": "relative_l2", "tolerance": 0.2, "output": "y"}],
        accept="likely",
        ignore_output=["a, b"],
        holdout=0.3,
        batch_size=2,
        context=9,
        new_tokens=5,
        timeout=99,
        max_trials=3,
        seed=7,
        full_range_int8=True,
        runtime_version="1.20",
        rules=[{"op_type": "Gemm", "attributes": {"transB": 1}, "precisions": ["fp32", "bf16"]}],
        buckets={"short": 16, "long": 512},
        keep_fp32_weights=True,
        lower_io=True,
        emulate=True,
        quote_samples=True,
    )
    failing = client.submit(client.upload_model(path).id, job.dataset_id, spec, priority=3)
    page.goto(f"/#/jobs/{failing.id}")
    expect(page.get_by_role("alert")).to_contain_text("matches no node")
    page.get_by_text("Log", exact=True).click()
    expect(page.get_by_role("log")).to_contain_text("queued")

    page.get_by_role("link", name="Edit and rerun").click()
    expect(page.locator(".fit .warning")).to_contain_text('The model has no "Gemm" node')
    again = press_for_request(page, "Start job")
    assert (again.spec, again.priority, again.dataset_id) == (spec, 3, job.dataset_id)
