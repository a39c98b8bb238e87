"""What a job asks: one definition for the library, the CLI, the API and the dashboard."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from narrowcast.errors import SpecError
from narrowcast.goals import GOALS
from narrowcast.spec.migration import migrate_spec
from narrowcast.spec.options import Choice, option, search_only
from narrowcast.spec.preprocessing import Preprocessing
from narrowcast.targets import TARGETS
from narrowcast.targets.base import ONNX_RUNTIME, Precision
from narrowcast.targets.releases import OLDEST, release_order

if TYPE_CHECKING:
    TargetName = str
    Objective = str
else:  # validation and the API's schema list whatever is registered
    TargetName = Literal[*TARGETS]
    Objective = Literal[*GOALS]
TOLERANCE = 0.01
PLAN_OPTIONS = (
    *("target", "shape", "runtime_version"),
    *("full_range_int8", "keep_fp32_weights", "lower_io"),
)
"""A plan records these options of its job."""
_FEWEST_BYTES = 1000


def _parse_release(value: object) -> str | None:
    if value is None:
        return None
    text = f"{value:0<4}" if isinstance(value, float) else str(value)  # YAML reads 1.20 as 1.2
    found = re.fullmatch(r"([1-9]\.[0-9]{1,3})(\.[0-9]+)?", text.strip())
    if found is None or release_order(found[1]) < release_order(OLDEST):
        raise ValueError(f"give a release of ONNX Runtime from {OLDEST} on, such as 1.20")
    return found[1]


def _parse_shapes(value: object) -> object:
    listed = value.split(",") if isinstance(value, str) else value
    if isinstance(listed, list | tuple):
        pairs = [str(each).rpartition("=") for each in listed if str(each).strip()]
        if not all(name.strip() for name, _, _ in pairs):
            raise ValueError("write each shape as INPUT=SIZES, such as input_ids=1x128")
        listed = {name.strip(): sizes for name, _, sizes in pairs}
        if len(listed) < len(pairs):
            raise ValueError("an input can have only one shape")
    if not isinstance(listed, Mapping):
        return value
    return {n: re.split("[xX×]", s) if isinstance(s, str) else s for n, s in listed.items()}


Shapes = Annotated[
    dict[str, tuple[Annotated[int, Field(ge=1, le=2**24)], ...]], BeforeValidator(_parse_shapes)
]
Layout = Literal["hub", "triton", "mlflow"]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Release = Annotated[str | None, BeforeValidator(_parse_release)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class MetricSpec(_Frozen):
    """One accuracy requirement."""

    name: str = Field(title="Further metric")
    tolerance: Tolerance = Field(TOLERANCE, title="Its tolerance")
    absolute: bool = False
    output: str | None = option(
        None, "Its output", "A name, or a slice: y[..., 4:]", otherwise="automatic"
    )


class Rule(_Frozen):
    """Restricts the ops that match every given field to `precisions`. One precision pins them."""

    name: str | None = option(None, "Node name", "A node's exact name.")
    pattern: str | None = option(None, "Name pattern", "As in a shell: */attention/*")
    op_type: str | None = option(None, "Op type", "Such as MatMul.")
    attributes: dict[str, int | float | str | list[int]] = {}
    precisions: tuple[Precision, ...] = Field(
        min_length=1, title="Allowed precisions", description="Such as fp32, fp16."
    )

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if self.name is None and self.pattern is None and self.op_type is None:
            raise ValueError("a rule needs a name, a pattern or an op_type")
        return self


class Plan(BaseModel):
    """A recipe per op, by node name. An op that is not listed stays as it is."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    target: TargetName
    recipes: dict[str, str]
    full_range_int8: bool = False
    keep_fp32_weights: bool = False
    lower_io: bool = False
    runtime_version: Release = None
    shape: Shapes = {}
    rewrites: list[str] | None = Field(
        None, description="The exact rewrites to apply first. Null: those for the CPU's speed"
    )

    @property
    def is_empty(self) -> bool:
        return not self.recipes and not self.rewrites


class Spec(_Frozen):
    """The options of a job."""

    metric: str | None = option(
        None, "Metric", "How accuracy is scored.", otherwise="chosen from the outputs and labels"
    )
    tolerance: Tolerance | None = option(
        TOLERANCE,
        "Tolerance",
        "The loss allowed: 0.01 is 1% of the fp32 score. "
        "Under the accuracy objective, it binds only if it is given.",
        syntax="T",
    )
    absolute: bool = option(
        False, "Absolute tolerance", "The tolerance is not relative to the fp32 score."
    )
    output: str | None = option(
        None,
        "Output",
        "The model's output that the metric reads, or a slice of one: y[..., 4:]",
        otherwise="automatic",
    )
    metrics: tuple[MetricSpec, ...] = option((), "Metric", "Every further metric must hold too.")
    ignore_output: tuple[str, ...] = option(
        (),
        "Outputs to ignore",
        "Waives outputs, by name. Every other is held to fp32's.",
        repeats=True,
    )
    accept: Literal["likely", "unverified"] | None = option(
        None,
        "Accept",
        "Pass on weaker evidence: any likely verdict, or any but rejected.",
        otherwise="only strong evidence",
        choices=[
            Choice("likely", "Any likely verdict"),
            Choice("unverified", "Any verdict but rejected"),
        ],
    )
    confidence: float | None = option(
        None,
        "Confidence",
        "Accept only a plan that is confirmed at this level, such as 0.95.",
        syntax="LEVEL",
        ge=0.5,
        lt=1,
    )
    holdout: float | None = option(
        None,
        "Held-out share",
        "The share of the samples that is kept for the verdict.",
        syntax="SHARE",
        otherwise="all that the search can spare",
        search_only=True,
        gt=0,
        lt=1,
    )
    objective: Objective = option(
        "latency",
        "Objective",
        "What to aim for.",
        choices=[Choice(name, name.capitalize(), goal.summary) for name, goal in GOALS.items()],
        search_only=True,
    )
    target: TargetName = option(
        "cpu",
        "Target",
        "Where the model will run.",
        choices=[Choice(name, target.title, target.summary) for name, target in TARGETS.items()],
    )
    precisions: tuple[Precision, ...] | None = option(
        None,
        "Precisions",
        "fp32 is always allowed, where the target has it.",
        otherwise="all the target's",
        search_only=True,
    )
    batch_size: int | None = option(
        None,
        "Batch size",
        "As you will deploy it. With 1, the result may hold for single samples only.",
        otherwise="any, timed at 1",
        ge=1,
        le=65536,
    )
    shape: Shapes = option(
        {},
        "Fixed shapes",
        "For an NPU: an input's one shape, such as input_ids=1x128.",
        syntax="INPUT=1x128",
        otherwise="the data's largest",
        repeats=True,
    )
    threads: int | None = option(
        None, "Threads", "As you will deploy it.", otherwise="all cores", ge=1, le=1024
    )
    group_column: str | None = option(
        None,
        "Group column",
        "The column or array with each sample's query or other group, or none.",
        otherwise="usual names",
        min_length=1,
        coerce_numbers_to_str=True,
    )
    context: int | None = option(
        None,
        "Context",
        "For generated text: the tokens in a prompt.",
        otherwise="the data's median",
        ge=1,
        le=2**20,
    )
    new_tokens: int | None = option(
        None,
        "New tokens",
        "For generated text: the tokens in a reply.",
        otherwise="usually 64",
        ge=1,
        le=2**16,
    )
    state: Literal["none"] | dict[str, str] = option(
        {},
        "State",
        "Outputs that are fed back as inputs, such as new_h=h, or none.",
        syntax="OUT=IN",
        otherwise="usual names",
        repeats=True,
    )
    max_size: int | float | None = option(
        None,
        "Largest size",
        "A limit: bytes, such as 30MB, or a share of the original, such as 0.25.",
        syntax="SIZE",
        otherwise="no limit",
    )
    min_speedup: float | None = option(
        None,
        "Least speed-up",
        "A limit on the measured speed-up, such as 1.5.",
        otherwise="no limit",
        gt=0,
        allow_inf_nan=False,
    )
    runtime_version: Release = option(
        None,
        "Oldest ONNX Runtime",
        f"The oldest ONNX Runtime that must run the result, from {OLDEST} on.",
        syntax="X.Y",
        otherwise="no limit",
    )
    exact_plan: Plan | None = option(
        None,
        "Keep the picked plan",
        "It is delivered whatever it loses. Only rules change it.",
        search_only=True,
    )
    from_plan: Plan | None = option(
        None,
        "Start from",
        "Deliver this plan if it holds, and else search from it.",
        search_only=True,
    )
    timeout: float | None = option(
        None,
        "Time limit, seconds",
        "Ends the search. A check stops a run of either model that takes longer.",
        syntax="SECONDS",
        gt=0,
        allow_inf_nan=False,
    )
    max_trials: int | None = option(
        None,
        "Most trials",
        "Plans to try at most.",
        otherwise="10",
        search_only=True,
        ge=1,
        le=10_000,
    )
    seed: int = option(0, "Seed", "Decides the split.", ge=0, lt=2**63)
    full_range_int8: bool = option(
        False, "Full-range int8", "8-bit weights, for CPUs that do not saturate.", search_only=True
    )
    rules: tuple[Rule, ...] = option(
        (), "Rule", "Restricts the ops that match to some precisions.", search_only=True
    )
    buckets: Literal["auto", "none"] | dict[str, int] = option(
        "auto",
        "Buckets",
        "Groups by length: auto, none, or longest lengths, such as short=16,long=128.",
        syntax="auto|none|NAME=LENGTH,...",
    )
    keep_fp32_weights: bool = option(
        False, "Keep fp32 weights", "Cast weights to half precision at run time.", search_only=True
    )
    lower_io: bool = option(
        False,
        "Lower inputs and outputs",
        "Let inputs and outputs become half precision.",
        search_only=True,
    )
    emulate: bool = option(
        False,
        "Emulate",
        "Imitate a GPU target on the CPU: no speed, and never confirmed.",
        search_only=True,
    )
    layout: Layout = option(
        "hub",
        "Layout",
        "How the result's folder is laid out.",
        choices=[
            Choice("hub", "As the original"),
            Choice("triton", "Triton model repository"),
            Choice("mlflow", "MLflow model"),
        ],
        search_only=True,
    )
    quote_samples: bool = option(
        False, "Quote samples", "Put samples' text and names in the report, not only indexes."
    )
    preprocessing: Preprocessing = Field(Preprocessing(), title="Reading the data")

    _migrate = model_validator(mode="before")(migrate_spec)

    @model_validator(mode="before")
    @classmethod
    def _follow_the_goal(cls, given: Any) -> Any:
        goal = GOALS.get(str(given.get("objective"))) if isinstance(given, dict) else None
        return {"tolerance": None} | given if goal and goal.needs_limits else given

    @model_validator(mode="before")
    @classmethod
    def _follow_the_plan(cls, given: Any) -> Any:
        """What a plan to start from was made for, such as an old runtime, holds unless given."""
        plan = given.get("from_plan") if isinstance(given, dict) else None
        made_for = dict(plan) if isinstance(plan, Plan | dict) else {}
        inherited = {name: made_for[name] for name in PLAN_OPTIONS if name in made_for}
        return inherited | given if inherited else given

    @field_validator("max_size", mode="before", json_schema_input_type=str | float | None)
    @classmethod
    def _read_size(cls, value: object) -> object:
        return None if value is None else _parse_size(str(value).strip())

    @field_validator("precisions", mode="before")
    @classmethod
    def _split_commas(cls, value: object) -> object:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator("ignore_output", mode="before")
    @classmethod
    def _list_one_name(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("buckets", mode="before")
    @classmethod
    def _split_lengths(cls, value: object) -> object:
        if not isinstance(value, str) or "=" not in value:
            return value
        named = (part.partition("=") for part in value.split(",") if part.strip())
        return {name.strip(): length for name, _, length in named}

    @field_validator("state", mode="before")
    @classmethod
    def _split_pairs(cls, value: object) -> object:
        listed = value.split(",") if isinstance(value, str) else value
        if not isinstance(listed, list | tuple):
            return value
        if list(listed) == ["none"]:
            return "none"
        pairs = [[name.strip() for name in str(pair).split("=")] for pair in listed]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise ValueError("write each pair as OUT=IN, such as new_state=state")
        if len(dict(pairs)) < len(pairs):
            raise ValueError("an output can be fed back to only one input")
        return dict(pairs)

    @model_validator(mode="after")
    def _suits_the_target(self) -> Self:
        target = TARGETS[self.target]
        offered = ["fp32"] * (not target.quantizers.everywhere) + [*target.precisions]
        pinned = [precision for rule in self.rules for precision in rule.precisions]
        for precision in [*(self.precisions or ()), *pinned]:
            if precision not in offered:
                raise ValueError(
                    f'target "{self.target}" cannot run {precision}: '
                    f"choose from {', '.join(offered)}, or another target"
                )
        if self.runtime_version and target.runtime != ONNX_RUNTIME:
            raise ValueError(f'runtime_version is for ONNX Runtime, not "{self.target}"')
        if self.shape and not target.fixed_shapes:
            raise ValueError(f'target "{self.target}" keeps the model\'s shapes: leave out shape')
        floats = target.floats
        if any("fp32" in rule.precisions and floats not in rule.precisions for rule in self.rules):
            raise ValueError(
                f"{target.judge} computes in {floats} where the hardware has that, "
                f"and a model cannot forbid it: let each rule that allows fp32 allow {floats} too"
            )
        return self

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.accept is not None and self.confidence is not None:
            raise ValueError("accept and confidence contradict each other: give one")
        if self.is_emulated and self.confidence is not None:
            raise ValueError("emulation never confirms a plan: leave out emulate or confidence")
        for name in PLAN_OPTIONS if self.exact_plan else ():
            if (planned := getattr(self.exact_plan, name)) != getattr(self, name):
                raise ValueError(f"exact_plan was made with {name} {planned!r}: give the same")
        if self.exact_plan and self.from_plan:
            raise ValueError("exact_plan and from_plan contradict each other: give one")
        if self.from_plan and (made_for := self.from_plan.target) != self.target:
            raise ValueError(f'the plan to start from is for target "{made_for}": give that target')
        return self

    @model_validator(mode="after")
    def _has_fitting_limits(self) -> Self:
        if not GOALS[self.objective].needs_limits:
            if self.tolerance is None:
                raise ValueError(f'objective "{self.objective}" needs a tolerance')
        elif self.max_size is None and self.min_speedup is None:
            raise ValueError(
                f'objective "{self.objective}" finds the least loss within a limit: '
                "give max_size or min_speedup"
            )
        return self

    def for_check(self, *, has_data: bool) -> "Spec":
        """Return the options that apply to a check, which always runs on the target itself."""
        if not has_data:
            raise SpecError("a check needs samples, or its verdict would say nothing: give data")
        if self.is_emulated:
            raise SpecError("a check runs the model on its real provider: leave out emulate")
        return Spec(**self.model_dump(exclude={*search_only(Spec)}, exclude_none=True))

    def most_bytes(self, original: int) -> float:
        """Return the limit on the size of the result, which is infinite if there is none."""
        if self.max_size is None:
            return math.inf
        return self.max_size if self.max_size > 1 else math.floor(self.max_size * original)

    @property
    def is_emulated(self) -> bool:
        return self.emulate and TARGETS[self.target].needs_gpu

    @property
    def allowed_precisions(self) -> frozenset[Precision]:
        chosen = TARGETS[self.target].precisions if self.precisions is None else self.precisions
        return frozenset({"fp32", *chosen})


def _parse_size(text: str) -> int | float:
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < share <= 1:
            return share
    with suppress(ValueError):
        # Pydantic would read "30 Mbit", and the start of "1,5MB".
        is_plain = re.fullmatch(r"[\d.]+ ?([kmgt]i?b?|b)?", text, re.IGNORECASE)
        spelled = re.sub(r"(?i)([kmgt]i?)$", r"\1b", text)
        if is_plain and (size := TypeAdapter(ByteSize).validate_python(spelled)) >= _FEWEST_BYTES:
            return int(size)
    raise ValueError("give a size such as 30MB, or a share of the original such as 0.25")
