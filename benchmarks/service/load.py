"""Polling, listing and searching with 100,000 stored jobs, with API keys, while a job runs."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import sqlalchemy as sa

from benchmarks.service.harness import chosen_database, conclude, open_bench, upload_slow_inputs
from narrowcast.client import Client
from narrowcast.client.resources import SHORT_ID_LENGTH
from narrowcast.service.settings import Settings
from narrowcast.service.storage.columns import id_prefix
from narrowcast.service.storage.database import Database, database_url
from narrowcast.service.storage.tables import JobRow, TagRow
from narrowcast.spec import Spec
from tests.service.processes import run_command, wait_for
from tests.service.samples import QUICK_JOB, write_data, write_model

FEW, MANY = 10_000, 100_000
CLIENTS, LIST_CLIENTS, POLL_SECONDS = 50, 10, 60
LISTINGS = 60
NAMES = 20
FIRST_DAY = datetime(2020, 1, 1, tzinfo=UTC)
NOISE = 1.1


@dataclass(frozen=True)
class Site:
    """A running service with `size` stored jobs."""

    size: int
    url: str
    key: str
    client: Client
    folder: Path
    model_id: str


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


def stored_time(number: int) -> datetime:
    return FIRST_DAY + timedelta(minutes=10 * number)


def stored_id(number: int) -> str:
    return f"{id_prefix(stored_time(number))}{number:010x}"


def stored_facts(number: int) -> dict:
    """One job in a hundred has failed. All share one tag, and one in fifty has another."""
    return {
        "id": stored_id(number),
        "short_id": stored_id(number)[-SHORT_ID_LENGTH:],
        "created_at": stored_time(number),
        "status": "succeeded" if number % 100 else "failed",
        "model_name": f"model-{number % NAMES}",
        "tags": ["nightly"] if number % 50 else ["nightly", "released"],
        "idempotency_key": None,
    }


def queries(site: Site) -> dict[str, str]:
    """With either number of jobs, each of these finds a whole page, one job or none."""
    middle = site.size // 2
    day = f"{stored_time(middle):%Y-%m-%d}"
    return {
        "first page": "",
        "middle page": f"cursor={stored_id(middle)}",
        "by status": "status=failed",
        "by model": f"model_id={site.model_id}",
        "by name": "name=model-7",
        "by a part of a name": "search=EL-7",
        "by an absent name": "name=absent&status=succeeded",
        "by a common tag": "tag=nightly",
        "by a rare tag": "tag=released",
        "by short id": f"id={stored_id(middle)[-SHORT_ID_LENGTH:]}",
        "by date": f"since={FIRST_DAY:%Y-%m-%d}&before={day}",
        "by name, tag and date": f"name=model-7&tag=nightly&before={day}",
    }


def copy_job(database: Database, job_id: str, numbers: range) -> None:
    """Store copies of a finished job's row."""
    table = JobRow.__table__
    with database.write() as session:
        row = dict(session.execute(sa.select(table).filter_by(id=job_id)).mappings().one())
    for start in numbers[::1000]:
        copies = [row | stored_facts(number) for number in range(start, start + 1000)]
        tags = [{"tag": tag, "owner_id": copy["id"]} for copy in copies for tag in copy["tags"]]
        with database.write() as session:
            session.execute(sa.insert(table), copies)
            session.execute(sa.insert(TagRow.__table__), tags)
    if not database.is_sqlite:  # as the server does by itself, long before it has this many
        with database.read() as session:
            session.execute(sa.text("VACUUM ANALYZE"))
            session.execute(sa.text("CHECKPOINT"))


@contextmanager
def open_site(kind: str, size: int) -> Iterator[Site]:
    with open_bench(kind) as bench:
        home = bench.folder / "home"
        url = bench.serve().url
        key = run_command(
            "keys", "create", "--home", home, variables=bench.variables
        ).stdout.strip()
        client = bench.stack.enter_context(Client(url, api_key=key))
        # Any finished job will do for the copies, so it is a quick one.
        model = client.upload_model(write_model(bench.folder / "small.onnx"))
        dataset = client.upload_dataset(write_data(bench.folder / "small.npz"))
        original = client.wait(
            client.submit(model.id, dataset.id, Spec(**QUICK_JOB)).id, timeout=600
        )

        settings = Settings(home=home, database_url=bench.variables.get("NARROWCAST_DATABASE_URL"))
        with closing(Database(database_url(settings))) as database:
            copy_job(database, original.id, range(size))
        yield Site(size, url, key, client, bench.folder, model.id)


def time_listings(sites: list[Site]) -> dict[int, dict[str, float]]:
    """The sites take turns, so that a change in the machine's speed meets both."""
    times = {site.size: defaultdict(list) for site in sites}
    with ExitStack() as stack:
        turns = [(site, stack.enter_context(closing(Poller(site.url, site.key)))) for site in sites]
        for _ in range(LISTINGS):
            turns.reverse()
            for site, poller in turns:
                for name, query in queries(site).items():
                    taken = poller.milliseconds(f"/v1/jobs?{query}", time.monotonic())
                    times[site.size][name].append(taken)
    return {
        size: {name: round(float(np.median(each)), 2) for name, each in by_query.items()}
        for size, by_query in times.items()
    }


def poll(url: str, key: str, paths: list[str]) -> list[float]:
    """Ask once a second, for each of the paths in turn."""
    start, turns = time.monotonic() + 1 + random.random(), itertools.cycle(paths)
    with closing(Poller(url, key)) as poller:
        return [poller.milliseconds(next(turns), start + second) for second in range(POLL_SECONDS)]


def percentiles(times: list[list[float]]) -> dict[str, float]:
    levels = {"p50": 50, "p99": 99, "max": 100}
    return {name: round(float(np.percentile(times, level)), 1) for name, level in levels.items()}


def time_polling(site: Site) -> dict[str, dict[str, float]]:
    """Enough jobs are queued that one is always running. Half of the lists are searches."""
    url, key, client = site.url, site.key, site.client
    inputs = upload_slow_inputs(client, site.folder)
    jobs = [client.submit(*inputs, Spec(seed=seed)).id for seed in range(1, 21)]
    wait_for(lambda: client.job(jobs[0]).stage)
    searches = [f"/v1/jobs?{query}" for query in queries(site).values() if query]
    searching = LIST_CLIENTS // 2
    paths = [random.sample(searches, len(searches)) for _ in range(searching)]
    paths += [["/v1/jobs"]] * (LIST_CLIENTS - searching)
    paths += [[f"/v1/jobs/{jobs[n % len(jobs)]}"] for n in range(CLIENTS - LIST_CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        times = list(pool.map(lambda own: poll(url, key, own), paths))
    if client.job(jobs[-1]).status != "queued":
        raise RuntimeError("the worker ran out of jobs: queue more")
    return {"all": percentiles(times), "searches": percentiles(times[:searching])}


def main() -> None:
    kind = chosen_database(__doc__)
    with open_site(kind, MANY) as large:
        with open_site(kind, FEW) as small:
            listings = time_listings([small, large])
        polling = time_polling(large)

    few, many = listings[FEW], listings[MANY]
    claims = {
        "p99 under 100 ms": all(each["p99"] < 100 for each in polling.values()),
        "listing does not slow down": all(many[query] <= few[query] * NOISE for query in few),
    }
    conclude({"database": kind, "polling_ms": polling, "median_listing_ms": listings}, claims)


if __name__ == "__main__":
    main()
