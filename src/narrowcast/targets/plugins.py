"""Load the providers that come to ONNX Runtime as plugins."""

from importlib import import_module
from typing import Any

from narrowcast.errors import DeviceError


def register_plugin(package: str, provider: str) -> list[Any]:
    """Register a package's provider, unless the caller has, and return its `OrtEpDevice`s."""
    import onnxruntime

    if provider not in {each.ep_name for each in onnxruntime.get_ep_devices()}:
        try:
            library = import_module(package).get_library_path()
            onnxruntime.register_execution_provider_library(provider, library)
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
            raise DeviceError(
                f"the plugin {package} does not load, so reinstall it: {error}"
            ) from None
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider]
