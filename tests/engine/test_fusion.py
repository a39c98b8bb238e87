"""Fusions keep every output for all that a generation loop may feed, or else are left out."""

import os
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import narrowcast
from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import attention, fuse
from narrowcast.graph.save import save_final
from narrowcast.measure import builder
from narrowcast.measure.op_profiler import KernelTimes
from narrowcast.pipeline.convert import convert
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare
from narrowcast.report import Plan
from narrowcast.targets import TARGETS
from tests import generative_models as tiny
from tests.engine import checks, llamas
from tests.engine.applying import open_bench
from tests.engine.llamas import LAYERS, Style
from tests.engine.nets import BOOL, F32, build_case

STEPS = [(1, 5, 0), (3, 6, 0), (2, 1, 9), (3, 4, 7)]
"""Each has rows, new tokens and cached tokens."""


def fused(path, target="cpu"):
    network = Network({"model": ir.load(path)}, path.parent.parent)
    result = path.parent.with_name(path.name)
    save_final(fuse(network, TARGETS[target].fusions).models["model"], result, {})
    return result


def worst_distance(source, tuned, steps=STEPS, *, on_webgpu=False, **options):
    before, after = checks.session(source), checks.session(tuned, on_webgpu=on_webgpu)
    return np.max(
        [
            np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))
            for feed in (llamas.feed(before, *step, **options) for step in steps)
            for expected, found in zip(before.run(None, feed), after.run(None, feed), strict=True)
        ]
    )


def tune(folder, **options):
    texts = tiny.write_texts(folder.with_name("texts.txt"), count=12, lengths=(8, 10))
    defaults = {"metric": "kl", "tolerance": 0.01, "objective": "size", "precisions": "int8"}
    result = narrowcast.tune(folder, texts, **defaults | options)
    result.save(folder.with_name("tuned"))
    return result.report, folder.with_name("tuned") / "model.onnx"


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "10"))))
def test_any_style_of_decoder_is_fused_and_keeps_its_outputs(seed, tmp_path):
    style = Style.random(np.random.default_rng(seed))
    source = llamas.exported_folder(tmp_path / "model", style) / "model.onnx"
    ops = Counter(checks.op_types(result := fused(source)))
    assert (ops["MultiHeadAttention"], ops["Softmax"]) == (LAYERS, 0), style
    assert ops["RotaryEmbedding"] == (2 * LAYERS if style.rotated else 0), style
    assert ops["SkipSimplifiedLayerNormalization"] == LAYERS, style
    assert ops["Transpose"] == (2 * LAYERS if style.copies > 1 else 0), style
    checks.assert_valid_with_same_interface(source, result)
    assert worst_distance(source, result, first_position=100_000 * (seed % 2)) < 1e-5, style


def test_each_further_layer_adds_no_shape_arithmetic(tmp_path, monkeypatch):
    counts = []
    for layers in (2, 3):
        monkeypatch.setattr(llamas, "LAYERS", layers)
        source = llamas.exported_folder(tmp_path / str(layers), Style(copies=1)) / "model.onnx"
        counts.append(Counter(checks.op_types(fused(source))))
    fused_ops = {"MultiHeadAttention": 1, "SkipSimplifiedLayerNormalization": 1}
    assert counts[1] - counts[0] == {"MatMul": 4, "RotaryEmbedding": 2, "Mul": 1} | fused_ops


SIZES_THAT_INVITE_A_GUESS = {
    "short input": "head = Slice(x, zero, eight, one) count = Shape<start=1>(head)",
    "size as a truth": "n = Shape<start=1>(x) any = Cast<to=9>(n) count = Cast<to=7>(any)",
}


@pytest.mark.parametrize("case", SIZES_THAT_INVITE_A_GUESS)
def test_only_what_holds_at_every_length_is_folded(case, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        scaled (float[batch, length] x) => (float[batch, length] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] eight = {{8}}> {{
            {SIZES_THAT_INVITE_A_GUESS[case]}
            factor = Cast<to=1>(count)
            y = Mul(x, factor)
        }}""")
    (source := tmp_path / "model" / "model.onnx").parent.mkdir()
    onnx.save(model, source)
    feeds = [{"x": np.ones((1, length), np.float32)} for length in (4, 12)]
    assert checks.distance(source, fused(source), feeds) == 0


def test_both_branches_of_a_merged_decoder_are_fused(tmp_path):
    source = tiny.seq2seq_folder(tmp_path / "model") / "decoder_model_merged.onnx"
    ops = Counter(checks.op_types(fused(source)))
    assert (ops["MultiHeadAttention"], ops["Softmax"]) == (4, 0)


def test_a_fusion_that_would_change_the_outputs_is_left_out(tmp_path):
    folder = llamas.exported_folder(tmp_path / "model", Style(halves_differ=True))
    report, tuned = tune(folder)
    assert "fused rotary embedding" not in report.plan.rewrites
    assert report.rewrites["fused attention"] == LAYERS
    assert any('"fused rotary embedding" was left out' in note for note in report.notes)
    (work := tmp_path / "work").mkdir()
    job = Job(model=folder, data=tmp_path / "texts.txt", spec=report.spec, work_dir=work)
    assert (convert(job, report.plan, report).root / tuned.name).read_bytes() == tuned.read_bytes()


def test_a_plan_from_before_fusions_finds_the_nodes_that_it_names(tmp_path):
    folder = llamas.exported_folder(tmp_path / "model", Style())
    nodes = [node for node, _ in checks.typed_nodes(folder / "model.onnx")]
    recipes = {node.name: "fp16" for node in nodes if node.op_type == "MatMul"}
    (work := tmp_path / "work").mkdir()
    job = Job(model=folder, data=None, spec=narrowcast.Spec(), work_dir=work)
    converted = convert(job, Plan(target="cuda", recipes=recipes))
    assert checks.half_share(converted.root / "model.onnx") == 1


def test_a_fault_that_only_padding_shows_is_found_in_unpadded_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_FLOOR", -np.inf)  # a row that sees no key then gives NaN
    folder = llamas.exported_folder(tmp_path / "model", Style())
    texts = tiny.write_texts(tmp_path / "texts.txt")
    spec = narrowcast.Spec(metric="kl", batch_size=1)
    (work := tmp_path / "work").mkdir()
    with prepare(Job(model=folder, data=texts, spec=spec, work_dir=work)) as prepared:
        assert "fused attention" not in prepared.provenance.rewrites
        assert "fused rotary embedding" in prepared.provenance.rewrites


def test_a_model_that_gains_from_fusion_alone_is_delivered(tmp_path, monkeypatch):
    def twice_as_fast(*arguments):
        return benchmark(*arguments)._replace(speedup=2, least_speedup=2)

    benchmark = builder.benchmark
    monkeypatch.setattr(builder, "benchmark", twice_as_fast)
    folder = llamas.exported_folder(tmp_path / "model", Style())
    report, tuned = tune(
        folder, objective="latency", rules=[{"pattern": "*", "precisions": ["fp32"]}]
    )
    assert (report.accepted, report.plan.recipes) == (True, {})
    assert "MultiHeadAttention" in checks.op_types(tuned)
    assert worst_distance(folder / "model.onnx", tuned) < 1e-5


def pytorch_encoder(n):
    """Attention as PyTorch exports it: keys swapped between Reshapes, and a guard against NaN."""
    x = n.input("x", F32, ["batch", 8, 64], lambda i: n.normal(2, 8, 64))
    seen = n.input("seen", BOOL, ["batch", 1, 8, 8], lambda i: n.rng.random((2, 1, 8, 8)) < 0.8)
    query, key, value = (
        n.op(
            "Transpose",
            n.op("Reshape", n.dense(x, 64, 64), n.ints([0, 8, 4, 16])),
            perm=[0, 2, 1, 3],
        )
        for _ in range(3)
    )
    swapped = n.op("Transpose", n.op("Reshape", key, n.ints([-1, 8, 16])), perm=[0, 2, 1])
    scores = n.op("MatMul", query, n.op("Reshape", swapped, n.ints([-1, 4, 16, 8])))
    mask = n.op("Where", seen, n.const(0), n.const(np.finfo(np.float32).min))
    weights = n.op("Softmax", n.op("Add", scores, mask))
    weights = n.op("Where", n.op("IsNaN", weights), n.const(0), weights)
    n.output(n.op("MatMul", weights, value, out="y"), ["batch", 4, 8, 16])


@pytest.mark.parametrize(
    ("objective", "fused_seconds", "expected"),
    [
        ("latency", 0, {"folded shape arithmetic", "fused attention"}),
        ("latency", 1, {"folded shape arithmetic"}),
        ("size", 0, set()),
    ],
)
def test_an_encoder_is_fused_only_where_that_is_timed_to_pay(
    objective, fused_seconds, expected, tmp_path, monkeypatch
):
    def seconds(self, signature):
        return fused_seconds if signature.startswith("MultiHeadAttention") else 0.01

    monkeypatch.setattr(KernelTimes, "__getitem__", seconds)
    model, data = build_case(pytorch_encoder, tmp_path)
    with open_bench(model, data, objective=objective) as bench:
        assert set(bench.rewrites) == expected
        tuned = bench.write([])
    assert ("IsNaN" in checks.op_types(tuned)) == (not expected)
    assert checks.distance(model, tuned, data) < 1e-5


def test_rules_on_its_parts_bind_a_fused_op(tmp_path):
    folder = llamas.exported_folder(tmp_path / "model", Style())
    graph = ir.load(folder / "model.onnx").graph
    first, second = (node for node in graph if node.op_type == "Softmax")
    scores = first.inputs[0].producer().inputs[0].producer()
    root = [node for node in graph if node.op_type == "Sqrt"][-1]
    rules = [
        {"name": scores.name, "precisions": ["fp32"]},
        {"op_type": "RotaryEmbedding", "precisions": ["fp32"]},
        {"name": root.name, "precisions": ["fp16"]},
    ]
    options = {"target": "cuda", "emulate": True, "objective": "coverage", "precisions": "fp16"}
    report, _ = tune(folder, rules=rules, **options)
    assert [report.plan.recipes.get(n.name) for n in (first, second, root)] == [
        None,
        "fp16",
        "fp16",
    ]
    assert "fused residual RMSNorm" not in report.rewrites
    assert {op.precision for op in report.ops if op.op_type == "RotaryEmbedding"} == {"fp32"}


@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 0.4), (np.float16, 0.8)])
def test_a_folder_from_genai_is_tuned_behind_its_own_interface(dtype, most, tmp_path):
    folder = llamas.genai_folder(tmp_path / "model", dtype)
    report, tuned = tune(folder)
    assert report.size.ratio < most
    assert 0 < worst_distance(folder / "model.onnx", tuned, STEPS[:3], padded=False) < 0.1
    sessions = map(checks.session, (folder / "model.onnx", tuned))
    before, after = ([v.type for v in each.get_outputs()] for each in sessions)
    assert before == after


@pytest.mark.gpu
def test_fused_attention_runs_in_fp16_on_webgpu_with_padding(tmp_path):
    folder = llamas.exported_folder(tmp_path / "model", Style())
    options = {"target": "webgpu", "precisions": "fp16"}
    report, tuned = tune(folder, objective="coverage", **options)
    halves = [op.precision for op in report.ops if op.op_type == "MultiHeadAttention"]
    assert halves == ["fp16"] * LAYERS
    assert worst_distance(folder / "model.onnx", tuned, on_webgpu=True) < 0.02
