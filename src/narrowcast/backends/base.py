"""A backend opens a model on a target's device, runs it, and says how each node ran."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from narrowcast.data.batch import Feed
from narrowcast.errors.wording import SOFTWARE
from narrowcast.report import Verdict
from narrowcast.targets.base import Device, Target

Shape = tuple[int, ...]


class KernelRun(NamedTuple):
    node: str
    op_type: str
    seconds: float
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    """The shapes cover only the inputs and outputs that are present and are plain tensors."""
    signature: str
    """The signature is equal for runs that do the same work."""
    is_quantized: bool = False


class Session(ABC):
    @abstractmethod
    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Return all outputs, or the named ones. Several threads may call this at once."""

    def run_in_parts(self, feed: Feed) -> Iterator[dict[str, Any]]:
        """Yield all outputs, in parts if some are ready before others."""
        yield self.run(feed)

    def bind(self, feed: Feed) -> Callable[[], object]:
        """Prepare one run for timing."""
        return lambda: self.run(feed)

    def bind_parts(self, feed: Feed) -> list[tuple[float, Callable[[], object]]]:
        """Prepare the runs whose times, each with its weight, add up to that of one run."""
        return [(1, self.bind(feed))]

    def kernels(self) -> list[KernelRun]:
        """End the profile of a session that was opened with one, and return its runs."""
        return []

    def placements(self) -> dict[str, str]:
        """Return where each node runs, if a backend has several places."""
        return {}

    def is_faithful(self) -> bool:
        """Return whether this model is computed here as it will be when deployed."""
        return True

    def refusals(self) -> dict[str, str]:
        """Return why the device does not take some nodes as they are written, where it says."""
        return {}


Opener = Callable[[Path], Session]


@dataclass(frozen=True)
class Backend(ABC):
    """Trials, timing and the verdict go through it. Calibration and probes use the reference."""

    target: Target
    gpu: Device | None = None
    threads: int = 1
    """The deployment has so many."""
    best_verdict: ClassVar[Verdict] = "confirmed"
    runs_target: ClassVar[bool] = True
    """The kernels are the target's own, so their errors and their choice are real."""
    is_slow: ClassVar[bool] = False
    """It may not have the time for all held-out samples."""

    @abstractmethod
    def open(self, path: Path, *, profile: Path | None = None) -> Session:
        """Open with the deployment's arithmetic, to run several batches side by side.

        A profile may keep files whose names start with `profile`.
        """

    def open_timed(self, path: Path, *, profile: Path | None = None) -> Session:
        """Open as deployed, with the deployment's threads."""
        return self.open(path, profile=profile)

    def open_baseline(self, path: Path) -> Session:
        """Open the user's original for timing."""
        return self.open_timed(path)

    def activate(self) -> Self:
        """Load what this process needs before its first session, or raise `DeviceError`."""
        return self

    @property
    def steering(self) -> "Backend":
        """Return the backend that runs the trials, if this one is to give only the verdict."""
        return self

    @property
    def variants(self) -> Mapping[str, Opener]:
        """Return the other arithmetics that the target has on other machines, by name."""
        return {}

    @property
    def versions(self) -> dict[str, str]:
        """Return those of the libraries that only this backend uses."""
        return {}

    @property
    def why_untimed(self) -> str | None:
        """Say why times that are measured here tell nothing about the target, if they do not."""
        return SOFTWARE if self.gpu and self.gpu.is_software else None

    @property
    def is_timed(self) -> bool:
        return self.why_untimed is None

    @property
    def is_reference(self) -> bool:
        """Return whether an fp32 model runs as in the reference, and so needs no test here."""
        return False

    @property
    def caveat(self) -> str | None:
        """Return what the user must know of every result that was measured here."""
        if self.gpu is None or not self.gpu.is_software:
            return None
        return (
            f"The job ran on {self.gpu.name}. The accuracy is that of the provider's own kernels, "
            "but costs were estimated. Time the model on your GPU."
        )
