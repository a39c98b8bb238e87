"""What the runs share."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from narrowcast.client import Client
from narrowcast.runtime.machine import core_count
from narrowcast.targets.cpu import this_cpu
from tests.service.postgres import Postgres
from tests.service.processes import Serve, Worker
from tests.service.samples import write_data


@dataclass(frozen=True)
class Bench:
    folder: Path
    postgres: Postgres | None
    variables: dict[str, str]
    stack: ExitStack

    def serve(self, **options) -> Serve:
        server = Serve(self.folder / "home", variables=self.variables, **options)
        return self.stack.enter_context(server)

    def worker(self, home: str) -> Worker:
        return self.stack.enter_context(Worker(self.folder / home, variables=self.variables))


@contextmanager
def open_bench(database: str) -> Iterator[Bench]:
    """An empty installation with default settings. Everything in it is gone afterwards."""
    with tempfile.TemporaryDirectory(prefix="narrowcast-") as folder, ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if database == "postgresql" else None
        variables = {"NARROWCAST_DATABASE_URL": postgres.create_database()} if postgres else {}
        yield Bench(Path(folder), postgres, variables, stack)


def chosen_database(description: str) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("database", choices=["postgresql", "sqlite"])
    return parser.parse_args().database


def dense_layers(source: str, width: int, depth: int) -> tuple[list, list]:
    """The nodes and weights of a stack of layers from `source` to `y`."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(depth):
        weight = random.normal(scale=(2 / width) ** 0.5, size=(width, width)).astype(np.float32)
        weights.append(numpy_helper.from_array(weight, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [source, f"w{layer}"], [f"product{layer}"]))
        source = "y" if layer == depth - 1 else f"active{layer}"
        nodes.append(helper.make_node("Relu", [f"product{layer}"], [source]))
    return nodes, weights


def save_model(path: Path, nodes: list, weights: list, source: onnx.ValueInfoProto, width: int):
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", width])
    graph = helper.make_graph(nodes, path.stem, [source], [result], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path)


def upload_slow_inputs(client: Client, folder: Path) -> tuple[str, str]:
    """A model and data that keep every core busy for a while."""
    width = 1024
    source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", width])
    save_model(folder / "slow.onnx", *dense_layers("x", width, 16), source, width)
    data = write_data(folder / "slow.npz", width=width, samples=2048)
    return client.upload_model(folder / "slow.onnx").id, client.upload_dataset(data).id


def conclude(figures: dict, claims: dict[str, bool]) -> None:
    print(json.dumps(figures | {"machine": f"{core_count()} cores of {this_cpu().name}"}, indent=2))
    if missed := [claim for claim, holds in claims.items() if not holds]:
        sys.exit(f"missed: {'; '.join(missed)}")
