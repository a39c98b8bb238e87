"""`narrowcast tune`: its own flags. `job_run` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from narrowcast.cli.job_flags import option, switch, with_job_flags
from narrowcast.cli.options import Force, Model, Out
from narrowcast.goals import GOALS


@with_job_flags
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
    objective: Annotated[str | None, option("|".join(GOALS), "[default: latency]")] = None,
    precisions: Annotated[
        str | None, option("P,P,...", "Of fp16, bf16, fp8, int8, int4. [default: the target's]")
    ] = None,
    holdout: Annotated[
        float | None, option("SHARE", "Kept for the verdict. [default: all the search spares]")
    ] = None,
    timeout: Annotated[float | None, option("SECONDS", "Limit the search's time.")] = None,
    max_trials: Annotated[int | None, option("N", "Plans to try at most. [default: 10]")] = None,
    full_range_int8: Annotated[
        bool | None, switch("--full-range-int8", "8-bit weights, for CPUs that do not saturate.")
    ] = None,
    keep_fp32_weights: Annotated[
        bool | None, switch("--keep-fp32-weights", "Cast weights to half precision at run time.")
    ] = None,
    lower_io: Annotated[
        bool | None, switch("--lower-io", "Let inputs and outputs become half precision.")
    ] = None,
    emulate: Annotated[
        bool | None, switch("--emulate", "Emulate a GPU target on the CPU. It is never confirmed.")
    ] = None,
) -> None:
    """Find the fastest, smallest or most accurate model.

    Exits with 0 for an accepted model, 1 for a failure, 2 for bad input, 3 when no plan within
    the tolerance gains enough or a limit is missed, and 4 when the evidence is weak. With 3 and 4
    the model and report are still written.
    """
    from narrowcast.cli.job_run import read_request, run_job

    raise typer.Exit(run_job(read_request(model, command.params)))
