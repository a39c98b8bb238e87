"""A language model of billions of parameters is tuned through the service. Needs 40 GB of disk.

python -m benchmarks.service.large_language_model MODEL TEXTS TUNED

MODEL is a folder or an hf:// address. `benchmarks/engine/load_folder.py` runs the result.
"""

import argparse
import time
from pathlib import Path

from benchmarks.engine.footprint import resident_bytes
from benchmarks.engine.replies import CONTEXT, NEW_TOKENS
from benchmarks.service.harness import conclude, open_bench
from narrowcast.client import Client
from narrowcast.spec import Spec

SPEC = Spec(tolerance=0.02, batch_size=1, context=CONTEXT, new_tokens=NEW_TOKENS, threads=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("tuned", type=Path)
    options, peak = parser.parse_args(), 0
    with open_bench("sqlite") as bench:
        server, started = bench.serve(), time.monotonic()
        client = bench.stack.enter_context(Client(server.url))
        model = client.upload_model(options.model)
        job = client.submit(model.id, client.upload_dataset(options.texts).id, SPEC)
        while (job := client.job(job.id)).status in ("queued", "running"):
            peak = max(peak, resident_bytes())
            time.sleep(0.25)
        client.download(job.id, options.tuned)
        seconds, report = time.monotonic() - started, client.report(job.id)
    figures = {
        "model_bytes": model.size_bytes,
        "seconds": round(seconds),
        "stage_seconds": {stage: round(own) for stage, own in report.stage_seconds.items()},
        "peak_bytes": peak,
        "summary": report.summary,
    }
    claims = {
        "the model is over 2 GB": model.size_bytes > 2**31,
        "the server and its job stay under 8 GB": peak < 8e9,
        "it was tuned within its tolerance": report.accepted,
    }
    conclude(figures, claims)


if __name__ == "__main__":
    main()
