"""Runs the API on a socket."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from narrowcast.errors import InputError
from narrowcast.service.access.guard import is_loopback
from narrowcast.service.access.keys import has_keys
from narrowcast.service.app import create_app
from narrowcast.service.backend import Backend, open_backend
from narrowcast.service.jobs.notices import sending_notices
from narrowcast.service.settings import Settings
from narrowcast.service.slots import occupy_slot
from narrowcast.service.workers.registry import fail_hopeless_jobs

_DRAIN_SECONDS = 5
# Longer than clients and proxies keep an idle connection, or it could close under a request.
_IDLE_SECONDS = 75


class Server:
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        self._server, self._listener = uvicorn.Server(config), listener

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Answer requests until `stop` is called."""
        self._server.run([self._listener])

    def stop(self, *_: object) -> None:
        self._server.should_exit = True

    def stop_on_signals(self) -> None:
        """Otherwise uvicorn raises the signal again when it has stopped, skipping all clean-up."""
        signal.signal(signal.SIGTERM, self.stop)
        signal.signal(signal.SIGINT, self.stop)


@contextmanager
def open_server(settings: Settings, host: str, port: int) -> Iterator[Server]:
    """Bind the port of a server whose database has been migrated."""
    if not is_loopback(host):
        settings = settings.model_copy(update={"require_keys": True})
    with (
        open_backend(settings) as backend,
        occupy_slot(settings.home, "api") as slot,
        sending_notices(settings, backend.database),
    ):
        _check_keys(backend, host)
        with backend.database.write() as session:  # workers do so too, but there may be none
            fail_hopeless_jobs(session, settings)
        config = uvicorn.Config(
            create_app(backend, slot.scratch),
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        with _listen(host, port) as listener:
            yield Server(config, listener)


def _check_keys(backend: Backend, host: str) -> None:
    with backend.database.read() as session:
        if backend.settings.require_keys and not has_keys(session):
            raise InputError(
                f"serving on {host or 'every address'} needs an API key, and there is none: "
                "run `narrowcast keys create NAME` first, with the same --home"
            )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}; give another --host or --port"
        ) from None
    # Connections inherit this. Without it, each answer on a kept-alive one is 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
