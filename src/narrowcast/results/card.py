"""Write a result's model card, so that it no longer passes for its original."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from narrowcast.report import MetricResult, Report
from narrowcast.results.reporting import Provenance
from narrowcast.targets import TARGETS

CARD = "README.md"
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?\n)---[ \t]*(\n|\Z)", re.DOTALL)
_OF_THE_ORIGINAL = (
    "model-index",
    "eval_results",
    "base_model",
    "base_model_relation",
    "new_version",
)
"""These keys of a card's header hold the original's scores, or its own descent."""
_TITLE = ", tuned by Narrowcast"
_ORIGINAL_CARD = (
    "## The original's card\n\nIts licence and terms hold. Its figures are the original's."
)


def write_card(root: Path, origin: Provenance, report: Report | None) -> None:
    """Without a report, a plan was only applied."""
    path = next(
        (file for file in root.iterdir() if file.name.casefold() == "readme.md"), root / CARD
    )
    header, body = _read(path)
    if body.partition("\n")[0].endswith(_TITLE):  # an earlier verdict is not about this model
        body = body.partition(_ORIGINAL_CARD)[2].strip()
    repo = origin.source and re.sub(r"^hf://|@.*", "", origin.source)
    header = {key: value for key, value in header.items() if key not in _OF_THE_ORIGINAL}
    tags = header.get("tags") or []
    tags = tags if isinstance(tags, list) else [tags]
    header["tags"] = [*tags, *(tag for tag in ("onnx", "narrowcast") if tag not in tags)]
    if repo:
        header |= {"base_model": repo, "base_model_relation": "quantized"}
    lines = [f"# {repo or 'A model'}{_TITLE}", "", *_account(origin, report)]
    lines += ["", _ORIGINAL_CARD, "", body] if body else []
    front = yaml.safe_dump(header, sort_keys=False, allow_unicode=True)
    path.write_text(f"---\n{front}---\n\n" + "\n".join(lines) + "\n", encoding="utf-8")


def _read(path: Path) -> tuple[dict[str, Any], str]:
    stored = path.read_bytes() if path.exists() else b""
    text = stored.decode(json.detect_encoding(stored), errors="replace").replace("\r\n", "\n")
    if found := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, ValueError, RecursionError):  # it then stays in the body
            if isinstance(header := yaml.safe_load(found[1]), dict):
                return header, text[found.end() :].strip()
    return {}, text.strip()


def _account(origin: Provenance, report: Report | None) -> Iterator[str]:
    job = report or origin
    versions, data = job.environment.versions, "None was given"
    if job.data_sha256 is not None:
        count = f"{report.holdout.held_out_samples:,} held-out samples, " if report else ""
        data = f"{count}{origin.data_format}, SHA-256 `{job.data_sha256}`"
    target, address = TARGETS[origin.spec.target], f"`{origin.source}`, " * bool(origin.source)
    runtime = ", ".join(
        f"{n} {v}" for n, v in versions.items() if re.match("onnxruntime|openvino", n)
    )
    facts = {
        "Made from": f"{address}SHA-256 `{origin.model_sha256}`",
        "Verdict": f"**{report.verdict if report else 'unverified'}**",
        "Data": data,
        "Runtime": f"Target `{target.name}`{', emulated' * job.spec.is_emulated}: {runtime}",
        "Machine": job.environment.gpu or job.environment.cpu,
    }
    if report is not None and not report.passed:
        facts["Verdict"] += ", which did not pass the job's gate"
    yield "Narrowcast chose a precision for each op of this ONNX model."
    yield (
        _as_text(report.summary) if report else "It applied a given plan, and measured no accuracy."
    )
    yield from ("", "| | |", "|---|---|")
    yield from (f"| {name} | {_cell(text)} |" for name, text in facts.items())
    if report is not None:
        yield from (
            "",
            "| Metric | Output | Original | Tuned | Loss | At most | Tolerance | Verdict |",
        )
        yield from ("|---" * 8 + "|", *map(_row, report.metrics))


def _row(result: MetricResult) -> str:
    figures = result.fp32, result.tuned, result.loss, result.loss_upper, result.tolerance
    cells = [result.name, result.output, *("" if n is None else f"{n:.4g}" for n in figures)]
    return f"| {' | '.join(map(_cell, cells))} | {result.verdict} |"


def _cell(text: str) -> str:
    return _as_text(text).replace("|", r"\|")


def _as_text(text: str) -> str:
    """The names of a model's outputs must not become links or HTML."""
    return re.sub(r"([<\[\\])", r"\\\1", " ".join(text.split()))
