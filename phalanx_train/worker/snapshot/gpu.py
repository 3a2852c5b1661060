"""As much of a GPU as a snapshot uses: streams, events and pinned memory. The tests have another, made of threads."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from phalanx_train.compat import cuda, streams

_PORTABLE = 1  # cudaHostRegisterPortable


class Event(Protocol):
    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


class Stream(Protocol):
    """Its work runs in order, and at any time after the call that queued it."""

    def run(self, work: Callable[[], None]) -> None: ...

    def record(self) -> Event: ...

    def wait(self, event: Any) -> None:
        """Have later work wait for the event."""


class Gpu(Protocol):
    @property
    def side(self) -> Stream: ...

    def current(self) -> Stream:
        """The stream that the calling thread trains on."""

    def holds(self, tensor: torch.Tensor) -> bool: ...

    def is_capturing(self) -> bool:
        """Whether the calling thread is recording a CUDA graph."""

    def pin(self, owner: object, memory: memoryview) -> str | None:
        """For as long as `owner` lasts. Returns the error, if there is one."""

    def watch_collectives(self) -> Callable[[], bool]:
        """The result tells whether any that have been queued so far may have been aborted."""

    def enter_thread(self) -> None:
        """Called first by a thread of ours that is to use the GPU."""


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
    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        # Its short kernels come between transfers, which would stall if they queued behind those of training.
        self.side = _CudaStream(torch.cuda.Stream(self._device, priority=-1))

    def current(self) -> Stream:
        return _CudaStream(torch.cuda.current_stream(self._device))

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def pin(self, owner: object, memory: memoryview) -> str | None:
        """In a thread of its own: CUDA keeps a thread's last error, and torch would raise it at the next kernel."""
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
        backends = cuda.nccl_backends()
        return lambda: any(map(cuda.has_failed, backends))

    def enter_thread(self) -> None:
        """A new thread would make a context on GPU 0, and its calls would spoil a graph that another is capturing."""
        torch.cuda.set_device(self._device)
        streams.relax_capture_mode()

    def _unpin(self, address: int, _memory: memoryview) -> None:
        """It is given the memory, so that this is unmapped only afterwards."""
        with torch.cuda.device(self._device):
            torch.cuda.cudart().cudaHostUnregister(address)
