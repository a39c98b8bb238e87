"""Runs one small job through `narrowcast serve`, with whichever Narrowcast is installed.

Its target is the first argument, or else the CPU.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from narrowcast.client import Client
from narrowcast.spec import Spec


def write_inputs(folder: Path) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        dense (float[batch, 256] x) => (float[batch, 256] y) { y = MatMul(x, w) }
    """)
    weight = random.normal(size=(256, 256)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", x=random.normal(size=(160, 256)).astype(np.float32))


def tune(url: str, folder: Path) -> None:
    with Client(url) as client:
        model = client.upload_model(folder / "model.onnx")
        dataset = client.upload_dataset(folder / "data.npz")
        spec = Spec(objective="size", metric="cosine", target=[*sys.argv, "cpu"][1])
        job = client.submit(model.id, dataset.id, spec)
        client.wait(job.id, timeout=300)
        report = client.report(job.id)
        client.download(job.id, folder / "tuned.onnx")
    if not report.passed:
        sys.exit(f"the job did not pass: {report.summary}")
    session = onnxruntime.InferenceSession(
        folder / "tuned.onnx", providers=["CPUExecutionProvider"]
    )
    session.run(None, {"x": np.ones((1, 256), np.float32)})
    print(report.summary)


def main() -> None:
    program = Path(sys.executable).with_name("narrowcast")
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        command = [program, "serve", "--port", "0", "--home", Path(folder, "home")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                tune(server.stdout.readline().rpartition(" ")[2].strip(), Path(folder))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
