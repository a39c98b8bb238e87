"""What a target says about itself. Every process imports this, so it loads no large library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["fp32", "fp16", "bf16", "fp8", "int8", "int4"]
CPU_PROVIDER = "CPUExecutionProvider"
Providers = Mapping[str, Mapping[str, str]]
"""ONNX Runtime's execution providers in order of preference, each with its options."""


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    memory_bytes: int = 0
    options: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The provider options that select this device."""
    vendor_id: int = field(default=0, compare=False)
    plugin_device: Any = field(default=None, compare=False)
    """A provider that comes as a plugin is added to a session by this `OrtEpDevice`."""
    is_software: bool = False
    """The provider's real kernels run on it, but their times say nothing about a GPU."""


@dataclass(frozen=True, kw_only=True)
class DeviceKind:
    """The hardware that a worker is started for. Several targets may run on one kind."""

    name: str
    discover: Callable[[], list[Device]]
    is_gpu: bool = True
    if_absent: str = ""
    """What to tell a user whose machine has no such device."""
    activate: Callable[[Device], None] = lambda device: None
    """Loads what a process needs before its first session on the device."""
    output_memory: str = "cpu"
    """Where a timed run leaves its outputs."""

    def address(self, index: int | str) -> str:
        """How `--device` names a device of this kind."""
        return f"{self.name}:{index}" if self.is_gpu else self.name


@dataclass(frozen=True, kw_only=True)
class Int8Rules:
    saturates: bool = False
    """Sums of 8-bit products may saturate, so weights get 7 bits unless the user opts out."""
    integer_regions: bool = False
    """Q/DQ pairs fuse into kernels that pass unsigned integers on, and absorb a bias or a clamp.
    Without this, values are signed and symmetric, and only products are quantized."""
    quantizes_block_inputs: bool = False
    """MatMulNBits is asked to quantize its activations too."""
    gathers: bool = True
    """Gather takes int8. Where it does not, an 8-bit embedding table is stored in blocks."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    name: str
    title: str
    device_kind: DeviceKind
    providers: Providers
    """As the model is deployed. The CPU provider takes whatever these leave."""
    reference_providers: Providers = field(default_factory=dict)
    """These run the reference, calibration and probes. By default the CPU does."""
    precisions: tuple[Precision, ...]
    recipes: tuple[str, ...]
    """The families of recipes that the provider runs: see `Recipe.family`."""
    passes: tuple[str, ...] = ()
    """The exact rewrites to apply first, by their names in `graph.passes`."""
    int8: Int8Rules = Int8Rules()
    timing: Literal["profiler", "wall clock"] = "wall clock"
    compiles_graph: bool = False
    """The provider builds an engine per session, so light ops are not checked one at a time."""
    kernel_types: Callable[[str, int, str], frozenset[str]] | None = None
    """From an op type, its schema's version and a type variable to the types that have a kernel.
    Without this table, only the device itself can say that a kernel is missing."""
    emulation_config: Mapping[str, str] = field(default_factory=dict)
    """Session settings that make the CPU provider compute as this target does."""
    remedy: str = ""
    """What to install if there is a device but the provider does not run on it."""

    @property
    def needs_gpu(self) -> bool:
        return self.device_kind.is_gpu
