"""Models that feed their state back are tuned and judged over whole streams."""

import numpy as np
import pytest

import narrowcast
from narrowcast.data.inspect import inspect_dataset
from narrowcast.graph.inspect import inspect_model
from narrowcast.graph.signature import MemberInfo, ModelInfo, ValueInfo
from narrowcast.inputs.admission import check_job
from narrowcast.workloads.state import find_state
from tests.engine import checks
from tests.engine.applying import open_bench
from tests.engine.nets import BOOL, F32, WIDTH, build_case

ROW = [1, WIDTH]
FP16 = {"target": "cuda", "emulate": True, "precisions": "fp16", "objective": "coverage"}
ON_WEBGPU = FP16 | {"target": "webgpu", "emulate": False}
ALL_FP16 = [{"pattern": "*", "precisions": ["fp16"]}]
MEAN_STATE = {"state": np.zeros(ROW, np.float32), "seen": np.zeros((1, 1), np.float32)}


def running_mean(n):
    """In fp16 the count stops at 2,048, and the mean stops moving long before."""
    frame = n.input("frame", F32, ROW, lambda i: 1 + n.normal(*ROW))
    state = n.input("state", F32, ROW, lambda i: n.normal(*ROW, scale=0.1))
    seen = n.input("seen", F32, [1, 1], lambda i: np.float32([[100 + i]]))
    h = n.op("Tanh", n.op("MatMul", frame, n.weight(WIDTH, WIDTH)))
    count = n.op("Add", seen, n.const(1), out="new_seen")
    mean = n.op("Add", state, n.op("Div", n.op("Sub", h, state), count), out="new_state")
    n.output(mean, ROW)
    n.output(n.dense(n.op("Sub", h, mean), out="y"), ROW)
    n.output(count, [1, 1])


def forgetful(n):
    """A recurrent cell that forgets within a few steps, and takes a setting."""
    rows = ["batch", WIDTH]
    x = n.op("Mul", n.input("frame", F32, rows), n.input("gain", F32, []))
    kept = n.op("MatMul", n.input("h", F32, rows), n.weight(WIDTH, WIDTH, fan_in=2 * WIDTH))
    n.output(
        n.dense(n.op("Tanh", n.op("Add", n.dense(x), kept), out="hn"), WIDTH, 4, "logits"),
        ["batch", 4],
    )
    n.output("hn", rows)


def branching(n):
    """Each branch of an If makes both the result and the state."""
    frame, state = n.rows("frame"), n.input("state", F32, ["batch", WIDTH])
    flag, branches = n.input("flag", BOOL, [], lambda i: np.array(i % 2 == 0)), {}
    for side in ("then", "else"):
        body = n.child(side)
        h = body.op("Tanh", body.op("Add", body.dense(frame), state))
        body.output(body.op("Sigmoid", body.dense(h)))
        body.output(h)
        branches[f"{side}_branch"] = body.graph()
    for name in n.op("If", flag, out=["y", "stateN"], **branches):
        n.output(name)


def frames(steps, seed=0):
    return 1 + np.random.default_rng(seed).standard_normal((steps, *ROW), np.float32)


def with_streams(build, folder, lengths, **arrays):
    model, data = build_case(build, folder, samples=0)
    for number, steps in enumerate(lengths):
        np.savez(data / f"{number}.npz", frame=frames(steps, number + 1), **arrays)
    return model, data


def play(path, stream, state, output, **options):
    session, results = checks.session(path, **options), []
    names = [value.name for value in session.get_outputs()]
    for frame in stream:
        made = dict(zip(names, session.run(None, {"frame": frame, **state}), strict=True))
        state = {k: made.get(f"new_{k}", made.get(f"{k}n", v)) for k, v in state.items()}
        results.append(made[output])
    return np.concatenate(results)


def error(tuned, fp32):
    return np.linalg.norm(tuned - fp32) / np.linalg.norm(fp32)


def lowered(report):
    return {op.name for op in report.ops if op.precision != "fp32"}


@pytest.mark.parametrize("options", [FP16, pytest.param(ON_WEBGPU, marks=pytest.mark.gpu)])
def test_single_steps_keep_the_states_path_in_fp32(options, tmp_path):
    model, data = build_case(running_mean, tmp_path)
    assert narrowcast.check(model, model, data).verdict == "unverified"
    report, _ = checks.tune(model, data, **options)
    assert lowered(report) & {"MatMul7"} and lowered(report) <= {"Sub6", "MatMul7", "Add8"}
    assert all("drift was not measured" in op.reason for op in report.ops[:6])
    assert any("drift was not measured" in warning for warning in report.warnings)
    assert report.metrics[0].output == "y"


def test_the_states_path_is_followed_into_branches(tmp_path):
    report, _ = checks.tune(*build_case(branching, tmp_path), objective="size")
    assert lowered(report) == {"then_MatMul4", "else_MatMul4"}
    assert inspect_model(tmp_path / "model.onnx").members[0].outputs[0].producer == "Sigmoid"


@pytest.mark.parametrize("options", [{"state": "none"}, {"rules": ALL_FP16}])
def test_a_user_can_lower_the_states_path(options, tmp_path):
    report, _ = checks.tune(*build_case(running_mean, tmp_path), **FP16, **options)
    assert "MatMul0" in lowered(report)
    assert any("nonetheless" in warning for warning in report.warnings) == ("rules" in options)


@pytest.mark.gpu
def test_a_model_tuned_on_short_streams_holds_on_a_long_one(tmp_path):
    model, data = with_streams(running_mean, tmp_path, [12, 16, 20])
    report, tuned = checks.tune(model, data, **ON_WEBGPU)
    assert {"MatMul0", "MatMul7"} <= lowered(report)
    assert any("not measured beyond" in warning for warning in report.warnings)
    # A stream that has run for 4,000 steps goes on with other frames.
    late = MEAN_STATE | {"seen": np.float32([[4000]])}
    outputs = play(tuned, frames(200), late, "y", on_webgpu=True)
    assert error(outputs[-20:], play(model, frames(200), late, "y")[-20:]) < 0.005


def test_state_that_outlasts_the_streams_keeps_only_its_loop_in_fp32(tmp_path):
    report, _ = checks.tune(*with_streams(running_mean, tmp_path, [30, 30, 30]), **FP16)
    kept = {op.name for op in report.ops if "streams' end" in op.reason}
    assert kept == {"Add2", "Sub3", "Div4", "Add5"}
    assert {"MatMul0", "MatMul7"} <= lowered(report)
    assert any("beyond their 30 steps" in warning for warning in report.warnings)


@pytest.mark.parametrize("lengths", [[4000], [4000, *[20] * 6]])
def test_drift_that_comes_late_is_not_averaged_away(lengths, tmp_path):
    def counter(n):
        """The count is exact in fp16 for 3,840 steps, and then stops."""
        count = n.op("Add", n.input("seen", F32, [1, 1]), n.const(1), out="new_seen")
        n.output(n.op("Mul", n.input("frame", F32, ROW), count, out="y"), ROW)
        n.output(count, [1, 1])

    case = with_streams(counter, tmp_path, lengths, seen=np.float32([[-1792]]))
    rules = [{"op_type": "Add", "precisions": ["fp16"]}]
    report, _ = checks.tune(*case, rules=rules, max_trials=1, **FP16)
    assert not report.accepted
    losses = [*(m.loss for m in report.metrics), *(t.loss for t in report.trials)]
    assert max(losses) > 0.02


def test_a_candidate_carries_its_own_state_from_zero(tmp_path):
    model, data = with_streams(forgetful, tmp_path, [40, 40, 40, 40], gain=np.float32(0.3))
    report, tuned = checks.tune(model, data, objective="size", tolerance=0.1, quote_samples=True)
    assert "MatMul1" in lowered(report)
    assert report.verdict == "likely"
    assert [warning for warning in report.warnings if "idle machine" not in warning] == []
    stream = np.load(data / report.changed_samples[0].name)["frame"]
    start = {"h": np.zeros(ROW, np.float32), "gain": np.array(0.3, np.float32)}
    ours, fp32 = (play(path, stream, start, "logits") for path in (tuned, model))
    assert report.metrics[0].loss == pytest.approx(
        max(error(ours, fp32), error(ours[-5:], fp32[-5:])), rel=1e-3
    )


def test_one_labelled_stream_is_enough(tmp_path):
    label = np.arange(64) % 4
    model, data = with_streams(forgetful, tmp_path, [64], gain=1.0, label=label)
    report, _ = checks.tune(model, data / "0.npz", objective="size", metric=None, tolerance=0.5)
    assert (report.metrics[0].name, report.verdict) == ("accuracy", "likely")
    assert any("one stream" in note for note in report.notes)


def test_calibration_sees_the_first_and_the_last_steps_in_a_few_runs(tmp_path):
    model, data = with_streams(running_mean, tmp_path, [1000, 1000])
    with open_bench(model, data, target="cuda", emulate=True) as bench:
        harness, seen = bench.harness, []

        def run_graph(graph, feed):
            seen.append(feed["seen"].item())
            return harness.workload.run_original(graph, feed)

        harness.workload.probe(next(harness.split.batches([0])), run_graph)
    assert (len(seen), min(seen), max(seen)) == (256, 0, 999)


def test_a_row_of_frame_scores_is_not_read_as_classes(tmp_path):
    def detector(n):
        x = n.op("Add", n.input("frame", F32, ["frames", WIDTH]), n.input("h", F32, ROW))
        n.output(n.op("Sigmoid", n.op("MatMul", x, n.weight(WIDTH)), out="probs"), ["frames"])
        n.output(n.op("ReduceMean", x, axes=[0], out="hn"), ROW)

    model, data = build_case(detector, tmp_path, samples=0)
    np.savez(data / "clip.npz", frame=frames(12).reshape(4, 3, WIDTH))
    with open_bench(model, data) as bench:
        workload, batch = bench.harness.workload, next(bench.harness.split.batches([0]))
        assert workload.run(batch, workload.run_original)["probs"].shape == (12, 1)


def pairs_of(inputs, outputs, shape=(1, 8)):
    def values(names, shape):
        return [ValueInfo(name=name, dtype="float32", shape=shape) for name in names]

    sides = {"inputs": values(["audio", *inputs], (1, 8)), "outputs": values(outputs, shape)}
    member = MemberInfo(name="m", opset=17, op_counts={}, **sides)
    model = ModelInfo(members=[member], size_bytes=0, sha256="")
    return {out: value.name for out, value in find_state(model, narrowcast.Spec())["m"].items()}


def test_usual_names_are_paired():
    usual = (
        "hn=h cn=c0 stateN=state state_out=state_in out_cache0=in_cache0 out_cache1=in_cache1 "
        "new_cached_key_0=cached_key_0 next_x=x r1o=r1i h_n=h_0 h1=h0 hidden=hidden.1 "
        "cache_last_time_next=cache_last_time output_states_1=input_states_1 new_c=c mem=prev_mem"
    )
    for output, name in (pair.split("=") for pair in usual.split()):
        assert pairs_of([name], ["y", output]) == {output: name}
    assert pairs_of(["h"], ["hn"], shape=(1, 9)) == {}
    others = (
        "wave_out=wave_in output_1=input_1 hidden_states_out=hidden_states out_cache1=in_cache0"
    )
    for output, name in (pair.split("=") for pair in others.split()):
        assert pairs_of([name], [output]) == {}


@pytest.mark.parametrize(
    ("options", "arrays", "message"),
    [
        ({"state": ["hm=h"]}, {}, 'no output "hm".*inputs "frame", "gain", "h".*"logits", "hn"'),
        ({"state": ["h=hn"]}, {}, "the output comes first, as in hn=h"),
        ({"state": ["logits=h"]}, {}, r'"logits" is float32 \[batch, 4\] but "h" is'),
        ({"state": "none"}, {}, "if that is a stream's steps, name the state"),
        ({"metric": "perplexity"}, {}, "perplexity reads whole texts"),
        ({"output": "logits[0]"}, {}, "would select steps"),
        ({}, {"gain": np.ones(7)}, 'number of steps.*"frame" has 8, "gain" has 7'),
        ({}, {"frame": np.ones((8, 1, 5))}, r"a step of 0.npz.*\[1, 5\]"),
        ({}, {"frame": frames(0)}, "0.npz has no steps"),
        ({}, {"label": 1}, "a label for each step"),
    ],
)
def test_bad_input_is_refused_before_the_job_starts(options, arrays, message, tmp_path):
    model, data = build_case(forgetful, tmp_path, samples=0)
    for name in ("0.npz", "1.npz"):
        np.savez(data / name, **{"frame": frames(8), "gain": 1.0} | arrays)
    with pytest.raises(narrowcast.InputError, match=message):
        check_job(inspect_model(model), inspect_dataset(data), narrowcast.Spec(**options))
