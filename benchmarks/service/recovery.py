"""How long a cancel, a takeover and a restart take, with default settings."""

import time

from benchmarks.service.harness import Bench, conclude, open_bench, upload_slow_inputs
from narrowcast.client import Client
from narrowcast.spec import Spec
from tests.service.processes import free_port, has_ended, wait_for

CANCELS = 5


def seconds_until(condition) -> float:
    started = time.monotonic()
    wait_for(condition, patience=300)
    return round(time.monotonic() - started, 2)


def on_postgresql(bench: Bench) -> dict:
    client = bench.stack.enter_context(Client(bench.serve(workers=0).url))
    inputs, worker = upload_slow_inputs(client, bench.folder), bench.worker("first")

    def cancel(seed: int) -> float:
        job = client.submit(*inputs, Spec(seed=seed))
        process = worker.job_process()
        wait_for(lambda: client.job(job.id).stage)
        time.sleep(seed * 0.47)
        return seconds_until(lambda: client.cancel(job.id) and has_ended(process))

    slowest_cancel = max(cancel(seed) for seed in range(1, CANCELS + 1))

    job = client.submit(*inputs)
    wait_for(lambda: client.job(job.id).stage in ("solve", "verify"), patience=600)
    worker.popen.kill()
    bench.worker("second")  # the worst case: a new peer first waits out a whole grace period
    takeover = seconds_until(lambda: client.job(job.id).attempts == 2)
    client.wait(job.id, timeout=600)
    return {
        "slowest_cancel_seconds": slowest_cancel,
        "takeover_seconds": takeover,
        "resumed_from_cache": client.report(job.id).reused_cache,
    }


def on_sqlite(bench: Bench) -> dict:
    port = free_port()
    server = bench.serve(port=port)
    client = bench.stack.enter_context(Client(server.url))
    job = client.submit(*upload_slow_inputs(client, bench.folder))
    wait_for(lambda: client.job(job.id).stage)
    server.kill_all()
    started = time.monotonic()
    bench.serve(port=port)
    wait_for(lambda: client.job(job.id).attempts == 2)
    return {"restart_seconds": round(time.monotonic() - started, 2)}


def main() -> None:
    figures = {}
    for database, measure in {"postgresql": on_postgresql, "sqlite": on_sqlite}.items():
        with open_bench(database) as bench:
            figures |= measure(bench)
    claims = {
        "cancel within 2 s": figures["slowest_cancel_seconds"] < 2,
        "takeover within 90 s": figures["takeover_seconds"] < 90,
        "resumes from saved statistics": figures["resumed_from_cache"],
        "a restart does not wait out the grace period": figures["restart_seconds"] < 30,
    }
    conclude(figures, claims)


if __name__ == "__main__":
    main()
