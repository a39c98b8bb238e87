"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str | None, help: str, *names: str, envvar: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, envvar=envvar)


Home = Annotated[
    Path | None,
    option("DIR", "For state and caches. [default: ~/.narrowcast]", envvar="NARROWCAST_HOME"),
]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX file, a model folder, a zip or hf://OWNER/REPO[/PATH]."
    ),
]
Out = Annotated[
    Path | None,
    option("PATH", "The result. [default: MODEL.tuned.onnx, or FOLDER.tuned]", "-o", "--out"),
]
Force = Annotated[
    bool, typer.Option("--force", help="Let -o replace a folder that is not an earlier result.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def resolve_home(home: Path | None) -> Path:
    return (home or Path("~/.narrowcast")).expanduser().resolve()
