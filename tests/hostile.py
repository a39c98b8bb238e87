"""Small files that ask for unbounded work, and a process with a memory cap to try them in."""

import bz2
import io
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import onnx
from onnx import numpy_helper

from tests.service.processes import environment
from tests.service.samples import build_model

_CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))\n"
# Each thread's stack and buffers count towards the cap, so they must not grow with the machine.
_FEW_THREADS = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])\n"
_BLOCK = 2**24
_HEADER = '<ir_version: 9, opset_import: ["": 17, "own": 1]>'


def run_capped(code, *arguments, cwd, variables=None) -> subprocess.CompletedProcess:
    """Run Python with 1 GB of memory. The timeout only keeps a broken run from hanging."""
    command = [sys.executable, "-c", _CAP + _FEW_THREADS + code, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment(variables), capture_output=True, text=True, timeout=120
    )


def lying_zip(name: str, start: bytes, method: int) -> bytes:
    """A zip whose member claims to be `start`, but goes on with 1.3 GB of zeros."""
    blocks = 80
    if method == zipfile.ZIP_DEFLATED:
        packer = zlib.compressobj(wbits=-15)
        first, zeros = (
            packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH)
            for part in (start, bytes(_BLOCK))
        )
        packed = first + zeros * blocks + packer.flush()
    else:
        packed = _repeat_bzip2_block(start, blocks)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, packed)
        member = archive.filelist[0]
        member.compress_type, member.file_size, member.CRC = method, len(start), 0
    return buffer.getvalue()


def _repeat_bzip2_block(start: bytes, count: int) -> bytes:
    """Packing the zeros would take a quarter of a minute, so one packed block is repeated."""

    def block(content):
        bits = "".join(f"{byte:08b}" for byte in bz2.compress(content))
        return bits[32 : bits.rindex(f"{0x177245385090:048b}")]  # without header and trailer

    bits = block(start) + block(bytes(_BLOCK)) * count
    bits += "0" * (-len(bits) % 8)
    return b"BZh9" + int(bits, 2).to_bytes(len(bits) // 8)


def doubling_functions(levels: int, *, used=True, last="y = Neg(x)") -> onnx.ModelProto:
    """Each function calls the next twice."""
    bodies = [f"h = own.f{n + 1}(x) y = own.f{n + 1}(h)" for n in range(levels - 1)] + [last]
    head = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    functions = "".join(f"{head} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    call = "own.f0" if used else "Neg"
    graph = f"main (float[n, 4] x) => (float[n, 4] y) {{ y = {call}(x) }}"
    return onnx.parser.parse_model(_HEADER + graph + functions)


def copied_constant() -> onnx.ModelProto:
    """Few nodes, but 2 GB once each call has its own copy of a constant."""
    model = doubling_functions(12, last="c = Constant<value = float {1}>() y = Add(x, c)")
    weight = numpy_helper.from_array(np.zeros((2**16, 4), np.float32))
    model.functions[-1].node[0].attribute[0].t.CopyFrom(weight)
    return model


def many_nodes(count: int) -> bytes:
    """The nodes are empty, and take two bytes each. Protobuf merges what is written end to end."""
    nodes, length, prefix = b"\x0a\x00" * count, 2 * count, b""
    while length:
        prefix, length = prefix + bytes([length % 128 + 128 * (length > 127)]), length // 128
    return build_model().SerializeToString() + b"\x3a" + prefix + nodes


def endless_loop(when="Greater", body="w = Neg(v) d = Identity(c)") -> onnx.ModelProto:
    """The sample model, then a Loop that never ends if an input's peak is `when` than 0."""
    model = build_model()
    model.graph.node[-1].output[0] = "before"
    tail = onnx.parser.parse_graph(f"""tail (float[n, 128] x) => (float[n, 128] y) {{
        zero = Constant<value = float {{0}}>()
        peak = ReduceMax<keepdims = 0>(x)
        go = {when}(peak, zero)
        y = Loop("", go, before) <body = step (int64 i, bool c, float[n, 128] v)
            => (bool d, float[n, 128] w) {{ {body} }}>
    }}""")
    model.graph.node.extend(tail.node)
    return model
