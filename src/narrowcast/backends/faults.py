"""Tell a runtime's faults from Narrowcast's own, and put them into words."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from onnxruntime.capi import onnxruntime_pybind11_state as native

from narrowcast.errors import DeviceError
from narrowcast.errors.exhaustion import is_out_of_memory

RUNTIME_FAULTS: tuple[type[Exception], ...] = (
    *(e for e in vars(native).values() if isinstance(e, type) and issubclass(e, Exception)),
    RuntimeError,
)
"""A runtime raises these for a model that it cannot load or run."""
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|out.?of.?(device.|host.)?memory|ALLOC(ATION)?_FAILED|bad_alloc"
    r"|is smaller than requested bytes|pthread_create failed"
    r"|\[Invalid Buffer",  # WebGPU only logs a failed allocation, and raises when it is used
    re.IGNORECASE,
)
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: "
)
_CPP_SOURCE = re.compile(
    r"(?<!\S)\S+\.(cc|cpp|cu|h):\d+ (.*? was false\. ?|[^()]*::[^()]*\([^()]*\)( const)? )?"
)
"""This matches a source line, its function and the assertion that failed there."""
_OPENVINO_SOURCE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+: ?")

logger = logging.getLogger("narrowcast")


@contextmanager
def memory_faults() -> Iterator[None]:
    """Raise `DeviceError` on lack of memory, so it ends the job and no recipe is blamed."""
    try:
        yield
    except RUNTIME_FAULTS as error:
        if _OUT_OF_MEMORY.search(str(error)) is None and not is_out_of_memory(error):
            raise
        logger.info("the runtime: %s", explain_fault(error))
        raise DeviceError(
            "the device ran out of memory: lower the batch size, or free the device of other work"
        ) from error


def explain_fault(error: Exception) -> str:
    """Return a runtime's message on one line, without its status code or its C++."""
    text = _OPENVINO_SOURCE.sub("", " ".join(str(error).split()))
    text = _FAILED_NODE.sub(r'\1 node "\2": ', _CPP_SOURCE.sub("", text))
    return text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text
