"""The GPU of the tests: a real one, or one made of threads, each with a side stream that can be held back."""

import queue
import threading
import time

import torch

from phalanx_train.worker.snapshot.gpu import CudaGpu

_CYCLES = 2_000_000_000  # in a second, on a fast GPU
_TIMEOUT = 60


class _Event:
    def __init__(self):
        self._reached, self._at = threading.Event(), None

    def reach(self):
        self._at = time.perf_counter()
        self._reached.set()

    def synchronize(self):
        if not self._reached.wait(_TIMEOUT):
            raise RuntimeError("the stream never came to this event")

    def elapsed_time(self, end_event):
        return 1000 * (end_event._at - self._at)


class _HostStream:
    """The training stream: the script's own work is done at once, so all else on it must be too."""

    def __init__(self, gpu):
        self._gpu = gpu

    def run(self, work):
        work()

    def record(self):
        event = _Event()
        self.run(event.reach)
        return event

    def wait(self, event):
        if self._gpu.capturing and type(self) is _HostStream:
            raise RuntimeError("dependency created on uncaptured work in another stream")
        self.run(event.synchronize)


class _ThreadStream(_HostStream):
    def __init__(self, gpu):
        super().__init__(gpu)
        self._queued, self._lock, self._running = queue.SimpleQueue(), threading.Lock(), False

    def run(self, work):
        with self._lock:
            self._queued.put(work)
            if not self._running:
                self._running = True
                threading.Thread(target=self._drain).start()

    def _drain(self):
        while True:
            with self._lock:
                if self._queued.empty():
                    self._running = False
                    return
            self._queued.get()()


class _Held:
    """Delays the next work that is queued on a stream."""

    def __init__(self, stream):
        self.record, self.wait, self._stream = stream.record, stream.wait, stream
        self.delay = None
        self.runs = 0

    def run(self, work):
        delay, self.delay = self.delay, None
        if delay:
            self._stream.run(delay)
        self.runs += 1
        self._stream.run(work)


class ThreadedGpu:
    """It takes every tensor in host memory for its own."""

    def __init__(self):
        self.capturing = self.aborted = False
        self.side = _Held(_ThreadStream(self))
        self._released = threading.Event()

    def hold(self, seconds=_TIMEOUT):
        """The side stream's next copy begins at `release`, or after that long."""
        self._released = released = threading.Event()
        self.side.delay = lambda: released.wait(seconds)

    def release(self):
        self.side.delay = None
        self._released.set()

    def current(self):
        return _HostStream(self)

    def holds(self, tensor):
        return True

    def is_capturing(self):
        return self.capturing

    def pin(self, owner, memory):
        return None

    def watch_collectives(self):
        return lambda: self.aborted

    def enter_thread(self):
        pass


class RealGpu(CudaGpu):
    def __init__(self):
        super().__init__(torch.device("cuda", 0))
        self.side = _Held(self.side)
        torch.cuda._sleep(1)  # loading a kernel waits for all streams

    def hold(self, seconds=2):
        """A stream cannot wait for the host without the risk of a deadlock, so this always takes that long."""
        self.side.delay = lambda: torch.cuda._sleep(int(seconds * _CYCLES))

    def release(self):
        """The delay stays: the copier's thread may not have come to it yet, and the script's write is only queued."""


def gpu_for(device):
    return RealGpu() if device == "cuda" else ThreadedGpu()
