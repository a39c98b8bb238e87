"""Shows on standard error how far a command is."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from narrowcast.cli.tables import printable

Show = Callable[[str, float, str], None]
"""Takes the stage, the fraction done and a message."""
_QUIET_SECONDS = 60


@contextmanager
def show_progress() -> Iterator[Show]:
    """A bar in a terminal. Elsewhere, such as in a CI log, a line each stage and minute."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _line_per_stage(console)
        return
    columns = (
        TextColumn("{task.description:<9}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[message]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("start", total=1, message="")
        yield lambda stage, fraction, message: bar.update(
            task, description=stage, completed=fraction, message=printable(message)
        )


def _line_per_stage(console: Console) -> Show:
    seen, shown_at = set(), 0.0

    def show(stage: str, fraction: float, message: str) -> None:
        nonlocal shown_at
        if stage not in seen or time.monotonic() - shown_at > _QUIET_SECONDS:
            seen.add(stage)
            shown_at = time.monotonic()
            line = f"{fraction:4.0%} {stage:<9} {printable(message)}"
            print(line.rstrip(), file=console.file, flush=True)

    return show
