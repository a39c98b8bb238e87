"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Home = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="NARROWCAST_HOME",
        help="Folder for state and caches. [default: ~/.narrowcast]",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def resolve_home(home: Path | None) -> Path:
    return (home or Path("~/.narrowcast")).expanduser().resolve()
