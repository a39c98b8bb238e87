"""Starts the service, and tunes a sentence encoder through its HTTP API.

The sample sentences beside this file were written for Narrowcast by a language model.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
OPTIONS = ["--metric", "cosine", "--tolerance", "0.01", "--batch-size", "8", "--threads", "1"]
NARROWCAST = Path(sys.executable).with_name("narrowcast")
HOME = Path(".demo")


@contextmanager
def serving() -> Iterator[str]:
    HOME.mkdir(exist_ok=True)
    log_path = HOME / "serve.log"
    command = [NARROWCAST, "serve", "--port", "0", "--home", HOME]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            announcement = server.stdout.readline().strip()
            if not announcement:
                sys.exit(f"The service did not start:\n{log_path.read_text()}")
            print(announcement, flush=True)
            yield announcement.split()[-1]
        finally:
            server.terminate()


def main() -> int:
    print(f"Downloading {REPOSITORY} from Hugging Face (90 MB)...", flush=True)
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder, serving() as url:
        data = Path(folder, "sentences")
        data.mkdir()
        shutil.copy(Path(__file__).with_name("sentences.txt"), data)
        shutil.copy(tokenizer, data)
        output = HOME / "tuned.onnx"
        tune = [NARROWCAST, "tune", model, "--data", data, "--server", url, "-o", output]
        code = subprocess.run([*tune, *OPTIONS]).returncode
    if code == 0:
        print(f"\nTo open this job in the dashboard: .venv/bin/narrowcast serve --home {HOME}")
    return code


if __name__ == "__main__":
    sys.exit(main())
