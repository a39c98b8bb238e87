"""Finish a delivery: its card, the copies that loaders look for, and its layout."""

import shutil
from pathlib import Path

from narrowcast.graph.folder import ModelFolder
from narrowcast.layouts import lay_out
from narrowcast.report import Report
from narrowcast.results.card import write_card
from narrowcast.results.reporting import Provenance


def publish(
    root: Path, folder: ModelFolder | None, origin: Provenance, report: Report | None
) -> Path:
    """Return the folder that holds the finished result. An unchanged model keeps its own card."""
    if folder is not None:
        for member, copy in folder.copies.items():
            shutil.copyfile(root / folder.graphs[member], root / copy)
    is_changed = report is None or report.accepted
    if is_changed and (folder is not None or origin.spec.layout != "hub"):
        write_card(root, origin, report)
    return lay_out(root, origin.spec)
