"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Home = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="NARROWCAST_HOME",
        help="Folder for state and caches. [default: ~/.narrowcast]",
    ),
]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX file, a model folder, a zip or hf://OWNER/REPO[/PATH]."
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--out",
        metavar="PATH",
        help="The tuned model or folder. [default: MODEL.tuned.onnx, or FOLDER.tuned]",
    ),
]
Force = Annotated[
    bool, typer.Option("--force", help="Let -o replace a folder that is not an earlier result.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def option(metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def resolve_home(home: Path | None) -> Path:
    return (home or Path("~/.narrowcast")).expanduser().resolve()
