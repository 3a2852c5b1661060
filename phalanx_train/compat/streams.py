"""Calls to the CUDA driver for which torch has none, chiefly a stream's write to the host's memory."""

import contextlib
import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

_DRIVER = "libcuda.so.1"
_PORTABLE, _DEVICE_MAP = 1, 2
_ALREADY_REGISTERED = 712
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)


class DriverError(OSError):
    """The driver has refused a call. That leaves no error behind for torch to find."""


class StreamWriter:
    """Clears 32-bit words of `memory`, which begins on a page, when one GPU's current stream comes to that point.

    Any thread may use it, whichever GPU is its current one. Torch must have made the GPU's context.
    """

    def __init__(self, gpu: int, memory: memoryview) -> None:
        # Giving up the GIL can cost milliseconds, so it is kept for the calls that cannot block.
        quick, slow = ctypes.PyDLL(_DRIVER), ctypes.CDLL(_DRIVER)
        self._push = _function(quick, "cuCtxPushCurrent_v2", c_void_p)
        self._pop = _function(quick, "cuCtxPopCurrent_v2", POINTER(c_void_p))
        self._ask_if_capturing = _function(quick, "cuStreamIsCapturing", c_void_p, POINTER(c_int))
        self._write = _function(slow, "cuStreamWriteValue32_v2", c_void_p, c_uint64, c_uint, c_uint)
        self._register = _function(slow, "cuMemHostRegister_v2", c_void_p, c_size_t, c_uint)
        self._locate = _function(slow, "cuMemHostGetDevicePointer_v2", POINTER(c_uint64), c_void_p, c_uint)
        self._gpu, self._memory, self._address = gpu, memory, 0
        device, self._context = c_int(), c_void_p()
        _check(_function(slow, "cuDeviceGet", POINTER(c_int), c_int)(byref(device), gpu))
        _check(_function(slow, "cuDevicePrimaryCtxRetain", POINTER(c_void_p), c_int)(byref(self._context), device))

    def clear(self, offset: int) -> bool:
        """Queue the write. False if the stream is being captured: a graph would repeat it at each replay."""
        stream, capturing, popped = current_stream(self._gpu), c_int(), c_void_p()
        _check(self._push(self._context))  # the default stream is that of the current context
        try:
            if self._ask_if_capturing(stream, byref(capturing)) or capturing.value:
                return False
            self._address = self._address or self._map()
            _check(self._write(stream, self._address + offset, 0, 0))
            return True
        finally:
            self._pop(byref(popped))

    def _map(self) -> int:
        start, address = ctypes.c_char.from_buffer(self._memory), c_uint64()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(start))  # a write may still be queued as the interpreter ends
        result = self._register(ctypes.addressof(start), self._memory.nbytes, _PORTABLE | _DEVICE_MAP)
        if result != _ALREADY_REGISTERED:  # for another GPU
            _check(result)
        _check(self._locate(byref(address), ctypes.addressof(start), 0))
        return address.value


def relax_capture_mode() -> None:
    """Keep the calling thread's CUDA calls from invalidating a graph that another thread is capturing."""
    with contextlib.suppress(OSError):  # ROCm has no such library
        ctypes.CDLL(_DRIVER).cuThreadExchangeStreamCaptureMode(byref(c_int(_RELAXED)))


def _function(library: ctypes.CDLL, name: str, *parameters: Any) -> Callable[..., int]:
    try:
        function = library[name]
    except AttributeError:
        raise DriverError(f"the driver has no {name}") from None
    function.argtypes = parameters
    return function


def _check(result: int) -> None:
    if result:
        raise DriverError(f"CUDA error {result}")
