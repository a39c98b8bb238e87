"""Read what ONNX Runtime's profiler recorded."""

import errno
import json
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast.runtime.sessions import Session

Shape = tuple[int, ...]
_SUFFIX = "_kernel_time"


class KernelRun(NamedTuple):
    node: str
    op_type: str
    seconds: float
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    """The shapes cover only the inputs and outputs that are present and are plain tensors."""
    signature: str
    """The signature is equal for runs that do the same work."""


def finish_profile(session: Session) -> list[KernelRun]:
    path = Path(session.inner.end_profiling())
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if not text.rstrip().endswith("\n]"):  # ONNX Runtime says nothing when its write fails
        raise OSError(errno.ENOSPC, "a profile was cut short")
    # Node names are written as they are, control characters included.
    events = json.loads(text, strict=False)
    path.unlink()
    return [
        _read(event)
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX)
    ]


def _read(event: dict[str, Any]) -> KernelRun:
    details = event["args"]
    sides = [details.get(f"{side}_type_shape", []) for side in ("input", "output")]
    inputs, outputs = (tuple(tuple(*typed.values()) for typed in side) for side in sides)
    return KernelRun(
        node=event["name"].removesuffix(_SUFFIX),
        op_type=details["op_name"],
        seconds=event["dur"] * 1e-6,
        inputs=inputs,
        outputs=outputs,
        signature=f"{details['op_name']} {sides}",
    )
