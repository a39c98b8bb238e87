"""Know which release of ONNX Runtime first ran each feature of a model correctly.

`graph.requires` names the features. `releases.tsv` has those that the releases' own schemas and
kernels show, and `benchmarks/engine/list_releases.py` writes it.
"""

import csv
import functools
from importlib import resources

from narrowcast.targets.base import Target

OLDEST = "1.17"
"""No earlier release was looked at, so a feature that no table lists counts from this one."""
AFTER_DEQUANTIZE = "a float product after DequantizeLinear"
_FOUND_BY_RUNNING = {
    "MatMulNBits with bits=8": "1.23",  # 1.22 has it for x86, but not for WebAssembly
    "MultiHeadAttention with input 5": "1.22",  # a mask for all heads, in a batch of several rows
    AFTER_DEQUANTIZE: "1.22",  # 1.21 rounds its weight to int8 as it loads
}
"""The release before lists each of these features, but then fails or gives wrong results."""


def release_order(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def first_release(feature: str, target: Target) -> str:
    """The CPU's entries count for every target, since it takes the nodes that a GPU leaves."""
    tables = _listed(), _FOUND_BY_RUNNING, target.first_releases
    return max((table.get(feature, OLDEST) for table in tables), key=release_order)


@functools.cache
def _listed() -> dict[str, str]:
    lines = resources.files(__package__).joinpath("releases.tsv").read_text().splitlines()
    return {row["feature"]: row["release"] for row in csv.DictReader(lines, delimiter="\t")}
