"""The parts of a GPU that a snapshot uses: streams, events and pinned memory. The tests simulate them with threads."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from phalanx_train.compat import cuda, streams

_PORTABLE = 1  # cudaHostRegisterPortable


class Event(Protocol):
    """A point in a stream's work."""

    def synchronize(self) -> None:
        """Wait until the stream has come to this point."""

    def elapsed_time(self, end_event: Any) -> float:
        """The milliseconds from this event to a later one."""


class Stream(Protocol):
    """A queue of GPU work, which runs in order, at any time after the call that queued it."""

    def run(self, work: Callable[[], None]) -> None:
        """Queue the GPU operations that `work` issues."""

    def record(self) -> Event:
        """An event after all that has been queued so far."""

    def wait(self, event: Any) -> None:
        """Have later work wait for the event."""


class Gpu(Protocol):
    """The GPU that a rank trains on."""

    @property
    def side(self) -> Stream:
        """The stream for the copies that overlap with training."""

    def current(self) -> Stream:
        """The stream that the calling thread trains on."""

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is on this GPU."""

    def is_capturing(self) -> bool:
        """Whether the calling thread is recording a CUDA graph."""

    def pin(self, owner: object, memory: memoryview) -> str | None:
        """Pin the memory for as long as `owner` lasts. Returns the error, if there is one."""

    def watch_collectives(self) -> Callable[[], bool]:
        """A function that tells whether any collective that has been queued so far may have been aborted."""

    def enter_thread(self) -> None:
        """Prepare the calling thread, which must be one of ours, to use the GPU."""


class _CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def run(self, work: Callable[[], None]) -> None:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            work()

    def record(self) -> Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # or else waiting for it would take a core
        event.record(self._stream)
        return event

    def wait(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)


class CudaGpu:
    """A `Gpu` that is a real CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        # Its short kernels come between transfers, which would stall if they queued behind those of training.
        self.side = _CudaStream(torch.cuda.Stream(self._device, priority=-1))

    def current(self) -> Stream:
        """The calling thread's current stream on this device."""
        return _CudaStream(torch.cuda.current_stream(self._device))

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is on this device."""
        return tensor.device == self._device

    def is_capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def pin(self, owner: object, memory: memoryview) -> str | None:
        """Register the memory with CUDA for as long as `owner` lasts. Returns the error, if there is one.

        It uses a thread of its own: CUDA keeps a thread's last error, and torch would raise it at the next kernel.
        """
        address, errors = torch.frombuffer(memory, dtype=torch.uint8).data_ptr(), []

        def register() -> None:
            try:
                self.enter_thread()
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(memory), _PORTABLE))
            except RuntimeError as error:
                errors.append(str(error))

        thread = threading.Thread(target=register)
        thread.start()
        thread.join()
        if errors:
            return errors[0]
        weakref.finalize(owner, self._unpin, address, memory).atexit = False
        return None

    def watch_collectives(self) -> Callable[[], bool]:
        """A function that tells whether any of the NCCL groups that there are now has failed."""
        backends = cuda.nccl_backends()
        return lambda: any(map(cuda.has_failed, backends))

    def enter_thread(self) -> None:
        """Make this the thread's device, and relax its capture mode.

        A new thread would make a context on GPU 0, and its calls would spoil a graph that another is capturing.
        """
        torch.cuda.set_device(self._device)
        streams.relax_capture_mode()

    def _unpin(self, address: int, _memory: memoryview) -> None:
        """Unregister the memory. It takes `_memory` so that this is unmapped only afterwards."""
        with torch.cuda.device(self._device):
            torch.cuda.cudart().cudaHostUnregister(address)
