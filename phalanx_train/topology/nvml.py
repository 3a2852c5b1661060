"""This node's NVLink domain, from NVIDIA's driver."""

import contextlib
import ctypes
import uuid
from typing import Any

from phalanx_train.util.aio import in_thread

TIMEOUT = 60.0  # seconds; without persistence mode, NVML starts each GPU first


def clique() -> tuple[str | None, list[str]]:
    """This node's NVLink domain, spelled as in the label nvidia.com/gpu.clique, and any warnings.

    The domain is None if it is unknown, or has no other node.
    """
    try:
        import pynvml
    except ImportError:
        return None, []
    try:
        return in_thread(_ask, pynvml).result(TIMEOUT)
    except TimeoutError:
        return None, [f"NVML cannot tell this node's NVLink domain: the driver has not answered for {TIMEOUT:g} s"]


def _ask(pynvml: Any) -> tuple[str | None, list[str]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return None, []
    try:
        found = {_clique_of(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())}
    except (pynvml.NVMLError, _NotRegisteredError) as error:
        return None, [f"NVML cannot tell this node's NVLink domain: {error}"]
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    if len(found) > 1:
        return None, ["NVML puts this node's GPUs in several NVLink domains, so none of those is used"]
    return next(iter(found), None), []


class _NotRegisteredError(Exception):
    pass


def _clique_of(pynvml: Any, index: int) -> str | None:
    try:
        info = _fabric_info(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index))
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return None
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    if info.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or info.status != pynvml.NVML_SUCCESS:
        raise _NotRegisteredError(f"GPU {index} is not registered with the fabric manager")
    cluster = uuid.UUID(bytes=bytes(info.clusterUuid).ljust(16, b"\0"))
    return f"{cluster}.{info.cliqueId}" if cluster.int else None  # NVSwitches inside one node report zero


def _fabric_info(pynvml: Any, device: object) -> Any:
    try:
        pynvml.nvmlDeviceGetGpuFabricInfoV(device, ctypes.byref(info := pynvml.c_nvmlGpuFabricInfoV_t()))
    except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_ArgumentVersionMismatch):  # an older driver
        pynvml.nvmlDeviceGetGpuFabricInfo(device, ctypes.byref(info := pynvml.c_nvmlGpuFabricInfo_t()))
    return info
