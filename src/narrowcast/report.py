"""What a job answers. Reports are stored, so a field added later needs a default.

Losses are in the tolerance's unit: relative to the fp32 score unless the requirement is absolute.
A figure that is not finite is None.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from narrowcast.errors.wording import listed, without_asides
from narrowcast.spec import Plan, Spec
from narrowcast.spec.migration import migrate_report
from narrowcast.targets.base import Precision

Verdict = Literal["confirmed", "likely", "inconclusive", "unverified", "rejected"]
"""These run from the strongest to the weakest."""
Stage = Literal[
    "normalise",
    "export",
    "split",
    "observe",
    "list",
    "price",
    "probe",
    "solve",
    "verify",
    "confirm",
]
_VAGUE = 25
"""A bound this many times both the loss and the tolerance says nothing."""
LEAST_COVERAGE = 0.005
"""Below this share of the arithmetic, a plan only stores weights in low precision."""
PASSING_BOUND = 2
"""A `likely` verdict passes if its bound is within this many times the tolerance."""


def rank(verdict: Verdict) -> int:
    """Return a number that grows with the strength of a verdict."""
    return -get_args(Verdict).index(verdict)


def finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Progress(_Record):
    """Where a running search is."""

    stage: Stage
    fraction: float = Field(ge=0, le=1, description="Of the whole job; it never goes back")
    message: str = ""


class MetricResult(_Record):
    """One requirement, measured on the held-out samples."""

    name: str
    output: str = Field(description="The output that was read; the worst one if several were")
    tolerance: float = Field(description="Where none binds, one that the samples bear out")
    absolute: bool
    is_guard: bool = Field(False, description="Narrowcast added it, for what the metric cannot see")
    fp32: float | None
    tuned: float | None
    loss: float | None
    loss_lower: float | None = Field(description="One-sided bound at the report's confidence")
    loss_upper: float | None = Field(description="One-sided bound at the report's confidence")
    samples: int
    groups: int | None = Field(None, description="With a group column, the bounds are over these")
    verdict: Verdict
    samples_to_confirm: int | None = Field(
        None, description="Held-out samples that would settle a verdict short of confirmed"
    )
    samples_to_pass: int | None = Field(
        None, description="Held-out samples that would bring the bound to twice the tolerance"
    )

    @computed_field(description="False: the samples are too few or too uneven to bound the loss")  # type: ignore[prop-decorator]
    @property
    def is_bounded(self) -> bool:
        scale = max(self.tolerance, self.loss or 0) or 1 / _VAGUE
        return self.loss_upper is not None and self.loss_upper <= _VAGUE * scale

    def passes(self, accept: Verdict | None = None) -> bool:
        """Return whether the evidence is strong enough for a gate, or as strong as `accept`."""
        is_near = self.loss_upper is not None and self.loss_upper <= PASSING_BOUND * self.tolerance
        weakest = accept or ("likely" if is_near else "confirmed")
        return rank(self.verdict) >= rank(weakest)


class BucketResult(_Record):
    """The held-out results for samples of similar length."""

    name: str
    samples: int
    share: float
    pooled: list[str] = Field([], description="Buckets with too few samples, merged into this one")
    metrics: list[MetricResult]


def in_buckets(
    metrics: Sequence[MetricResult], index: int, buckets: Sequence[BucketResult]
) -> Iterator[tuple[str, MetricResult]]:
    """Yield one requirement's result in each bucket, with the bucket's name."""
    for bucket in buckets:
        if len(bucket.metrics) == len(metrics):
            yield bucket.name, bucket.metrics[index]
        else:  # in a set of models, this bucket's lacks an output
            yield from ((bucket.name, r) for r in bucket.metrics if r.name == metrics[index].name)


def nearest_limit(metrics: Sequence[MetricResult], buckets: Sequence[BucketResult]) -> int:
    """Return the position of the metric with the weakest evidence, and then the least room."""

    def room(index: int) -> tuple[int, bool, float]:
        results = [metrics[index], *(result for _, result in in_buckets(metrics, index, buckets))]
        loss = math.inf if results[0].loss is None else results[0].loss
        weakest = min((rank(r.verdict), r.passes()) for r in results)
        return *weakest, -loss / (results[0].tolerance or 1e-300)

    return min(range(len(metrics)), key=room, default=0)


class Latency(_Record):
    """Median time of one batch. All None under emulation and on a software adapter."""

    fp32_ms: float | None = None
    tuned_ms: float | None = None
    speedup: float | None = None
    speedup_lower: float | None = Field(None, description="One-sided 95% bound")
    speedup_upper: float | None = Field(None, description="One-sided 95% bound")


class LimitResult(_Record):
    """One of the user's limits, against the delivered model."""

    name: Literal["max_size", "min_speedup", "tolerance", "runtime_version"]
    limit: float | str = Field(description="Bytes, a speed-up, a loss or a release")
    measured: float | str | None = Field(description="None for a speed-up that was not measured")
    met: bool
    bound_by: Literal["tolerance", "max_size", "min_speedup", "recipes"] | None = Field(
        None, description="What keeps the search from a limit that it missed, if that is known"
    )
    message: str = Field("", description="For a missed limit: by how much, and what would help")


class TokenSpeed(_Record):
    first_token_ms: float
    tokens_per_second: float = Field(description="Of one text, after its first token")


class GeneratedText(_Record):
    """What both models write, greedily, for one held-out sample."""

    prompt: str = Field(description="The start of a text, or the name of an encoder's sample")
    fp32: str
    tuned: str


class FullContext(_Record):
    """Held-out texts, joined to the length of a prompt with its reply. No verdict rests on it."""

    length: int = Field(description="Tokens in each joined text; fewer if the texts ran out")
    texts: int
    fp32_perplexity: float | None
    tuned_perplexity: float | None
    kl: float | None = Field(description="Mean divergence from fp32's next token, in nats")
    top1_agreement: float = Field(description="Share of tokens where both choose the same next one")


class Generation(_Record):
    """A reply of a model that generates text. The report's latency is that of the whole reply."""

    context: int | None = Field(description="Tokens in the prompt; None after an encoder")
    new_tokens: int
    fp32: TokenSpeed | None = Field(None, description="None when nothing was timed")
    tuned: TokenSpeed | None = None
    full_context: FullContext | None = Field(None, description="None after an encoder")
    texts: list[GeneratedText] = Field([], description="Only with `quote_samples`")


class Size(_Record):
    fp32_bytes: int
    tuned_bytes: int
    ratio: float

    @classmethod
    def of(cls, fp32_bytes: int, tuned_bytes: int) -> Self:
        return cls(fp32_bytes=fp32_bytes, tuned_bytes=tuned_bytes, ratio=tuned_bytes / fp32_bytes)


class Requires(_Record):
    """What a model needs of the runtime that loads it."""

    onnxruntime: str = Field(description="The oldest release that runs it correctly, from 1.17 on")
    reasons: list[str] = Field([], description="What in the model the release before that lacks")
    runtime: str | None = Field(None, description="The verdict is for this other runtime instead")
    compute_capability: str | None = Field(None, description="Of an NVIDIA GPU, for bf16 or fp8")
    batch_size: int | None = Field(
        None, description="Its ranges span a batch, so the verdict holds at this batch size only"
    )
    shapes: dict[str, tuple[int, ...]] = Field({}, description="On an NPU: each input's only one")
    graph_optimizations: bool = Field(
        False, description="It unpacks weights as it loads, which takes the default optimizations"
    )

    def sentence(self) -> str:
        needs = [f"ONNX Runtime {self.onnxruntime} or later"]
        needs[0] += " with graph optimizations on" * self.graph_optimizations
        if self.runtime is not None:
            needs = [self.runtime]
        if self.compute_capability is not None:
            needs.append(f"a GPU of compute capability {self.compute_capability} or later")
        if self.batch_size is not None:
            needs.append(f"batches of {self.batch_size}, padded as in the data")
        if self.shapes:
            sizes = dict.fromkeys(
                "x".join(map(str, shape)) for shape in self.shapes.values() if shape
            )
            needs.append(f"inputs of {listed(list(sizes))}")
        return f"It needs {', and '.join(needs)}."


class OpResult(_Record):
    """The choice for one op."""

    name: str
    op_type: str
    precision: Precision
    recipe: str
    reason: str
    error_share: float = Field(0, description="Of the plan's predicted error")
    time_saved_ms: float | None = Field(None, description="None when nothing was timed")
    bytes_saved: int = 0
    precisions: list[Precision] = Field([], description="What this op could be pinned to")
    merged: list[str] = Field([], description="Following nodes that this op's recipe absorbs")
    provider: str | None = Field(None, description="Where the node ran, on a GPU or an NPU")


class Trial(_Record):
    """One plan, measured whole on the calibration set. Losses are the first requirement's."""

    number: int
    predicted_loss: float | None
    loss: float | None
    loss_upper: float | None = Field(
        description="What must be within the tolerance; for a count, the bound of its stand-in"
    )
    passed: bool
    size_bytes: int
    latency_ms: float | None = Field(None, description="Only finalists are timed")
    precisions: dict[Precision, int] = Field(description="Ops per precision")
    seconds: float
    note: str = ""


class FrontierPoint(_Record):
    """A trade of accuracy against cost: either a trial, or the solver's prediction."""

    loss: float
    tolerance: float = Field(description="The least tolerance at which a search accepts this plan")
    speedup: float | None = Field(description="None when emulated, or for a trial not timed")
    size_ratio: float
    coverage: float
    measured: bool
    chosen: bool = False
    trial: int | None = None
    plan: Plan | None = Field(None, description="As a job's `exact_plan`, it gives this model")


class PlanChange(_Record):
    op: str
    before: str
    after: str


class FromPlan(_Record):
    """What became of the plan that a job started from."""

    held: bool = Field(description="True: it is the result, and nothing was searched")
    message: str
    changes: list[PlanChange] = Field(description="The ops whose recipes differ in the result")


class ChangedSample(_Record):
    """A held-out sample whose output moved most."""

    index: int = Field(description="Its place in the data, from 0")
    name: str = Field(description="Its text or file name with `quote_samples`; else its index")
    change: float = Field(description="Relative L2 distance from fp32's output")


class HoldoutUse(_Record):
    """How often these held-out samples have been looked at."""

    steering_samples: int
    held_out_samples: int
    candidates: int = Field(description="Plans that this job tested on them")
    jobs: int = Field(description="Jobs known to have tested on them, this one included")


class Environment(_Record):
    cpu: str
    instruction_sets: list[str]
    cores: int
    gpu: str | None = None
    software_adapter: bool = Field(
        False, description="The device is software, so nothing was timed"
    )
    platform: str
    versions: dict[str, str]


class Report(_Record):
    """The evidence for a tuned model."""

    format_version: Literal[1] = 1
    accepted: bool = Field(
        description="False: no plan helped and the model is unchanged, or a check failed"
    )
    verdict: Verdict | None = Field(description="None when a search accepted no plan")
    summary: str = Field(description="The outcome in one sentence")
    warnings: list[str] = []
    notes: list[str] = Field([], description="Choices made for the user, such as the metric")
    emulated: bool = Field(False, description="True: emulated, latency not measured")
    confidence: float = Field(description="Level of the bounds, over all candidates together")
    metrics: list[MetricResult]
    buckets: list[BucketResult] = Field([], description="Empty when all samples share one bucket")
    latency: Latency
    generation: Generation | None = Field(None, description="Of an accepted text generator")
    size: Size
    requires: Requires | None = Field(None, description="Of the delivered model, on the target")
    limits: list[LimitResult] = []
    coverage: float = Field(description="Share of the arithmetic done in low precision")
    ops: list[OpResult] = Field(description="In graph order")
    ops_on_cpu: list[str] = Field([], description="On a GPU or an NPU: the nodes left to the CPU")
    rewrites: dict[str, int] = Field({}, description="Exact graph rewrites applied, with counts")
    plan: Plan
    from_plan: FromPlan | None = None
    trials: list[Trial]
    frontier: list[FrontierPoint] = []
    changed_samples: list[ChangedSample] = []
    holdout: HoldoutUse
    spec: Spec
    environment: Environment
    source: str | None = Field(None, description="The model's address on the Hub, with its commit")
    files: dict[str, str] = Field({}, description="The SHA-256 of each delivered file, by name")
    model_sha256: str
    data_sha256: str | None
    checked_sha256: str | None = Field(None, description="Of the model that a check judged")
    reused_cache: bool = False
    stage_seconds: dict[Stage, float]
    seconds: float

    _migrate = model_validator(mode="before")(migrate_report)

    @computed_field(description="The position in `metrics` of the one nearest its limit")  # type: ignore[prop-decorator]
    @property
    def nearest_limit(self) -> int:
        return nearest_limit(self.metrics, self.buckets)

    def without_quotes(self) -> Self:
        """Return the report with nothing of the samples but their indexes, fit to pass on."""
        indexed = [c.model_copy(update={"name": f"sample {c.index}"}) for c in self.changed_samples]
        return self.model_copy(
            update={
                "changed_samples": indexed,
                "generation": self.generation and self.generation.model_copy(update={"texts": []}),
                "notes": [without_asides(note) for note in self.notes],
                "warnings": [without_asides(warning) for warning in self.warnings],
                "spec": self.spec.model_copy(update={"quote_samples": False}),
            }
        )

    @property
    def meets_limits(self) -> bool:
        """Return whether a model was accepted and meets every limit, whatever the evidence."""
        return self.accepted and all(limit.met for limit in self.limits)

    @computed_field(description="The limits are met, on strong enough evidence: exit code 0")  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        results = [*self.metrics, *(each for bucket in self.buckets for each in bucket.metrics)]
        return self.meets_limits and all(each.passes(self.spec.accept) for each in results)
