"""Define the traits of a target. Every process imports this, so it loads no large library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

Precision = Literal["fp32", "fp16", "bf16", "int16", "fp8", "int8", "int4"]
ONNX_RUNTIME = "ONNX Runtime"
CPU_PROVIDER = "CPUExecutionProvider"
COMMON_PASSES = (
    "unstacked weights",
    "Einsum as MatMul",
    "fp64 products in fp32",
    "unpacked weights",
)
COMMON_FUSIONS = (
    "folded shape arithmetic",
    "widened to fp32",
    "fused rotary embedding",
    "fused attention",
    "fused residual RMSNorm",
)
PASS_RANGES = ("MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Resize")
GPU_BLOCKS = (
    *("int4-blocks{128,64,32}{,+smooth}", "int8-blocks128"),
    *("int4-blocks{128,32}+fp16", "int8-blocks128+fp16"),
)
STORAGE = "{int8,fp16}-weights"
Providers = Mapping[str, Mapping[str, str]]
"""These are ONNX Runtime's execution providers in order of preference, each with its options."""


class ShapeRange(NamedTuple):
    least: tuple[int, ...]
    typical: tuple[int, ...]
    most: tuple[int, ...]


class Rates(NamedTuple):
    """These estimate the times that cannot be measured. Arithmetic is as fast as it is narrow."""

    bytes_per_second: float
    fp32_per_second: float


MID_RANGE_GPU = Rates(600e9, 50e12)
ShapeProfile = Mapping[str, ShapeRange]
"""A profile holds the shapes that an engine is built for, for each input with a free axis."""


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    memory_bytes: int = 0
    options: Mapping[str, str] = field(default_factory=dict, compare=False)
    """These provider options select this device."""
    vendor_id: int = field(default=0, compare=False)
    plugin_device: Any = field(default=None, compare=False)
    """A provider that comes as a plugin is added to a session by this `OrtEpDevice`."""
    is_software: bool = False
    """A software device runs the provider's real kernels, but its times do not reflect a GPU."""


@dataclass(frozen=True, kw_only=True)
class DeviceKind:
    """A device kind is the hardware that a worker serves. Several targets may run on one kind."""

    name: str
    discover: Callable[[], list[Device]]
    is_gpu: bool = True
    if_absent: str = ""
    """This message is for a user whose machine has no such device."""
    activate: Callable[[Device], None] = lambda device: None
    """This loads what a process needs before its first session on the device."""
    hides: Callable[[Device], bool] = lambda device: False
    """This tells whether the operator has kept a GPU from this kind, so no other may take it."""
    output_memory: str = "cpu"
    """A timed run leaves its outputs in this kind of memory."""

    def address(self, index: int | str) -> str:
        """Return the name that `--device` uses for a device of this kind."""
        return f"{self.name}:{index}" if self.is_gpu else self.name


@dataclass(frozen=True, kw_only=True)
class Quantizers:
    """These rules say which tensors a target wants as integers, and in which form.

    A weighted op always needs its input quantized. An *integer region* starts at each op that needs
    its result quantized too, and grows through the light ops below, which share those tensors.
    """

    everywhere: bool = False
    """No op computes in floats: the whole model is one region, and each op has a width."""
    quantized_results: tuple[str, ...] = ()
    integer_ops: tuple[str, ...] = ()
    """These compute on integers if their inputs and their result are quantized."""
    pass_ranges: tuple[str, ...] = ()
    """These only move values, so their result keeps the range of their input."""
    fixed_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The kernels of these op types give their result this range, whatever the model says."""
    lacks: tuple[str, ...] = ()
    """These op types would compute in fp32 between Q and DQ."""
    signed: bool = True
    """Activations are int8 around zero, and else uint8 with a zero point."""
    saturates: bool = False
    """Sums of 8-bit products may saturate, so weights get 7 bits unless the user opts out."""
    absorbs_tails: bool = False
    """A kernel applies the bias or the clamp that follows it."""
    absorbs_sums: bool = False
    """An integer convolution's kernel also does the Add that follows it."""
    integer_bias: bool = False
    separate_bias: bool = False
    """A convolution's bias is written as an Add. OpenVINO reads the result's shape to lay out any
    other, reuses that for the model's own shapes, and then drops the bias before a quantizer."""
    finds_stored_weights: bool = False
    """The runtime would leave a stored weight's Cast and Mul unfolded, so a Floor parts them.
    OpenVINO would run the op in int8 unasked or, with several streams, compute it wrongly."""
    rounds_between: bool = False
    """The runtime quantizes any float op that it finds between a DQ and a Q."""
    quantizes_block_inputs: bool = False
    """The kernel for weights in blocks quantizes its activations too."""
    gathers: bool = True
    """Gather takes int8. Where it does not, an 8-bit embedding table is stored in blocks."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    name: str
    title: str
    device_kind: DeviceKind
    runtime: str = ONNX_RUNTIME
    """This names the backend that judges the result: see `backends.BACKENDS`."""
    hardware: str = "a CPU"
    """The result runs on this, where a worker with only a CPU can tune for it."""
    extra: str | None = None
    package: str = ""
    """The runtime comes with this extra of Narrowcast's, and is imported under this name."""
    providers: Providers = field(default_factory=dict)
    """These providers run the deployed model. The CPU provider takes whatever they leave."""
    reference_providers: Providers = field(default_factory=dict)
    """These run the reference, calibration and probes. By default the CPU does."""
    precisions: tuple[Precision, ...]
    recipes: tuple[str, ...]
    """The search tries these, with braces as in a shell. A precision means the first to fit."""
    emitter: str = "kernels"
    """This names the ops in which products are written: see `recipes.emitters.EMITTERS`."""
    floats: Precision = "fp32"
    """The runtime may compute in this precision what the model leaves in fp32."""
    passes: tuple[str, ...] = COMMON_PASSES
    """These exact rewrites, named as in `graph.passes`, are applied before the search."""
    fusions: tuple[str, ...] = ()
    """These, named as in `graph.passes.fusion`, come first: where they pay, or a workload asks."""
    quantizers: Quantizers = Quantizers()
    fixed_shapes: bool = False
    """The result takes one shape of each input, and every size in it is known ahead."""
    timing: Literal["profiler", "wall clock", "estimates"] = "wall clock"
    rates: Rates = MID_RANGE_GPU
    compiles_graph: bool = False
    """The provider builds an engine per session, so light ops are not checked one at a time."""
    engine_options: Callable[[ShapeProfile, Path, Path], Mapping[str, str] | None] | None = None
    """This gives the first provider's options for a profile, a folder for this engine and a folder
    that all engines share, or None if the provider cannot be told of that profile."""
    load_libraries: Callable[[], None] = lambda: None
    """This loads what the provider needs beyond its kind of device, or raises `DeviceError`."""
    kernel_types: Callable[[str, int, str], frozenset[str]] | None = None
    """This maps an op type, its schema's version and a type variable to the types with a kernel.
    An op of another domain is named `DOMAIN.TYPE`. Without this table, only the device itself can
    say that a kernel is missing."""
    first_releases: Mapping[str, str] = field(default_factory=dict)
    """The provider got these features right in these releases, later than the CPU's: see
    `targets.releases`."""
    capabilities: Mapping[str, str] = field(default_factory=dict)
    """These features need an NVIDIA GPU of at least these compute capabilities."""
    emulation_config: Mapping[str, str] = field(default_factory=dict)
    """These session settings make the CPU provider compute as this target does."""
    remedy: str = ""
    """This says what to install if there is a device but the provider does not run on it."""

    @property
    def needs_gpu(self) -> bool:
        return self.device_kind.is_gpu

    @property
    def judge(self) -> str:
        """Name what runs the target's models, as the subject of a sentence."""
        return f"the {self.title} provider" if self.runtime == ONNX_RUNTIME else self.runtime

    @property
    def summary(self) -> str:
        if self.needs_gpu:
            return f"Needs a {self.title} worker, unless it is emulated."
        return f"Runs in {self.runtime} on {self.hardware}."

    @property
    def how_to_install(self) -> str:
        return f'run `pip install ".[{self.extra}]"` in a clone of Narrowcast'

    def why_not_installed(self) -> str | None:
        if self.extra is None or find_spec(self.package) is not None:
            return None
        return f"needs {self.runtime}: {self.how_to_install}"
