"""The files and instructions for deployment, as far as they can be tried without Docker."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.service.processes import environment
from tests.service.samples import write_model

ROOT = Path(__file__).parents[2]


def test_the_walkthroughs_session_never_runs_on_the_cpu(tmp_path):
    [code] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/walkthrough-gpu.md").read_text(), re.S
    )
    write_model(tmp_path / "tuned.onnx")
    (tmp_path / "tensorrt_libs.py").touch()
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert re.match(r"RuntimeError: .*TensorRT", done.stderr.strip().splitlines()[-1]), done.stderr


def test_what_each_extra_installs_is_pinned():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    wanted = [Requirement(line) for lines in extras.values() for line in lines]
    for runtime in metadata.distributions(name="onnxruntime-gpu"):
        needs = map(Requirement, runtime.requires)
        wanted += [each for each in needs if re.search(r"cuda|cudnn", str(each.marker))]
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.M)
    assert {canonicalize_name(each.name) for each in wanted} <= set(pinned)


def test_compose_passes_the_documented_settings_and_the_hubs_only_to_the_api():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    manual = (ROOT / "docs/deployment.md").read_text()
    for_s3 = {"NARROWCAST_BLOB_URL", *re.findall(r"AWS_\w+", manual)}
    for_the_hub = {"NARROWCAST_ALLOW_HUB", *re.findall(r"HF_\w+", manual)}
    for name in services.keys() - {"postgres"}:
        passed = services[name]["environment"].keys() & {*for_s3, *for_the_hub}
        assert passed == (for_s3 | for_the_hub if name == "api" else for_s3)
