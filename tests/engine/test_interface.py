"""Unusual inputs, outputs, weights and metadata survive tuning."""

import numpy as np
import onnx
import pytest

from tests.engine import checks
from tests.engine.nets import BOOL, F32, ROWS, WIDTH, build_case


def input_is_an_output(n):
    n.output(n.dense(n.rows(), out="y"))
    n.output("x")


def output_listed_twice(n):
    n.output(n.output(n.dense(n.rows(), out="y")))


def default_that_the_data_overrides(n):
    offset = n.const(np.zeros(WIDTH))
    n.input(offset, F32, [WIDTH], lambda i: n.normal(WIDTH))
    n.output(n.dense(n.op("Add", n.rows(), offset), out="y"))


def branch_returns_its_constant(n):
    yes, no = n.child("then"), n.child("else")
    yes.output(yes.bias(1, WIDTH), [None, WIDTH])
    no.output(no.dense(n.rows()), [None, WIDTH])
    flag = n.input("flag", BOOL, [], lambda i: np.array(i % 4 == 0))
    n.op("If", flag, then_branch=yes.graph(), else_branch=no.graph(), out="y")
    n.output("y", [None, WIDTH])


def sequence_map(n):
    body = n.child("body")
    body.output(body.dense(body.input("row", F32, [1, WIDTH])), [1, WIDTH])
    rows = n.op("SequenceMap", n.op("SplitToSequence", n.rows()), body=body.graph())
    n.output(n.op("ConcatFromSequence", rows, axis=0, out="y"), ROWS)


def function_owns_its_weight(n):
    f = n.child("fn")
    weight = f.op("Constant", value=onnx.numpy_helper.from_array(n.normal(WIDTH, WIDTH) / 11))
    f.op("MatMul", "a", weight, out="b")
    opsets = [onnx.helper.make_opsetid("", 17)]
    n.functions.append(onnx.helper.make_function("local", "Layer", ["a"], ["b"], f.nodes, opsets))
    n.opsets["local"] = 1
    n.output(n.op("Layer", n.op("Layer", n.rows(), domain="local"), domain="local", out="y"))


def weight_normalisation(n):
    direction = n.weight(WIDTH, WIDTH)
    weight = n.op("Div", direction, n.op("ReduceL2", direction, axes=[0]))
    n.output(n.op("MatMul", n.rows(), weight, out="y"))


def branch_that_nothing_reads(n):
    h, yes, no = n.dense(n.rows()), n.child("then"), n.child("else")
    for branch in (yes, no):
        branch.output(branch.dense(h))
    flag = n.input("flag", BOOL, [], lambda i: np.array(i % 2 == 0))
    n.op("If", flag, then_branch=yes.graph(), else_branch=no.graph())
    n.output(h)


def only_a_table(n):
    ids = n.input("ids", onnx.TensorProto.INT64, ["batch"], lambda i: n.rng.integers(99, size=3))
    n.output(n.op("Gather", n.weight(99, WIDTH), ids, out="y"))


@pytest.mark.parametrize(
    "case",
    [
        input_is_an_output,
        output_listed_twice,
        default_that_the_data_overrides,
        branch_returns_its_constant,
        sequence_map,
        function_owns_its_weight,
        weight_normalisation,
        branch_that_nothing_reads,
        only_a_table,
    ],
)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_interface_is_kept(case, target, tmp_path):
    model, data = build_case(case, tmp_path, samples=12)
    proto = onnx.load(model)
    onnx.helper.set_model_props(proto, {"z": "first", "a": "second"})
    onnx.save(proto, model)
    options = {"target": target, "precisions": "fp16", "emulate": True}
    options["objective"] = "size" if target == "cpu" else "coverage"
    report, tuned = checks.tune(model, data, **options)
    checks.assert_valid_with_same_interface(model, tuned)
    assert report.size.ratio < 0.6
    assert checks.distance(model, tuned, data) < 0.002


def test_a_setting_with_a_default_can_still_be_fed(tmp_path):
    def tempered(n):
        temperature = n.input(n.const(1), F32, [])
        n.output(n.op("Div", n.dense(n.rows()), temperature, out="y"))

    model, data = build_case(tempered, tmp_path)
    _, tuned = checks.tune(model, data, objective="size")
    warmer = [feed | {"const0": np.array(3, np.float32)} for feed in checks.feeds(data)]
    assert checks.distance(model, tuned, warmer) < 0.025
