"""Every exception that Narrowcast raises on purpose.

NarrowcastError
├── InputError          the caller can fix it: exit code 2, HTTP 4xx
│   ├── ModelError
│   ├── DataError
│   ├── SpecError
│   └── LimitError
├── DeviceError         the target's hardware is missing or did not run the model
├── ResourceError       a disk is full, memory ran out, or a run did not end
└── ServerError         a Narrowcast server failed, or could not be reached
"""

from typing import Literal


class NarrowcastError(Exception):
    """The root of the tree."""


class InputError(NarrowcastError):
    """Something the caller gave is wrong. The message names the cause and the remedy."""


class ModelError(InputError):
    """The file is not a usable ONNX model."""


class DataError(InputError):
    """The samples cannot be read, or do not fit the model."""


class SpecError(InputError):
    """An option, rule or plan is invalid."""


class LimitError(InputError):
    """An input is larger than a configured limit."""


class DeviceError(NarrowcastError):
    """The target's device is missing, or ONNX Runtime fell back from it."""


class ResourceError(NarrowcastError):
    """The work needed more disk, memory or time than there was."""

    def __init__(self, message: str, resource: Literal["storage", "memory", "time"]) -> None:
        super().__init__(message, resource)  # both, so that the error can be pickled
        self.resource = resource

    def __str__(self) -> str:
        return str(self.args[0])


class ServerError(NarrowcastError):
    """A server failed, or could not be reached."""
