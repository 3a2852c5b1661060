"""The GPUs that CUDA_VISIBLE_DEVICES leaves to this node's workers, as NVML knows them."""

import contextlib
import os
import re
from typing import Any, NamedTuple

import pynvml


class VisibleGpu(NamedTuple):
    """A GPU that this node's workers can use."""

    number: int  # as nvidia-smi shows it
    handle: Any  # None, if NVML cannot reach it
    uuid: str = ""
    lost: bool = False


def visible_gpus() -> list[VisibleGpu]:
    """The visible GPUs. NVML must be started. As in CUDA, the list ends at the first entry that names no GPU."""
    present = [gpu for number in range(pynvml.nvmlDeviceGetCount()) if (gpu := _gpu(number))]
    if (entries := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    chosen = {}
    for entry in entries.split(","):
        if not (gpu := _named(entry.strip(), present)):
            break
        chosen[gpu.number] = gpu
    return list(chosen.values())


def _gpu(number: int) -> VisibleGpu | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(number)
        return VisibleGpu(number, handle, pynvml.nvmlDeviceGetUUID(handle))
    except pynvml.NVMLError_NoPermission:  # another job's, and CUDA does not count it
        return None
    except pynvml.NVMLError as error:
        return VisibleGpu(number, None, lost=error.value == pynvml.NVML_ERROR_GPU_IS_LOST)


def _named(entry: str, present: list[VisibleGpu]) -> VisibleGpu | None:
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return present[int(entry)] if int(entry) < len(present) else None
    if not (uuid := _uuid_in(entry)):
        return None
    # A lost GPU cannot tell its UUID.
    matches = [gpu for gpu in present if gpu.uuid.startswith(uuid)] or [gpu for gpu in present if gpu.lost]
    return matches[0] if len(matches) == 1 else None


def _uuid_in(entry: str) -> str:
    """A GPU's UUID, or the start of one. A MIG device stands for the GPU that it is part of."""
    if match := re.fullmatch(r"(?:MIG-)?(GPU-[^/]+)(?:/[0-9]+/[0-9]+)?", entry):
        return match[1]
    if entry.startswith("MIG-") and entry.isascii():
        with contextlib.suppress(pynvml.NVMLError):
            whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(entry))
            return str(pynvml.nvmlDeviceGetUUID(whole))
    return ""
