"""Export a Transformers checkpoint to ONNX. Only the child process ever imports PyTorch."""

from importlib.util import find_spec

HOW_TO_INSTALL = 'run `pip install ".[export]"` in Narrowcast\'s clone'
REFUSED = 2
"""With this exit code, the child's last line is for the user."""


def can_export() -> bool:
    return find_spec("torch") is not None
