"""`narrowcast check`: its own arguments. `job_run` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from narrowcast.cli.options import option


def check(
    command: typer.Context,
    original: Annotated[
        str, typer.Argument(metavar="ORIGINAL", help="The model in fp32, as tune takes it.")
    ],
    tuned: Annotated[
        str, typer.Argument(metavar="TUNED", help="The model to judge, from any tool.")
    ],
    data: Annotated[Path, option("PATH", "Samples: a file, folder or zip. All of them count.")],
) -> None:
    """Judge a tuned model against its original, without a search.

    Exits with 0 within the tolerance and the limits, 3 outside them, 4 when the evidence is weak,
    1 for a failure, and 2 for bad input.
    """
    from narrowcast.cli.job_run import read_request, run_job

    raise typer.Exit(run_job(read_request(original, command.params)))
