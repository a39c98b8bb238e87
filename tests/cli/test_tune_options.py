import re

import pytest

from narrowcast.cli.spec_file import build_spec
from narrowcast.errors import SpecError
from narrowcast.spec import MetricSpec, Spec
from narrowcast.spec.preprocessing import Preprocessing
from tests.data.helpers import write


def spec_file(tmp_path, content):
    return write(tmp_path, {"spec": content}) / "spec"


def flags_of(command, name):
    listed = re.findall(r"^  (?:-o, )?--([\w-]+)", command(f"{name} --help"), re.MULTILINE)
    return {flag.replace("-", "_") for flag in listed}


def test_every_plain_option_has_a_flag(command):
    options = {*Spec.model_fields, *Preprocessing.model_fields}
    of_records = {"exact_plan", "metrics", "rules", "preprocessing"}
    assert options - flags_of(command, "tune") == of_records


def test_a_check_has_no_flag_that_only_steers_a_search(command):
    assert flags_of(command, "tune") - flags_of(command, "check") == {
        *("out", "force", "plan", "from_plan", "from_job", "objective", "precisions", "holdout"),
        *("max_trials", "full_range_int8", "keep_fp32_weights", "lower_io", "emulate", "layout"),
    }


def test_a_flag_s_help_gives_its_choices_and_its_default(command):
    shown = " ".join(command("tune --help").split())
    assert re.search(r"--target cpu\|openvino\|\S+ [^[]+ \[default: cpu\]", shown)
    assert re.search(r"--threads N [^[]+ \[default: all cores\]", shown)


@pytest.mark.parametrize(
    "content",
    [
        "tolerance: 1e-3\nbatch-size: 8\npreprocessing: {crop: 224, mean: 0.5}\n",
        '\ufeff{\r\n\t"tolerance": 0.001, "batch_size": 8,\r\n'
        '\t"preprocessing": {"crop": 224, "mean": [0.5]}}',
    ],
)
def test_flags_win_over_a_file(tmp_path, content):
    flags = {"batch_size": 4, "tolerance": None, "crop": "100x200", "server": "elsewhere"}
    expected = Spec(
        tolerance=0.001, batch_size=4, preprocessing={"crop": (100, 200), "mean": [0.5]}
    )
    assert build_spec(spec_file(tmp_path, content), flags) == expected


def test_a_repeatable_flag_that_is_not_given_leaves_the_file_s_value(tmp_path):
    file = spec_file(tmp_path, "state: {new_h: h}")
    assert build_spec(file, {"state": ()}).state == {"new_h": "h"}
    assert build_spec(file, {"state": ("a=b", "c=d")}).state == {"a": "b", "c": "d"}


def test_requirements_and_buckets_from_flags():
    spec = build_spec(
        None, {"also": ["kl", "cosine:0.1:y[..., 4:]"], "buckets": "short=16, long=99"}
    )
    sliced = MetricSpec(name="cosine", tolerance=0.1, output="y[..., 4:]")
    assert spec.metrics == (MetricSpec(name="kl"), sliced)
    assert spec.buckets == {"short": 16, "long": 99}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tolerence: 0.1", 'no option "tolerence" .did you mean "tolerance"'),
        ("metric: [cosine", "not valid YAML or JSON: .*line 1"),
        ("- cosine", "must map options to values"),
        ("metric: !!python/name:os.getcwd", "not valid YAML"),
        ("preprocessing: {resize: big}", "preprocessing.resize: write one side"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, content, message):
    with pytest.raises(SpecError, match=message):
        build_spec(spec_file(tmp_path, content), {})
