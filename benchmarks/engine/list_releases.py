"""Asks each release of ONNX Runtime what it has, and writes narrowcast/targets/releases.tsv.

python -m benchmarks.engine.list_releases
"""

import json
from importlib import resources

import onnx

from narrowcast.targets.releases import release_order
from tests.engine.releases import RELEASES, install, run_script

CONTRIB = "com.microsoft"
DOMAINS = ("", "ai.onnx.ml")
OPEN_ENDED = 2**31 - 1
ASK = """
import json, sys
import onnxruntime
from onnxruntime.capi import _pybind_state as state

def loads(model):
    try:
        return bool(onnxruntime.InferenceSession(bytes.fromhex(model)))
    except Exception:
        return False

schemas = [
    [s.domain, s.name, s.since_version, list(s.attributes)]
    + [[each.typeStr for each in side] for side in (s.inputs, s.outputs)]
    + [{each.type_param_str: each.allowed_type_strs for each in s.type_constraints}]
    for s in state.get_all_operator_schema()
]
kernels = [
    [k.domain, k.op_name, *k.version_range, k.type_constraints]
    for k in state.get_all_opkernel_def()
    if k.provider == "CPUExecutionProvider"
]
numbers = [name for name, model in json.load(sys.stdin).items() if loads(model)]
print(json.dumps([numbers, schemas, kernels]))
"""


def stamped(ir_version: int = 8, **opsets: int) -> str:
    """A model that has nothing new but these numbers."""
    model = onnx.parser.parse_model("same (float x) => (float y) { y = Identity(x) }")
    model.ir_version = ir_version
    model.opset_import.extend(
        onnx.helper.make_opsetid(*each) for each in ({"": 13} | opsets).items()
    )
    return model.SerializeToString().hex()


NUMBERS = {
    "IR version": lambda number: stamped(number),
    "opset": lambda number: stamped(**{"": number}),
    "ai.onnx.ml opset": lambda number: stamped(**{"ai.onnx.ml": number}),
}


def is_function(domain: str, op_type: str, version: int) -> bool:
    """Without a kernel, the runtime replaces such an op with its definition."""
    if not onnx.defs.has(op_type, version, domain):
        return False
    schema = onnx.defs.get_schema(op_type, version, domain)
    return schema.has_function or schema.has_context_dependent_function


def op_features(schemas: list, kernels: list) -> dict[str, str]:
    """Each feature that has a CPU kernel, with a feature that any model with it has too."""
    found = {}
    for domain, op_type, since, attributes, inputs, outputs, allowed in schemas:
        own = [
            types
            for *name, first, last, types in kernels
            if name == [domain, op_type] and (first == since or first < since <= last < OPEN_ENDED)
        ]
        if not own or domain not in (CONTRIB, *DOMAINS) or is_function(domain, op_type, since):
            continue
        op = op_type if domain == CONTRIB else f"{op_type}-{since}"
        found[op] = f"{domain} opset {since}".lstrip()
        if domain == CONTRIB:
            parts = [*attributes, *(f"input {n}" for n in range(len(inputs)))]
            parts += [f"output {n}" for n in range(len(outputs))]
            found |= {f"{op} with {part}": op for part in parts}
        # The first of two equal type variables says it all.
        for variable, direction in (
            dict.fromkeys(outputs[:1], "to") | dict.fromkeys(inputs[:1], "from")
        ).items():
            names = {*allowed.get(variable, ())}
            names &= {name for types in own for name in types.get(variable, names)}
            dtypes = {name[7:-1] for name in names if name.startswith("tensor(")}
            dtypes |= {"float16"} if "float" in dtypes else set()  # the runtime adds casts
            # A GPU has its own bfloat16 kernels, which its target states as a whole.
            found |= {f"{op} {direction} {dtype}": op for dtype in dtypes - {"bfloat16"}}
    return found


def main() -> None:
    probes = {f"{kind} {n}": make(n) for kind, make in NUMBERS.items() for n in range(1, 60)}
    firsts: dict[str, str] = {}
    for release in RELEASES:
        answer = run_script(install(release), "-c", ASK, input=json.dumps(probes))
        numbers, schemas, kernels = json.loads(answer)
        implied = dict.fromkeys(numbers, "") | op_features(schemas, kernels)
        firsts = {feature: firsts.get(feature, release) for feature in implied}
    major, minor = release_order(RELEASES[-1])
    rows = {
        feature: release
        for feature, release in firsts.items()
        if release_order(release) > release_order(firsts.get(implied[feature], RELEASES[0]))
    }
    for kind in NUMBERS:
        newest = max(n for n in range(60) if f"{kind} {n}" in firsts)
        rows[f"{kind} {newest + 1}"] = f"{major}.{minor + 1}"
    lines = ["feature\trelease", *sorted(f"{name}\t{release}" for name, release in rows.items())]
    resources.files("narrowcast.targets").joinpath("releases.tsv").write_text(
        "\n".join(lines) + "\n"
    )


if __name__ == "__main__":
    main()
