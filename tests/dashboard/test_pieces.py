"""Files join, leave and are sent again, in any order."""

import re
import shutil
import zipfile

import httpx
from playwright.sync_api import Route, expect

from tests.dashboard.browsing import FITS, PHONE, button, drop, overflow, region
from tests.dashboard.text_model import REVIEWS, write_text_model
from tests.data.helpers import tokenizer_json, write, zipped
from tests.intake.models import model_folder
from tests.mock_hub import COMMIT
from tests.service.site import problem


def versions(site):
    """The datasets that are no drafts."""
    stored = site.get("/v1/datasets")["items"]
    return [(each["name"], each["version"]) for each in stored if each["version"]]


def test_a_tokenizer_joins_in_any_order_and_can_be_removed(page, console, site, tmp_path):
    console.expect_failed_request(422)
    write(tmp_path, {"été.csv": REVIEWS, "old.csv": REVIEWS, "tokenizer.json": tokenizer_json()})
    model_id = site.store(write_text_model(tmp_path / "joined.onnx"))
    stored = site.store(tmp_path / "old.csv")
    before, data = versions(site), region(page, "Data")
    page.set_viewport_size(PHONE)
    page.goto(f"{site.url}/#/new?model_id={model_id}")
    drop(page, "Data", shutil.copy(tmp_path / "tokenizer.json", tmp_path / "tokenizer (1).json"))
    expect(data).to_contain_text("Waiting for the data itself")
    drop(page, "Model", tmp_path / "été.csv")  # the wrong zone
    expect(page.get_by_text(FITS)).to_be_visible()
    expect(data).to_contain_text("été.zip")
    assert overflow(page) == 0

    page.get_by_label("Tokens per text").fill("7")
    page.get_by_label("Stored dataset").select_option(stored)
    page.get_by_label("Tokens per text").focus()
    expect(data).to_contain_text("old.zip")
    expect(page.get_by_text(FITS)).to_be_visible()
    expect(page.get_by_label("Tokens per text")).to_be_focused()
    expect(page.get_by_label("Tokens per text")).to_have_value("7")

    button(data, "Remove tokenizer.json").click()
    expect(page.get_by_role("alert")).to_contain_text("add the model's own with “Add files”")
    drop(page, "Model", tmp_path / "tokenizer.json")
    expect(region(page, "Model")).to_contain_text("With tokenizer.json")
    expect(page.get_by_text(FITS)).to_be_visible()
    assert versions(site) == before


def test_a_broken_upload_is_retried_and_a_replaced_one_is_not_deleted(
    page, console, site, tmp_path
):
    console.expect_failed_request("ERR_FAILED")
    write(tmp_path, {"first.csv": REVIEWS, "second.csv": f"{REVIEWS}good,1\n"})
    fates = iter([Route.abort, Route.continue_, Route.continue_])
    page.route("**/v1/datasets?draft=*", lambda route: next(fates)(route))
    page.goto(f"{site.url}/#/new")
    drop(page, "Data", tmp_path / "first.csv")
    expect(page.get_by_role("alert")).to_contain_text("The upload broke off")
    button(page, "Retry").click()
    expect(region(page, "Data")).to_contain_text("4 samples")

    [first] = site.get("/v1/datasets", name="first.csv")["items"]
    other = page.context.new_page()
    other.goto(f"{site.url}/#/datasets/{first['id']}")
    expect(other.locator("main")).to_contain_text(re.compile("A draft.*Will be deleted on"))
    button(other, "Edit name and tags").click()
    other.get_by_label("Tags").fill("golden")
    other.keyboard.press("Enter")
    expect(other.locator(".heading")).to_contain_text("Version 1")
    expect(other.locator("main")).not_to_contain_text("Will be deleted")

    drop(page, "Data", tmp_path / "second.csv")
    expect(region(page, "Data")).to_contain_text("5 samples")
    assert versions(site)[0] == ("first.csv", 1)


def test_a_config_joins_the_folder_in_a_zip(site, tmp_path):
    model_folder(tmp_path / "outer/tiny")
    archive = zipped(tmp_path / "outer", tmp_path / "tiny.zip").read_bytes()
    parts = [("file", ("config.json", b'{"vocab_size": 5}')), ("file", ("tiny.zip", archive))]
    model = site.http.post("/v1/models", files=parts).json()
    assert (model["name"], model["info"]["config"]["vocabulary"]) == ("tiny.zip", 5)
    site.backend.blobs.fetch(model["sha256"], tmp_path / "stored")
    with zipfile.ZipFile(tmp_path / "stored") as stored:
        assert all(name.startswith("tiny/") for name in stored.namelist())


def test_a_model_comes_from_the_hub_where_that_is_allowed(page, site, server_url, tmp_path, hub):
    page.goto("/#/new")
    expect(button(page, "Start job")).to_be_visible()
    expect(page.get_by_label("Hub address")).to_have_count(0)
    address = {"address": (None, "hf://ann/tiny")}
    assert "ALLOW_HUB" in problem(httpx.post(f"{server_url}/v1/models", files=address), 403)

    model_folder(tmp_path / "repo")
    page.goto(f"{site.url}/#/new")
    region(page, "Model").get_by_label("Hub address").fill("ann/tiny")
    page.keyboard.press("Enter")
    expect(region(page, "Model")).to_contain_text("config.json, tokenizer.json")
    assert "onnx/model.onnx_data" in hub.sent and "model.safetensors" not in hub.sent
    stored = site.get(f"/v1/models/{site.get('/v1/models')['items'][0]['id']}")
    assert stored["info"]["source"] == f"hf://ann/tiny@{COMMIT}"
    assert not list(site.settings.home.glob("run/api-*/scratch/*"))
