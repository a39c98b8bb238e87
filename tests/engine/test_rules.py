import pytest

import narrowcast
from tests.engine import checks, hard_graphs, models
from tests.engine.nets import build_case


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return build_case(models.three_layers, tmp_path_factory.mktemp("rules"))


def precisions(case, rules, **options):
    report, _ = checks.tune(*case, rules=rules, **{"objective": "size", "tolerance": 0.3} | options)
    return {op.name: op.precision for op in report.ops if op.op_type in ("MatMul", "Gemm")}


def test_a_name_wins_over_a_pattern_and_a_pattern_over_a_type(case):
    rules = [
        {"name": "MatMul0", "precisions": ["fp32"]},
        {"op_type": "MatMul", "precisions": ["fp16"]},
        {"pattern": "MatMul[03]", "precisions": ["int8"]},
    ]
    rules += rules[:1] * 7000  # as many as a large model has ops
    assert precisions(case, rules) == {"MatMul0": "fp32", "MatMul3": "int8", "MatMul6": "fp16"}


def test_a_rule_on_an_attribute_sees_its_default_too(tmp_path):
    rules = [{"op_type": "Gemm", "attributes": {"transB": 0}, "precisions": ["fp32"]}]
    chosen = precisions(build_case(hard_graphs.gemm_attributes, tmp_path), rules)
    assert [name for name, precision in chosen.items() if precision == "fp32"] == ["Gemm3"]


def test_a_pin_that_breaks_the_tolerance_gives_no_model(case):
    rules = [{"name": "MatMul3", "precisions": ["int4"]}]
    report, _ = checks.tune(*case, rules=rules, objective="size", tolerance=0.001)
    assert not report.accepted
    assert "rule" in report.summary


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([{"name": "Matmul3"}], 'did you mean "MatMul3"'),
        ([{"op_type": "matmul"}], 'did you mean "MatMul"'),
        ([{"pattern": "Mul3"}], "whole name"),
        ([{"op_type": "MatMul", "attributes": {"alpha": 1}}], 'no such node sets "alpha"'),
        (
            [{"pattern": "Mat*"}, {"pattern": "*3", "precisions": ["int8"]}],
            'conflict on .*"MatMul3"',
        ),
        ([{"op_type": "Relu", "precisions": ["int4"]}], "cannot apply"),
    ],
)
def test_a_faulty_rule_is_explained(case, rules, message):
    with pytest.raises(narrowcast.SpecError, match=message):
        precisions(case, [{"precisions": ["fp32"]} | rule for rule in rules])
