"""Accuracy-aware mixed-precision tuning for ONNX models.

The names below are the whole public Python interface. They load on first use, so that a process
that needs only a part of the package does not pay for the rest.
"""

import importlib
import os
from typing import TYPE_CHECKING

# Users' models are private. ONNX Runtime reads this as it loads, and child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from narrowcast.api import Result, check, tune
    from narrowcast.client import Client
    from narrowcast.errors import (
        DataError,
        DeviceError,
        InputError,
        LimitError,
        ModelError,
        NarrowcastError,
        ResourceError,
        ServerError,
        SpecError,
    )
    from narrowcast.report import Report
    from narrowcast.spec import Spec

__all__ = [
    "Client",
    "DataError",
    "DeviceError",
    "InputError",
    "LimitError",
    "ModelError",
    "NarrowcastError",
    "Report",
    "ResourceError",
    "Result",
    "ServerError",
    "Spec",
    "SpecError",
    "check",
    "tune",
]
_MODULES = {"Client": "client", "Report": "report", "Spec": "spec"}
_MODULES |= dict.fromkeys(["Result", "check", "tune"], "api")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'narrowcast' has no attribute '{name}'")
    return getattr(importlib.import_module(f"narrowcast.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return __all__
