"""Finds the dashboard's own files, and the chart library in its installed package."""

from importlib.metadata import distribution
from pathlib import Path

STATIC = Path(__file__).parent / "static"


def plotly_script() -> Path:
    """Found without importing plotly: only its JavaScript is used."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
