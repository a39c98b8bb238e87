"""Runs each case's folder with whichever ONNX Runtime is on the path, and writes its outputs."""

import json
import multiprocessing
import platform
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def run(folder):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    outputs = []
    for feed in json.loads((folder / "feeds.json").read_text()):
        arrays = {
            n: np.array(data, dtype).reshape(shape) for n, (dtype, data, shape) in feed.items()
        }
        outputs += [output.ravel() for output in session.run(None, arrays)]
    np.concatenate(outputs).astype(np.float32).tofile(folder / "outputs.bin")


for name in sys.argv[1:]:
    if platform.machine() == "aarch64":  # QEMU would translate all code anew for each process
        run(Path(name))
        continue
    # A release may crash on what it does not know.
    process = multiprocessing.get_context("fork").Process(target=run, args=[Path(name)])
    process.start()
    process.join()
