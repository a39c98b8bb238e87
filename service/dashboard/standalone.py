"""The page of a finished job as one file, made of the dashboard's own modules and styles."""

import base64
import gzip
import posixpath
import re
import secrets
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from narrowcast.report import Report
from narrowcast.service.dashboard.assets import SCHEMA_MODULE, STATIC, plotly_script, schema_script
from narrowcast.service.jobs.subject import Subject

_ENTRY = "report/standalone.js"
_STYLES = ("styles/base.css", "styles/widgets.css", "styles/table.css", "styles/report.css")
_RELATIVE_IMPORT = re.compile(r'(?<= from ")\.\.?/[^"]+(?=";$)', re.MULTILINE)


def render_report(report: Report, subject: Subject) -> str:
    """HTML that needs no server and no network."""
    templates = Environment(
        loader=PackageLoader("narrowcast.service.dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    return templates.get_template("report.html").render(
        report=report.model_dump(mode="json"),
        subject={"title": subject.title, "details": subject.details, "stem": subject.stem},
        styles=[_read(name) for name in _STYLES],
        icon=_data_url("image/svg+xml", _read("icon.svg")),
        import_map={"imports": _gather_modules(_ENTRY)},
        entry=_ENTRY,
        plotly=_packed_plotly(),
        nonce=secrets.token_urlsafe(),
    )


def _gather_modules(entry: str) -> dict[str, str]:
    """A data URL for `entry` and for all that it imports, by their paths."""
    modules: dict[str, str] = {}
    waiting = [entry]
    while waiting:
        if (name := waiting.pop()) not in modules:
            source, imported = _with_mapped_imports(name)
            modules[name] = _data_url("text/javascript", source)
            waiting += imported
    return modules


def _with_mapped_imports(name: str) -> tuple[str, list[str]]:
    """Nothing is relative to a data URL, so each import must name a key of the import map."""
    imported = []

    def resolve(relative: re.Match[str]) -> str:
        imported.append(posixpath.normpath(posixpath.join(posixpath.dirname(name), relative[0])))
        return imported[-1]

    return _RELATIVE_IMPORT.sub(resolve, _read(name)), imported


@cache
def _packed_plotly() -> str:
    """Compressed, which more than halves the file."""
    return base64.b64encode(gzip.compress(plotly_script().read_bytes(), 6, mtime=0)).decode()


def _read(name: str) -> str:
    return schema_script() if name == SCHEMA_MODULE else (STATIC / name).read_text(encoding="utf-8")


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode()).decode()}"
