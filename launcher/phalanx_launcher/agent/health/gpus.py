"""The GPUs that this node's workers can see, and their probes, through NVML.

An NVML error that names no fault means only that it cannot tell.
"""

import contextlib
import ctypes
import os
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

_POLL = 0.25
_MAX_EVENTS = 1000  # in one check: a faulty script can raise XIDs without end
_LINK_ASLEEP = 2  # NVML_NVLINK_STATE_SLEEP, which older bindings lack
_LOST = "has fallen off the bus"
_FAULTS = {pynvml.NVML_ERROR_GPU_IS_LOST: _LOST, pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset"}
# The driver knows best which errors call for another node, and from release 570 on it gives a recovery action.
_NO_ACTION = 0
_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION. Older bindings lack it, and these values of it
_LASTING_ACTIONS = {
    1: "needs a reset",
    2: "needs its node rebooted",
    4: "needs to be drained and reset",
    6: "needs its PCIe bus reset",
    7: "needs its system rebooted",
}
_PASSING_ACTIONS = {3: "needs its peer-to-peer traffic drained", 5: "needs its IMEX domain recovered"}
# The XIDs after which NVIDIA's catalogue has the GPU reset or the machine restarted.
_FATAL_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158})


class VisibleGpu(NamedTuple):
    """A GPU that this node's workers can use."""

    number: int  # as nvidia-smi shows it
    handle: Any  # None, if NVML cannot reach it
    uuid: str = ""
    lost: bool = False


def visible_gpus() -> list[VisibleGpu]:
    """The GPUs in CUDA_VISIBLE_DEVICES, up to its first entry that names none, as in CUDA. NVML must be started."""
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


class _Session:
    """One use of NVML. NVML counts its starts, so each sensor has its own, and one that hangs holds up no other."""

    def __init__(self) -> None:
        self.gpus: list[VisibleGpu] = []
        self._started = False
        with contextlib.suppress(pynvml.NVMLError):  # no driver
            pynvml.nvmlInit()
            self._started = True
            self.gpus = visible_gpus()

    def close(self) -> None:
        if self._started:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


class Xids:
    """The sensor for XID events. The first XID that makes a GPU unusable remains its finding."""

    def __init__(self) -> None:
        self._found = ""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._session: _Session | None = None
        self._events: Any = None
        self._numbers: dict[int, int] = {}  # of the GPUs that report events, by the address of their handles

    def check(self) -> str:
        """Read the events that have come, and return the first fatal XID so far, or ""."""
        with self._lock:
            if not self._closed.is_set():
                if not self._session:
                    self._session = _Session()
                    self._subscribe(self._session)
                if self._numbers and not self._found:
                    self._found = self._drain()
            return self._found

    def wait(self) -> bool:
        """Block until there is a fatal XID (True), or none can come.

        It polls, since a wait inside NVML could take the event that `check` is after.
        """
        while not self.check():
            if not self._numbers or self._closed.wait(_POLL):
                return False
        return True

    def stop(self) -> None:
        """Make `wait` return, and read no more events."""
        self._closed.set()

    def close(self) -> None:
        """Release NVML."""
        with self._lock:
            if self._events:
                with contextlib.suppress(pynvml.NVMLError):
                    pynvml.nvmlEventSetFree(self._events)
            if self._session:
                self._session.close()

    def _drain(self) -> str:
        with contextlib.suppress(pynvml.NVMLError):  # a timeout, once the queue is empty
            for _ in range(_MAX_EVENTS):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventType == pynvml.nvmlEventTypeXidCriticalError and _is_fatal(
                    event.eventData, _recovery_action(event.device)
                ):
                    number = self._numbers.get(_address(event.device))
                    return f"{'a GPU' if number is None else f'GPU {number}'} reported XID {event.eventData}"
        return ""

    def _subscribe(self, session: _Session) -> None:
        for gpu in session.gpus:
            if gpu.handle:
                with contextlib.suppress(pynvml.NVMLError):
                    self._events = self._events or pynvml.nvmlEventSetCreate()
                    pynvml.nvmlDeviceRegisterEvents(gpu.handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
                    self._numbers[_address(gpu.handle)] = gpu.number


class Gpus:
    """The sensor for faults that must be polled: a lost GPU, ECC errors, failed remaps and NVLinks that are down."""

    def __init__(self) -> None:
        self._session: _Session | None = None
        self._gpus: list[_WatchedGpu] = []

    def check(self) -> str:
        """The first fault of any visible GPU, or ""."""
        if not self._session:
            self._session = _Session()
            self._gpus = [_WatchedGpu(gpu) for gpu in self._session.gpus]
        findings = [f"GPU {each.gpu.number} {finding}" for each in self._gpus if (finding := each.check())]
        return findings[0] if findings else ""

    def close(self) -> None:
        """Release NVML."""
        if self._session:
            self._session.close()


class _WatchedGpu:
    def __init__(self, gpu: VisibleGpu) -> None:
        self.gpu = gpu
        self._damage = _LOST if gpu.lost else ""  # once set, it stays
        self._ecc_errors: int | None = None
        # Whether the GPU itself reports an ECC error that it could not contain, by an XID or a recovery action.
        self._reports_uncontained = False
        self._links: dict[int, bool] = dict.fromkeys(range(pynvml.NVML_NVLINK_MAX_LINKS), False)  # whether ever up

    def check(self) -> str:
        if self._damage or not self.gpu.handle:
            return self._damage
        self._ask(pynvml.nvmlDeviceGetMemoryInfo)  # it shows the loss of a GPU that has no ECC
        action = _recovery_action(self.gpu.handle)
        self._reports_uncontained |= action is not None
        self._check_memory()
        down = [link for link in list(self._links) if self._has_gone_down(link)]
        return (
            self._damage or _describe_action(action) or (f"has lost NVLink {', '.join(map(str, down))}" if down else "")
        )

    def _check_memory(self) -> None:
        rows = self._ask(pynvml.nvmlDeviceGetRemappedRows)
        self._reports_uncontained |= rows is not None  # from Ampere on
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if (errors := self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected)) is not None:
            if self._ecc_errors is not None and errors > self._ecc_errors and not self._reports_uncontained:
                self._damage = "has had an uncorrected ECC error"
            self._ecc_errors = errors
        *_, failed = rows or (False,)
        if failed:
            self._damage = "has failed to remap a row of its memory"

    def _has_gone_down(self, link: int) -> bool:
        try:
            up = pynvml.nvmlDeviceGetNvLinkState(self.gpu.handle, link) == pynvml.NVML_FEATURE_ENABLED
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument, pynvml.NVMLError_FunctionNotFound):
            if not self._links[link]:
                del self._links[link]
            return False
        except pynvml.NVMLError:
            return False
        self._links[link] |= up
        return self._links[link] and not up and not self._is_asleep(link)

    def _is_asleep(self, link: int) -> bool:
        """An idle link may be put to sleep, to save power."""
        return _field(self.gpu.handle, pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link) == _LINK_ASLEEP

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            return query(self.gpu.handle, *arguments)
        except pynvml.NVMLError as error:
            self._damage = self._damage or _FAULTS.get(error.value, "")
            return None


def _describe_action(action: int | None) -> str:
    """What the driver's recovery action says is wrong. None is a driver that does not say."""
    if action is None or action == _NO_ACTION:
        return ""
    return (_LASTING_ACTIONS | _PASSING_ACTIONS).get(action, f"needs recovery action {action}")


def _is_fatal(xid: int, action: int | None) -> bool:
    """Whether the GPU is of no use until it is reset, given the recovery action that followed the XID."""
    return xid in _FATAL_XIDS if action is None else action in _LASTING_ACTIONS


def _recovery_action(handle: Any) -> int | None:
    return _field(handle, _ACTION_FIELD) if handle else None


def _field(handle: Any, field: int, scope: int = 0) -> int | None:
    with contextlib.suppress(pynvml.NVMLError):
        (answer,) = pynvml.nvmlDeviceGetFieldValues(handle, [(field, scope)])
        if answer.nvmlReturn == pynvml.NVML_SUCCESS:
            return int(answer.value.uiVal)
    return None


def _address(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0
