"""The flags of `tune`, `check` and `convert` that their own signatures do not declare."""

import functools
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from narrowcast.cli.options import AsJson, Home, option


def add_with_flags(
    app: typer.Typer, command: Callable[..., None], flags: Callable[[], Iterable[Parameter]]
) -> None:
    """Add a command that finds the values of further flags in its context's `params`.

    They are made only once the command is called, since the list of commands need not load `Spec`.
    """

    class WithFlags(TyperCommand):
        def make_context(self, *arguments: Any, **settings: Any) -> Any:
            alone = typer.Typer(add_completion=False, rich_markup_mode=None)
            alone.command()(_extended(command, list(flags())))
            return typer.main.get_command(alone).make_context(*arguments, **settings)

    app.command(cls=WithFlags)(command)


def _extended(command: Callable[..., None], flags: list[Parameter]) -> Callable[..., None]:
    own = signature(command).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{name: given[name] for name in own})

    run.__signature__ = Signature([*own.values(), *flags])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {flag.name: flag.annotation for flag in flags}
    return run


def job_flags(*, searches: bool) -> Iterator[Parameter]:
    from narrowcast.cli.spec_flags import spec_flags

    yield from spec_flags(searches=searches).values()
    yield from signature(_shared).parameters.values()


def convert_flags() -> list[Parameter]:
    from narrowcast.cli.spec_flags import spec_flags

    flags = spec_flags(searches=False) | signature(_shared).parameters.copy()
    return [flags[name] for name in ("context", "new_tokens", "state", "tokenizer", "preprocessor")]


def _shared(
    also: Annotated[
        list[str] | None, option("METRIC[:T[:OUTPUT]]", "A further requirement. May be repeated.")
    ] = None,
    tokenizer: Annotated[
        str | None, option("FILE", "Text: its tokenizer.json. [default: beside the data or model]")
    ] = None,
    preprocessor: Annotated[
        str | None,
        option("FILE", "A preprocessor_config.json. [default: beside the data or model]"),
    ] = None,
    labels: Annotated[
        Path | None,
        option("FILE", "Images, audio: a table of names and labels. Arrays: a .npy file."),
    ] = None,
    spec: Annotated[Path | None, option("FILE", "Options as YAML or JSON. Flags win.")] = None,
    report: Annotated[
        list[Path] | None, option("FILE", "Write the report, as .json or .html. May be repeated.")
    ] = None,
    server: Annotated[
        str | None, option("URL", "Run there. Its key comes from NARROWCAST_API_KEY.")
    ] = None,
    device: Annotated[
        str | None, option("NAME", "With --server: a worker's label or hardware.")
    ] = None,
    priority: Annotated[int | None, option("N", "With --server: higher runs first.")] = None,
    name: Annotated[
        str | None, option("NAME", "With --server: the model's name, for its history.", "--name")
    ] = None,
    tag: Annotated[
        list[str] | None, option("TAG", "With --server: tag the job. May be repeated.", "--tag")
    ] = None,
    home: Home = None,
    as_json: AsJson = False,
) -> None:
    """Declare the flags of `tune` and `check` that name a file or a place, and are no option."""
