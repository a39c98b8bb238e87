"""`narrowcast worker`."""

from typing import Annotated

import typer

from narrowcast.cli.options import Home, resolve_home
from narrowcast.targets import DEVICE_KINDS

_DEVICES = "|".join(kind.address("N") for kind in DEVICE_KINDS.values())


def worker(
    home: Home = None,
    device: Annotated[str, typer.Option(metavar=_DEVICES, help="What to measure on.")] = "cpu",
    label: Annotated[
        list[str] | None, typer.Option(help="A name that a job's `device` can ask for. Repeatable.")
    ] = None,
    supervised: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run queued jobs. Their database is that of --home, or NARROWCAST_DATABASE_URL."""
    from narrowcast.workers.signals import stop_event

    stopping = stop_event(supervised=supervised)  # before the slow imports

    from narrowcast.service.logs import configure_logging
    from narrowcast.service.settings import load_settings
    from narrowcast.workers.worker import run_worker

    configure_logging()
    run_worker(load_settings(resolve_home(home)), device, label or [], stopping)
