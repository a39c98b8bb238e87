"""With default session options, ONNX Runtime gives each op the precision that the plan does."""

import numpy as np
import pytest

from narrowcast.graph.editor import Editor
from tests.engine import checks, models
from tests.engine.nets import build_case

INT8 = {"objective": "coverage", "precisions": "int8"}


def sensitive_conv(n):
    """The third of five convolutions cannot take int8."""
    h, sizes = n.image(3, 16), [3, 32, 64, 64, 64, 16]
    for index in range(5):
        c_in, c_out = sizes[index : index + 2]
        kernel = n.normal(c_out, c_in, 3, 3, scale=(2 / 9 / c_in) ** 0.5)
        if index == 2:
            kernel[np.arange(c_out), n.rng.integers(0, c_in, c_out), 1, 1] *= 25
        h = n.op("Relu", h) if index else h
        h = n.op("Conv", h, n.const(kernel), n.bias(c_out), pads=[1] * 4, kernel_shape=[3, 3])
    n.output(n.op("Identity", h, out="y"), ["batch", 16, 16, 16])


def in_int8(report, op_type):
    return sum(op.op_type == op_type and op.recipe == "int8-static" for op in report.ops)


def test_a_sensitive_conv_stays_in_fp32_among_integer_ones(tmp_path):
    case = build_case(sensitive_conv, tmp_path)
    report, tuned = checks.tune(*case, tolerance=0.03, **INT8)
    assert report.coverage > 0.5
    assert checks.integer_kernels(tuned)["Conv"] == in_int8(report, "Conv") < 5
    assert checks.distance(case[0], tuned, case[1]) < 0.03
    assert not any("against the plan" in warning for warning in report.warnings)


@pytest.mark.parametrize("name", ["Conv3", "Conv5", "Add6", "Concat8"])
def test_a_pin_inside_an_integer_region_holds(name, tmp_path):
    rules = [{"pattern": "*", "precisions": ["int8"]}, {"name": name, "precisions": ["fp32"]}]
    case, op_type = build_case(models.residual_convnet, tmp_path), name.rstrip("0123456789")
    report, tuned = checks.tune(*case, tolerance=0.3, rules=rules, **INT8)
    assert in_int8(report, "Conv") == 3 - (op_type == "Conv")
    assert checks.integer_kernels(tuned)[op_type] == (2 if op_type == "Conv" else 0)


def test_a_job_says_where_the_runtime_departs_from_the_plan(tmp_path, monkeypatch):
    def add_no_guard(self, op_type, *inputs, add=Editor.add, **options):
        return inputs[0] if op_type == "Sum" else add(self, op_type, *inputs, **options)

    monkeypatch.setattr(Editor, "add", add_no_guard)
    rules = [{"pattern": "*", "precisions": ["int8"]}, {"name": "Conv3", "precisions": ["fp32"]}]
    case = build_case(models.residual_convnet, tmp_path)
    report, _ = checks.tune(*case, tolerance=0.3, rules=rules, **INT8)
    assert any('runs "Conv3" in int8, against the plan' in each for each in report.warnings)
    assert next(op.precision for op in report.ops if op.name == "Conv3") == "int8"
