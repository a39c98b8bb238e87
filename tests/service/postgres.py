"""A real PostgreSQL server of our own, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from tests.service.processes import free_port, has_ended, wait_for


def find_programs() -> Path | None:
    """Debian keeps the server's programs off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, *, durable: bool = True) -> None:
        self._programs, self._port = find_programs(), free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="narrowcast-postgres-"))
        self._fsync = "on" if durable else "off"
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        options = ["--username=narrowcast", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        assert self._spawn("initdb", *options, "--locale=C").wait() == 0, self._log()
        self.start()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://narrowcast@127.0.0.1:{self._port}/{database}"

    def create_database(self) -> str:
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> None:
        self._server = self._spawn(
            "postgres", "-h", "127.0.0.1", "-p", str(self._port), "-k", "", f"--fsync={self._fsync}"
        )
        wait_for(self._answers)

    def crash(self) -> None:
        """An immediate shutdown: connections break, and the next start replays the log."""
        backends = psutil.Process(self._server.pid).children()
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()
        wait_for(lambda: all(map(has_ended, backends)))

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        if self._server.poll() is None:
            self.crash()
        shutil.rmtree(self._folder)

    def _spawn(self, program: str, *options: str) -> subprocess.Popen:
        command = [self._programs / program, "-D", self._folder / "data", *options]
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen(
                command, stdout=log, stderr=log, user=self._user, cwd=self._folder
            )

    def _answers(self) -> bool:
        assert self._server.poll() is None, self._log()
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False

    def _log(self) -> str:
        return (self._folder / "log").read_text()
