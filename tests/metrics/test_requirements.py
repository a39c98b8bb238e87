import numpy as np
import pytest
from scipy import special

from narrowcast.data.batch import Batch
from narrowcast.errors import SpecError
from narrowcast.metrics.base import MismatchError, Pair
from narrowcast.metrics.choice import LabelForm
from narrowcast.metrics.custom import CustomMetric
from narrowcast.metrics.resolve import resolve_requirements
from narrowcast.spec.requests import parse_spec
from tests.data.helpers import signature, tokens, value
from tests.metrics.helpers import normal, requirement_for

IMAGE = value("image", ["batch", 3, 64, 64])
TWO_OUTPUTS = signature(IMAGE, outputs=[value("logits", ["batch", 4]), value("aux", ["batch", 9])])
Y = normal(0, 20, 6)


@pytest.mark.parametrize(
    ("source", "outputs", "has_labels", "expected"),
    [
        (IMAGE, {"logits": ["batch", 10]}, True, "accuracy"),
        (IMAGE, {"logits": ["batch", 10]}, False, "agreement"),
        (IMAGE, {"logits": ["batch", 21, 64, 64]}, False, "miou"),
        (IMAGE, {"boxes": ["n", 4], "labels": ["n"], "scores": ["n"]}, False, "map"),
        (IMAGE, {"logits": [1, 100, 92], "pred_boxes": [1, 100, 4]}, True, "map"),
        (IMAGE, {"output0": [1, 84, 8400]}, False, "map"),
        (IMAGE, {"age": ["batch", 1]}, True, "rmse"),
        (IMAGE, {"y": ["batch", 3, 128, 128]}, False, "relative_l2"),
        (*tokens("input_ids"), {"logits": ["batch", "length", 50257]}, False, "perplexity"),
        (*tokens("input_ids"), {"logits": ["batch", "length", 9]}, True, "accuracy"),
        (*tokens("input_ids"), {"logits": ["batch", 1]}, True, "spearman"),
        (*tokens("input_ids"), {"last_hidden_state": ["batch", "length", 384]}, True, "cosine"),
    ],
)
def test_the_metric_is_chosen_and_named(source, outputs, has_labels, expected):
    model = signature(source, outputs=[value(name, shape) for name, shape in outputs.items()])
    (requirement, *_), notes = resolve_requirements(
        parse_spec({}), model, labels=LabelForm() if has_labels else None
    )
    assert requirement.metric.name == expected
    assert notes[0].startswith(f"The metric is {expected}, because")


@pytest.mark.parametrize(
    ("shape", "labels", "expected"),
    [
        (["batch", 6], 1000 + Y, ["rmse"]),
        (["batch", 2, 3], Y.reshape(-1, 2, 3), ["rmse"]),
        (["batch", "horizon"], np.rint(10 * Y).astype(int), ["rmse"]),
        (["batch", 6], (Y > 1).astype(int), ["tag_f1", "tag_iou"]),
        (["batch", 6], Y > 1, ["tag_f1", "tag_iou"]),
        (["batch", 6], np.eye(6)[Y.argmax(1)], ["accuracy"]),
        (["batch", 6], special.softmax(Y, 1), ["accuracy"]),
        (["batch", "classes"], Y.argmax(1)[:, None], ["accuracy"]),
    ],
)
def test_the_metric_fits_the_labels(shape, labels, expected):
    model = signature(IMAGE, outputs=[value("y", shape)])
    found, _ = resolve_requirements(parse_spec({}), model, labels=LabelForm.of([labels]))
    assert [each.metric.name for each in found] == expected


LANGUAGE = signature(*tokens("input_ids"), outputs=[value("logits", ["batch", "length", 5000])])
HEADS = signature(
    IMAGE,
    outputs=[
        *(value(name, ["batch", 4]) for name in ("logits", "colour_logits", "embedding", "box")),
        value("seg", ["batch", 2, 64, 64]),
        value("count", ["batch"], "int64"),
    ],
)
GUARDS = [
    ("agreement", ["colour_logits", "count"], 0.02),
    ("cosine", ["embedding"], 0.02),
    ("relative_l2", ["box"], 0.02),
    ("miou", ["seg"], 0.02),
]


@pytest.mark.parametrize(
    ("model", "options", "guards"),
    [
        (HEADS, {}, GUARDS),
        (HEADS, {"metric": "top2"}, GUARDS),
        (HEADS, {"metric": "cosine"}, []),
        (HEADS, {"ignore_output": ["seg", "box"]}, GUARDS[:2]),
        (HEADS, {"metrics": [{"name": "miou", "output": "seg"}]}, GUARDS[:3]),
        (TWO_OUTPUTS, {"ignore_output": "logits"}, []),
        (TWO_OUTPUTS, {"metric": "mae", "absolute": True}, [("relative_l2", ["aux"], 0.01)]),
        (
            TWO_OUTPUTS,
            {"metrics": [{"name": "cosine", "output": "aux[:, 4:]"}]},
            [("relative_l2", ["aux"], 0.02)],
        ),
        (
            TWO_OUTPUTS,
            {"metrics": [{"name": "cosine", "output": f"aux[:, {s}]"} for s in (":4", "4:")]},
            [],
        ),
        (LANGUAGE, {}, [("kl", ["logits"], 0.02)]),
        (LANGUAGE, {"metric": "perplexity"}, []),
    ],
)
def test_what_no_requirement_reads_is_guarded(model, options, guards):
    spec = parse_spec({"tolerance": 0.02} | options)
    found = resolve_requirements(spec, model, labels=LabelForm())[0]
    own = [each for each in found if each.is_guard]
    assert [(g.metric.name, g.reads(model.members[0]), g.tolerance) for g in own] == guards


def test_a_probes_inner_outputs_are_not_taken_for_a_detectors_heads():
    heads = {"logits": normal(0, 1, 5, 4), "pred_boxes": special.expit(normal(1, 1, 5, 4))}
    inner = {"/bbox_predictor/Add_out": np.array([1, 5, 4]), **heads}
    pairs = requirement_for("map", heads).pairs(heads, inner, Batch({}, (0,)))
    assert list(pairs) == ["pred_boxes, logits"]


def test_each_requirement_has_its_own_tolerance_and_output():
    further = [{"name": "rmse", "tolerance": 0.2, "output": "aux[:, 4:]"}]
    spec = parse_spec({"metric": "cosine", "tolerance": 0.1, "metrics": further})
    requirements, notes = resolve_requirements(spec, TWO_OUTPUTS, labels=None)
    outputs = {"logits": normal(0, 2, 4), "aux": normal(1, 2, 9)}
    cosine, rmse = (each.pairs(outputs, outputs, Batch({}, (0, 1))) for each in requirements)
    assert [(each.tolerance, each.absolute) for each in requirements] == [(0.1, False), (0.2, True)]
    assert list(cosine) == ["logits", "aux"]
    np.testing.assert_array_equal(rmse["aux[:, 4:]"].fp32, outputs["aux"][:, 4:])
    assert notes == ["The data has no labels, so rmse compares with fp32's output."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "acuracy"}, 'did you mean "accuracy"'),
        ({"output": "logit"}, 'no output "logit" .did you mean "logits"'),
        ({"output": "aux[:, 9:]"}, "selects nothing"),
        ({"ignore_output": ["axu"]}, 'no output "axu" to ignore .did you mean "aux"'),
        ({"ignore_output": ["logits", "aux"]}, "every output is ignored"),
        ({"output": "aux[a]"}, "no valid slice"),
        ({"metric": "top5"}, "with 4 classes"),
        ({"metric": "perplexity"}, 'needs an input named "input_ids"'),
    ],
)
def test_a_requirement_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(SpecError, match=message):
        resolve_requirements(parse_spec(options), TWO_OUTPUTS, labels=LabelForm())


class TestPairing:
    @staticmethod
    def pair(tuned, fp32, batch=None):
        requirement = requirement_for("relative_l2", {"y": Y})
        return requirement.pairs({"y": tuned}, {"y": fp32}, batch or Batch({}, (0,)))["y"]

    @pytest.mark.parametrize(
        ("tuned", "fp32", "fault"),
        [
            (np.array([1, np.nan]), np.array([1.0, 2]), "a NaN where fp32 has 2 (1 of 2 values)"),
            (np.full(2, -np.inf), np.array([1.0, 2]), "-infinity where fp32 has 1 (2 of 2 values)"),
            (np.ones(1), np.array([np.inf]), "1 where fp32 has infinity (1 of 1 values)"),
            (Y[:3], Y[:2], "the shape [3, 6] where fp32 has the shape [2, 6]"),
            ([Y], [Y, Y], "a sequence of 1 where fp32 has a sequence of 2"),
            ([Y, Y[0]], [Y, Y], "in item 1 the shape [6] where fp32 has the shape [20, 6]"),
            ({"a": 1.0}, {"b": 1.0}, 'other keys than fp32, which differ in "a", "b"'),
        ],
    )
    def test_a_new_nan_infinity_or_shape_is_named(self, tuned, fp32, fault):
        with pytest.raises(MismatchError) as raised:
            self.pair(tuned, fp32)
        assert str(raised.value) == f'output "y" has {fault}'

    def test_fp32s_own_infinities_must_match_and_are_left_out(self):
        fp32 = np.array([1, -np.inf, np.nan])
        assert self.pair(np.array([2, -np.inf, np.nan]), fp32).tuned.tolist() == [[2, 0, 0]]

    def test_sequences_of_maps_become_arrays(self):
        maps = [{"b": 0.75, "a": 0.25}, {"a": 1.0, "b": 0.0}]
        assert self.pair(maps, maps, Batch({}, (0, 1))).fp32.tolist() == [[0.25, 0.75], [1, 0]]

    def test_filler_rows_are_dropped(self):
        assert self.pair(Y[:4], Y[:4], Batch({}, (7, 8), filler_rows=2)).fp32.shape == (2, 6)


class TestCustomMetric:
    @staticmethod
    def terms(metric, samples=3):
        tuned, fp32 = (
            array if samples > 1 else array[None] for array in (Y[:samples] + 1, Y[:samples])
        )
        return metric.terms(Pair(tuned, fp32, Batch({}, tuple(range(samples)), np.arange(samples))))

    @pytest.mark.parametrize("samples", [1, 3])
    def test_it_sees_one_sample_with_its_batch_axis(self, samples):
        def own_logit(output, fp32_output, label):
            assert output.shape == fp32_output.shape == (1, 6)
            return output[0, label[0]]

        metric = CustomMetric(own_logit)
        assert (metric.name, metric.needs_labels) == ("own_logit", True)
        assert metric.score(self.terms(metric, samples)) == pytest.approx(
            Y.diagonal()[:samples].mean() + 1
        )

    def test_an_error_is_not_taken_for_a_score(self):
        def distance(output, fp32_output):
            return np.abs(output - fp32_output).mean()

        with pytest.raises(SpecError, match="higher_is_better=False"):
            self.terms(CustomMetric(distance))
        np.testing.assert_allclose(
            self.terms(CustomMetric(distance, higher_is_better=False)), 1, 1e-6
        )

    def test_a_function_of_the_wrong_form_is_refused(self):
        with pytest.raises(SpecError, match="must take"):
            CustomMetric(lambda output: 1.0)
        with pytest.raises(SpecError, match="return one finite number"):
            self.terms(CustomMetric(lambda output, fp32_output: output))
