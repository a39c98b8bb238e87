"""The `narrowcast` command.

Every command's module is imported at start-up, so each imports its heavy dependencies inside
the command's function.
"""

import io
import sys
from functools import partial
from typing import Annotated

import typer

from narrowcast.cli import check, convert, doctor, jobs, keys, migrate, serve, tune, uploads, worker
from narrowcast.cli.job_flags import add_with_flags, convert_flags, job_flags
from narrowcast.errors import InputError, NarrowcastError
from narrowcast.errors.exhaustion import explain_exhaustion

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2

app = typer.Typer(
    name="narrowcast",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
add_with_flags(app, tune.tune, partial(job_flags, searches=True))
add_with_flags(app, check.check, partial(job_flags, searches=False))
add_with_flags(app, convert.convert, convert_flags)
app.command()(doctor.doctor)
app.command()(doctor.op_classes)
app.command()(serve.serve)
app.command()(worker.worker)
app.command()(migrate.migrate)
app.add_typer(jobs.app)
app.add_typer(uploads.commands_for("models"))
app.add_typer(uploads.commands_for("datasets"))
app.add_typer(keys.app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"narrowcast {version('narrowcast')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tune the precision of each op in an ONNX model, within an accuracy tolerance."""


def main() -> None:
    """Run a command. A fault that Narrowcast foresaw is one line, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    # As httpx loads, it tries to import its own command, and with that rich, click and pygments.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        with explain_exhaustion():
            app()
    except NarrowcastError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE)
