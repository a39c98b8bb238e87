"""How the processes that open users' files are started and watched."""

import os
import signal
import sys

import psutil

_SECRET_PREFIXES = ("NARROWCAST_", "AWS_", "PG")


def module_command(module: str) -> list[str]:
    # -P: a file in the working directory must not shadow a package.
    return [sys.executable, "-P", "-X", "faulthandler", "-m", module]


def environment_without_secrets() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if not name.startswith(_SECRET_PREFIXES)
    }


def resident_bytes(pid: int) -> int:
    """Resident memory, less the mapped files that the system can drop."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"signal {-code} ({signal.strsignal(-code)})"
