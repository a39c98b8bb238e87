import onnx
import pytest

from narrowcast.targets.cuda import kernel_types
from tests.engine import checks
from tests.engine.hard_graphs import CASES
from tests.engine.nets import build_case

NEED_NOT_GAIN = {"already_fp16", "nms_dynamic_output"}
BEYOND_THE_REFERENCE = {"contrib_ops", "opset7_convnet", "rnn_sequence_lens", "zipmap_classifier"}
TYPE_NAMES = {1: "float", 10: "float16", 16: "bfloat16"}
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


@every_case
def test_shrinks_on_the_cpu(case, tmp_path):
    model, data = build_case(case, tmp_path)
    report, tuned = checks.tune(model, data, objective="size")
    checks.assert_valid_with_same_interface(model, tuned)
    assert checks.distance(model, tuned, data) <= 0.025
    if case.__name__ not in NEED_NOT_GAIN:
        assert report.accepted
        assert checks.size(tuned) <= 0.75 * checks.size(model)


@every_case
def test_computes_in_fp16_for_cuda(case, tmp_path):
    model, data = build_case(case, tmp_path)
    options = {"target": "cuda", "precisions": "fp16", "objective": "coverage", "emulate": True}
    report, tuned = checks.tune(model, data, **options)
    checks.assert_valid_with_same_interface(model, tuned)
    true_halves = case.__name__ not in BEYOND_THE_REFERENCE
    assert checks.distance(model, tuned, data, true_halves=true_halves) <= 0.025
    checks.assert_no_redundant_casts(tuned)
    assert_kernels_exist(model, tuned)
    assert report.emulated
    assert report.latency.speedup is None
    if case.__name__ not in NEED_NOT_GAIN:
        assert checks.half_share(tuned) >= 0.5


@pytest.mark.parametrize(
    "name", ["constant_node_weights", "opset7_convnet", "resize_scales", "rnn_sequence_lens"]
)
def test_bf16_raises_the_opset_only_if_no_kernel_is_lost(name, tmp_path):
    model, data = build_case(next(case for case in CASES if case.__name__ == name), tmp_path)
    options = {"target": "cuda", "precisions": "bf16", "objective": "coverage", "emulate": True}
    _, tuned = checks.tune(model, data, **options)
    checks.assert_valid_with_same_interface(model, tuned)
    assert_kernels_exist(model, tuned)


def assert_kernels_exist(source, tuned):
    """A node that is new, or now takes half precision, has a kernel. So has any that had one."""

    def runs_on_cuda(path):
        opset = next(o.version for o in onnx.load(path).opset_import if not o.domain)
        found = {}
        for node, types in checks.typed_nodes(path):
            floats = [(index, dtype) for index, dtype in enumerate(types) if dtype in TYPE_NAMES]
            if floats and not node.domain and node.name:
                (index, dtype), schema = floats[0], onnx.defs.get_schema(node.op_type, opset)
                variable = schema.inputs[min(index, len(schema.inputs) - 1)].type_str
                listed = kernel_types(node.op_type, schema.since_version, variable)
                found[node.name] = dtype, TYPE_NAMES[dtype] in listed
        return found

    before = runs_on_cuda(source)
    for name, (dtype, has_kernel) in runs_on_cuda(tuned).items():
        assert has_kernel or before.get(name) == (dtype, False), name
