"""Finding GPUs, with stand-ins for the drivers, and running out of their memory."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pynvml
import pytest

import narrowcast
from narrowcast.backends import choose_backend
from narrowcast.backends.diagnosis import diagnose
from narrowcast.measure.trials import TrialRunner
from narrowcast.targets import DEVICE_KINDS, nvml, vulkan, webgpu
from narrowcast.targets.base import Device
from narrowcast.workers import hardware
from tests.engine import checks, models
from tests.engine.nets import F32, I64, build_case

AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE
RADEON = vulkan.Adapter(AMD, 1, 2, "Radeon")
IRIS = vulkan.Adapter(INTEL, 2, vulkan.INTEGRATED, "Iris")
LLVMPIPE = vulkan.Adapter(0x10005, 0, vulkan.SOFTWARE, "llvmpipe")


@pytest.fixture
def machine(monkeypatch):
    def slot(bus, adapter):
        ids = {"vendor_id": adapter.vendor_id, "device_id": adapter.device_id}
        metadata, kind = {"pci_bus_id": f"0000:0{bus}:00.0"}, ort.OrtHardwareDeviceType.GPU
        return SimpleNamespace(device=SimpleNamespace(**ids, metadata=metadata, type=kind))

    def build(cards, drivers, allow_software="0"):
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setattr(os, "environ", {webgpu.ALLOW_SOFTWARE: allow_software})
        listed = [slot(*each) for each in enumerate(cards)][::-1]
        monkeypatch.setattr(webgpu, "plugin_devices", lambda: listed)
        monkeypatch.setattr(vulkan, "list_adapters", lambda: drivers)
        return webgpu.list_adapters()

    return build


def test_each_adapter_is_named_by_its_driver_and_chosen_by_its_power(machine):
    found = machine([IRIS, RADEON], [RADEON, IRIS, LLVMPIPE], allow_software="1")
    assert [(each.index, each.name, each.options["powerPreference"]) for each in found] == [
        (0, "Iris", "low-power"),
        (1, "Radeon", "high-performance"),
    ]


def test_a_card_without_a_driver_does_not_lend_its_name_to_a_software_adapter(machine):
    assert machine([RADEON], [LLVMPIPE]) == []
    (adapter,) = machine([RADEON], [LLVMPIPE], allow_software="1")
    assert (adapter.name, adapter.is_software) == ("llvmpipe, a software adapter", True)


def test_one_of_two_equal_cards_is_used_only_if_the_other_can_be_hidden(machine, monkeypatch):
    _, second = machine([RADEON, RADEON], [RADEON, RADEON])
    with pytest.raises(narrowcast.DeviceError, match="sees only one"):
        webgpu.WEBGPU.device_kind.activate(second)
    assert os.environ.pop("DRI_PRIME") == "pci-0000_01_00_0!"
    monkeypatch.setattr(
        vulkan, "list_adapters", lambda: [RADEON] * (2 - ("DRI_PRIME" in os.environ))
    )
    webgpu.WEBGPU.device_kind.activate(second)


@pytest.mark.parametrize(
    ("cuda_works", "variables", "expected"),
    [
        (True, {}, ["cuda:0", "webgpu:1"]),
        (False, {}, ["cuda:0", "webgpu:0", "webgpu:1"]),
        (False, {"CUDA_VISIBLE_DEVICES": "1"}, ["cuda:0", "webgpu:1"]),
    ],
)
def test_serve_takes_each_gpu_that_cuda_does_not_serve(
    cuda_works, variables, expected, monkeypatch
):
    monkeypatch.setattr(os, "environ", variables)
    cards = [Device(n, "", vendor_id=vendor) for n, vendor in enumerate([NVIDIA, INTEL])]
    found = {"cuda": cards[:1], "webgpu": [*cards, Device(2, "", is_software=True)]}
    for kind, devices in found.items():
        monkeypatch.setitem(vars(DEVICE_KINDS[kind]), "discover", devices.copy)
    faults = {} if cuda_works else {"cuda": "no driver", "tensorrt": "no driver"}
    monkeypatch.setattr(hardware, "find_faults", lambda address: faults)
    assert hardware.gpus_to_serve() == expected


def test_a_plugin_that_does_not_load_stops_neither_serve_nor_doctor(monkeypatch):
    plugin = pytest.importorskip("onnxruntime_ep_webgpu")
    monkeypatch.setattr(plugin, "get_library_path", lambda: "/missing.so")
    monkeypatch.setattr(ort, "get_ep_devices", list)
    monkeypatch.setattr(webgpu, "plugin_devices", webgpu.plugin_devices.__wrapped__)
    assert "webgpu:0" in hardware.gpus_to_serve(), "its worker must tell jobs the reason"
    assert [each.state for each in diagnose() if each.target == "webgpu"] == ["broken"]


def card(uuid, name, memory=None, capability=(8, 0), slots=None):
    return SimpleNamespace(uuid=uuid, name=name, memory=memory, capability=capability, slots=slots)


L4, GB10 = card("GPU-aaaa", "NVIDIA L4", 24), card("GPU-bbbb", "NVIDIA GB10")
SLICES = [None, card("MIG-cccc", "A100 MIG 1g.5gb", 5), card("MIG-dddd", "A100 MIG 3g.20gb", 20)]
A100 = card("GPU-eeee", "A100", 40, slots=SLICES)
LOST = None


@pytest.fixture
def driver(monkeypatch, tmp_path):
    def answer(value, code=pynvml.NVML_ERROR_NOT_SUPPORTED):
        if value is None:
            raise pynvml.NVMLError(code)
        return value

    def install(cards, visible=None, fault=None):
        functions = {
            "Init": lambda: fault and answer(None, fault),
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": lambda n: answer(cards[n], pynvml.NVML_ERROR_GPU_IS_LOST),
            "DeviceGetUUID": lambda handle: handle.uuid,
            "DeviceGetName": lambda handle: handle.name,
            "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=answer(handle.memory)),
            "DeviceGetCudaComputeCapability": lambda handle: handle.capability,
            "DeviceGetMaxMigDeviceCount": lambda handle: len(answer(handle.slots)),
            "DeviceGetMigDeviceHandleByIndex": lambda handle, n: answer(handle.slots[n]),
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        monkeypatch.setattr(os, "environ", {} if visible is None else {nvml.VISIBLE: visible})
        monkeypatch.setattr(nvml, "PCI_DEVICES", tmp_path / "pci")
        for number in range(len(cards)):
            (tmp_path / f"pci/{number}").mkdir(parents=True)
            (tmp_path / f"pci/{number}/vendor").write_text("0x10de\n")

    return install


@pytest.mark.parametrize(
    ("cards", "visible", "expected"),
    [
        ([L4, GB10], None, [("NVIDIA L4", 24), ("NVIDIA GB10", 0)]),
        ([L4, GB10], "GPU-bb, 0", [("NVIDIA GB10", 0), ("NVIDIA L4", 24)]),
        ([L4, GB10], "1,-1,0", [("NVIDIA GB10", 0)]),
        ([L4, GB10], "", []),
        ([L4, GB10], "-1", []),
        ([LOST, L4], "1", [("NVIDIA L4", 24)]),
        ([L4, A100], "MIG-dddd", [("A100 MIG 3g.20gb", 20)]),
        ([L4, A100], None, [("A100 MIG 1g.5gb", 5)]),
        ([L4, A100], "0", [("NVIDIA L4", 24)]),
    ],
)
def test_nvml_lists_the_gpus_that_cuda_sees(driver, cards, visible, expected):
    driver(cards, visible)
    gpus = nvml.list_gpus()
    assert [(gpu.name, gpu.memory_bytes) for gpu in gpus] == expected
    assert [gpu.options for gpu in gpus] == [{"device_id": str(n)} for n in range(len(gpus))]


@pytest.mark.parametrize(
    ("cards", "fault"),
    [([L4], pynvml.NVML_ERROR_LIBRARY_NOT_FOUND), ([], pynvml.NVML_ERROR_DRIVER_NOT_LOADED)],
)
def test_a_machine_without_a_driver_or_a_card_has_no_gpu(driver, cards, fault):
    driver(cards, fault=fault)
    with pytest.raises(narrowcast.DeviceError, match="lists no GPU"):
        choose_backend(narrowcast.Spec(target="cuda"), 0)


@pytest.mark.parametrize(
    ("cards", "visible", "fault", "message"),
    [
        ([L4], None, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "version mismatch"),
        ([L4], None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "Driver Not Loaded"),
        ([LOST], None, None, "GPU is lost"),
        ([A100], "MIG-ffff", None, 'names "MIG-ffff"'),
        ([L4], "1", None, "no such device among its 1 GPUs"),
    ],
)
def test_a_failed_discovery_is_not_taken_for_no_gpu(driver, cards, visible, fault, message):
    driver(cards, visible, fault)
    with pytest.raises(narrowcast.DeviceError, match=message):
        choose_backend(narrowcast.Spec(target="cuda"), 0)
    assert choose_backend(narrowcast.Spec(target="cuda", emulate=True), 0).gpu is None
    assert "cuda:0" in hardware.gpus_to_serve()


@pytest.mark.skipif(not ort.cuda_version.startswith("13"), reason="needs a build for CUDA 13")
def test_a_gpu_that_cuda_13_drops_is_named(driver):
    driver([card("GPU-ffff", "Tesla V100", 16, (7, 0))])
    with pytest.raises(narrowcast.DeviceError, match=r"V100 has compute capability 7.0.* 7.5"):
        choose_backend(narrowcast.Spec(target="cuda"), 0)


def test_a_real_lack_of_memory_is_not_blamed_on_the_data(tmp_path):
    def enormous(n):
        size = n.input("size", I64, [2], lambda i: np.array([2**24, 2**24]))
        huge = n.op("Expand", n.input("x", F32, [1, 1], lambda i: n.normal(1, 1)), size)
        n.output(n.op("ReduceMax", huge, out="y"), [1, 1])

    with pytest.raises(narrowcast.DeviceError, match="out of memory"):
        checks.tune(*build_case(enormous, tmp_path))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA failure 2: out of memory ; GPU=0",
        "CUDNN failure 4007: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
        "Failed to download data from buffer: [Invalid Buffer (unlabeled)] is invalid",
    ],
)
def test_a_lack_of_memory_is_not_kept_as_a_recipes_fault(message, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError(message)

    def trial(*given, plain=TrialRunner.trial):
        patch.setattr(ort.InferenceSession, "run", fail)
        return plain(*given)

    case, options = (
        build_case(models.three_layers, tmp_path),
        {"objective": "size", "home": tmp_path},
    )
    with monkeypatch.context() as patch, pytest.raises(narrowcast.DeviceError, match="memory"):
        patch.setattr(TrialRunner, "trial", trial)
        checks.tune(*case, **options)
    report, _ = checks.tune(*case, **options)
    assert report.reused_cache
    assert report.trials[0].passed


def test_a_fault_that_does_not_come_again_neither_ends_the_search_nor_is_kept(
    tmp_path, monkeypatch
):
    def fail(*_):
        raise RuntimeError("[Device] is lost")

    def trial(self, number, choices, plain=TrialRunner.trial):
        with monkeypatch.context() as during_the_trial:
            if number == 1:
                during_the_trial.setattr(ort.InferenceSession, "run", fail)
            return plain(self, number, choices)

    case, options = (
        build_case(models.three_layers, tmp_path),
        {"objective": "size", "home": tmp_path},
    )
    with monkeypatch.context() as patch:
        patch.setattr(TrialRunner, "trial", trial)
        report, _ = checks.tune(*case, **options)
    assert "is lost" in report.trials[0].note
    assert report.accepted
    assert checks.tune(*case, **options)[0].trials[0].passed
