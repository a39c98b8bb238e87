"""Finds the dashboard's own files, and the chart library in its installed package."""

import json
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from narrowcast.client.resources import JobRequest
from narrowcast.targets import TARGETS

STATIC = Path(__file__).parent / "static"
SCHEMA_MODULE = "common/schema.js"
"""The pages import this like a file of `STATIC`, but `schema_script` writes it."""


@cache
def schema_script() -> str:
    """Return a JavaScript module with the schema of a job's options, and the targets by kind."""
    exports = {
        "JOB": JobRequest.model_json_schema(),
        "GPU_TARGETS": [name for name, target in TARGETS.items() if target.needs_gpu],
        "FIXED_TARGETS": [name for name, target in TARGETS.items() if target.fixed_shapes],
    }
    return "".join(f"export const {name} = {json.dumps(each)};\n" for name, each in exports.items())


def plotly_script() -> Path:
    """Found without importing plotly: only its JavaScript is used."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
