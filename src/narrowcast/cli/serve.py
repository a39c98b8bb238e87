"""`narrowcast serve`."""

import gc
from typing import Annotated

import typer

from narrowcast.cli.options import Home, resolve_home


def serve(
    host: Annotated[str, typer.Option(help="Any but a loopback address needs API keys.")] = (
        "127.0.0.1"
    ),
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    home: Home = None,
    workers: Annotated[
        int, typer.Option(min=0, help="CPU workers. Each GPU gets one more, unless this is 0.")
    ] = 1,
) -> None:
    """Run the API, the dashboard and local workers."""
    from narrowcast.service.logs import configure_logging
    from narrowcast.service.server import open_server
    from narrowcast.service.settings import load_settings
    from narrowcast.service.storage.schema import migrate
    from narrowcast.workers.hardware import gpus_to_serve
    from narrowcast.workers.supervisor import local_workers

    configure_logging()
    settings = load_settings(resolve_home(home))
    migrate(settings)
    gpus = gpus_to_serve() if workers else []
    with open_server(settings, host, port) as server:
        server.stop_on_signals()
        with local_workers(settings.home, gpus + ["cpu"] * workers):
            gc.freeze()  # or each full collection walks the libraries, and stalls every request
            print(f"Narrowcast is serving {server.url}", flush=True)
            server.run()
