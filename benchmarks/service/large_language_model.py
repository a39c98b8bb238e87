"""A language model of over 2 GB is tuned through the service. Needs Linux and 40 GB of disk.

python -m benchmarks.service.large_language_model FOLDERS/gpt2_large
"""

import argparse
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.engine.replies import CONTEXT, NEW_TOKENS, perplexity
from benchmarks.engine.writers import OnnxWriter
from benchmarks.service.harness import conclude, open_bench
from benchmarks.service.large_model import peak_bytes
from narrowcast.client import Client
from narrowcast.spec import Spec

SPEC = Spec(metric="perplexity", tolerance=0.02, context=CONTEXT, new_tokens=NEW_TOKENS, threads=1)
TEST_TEXTS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    folder, peak = parser.parse_args().workload, 0
    with open_bench("sqlite") as bench:
        server, started = bench.serve(), time.monotonic()
        client = bench.stack.enter_context(Client(server.url))
        model = client.upload_model(folder / "model")
        job = client.submit(model.id, client.upload_dataset(folder / "tune.txt").id, SPEC)
        while (job := client.job(job.id)).status in ("queued", "running"):
            with suppress(OSError, TypeError):  # a process ends while it is read
                children = psutil.Process(server.popen.pid).children(recursive=True)
                peak = max([peak, *(peak_bytes(child.pid) for child in children)])
            time.sleep(0.5)
        client.download(job.id, tuned := bench.folder / "tuned")
        seconds, report = time.monotonic() - started, client.report(job.id)
        texts = np.load(folder / "test.npz")["input_ids"][:TEST_TEXTS]
        before, after = (
            perplexity(OnnxWriter(each, 0), texts) for each in (folder / "model", tuned)
        )
    figures = {
        "model_bytes": model.size_bytes,
        "seconds": round(seconds),
        "stage_seconds": {stage: round(own) for stage, own in report.stage_seconds.items()},
        "job_peak_bytes": peak,
        "test_loss": round(after / before - 1, 4),
        "summary": report.summary,
    }
    claims = {
        "the model is over 2 GB": model.size_bytes > 2**31,
        "memory stays under twice the model and 0.7 GB": 0 < peak < 2 * model.size_bytes + 7e8,
        "it was tuned within its tolerance": report.accepted and after / before - 1 < 0.02,
    }
    conclude(figures, claims)


if __name__ == "__main__":
    main()
