"""A mapped checkpoint's pages leave the exporter's memory, and its values stay as they are."""

import psutil
import safetensors.torch
import torch

from narrowcast.export.pages import keep_unmapped
from tests.service.processes import wait_for


def test_only_pages_that_the_file_can_give_back_are_dropped(tmp_path):
    expected = torch.randn(1024, 1024)
    for name in ("clean", "changed"):
        safetensors.torch.save_file({"weight": expected}, tmp_path / name)
    clean, changed = (
        safetensors.safe_open(tmp_path / name, "pt").get_tensor("weight")
        for name in ("clean", "changed")
    )
    changed *= 2
    own = expected.clone()

    def resident():
        regions = psutil.Process().memory_maps()
        return sum(each.rss for each in regions if each.path == str(tmp_path / "clean"))

    assert torch.equal(clean, expected) and resident() >= clean.nbytes
    keep_unmapped([changed, own, clean])
    wait_for(lambda: resident() < clean.nbytes / 10)
    assert torch.equal(clean, expected) and torch.equal(own, expected)
    assert torch.equal(changed, 2 * expected)
