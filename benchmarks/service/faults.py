"""100 small jobs on PostgreSQL and 3 workers, while processes and the database are killed."""

import argparse
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import psycopg

from benchmarks.service.harness import Bench, conclude, open_bench
from narrowcast.client import Client
from narrowcast.client.resources import JobState
from narrowcast.spec import Spec
from tests.service.processes import free_port, wait_for
from tests.service.samples import QUICK_JOB, cosine_between, write_data, write_model

JOBS, WORKERS = 100, 3
FAULTS = {"worker": 20, "database": 2, "api": 3}
PATIENCE_SECONDS = 1800


class Cluster:
    def __init__(self, bench: Bench, chance: random.Random) -> None:
        self._bench, self._chance, self._port = bench, chance, free_port()
        self.api = bench.serve(workers=0, port=self._port)
        self._new_homes = (f"machine-{number}" for number in itertools.count())
        self._workers = {h: bench.worker(h) for h in itertools.islice(self._new_homes, WORKERS)}

    def strike(self, victim: str) -> None:
        if victim == "database":
            self._bench.postgres.crash()
            time.sleep(5)
            self._bench.postgres.start()
        elif victim == "api":
            self.api.kill_all()
            self.api = self._bench.serve(workers=0, port=self._port)
        else:
            home = self._chance.choice(sorted(self._workers))
            worker = self._workers.pop(home)
            worker.popen.kill()
            worker.popen.wait()
            if self._chance.random() < 0.5:  # the machine is gone, so a peer must take over
                home = next(self._new_homes)
            self._workers[home] = self._bench.worker(home)

    def workers_alive(self) -> int:
        return sum(worker.popen.poll() is None for worker in self._workers.values())


def submit_all(url: str, folder: Path) -> list[str]:
    """Spread out, so that faults also hit submissions. Each seed is a search of its own."""
    with Client(url) as client:
        model = client.upload_model(write_model(folder / "model.onnx"))
        dataset = client.upload_dataset(write_data(folder / "data.npz"))
        ids = []
        for seed in range(JOBS):
            ids.append(client.submit(model.id, dataset.id, Spec(**QUICK_JOB, seed=seed)).id)
            time.sleep(1)
        return ids


def wait_until_ended(client: Client, count: int) -> None:
    def enough():
        time.sleep(0.5)
        return sum(job.finished_at is not None for job in client.jobs()) >= count

    wait_for(enough, patience=PATIENCE_SECONDS)


def has_valid_model(client: Client, job: JobState, folder: Path) -> bool:
    if job.status != "succeeded" or not job.result.accepted:
        return False
    [tuned] = client.download(job.id, folder / "tuned.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    return cosine_between(folder / "model.onnx", tuned) > 0.99


def endings(client: Client, job: JobState) -> int:
    lines = client.log(job.id)
    return sum(line.message.startswith(("succeeded", "failed", "cancelled")) for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    chance = random.Random(parser.parse_args().seed)
    victims = list(Counter(FAULTS).elements())
    schedule = sorted((chance.randrange(JOBS - 10), victim) for victim in victims)

    with open_bench("postgresql") as bench, ThreadPoolExecutor(1) as background:
        cluster, started = Cluster(bench, chance), time.monotonic()
        client = bench.stack.enter_context(Client(cluster.api.url))
        submitted = background.submit(submit_all, cluster.api.url, bench.folder)
        for after_jobs, victim in schedule:
            wait_until_ended(client, after_jobs)
            time.sleep(chance.uniform(0, 3))
            cluster.strike(victim)
        ids = submitted.result()
        wait_until_ended(client, JOBS)
        seconds = time.monotonic() - started

        jobs = list(client.jobs())
        with psycopg.connect(bench.variables["NARROWCAST_DATABASE_URL"]) as connection:
            [finishes] = connection.execute("SELECT sum(jobs) FROM job_totals").fetchone()
        figures = {
            "faults": FAULTS,
            "seconds": round(seconds),
            "statuses": Counter(job.status for job in jobs),
            "jobs_by_attempts": dict(sorted(Counter(job.attempts for job in jobs).items())),
            "ended_exactly_once": sum(endings(client, job) == 1 for job in jobs),
            "valid_models": sum(has_valid_model(client, job, bench.folder) for job in jobs),
            "workers_alive": cluster.workers_alive(),
        }
    claims = {
        "no job is lost or duplicated": sorted(job.id for job in jobs) == sorted(ids),
        "each job ends once": figures["ended_exactly_once"] == finishes == JOBS,
        "each model is valid": figures["valid_models"] == JOBS,
        "no worker dies unasked": figures["workers_alive"] == WORKERS,
    }
    conclude(figures, claims)


if __name__ == "__main__":
    main()
