"""List the targets that a model can be tuned for. A new one is a file here and a line below.

Other packages ask a target for its traits, and never compare its name.
"""

from narrowcast.targets.base import DeviceKind, Target
from narrowcast.targets.cpu import CPU
from narrowcast.targets.cuda import CUDA
from narrowcast.targets.openvino import OPENVINO
from narrowcast.targets.qnn import QNN
from narrowcast.targets.tensorrt import TENSORRT
from narrowcast.targets.webgpu import WEBGPU

TARGETS: dict[str, Target] = {
    target.name: target for target in (CPU, OPENVINO, QNN, CUDA, TENSORRT, WEBGPU)
}
DEVICE_KINDS: dict[str, DeviceKind] = {t.device_kind.name: t.device_kind for t in TARGETS.values()}


def kind_of(address: str) -> DeviceKind:
    """Return the kind of device for an address as `--device` takes it, such as `cuda:0`."""
    return DEVICE_KINDS[address.partition(":")[0]]
