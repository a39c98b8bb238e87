"""`narrowcast tune`: its own flags. `job_run` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from narrowcast.cli.options import Force, Model, Out, option


def tune(
    command: typer.Context,
    model: Model,
    data: Annotated[
        Path | None, option("PATH", "Samples: a file, folder or zip. [default: generated]")
    ] = None,
    out: Out = None,
    force: Force = False,
    plan: Annotated[Path | None, option("FILE", "Write the plan as JSON.")] = None,
    from_plan: Annotated[
        Path | None, option("FILE", "Check this plan or report first, and search only if it fails.")
    ] = None,
    from_job: Annotated[
        str | None, option("ID", "With --server: start from that job's plan.")
    ] = None,
) -> None:
    """Find the fastest, smallest or most accurate model.

    Exits with 0 for an accepted model, 1 for a failure, 2 for bad input, 3 when no plan within
    the tolerance gains enough or a limit is missed, and 4 when the evidence is weak. With 3 and 4
    the model and report are still written.
    """
    from narrowcast.cli.job_run import read_request, run_job

    raise typer.Exit(run_job(read_request(model, command.params)))
