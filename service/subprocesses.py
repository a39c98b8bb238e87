"""How the processes that open users' files are started and watched."""

import os
import signal
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase

import psutil

_ALLOWED = """
    PATH HOME USER LOGNAME LANG LANGUAGE LC_* TZ XDG_* LD_* DYLD_* GLIBC_TUNABLES MALLOC_*
    SYSTEMROOT WINDIR USERPROFILE APPDATA LOCALAPPDATA PATHEXT PROCESSOR_* TEMP TMP
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONUTF8 PYTHONIOENCODING
    PYTHONHASHSEED PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX PYTHONWARNINGS
    ORT_* OMP_* OPENBLAS_* MKL_* NPY_* RAYON_NUM_THREADS TOKENIZERS_PARALLELISM
    CUDA_* CUDNN_* CUBLAS_* NVIDIA_VISIBLE_DEVICES NVIDIA_TF32_OVERRIDE VK_* MESA_* DRI_PRIME
"""
"""These find Python and its libraries, or choose threads and devices. Any other may be a secret."""


def module_command(module: str) -> list[str]:
    # -P: a file in the working directory must not shadow a package.
    return [sys.executable, "-P", "-X", "faulthandler", "-m", module]


def child_environment(further: Iterable[str] = ()) -> dict[str, str]:
    """Return the allowed variables, and those that match the shell-style patterns of `further`."""
    patterns = [pattern.upper() for pattern in (*_ALLOWED.split(), *further)]
    return {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name.upper(), pattern) for pattern in patterns)
    }


def resident_bytes(pid: int) -> int:
    """Resident memory with that of any exporter, less the mapped files that the system can drop."""
    try:
        process = psutil.Process(pid)
        uses = [each.memory_info() for each in (process, *process.children())]
    except psutil.Error:
        return 0
    return sum(memory.rss - getattr(memory, "shared", 0) for memory in uses)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"signal {-code} ({signal.strsignal(-code)})"
