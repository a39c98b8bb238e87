"""Small inputs that ask for unbounded work are refused, in a process with a memory cap."""

import io
import json
import time
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import inliner

from narrowcast.errors import DataError, LimitError
from narrowcast.files.archive import open_zip
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.graph.inspect import inspect_model
from narrowcast.graph.normalise import inline_functions
from tests import hostile

REFUSALS = """
import json, pathlib
from narrowcast.cli.spec_file import build_spec
from narrowcast.data.files import list_files
from narrowcast.data.numpy_files import load_npz
from narrowcast.errors import InputError
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.graph.inspect import inspect_model

def read_feed(path):
    files = list_files(path, path.name, pathlib.Path("work"), DEFAULT_LIMITS)
    load_npz(files.all[0], files)

readers = {".npz": read_feed, ".yaml": lambda path: build_spec(path, {})}
refusals = {}
for path in pathlib.Path("files").iterdir():
    try:
        readers.get(path.suffix, inspect_model)(path)
    except InputError as error:
        refusals[path.name] = str(error)
print(json.dumps(refusals))
"""


def array_file():
    np.save(buffer := io.BytesIO(), np.zeros(10_000))
    return buffer.getvalue()


def aliases():
    """Ten lines of YAML that stand for a billion values."""
    lines = (f"  l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 10)}]" for n in range(9))
    return "\n".join(["rules:", "  l0: &l0 x", *lines])


def echoes():
    """One text, whose aliases would take 2 GB to print."""
    return f"rules: [{{name: &a {'a' * 10**6}, precisions: [{'*a,' * 2000}]}}]"


def rules(count, **fields):
    return json.dumps({"rules": [{"name": "a", "precisions": ["fp32"]} | fields] * count})


CASES = {
    "bzip2.zip": (lambda: hostile.lying_zip("m.onnx", b"\x08", zipfile.ZIP_BZIP2), "damaged"),
    "bzip2.npz": (lambda: hostile.lying_zip("x.npy", array_file(), zipfile.ZIP_BZIP2), "damaged"),
    "deflate.npz": (lambda: hostile.lying_zip("x.npy", array_file(), 8), "damaged"),
    "doubling.onnx": (lambda: hostile.doubling_functions(22), "limit of 50,000 nodes"),
    "unused.onnx": (lambda: hostile.doubling_functions(22, used=False), "limit of 50,000 nodes"),
    "constant.onnx": (hostile.copied_constant, "134,217,728 bytes"),
    "recursive.onnx": (lambda: hostile.doubling_functions(3, last="y = own.f1(x)"), "calls itself"),
    "functions.onnx": (lambda: hostile.doubling_functions(5001), "5,001 functions"),
    "nodes.onnx": (lambda: hostile.many_nodes(10**6), "more nodes than the limit of 250,000"),
    "idle.onnx": (
        lambda: hostile.endless_loop(
            body="w = Constant<value = float[1] {0}>() d = Constant<value = bool {1}>()"
        ),
        "a Loop that computes nothing",
    ),
    "rules.yaml": (lambda: rules(90_000), "90,000 rules, over the limit of 20,000"),
    "long.yaml": (lambda: rules(2000, name="a" * 5000), "limit of 5,000,000 characters"),
    "values.yaml": (lambda: rules(1, precisions=[0] * 10**6), "limit of 500,000"),
    "aliases.yaml": (aliases, "limit of 500,000"),
    "echoes.yaml": (echoes, "limit of 5,000,000 characters"),
    "faults.yaml": (lambda: rules(2000, precisions=0), "; and 1,992 more"),
    "quoted.yaml": (lambda: json.dumps({"seed": "a" * 10**6}), "seed: "),
}


def test_each_is_refused_in_a_short_message_and_little_memory(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name, (build, _) in CASES.items():
        content = build()
        content = content.SerializeToString() if isinstance(content, onnx.ModelProto) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    done = hostile.run_capped(REFUSALS, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    refusals = json.loads(done.stdout)
    for name, (_, cause) in CASES.items():
        assert cause in refusals[name]
        assert len(refusals[name]) < 1000


def test_inlining_is_counted_exactly(tmp_path):
    onnx.save(hostile.doubling_functions(4), path := tmp_path / "model.onnx")
    nodes = 2 + 4 + 8 + 8
    assert inspect_model(path, limits=Limits(inlined_nodes=nodes))
    with pytest.raises(LimitError, match="inlining"):
        inspect_model(path, limits=Limits(inlined_nodes=nodes - 1))


def test_inlined_nodes_keep_the_names_that_plans_know():
    def names(model):
        return [(node.name, node.outputs[0].name) for node in model.graph]

    plain, ours = (ir.from_proto(hostile.doubling_functions(5)) for _ in range(2))
    inliner.InlinePass()(plain)
    inline_functions(ours)
    assert names(ours) == names(plain)


def test_inlining_makes_no_search_for_each_name():
    """That search takes forty times as long here, which is several times the limit."""
    model, started = ir.from_proto(hostile.doubling_functions(12)), time.thread_time()
    inline_functions(model)
    assert time.thread_time() - started < 4


def test_nesting_adds_up_through_calls(tmp_path):
    def branches(name, op):
        side = f"() => (float[n, 4] {name}) {{ {name} = {op}(x) }}"
        return f"y = If(x) <then_branch = a {side}, else_branch = b {side}>"

    model = hostile.doubling_functions(2, last=branches("inner", "Neg"))
    outer = onnx.parser.parse_node(branches("outer", "own.f1"))
    model.functions[0].ClearField("node")
    model.functions[0].node.append(outer)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert inspect_model(path, limits=Limits(graph_depth=2))
    with pytest.raises(LimitError, match="more than 1 deep"):
        inspect_model(path, limits=Limits(graph_depth=1))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_honest_zip_of_any_method_is_read_and_a_damaged_one_refused(tmp_path, method):
    members = {"empty": b"", "full": np.random.default_rng(0).bytes(200_000) + bytes(3 * 2**20)}
    with zipfile.ZipFile(path := tmp_path / "files.zip", "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)

    def read():
        with open_zip(path, path.name, DEFAULT_LIMITS, DataError) as archive:
            return {name: archive.read(name) for name in members}

    assert read() == members
    whole = path.read_bytes()
    path.write_bytes(whole[:1000] + bytes(100) + whole[1100:])
    with pytest.raises(DataError, match="damaged"):
        read()
