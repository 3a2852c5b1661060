import ctypes
import os
import socket
import subprocess
import sys
import threading
import uuid

import pynvml
import pytest

from phalanx_train.errors import UsageError
from phalanx_train.topology import Node, nvml
from phalanx_train.topology.locate import locate

CLUSTER = uuid.UUID("00a1b2c3-0000-4000-8000-00000000ff00")
REGISTERED = {"clusterUuid": tuple(CLUSTER.bytes), "cliqueId": 7, "state": pynvml.NVML_GPU_FABRIC_STATE_COMPLETED}


class Driver:
    """Stands in for libnvidia-ml, beneath the real pynvml. A GPU is its fabric's fields, or an error code."""

    def __init__(self):
        self.gpus, self.sessions, self.old = [], 0, False

    def function(self, name):
        if not self.gpus:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        if self.old and name.endswith("InfoV"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return lambda *arguments: getattr(self, name)(*arguments) or pynvml.NVML_SUCCESS

    def nvmlInitWithFlags(self, flags):
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.gpus)

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        ctypes.cast(device, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1

    def nvmlDeviceGetGpuFabricInfo(self, device, info):
        gpu = self.gpus[ctypes.cast(device, ctypes.c_void_p).value - 1]
        if isinstance(gpu, int):
            return gpu
        for field, value in gpu.items():
            setattr(info._obj, field, value)
        return None

    def nvmlDeviceGetGpuFabricInfoV(self, device, info):
        assert info._obj.version
        return self.nvmlDeviceGetGpuFabricInfo(device, info)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", driver.function)
    monkeypatch.setattr(socket, "gethostname", lambda: "n1.example")
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)
    return driver


@pytest.fixture
def slurm(monkeypatch):
    def slurm(address, pattern):
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", pattern)

    return slurm


def test_with_nothing_the_cluster_is_flat():
    assert locate([], None, None) == (Node("n1.example"), [])


def test_the_path_comes_before_the_files_and_the_files_before_slurm(save, slurm):
    files = save("domains: {file: n1}")
    slurm("switch.n1", "switch.node")
    node, notices = locate(files, "/a/b/", "n1")
    assert node == Node("n1", path=("a", "b")) and "--topology is not read" in notices[0]
    assert locate(files, None, "n1") == (Node("n1", path=("file",)), [])
    node, notices = locate(files, None, "n2")
    assert node == Node("n2", path=("switch",)) and "n2 is not in a" in notices[0]


@pytest.mark.parametrize(
    ("listed", "path"), [("n1", ("r",)), ("N1.example", ("r",)), ("n1.example.org", ("r",)), ("n10", ()), ("n1.ib", ())]
)
def test_a_host_name_matches_long_or_short(save, listed, path):
    assert locate(save(f"domains: {{r: {listed}}}"), None, None)[0].path == path


def test_a_host_name_that_matches_twice_is_refused(save):
    with pytest.raises(UsageError, match="give --node-id"):
        locate(save("domains: {p: n1.example.a, q: n1.example.b}"), None, None)


@pytest.mark.parametrize("path", ["a//b", "/", "a/" * 33])
def test_a_bad_path_is_refused(path):
    with pytest.raises(UsageError, match="--topology-path"):
        locate([], path, None)


@pytest.mark.parametrize(
    ("address", "pattern", "path", "nvlink"),
    [
        ("n1.example", "node", (), None),
        ("top.s1.n1", "switch.switch.node", ("top", "s1"), None),
        ("top.s1.n1", "", ("top", "s1"), None),
        ("top..s1.n1.example", "switch.switch.switch.node", ("top", "s1"), None),
        ("..n1", "switch.switch.node", (), None),
        ("spine[1-2].s1.n1", "switch.switch.node", ("spine[1-2]", "s1"), None),
        ("sw.2.1.sw.1.4.n1", "switch.switch.node", ("sw.2.1", "sw.1.4"), None),
        ("b.1.n1", "block.node", ("b.1",), "b.1"),
    ],
)
def test_slurms_address_gives_the_place(slurm, address, pattern, path, nvlink):
    slurm(address, pattern)
    assert locate([], None, None) == (Node("n1.example", path=path, nvlink=nvlink), [])


def test_an_address_that_cannot_be_split_still_tells_leaves_apart(slurm):
    slurm("top.leaf.4.n1", "switch.switch.node")
    node, notices = locate([], None, None)
    assert node.path == ("top.leaf.4",) and "give --topology" in notices[0]


@pytest.mark.parametrize("old", [False, True])
def test_nvml_names_the_clique_as_the_label_does(driver, save, old):
    driver.gpus, driver.old = [REGISTERED] * 4, old
    files = save("BlockName=b Nodes=n1")
    assert locate(files, None, "n1") == (Node("n1", path=("b",), nvlink=f"{CLUSTER}.7"), [])
    assert driver.sessions == 0


@pytest.mark.parametrize(
    ("gpus", "notice"),
    [
        ([pynvml.NVML_ERROR_NOT_SUPPORTED], ""),
        ([{"state": pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED}], ""),
        ([REGISTERED | {"clusterUuid": (0,) * 16}], ""),
        ([REGISTERED | {"state": pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS}], "GPU 0 is not registered"),
        ([REGISTERED, REGISTERED | {"status": pynvml.NVML_ERROR_UNKNOWN}], "GPU 1 is not registered"),
        ([REGISTERED, REGISTERED | {"cliqueId": 8}], "several NVLink domains"),
        ([pynvml.NVML_ERROR_GPU_IS_LOST], "cannot tell"),
    ],
)
def test_without_one_working_fabric_the_node_is_its_own_domain(driver, gpus, notice):
    driver.gpus = gpus
    node, notices = locate([], None, None)
    assert node.nvlink is None and driver.sessions == 0
    assert [notice in each for each in notices] == [True] * bool(notice)


def test_a_driver_that_hangs_does_not_keep_the_agent_from_starting(driver, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(nvml, "TIMEOUT", 0.05)
    driver.gpus, driver.nvmlInitWithFlags = [REGISTERED], lambda _: released.wait() and pynvml.NVML_ERROR_TIMEOUT
    node, notices = locate([], "rack", None)
    released.set()
    assert node.path == ("rack",) and node.nvlink is None and "has not answered" in notices[0]


def test_without_files_or_pynvml_nothing_slow_is_imported():
    script = """
import sys, threading
sys.modules["pynvml"] = None
from phalanx_train.topology.locate import locate
print(locate([], "a", "n")[1], threading.active_count(), *{"yaml", "torch", "rich", "numpy"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] 1\n"
