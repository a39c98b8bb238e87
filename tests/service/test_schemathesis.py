"""No request that can be made from /openapi.json gets a 5xx."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.processes import environment

pytestmark = pytest.mark.slow

SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")


def test_no_generated_request_gets_a_server_error(open_site, database):
    # A reader's verdict on random bytes is tested elsewhere, and takes a second for each.
    site = open_site(max_inspection_seconds=0.001, **database).serve()
    job, worker = site.submit(), site.register_worker("worker", gone=True)
    known = {"path.job_id": job, "path.worker_id": worker.id}
    known |= {f"{place}.{k}": v for place in ("path", "body") for k, v in site.inputs.items()}
    # Half the requests name things that exist, so that they get past the 404.
    (site.folder / "schemathesis.toml").write_text(
        "".join(f'[dictionaries.d{n}]\nvalues = ["{v}"]\n' for n, v in enumerate(known.values()))
        + "[parameters]\n"
        + "".join(
            f'"{name}" = {{ dictionary = "d{n}", probability = 0.5 }}\n'
            for n, name in enumerate(known)
        )
    )
    options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=10", "--no-color"]
    # Most boundary values end in validation, and PostgreSQL is the stricter about the others.
    phases = "coverage,fuzzing" if database else "fuzzing"
    result = subprocess.run(
        [SCHEMATHESIS, "run", f"{site.url}/openapi.json", f"--phases={phases}", *options],
        cwd=site.folder,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(site.get("/v1/jobs")["items"]) > 1, "no generated job was accepted"
