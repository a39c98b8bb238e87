"""Polling and listing with 100,000 stored jobs, with API keys, while a job runs."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import sqlalchemy as sa

from benchmarks.service.harness import chosen_database, conclude, open_bench, upload_slow_inputs
from narrowcast.client import Client
from narrowcast.service.settings import Settings
from narrowcast.service.storage.database import Database, database_url
from narrowcast.service.storage.tables import JobRow
from narrowcast.spec import Spec
from tests.service.processes import run_command, wait_for

FEW, MANY = 10_000, 100_000
CLIENTS, LIST_CLIENTS, POLL_SECONDS = 50, 10, 60
LISTINGS = 300
NOISE = 1.1


@dataclass(frozen=True)
class Site:
    """A running service with `size` stored jobs."""

    size: int
    url: str
    key: str
    client: Client
    inputs: tuple[str, str]


class Poller:
    """The standard library's client, which takes the least CPU time from the server."""

    def __init__(self, url: str, key: str) -> None:
        self._connection = HTTPConnection(urlsplit(url).netloc)
        self._headers = {"Authorization": f"Bearer {key}"}

    def milliseconds(self, path: str, due: float) -> float:
        """From when the request was due, so that a stall counts against those behind it too."""
        time.sleep(max(due - time.monotonic(), 0))
        self._connection.request("GET", path, headers=self._headers)
        response = self._connection.getresponse()
        if response.read() and response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        return (time.monotonic() - due) * 1000

    def close(self) -> None:
        self._connection.close()


def stored_id(number: int) -> str:
    return f"{number:024x}"


def copy_job(database: Database, job_id: str, numbers: range) -> None:
    """Store copies of a finished job's row. One in a hundred is marked as failed."""
    table = JobRow.__table__
    with database.write() as session:
        row = dict(session.execute(sa.select(table).filter_by(id=job_id)).mappings().one())
    row["idempotency_key"] = None
    for start in numbers[::1000]:
        copies = [
            row | {"id": stored_id(n), "status": "succeeded" if n % 100 else "failed"}
            for n in range(start, start + 1000)
        ]
        with database.write() as session:
            session.execute(sa.insert(table), copies)
    if not database.is_sqlite:  # as autovacuum does within a minute
        with database.write() as session:
            session.execute(sa.text("ANALYZE jobs"))


@contextmanager
def open_site(kind: str, size: int) -> Iterator[Site]:
    with open_bench(kind) as bench:
        home = bench.folder / "home"
        key = run_command(
            "keys", "create", "--home", home, variables=bench.variables
        ).stdout.strip()
        bench.variables["NARROWCAST_REQUIRE_KEYS"] = "true"
        url = bench.serve().url
        client = bench.stack.enter_context(Client(url, api_key=key))
        inputs = upload_slow_inputs(client, bench.folder)
        original = client.wait(client.submit(*inputs, Spec(max_trials=1)).id, timeout=600)

        settings = Settings(home=home, database_url=bench.variables.get("NARROWCAST_DATABASE_URL"))
        with closing(Database(database_url(settings))) as database:
            copy_job(database, original.id, range(size))
        yield Site(size, url, key, client, inputs)


def time_listings(sites: list[Site]) -> dict[int, dict[str, float]]:
    """The sites take turns, so that a change in the machine's speed meets both."""
    times = {site.size: defaultdict(list) for site in sites}
    with ExitStack() as stack:
        turns = [(site, stack.enter_context(closing(Poller(site.url, site.key)))) for site in sites]
        for _ in range(LISTINGS):
            turns.reverse()
            for site, poller in turns:
                queries = {
                    "first page": "",
                    "middle page": f"cursor={stored_id(site.size // 2)}",
                    "by status": "status=failed",
                    "by model": f"model_id={site.inputs[0]}",
                }
                for name, query in queries.items():
                    taken = poller.milliseconds(f"/v1/jobs?{query}", time.monotonic())
                    times[site.size][name].append(taken)
    return {
        size: {name: round(float(np.median(each)), 2) for name, each in by_query.items()}
        for size, by_query in times.items()
    }


def poll(url: str, key: str, path: str) -> list[float]:
    start = time.monotonic() + 1 + random.random()
    with closing(Poller(url, key)) as poller:
        return [poller.milliseconds(path, start + second) for second in range(POLL_SECONDS)]


def time_polling(site: Site) -> dict:
    """Enough jobs are queued that one is always running."""
    url, key, client = site.url, site.key, site.client
    jobs = [client.submit(*site.inputs, Spec(seed=seed)).id for seed in range(1, 21)]
    wait_for(lambda: client.job(jobs[0]).stage)
    single = itertools.cycle(f"/v1/jobs/{job}" for job in jobs)
    paths = ["/v1/jobs"] * LIST_CLIENTS + list(itertools.islice(single, CLIENTS - LIST_CLIENTS))
    with ThreadPoolExecutor(CLIENTS) as pool:
        times = np.concatenate(list(pool.map(lambda path: poll(url, key, path), paths)))
    if client.job(jobs[-1]).status != "queued":
        raise RuntimeError("the worker ran out of jobs: queue more")
    levels = {"p50": 50, "p99": 99, "max": 100}
    return {name: round(float(np.percentile(times, level)), 1) for name, level in levels.items()}


def main() -> None:
    kind = chosen_database(__doc__)
    with open_site(kind, MANY) as large:
        with open_site(kind, FEW) as small:
            listings = time_listings([small, large])
        polling = time_polling(large)

    few, many = listings[FEW], listings[MANY]
    claims = {
        "p99 under 100 ms": polling["p99"] < 100,
        "listing does not slow down": all(many[query] <= few[query] * NOISE for query in few),
    }
    conclude({"database": kind, "polling_ms": polling, "median_listing_ms": listings}, claims)


if __name__ == "__main__":
    main()
