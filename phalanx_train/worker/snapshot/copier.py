"""Copies tensors into a snapshot's buffer. From a GPU, training need not wait for that."""

import contextlib
import ctypes
import enum
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future

import torch

from phalanx_train.compat import cuda, features
from phalanx_train.compat.modules import version_of
from phalanx_train.errors import StateError
from phalanx_train.worker.contents.tensors import is_flat_in_ram
from phalanx_train.worker.contents.weights import address
from phalanx_train.worker.snapshot import checksums
from phalanx_train.worker.snapshot.gpu import CudaGpu, Event, Gpu, Stream

log = logging.getLogger(__name__)

_SMALL_BYTES = 1 << 20  # below this, `memmove` takes a quarter less time than `copy_`; far above it, more

Pair = tuple[torch.Tensor, torch.Tensor]  # the view to fill, and its source
Copies = Mapping[str, Pair]  # by path


class CopyOutcome(enum.Enum):
    """How a copy ended. The value is the reason that the log gives."""

    WHOLE = "the copy is whole"
    TORN = "the script changed its weights or its optimizer's state while they were being copied"
    ABORTED = "a collective before it may have been aborted"
    FAILED = "the GPU reported an error"
    UNCOMPARED = "a rank that holds replicas of this one's DTensors did not come in time to compare them"


class Copier:
    """Copies a snapshot's tensors, and blocks until that is done."""

    cost = 0.0  # seconds that the last finished copy took from training

    @property
    def is_busy(self) -> bool:
        """Whether the last copy is still under way."""
        return False

    def prepare(self, owner: object, memory: memoryview) -> None:
        """Get ready to copy into a new buffer, which lasts as long as `owner`."""

    def catch_up(self) -> None:
        """Wait for the work that the script has queued."""

    def copy(
        self, copies: Copies, tensors: Mapping[str, torch.Tensor], then: Callable[[CopyOutcome], None], urgent: bool
    ) -> None:
        """Fill each view from its source, and call `then` with the outcome.

        `tensors` are the script's own, of which the sources are parts. An `urgent` copy is never torn.
        """
        started = time.perf_counter()
        for view, source in copies.values():
            _copy(view, source)
        self.cost = time.perf_counter() - started
        then(CopyOutcome.WHOLE)

    def join(self) -> None:
        """Wait for the last copy and its `then`."""


def copier_for(device: torch.device, optimizers: Collection[torch.optim.Optimizer]) -> Copier:
    """The copier for a rank that trains on `device`. Refuses a torch that could abort a collective unseen."""
    if device.type != "cuda":
        return Copier()
    features.NCCL_GROUPS.require()
    if cuda.aborts_unseen(cuda.nccl_backends(), value := os.environ.get(cuda.ERROR_HANDLING)):
        raise StateError(
            f"with {cuda.ERROR_HANDLING}={value}, torch {torch.__version__} aborts collectives without saying so, and "
            "a snapshot could hold their partial results; set it to 3, or use a newer torch"
        )
    return CudaCopier(CudaGpu(device), optimizers)


class StableTensors:
    """Learns which tensors nothing seems to change between a snapshot and the next step of an optimizer.

    Those are an optimizer's parameters and state, unless the script is seen to write to them, as by clipping weights.
    """

    def __init__(self, optimizers: Collection[torch.optim.Optimizer]) -> None:
        self.paths: set[str] = set()
        self._optimizers = optimizers
        self._watched: dict[str, tuple[torch.Tensor, int]] = {}
        self._unstable: set[str] = set()

    def watch(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """At a snapshot, note the versions of the tensors that belong to an optimizer."""
        owned = {
            address(tensor)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            for tensor in (parameter, *optimizer.state.get(parameter, {}).values())
            if isinstance(tensor, torch.Tensor) and address(tensor) and not tensor.is_inference()
        }
        self._watched = {path: (t, version_of(t)) for path, t in tensors.items() if address(t) in owned}

    def before_step(self) -> None:
        """Update `paths` to those that have never been written to between a snapshot and the next optimizer step."""
        if self._watched:
            self._unstable |= {path for path, (t, writes) in self._watched.items() if version_of(t) != writes}
            self.paths, self._watched = self._watched.keys() - self._unstable, {}


class _Transfer:
    """The side stream's part of a snapshot.

    Each batch goes through a copy on the GPU, so the second checksum is of the very bytes that reach the host.
    """

    def __init__(self, pairs: Collection[Pair]) -> None:
        views: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        for view, source in pairs:
            views += checksums.split(view, flat := source.is_contiguous())
            sources += checksums.split(source, flat)
        self._batches = [([views[i] for i in each], [sources[i] for i in each]) for each in checksums.batches(sources)]
        self._expected: list[torch.Tensor] = []
        self._differs: torch.Tensor | bool | None = None  # None if the GPU has not compared them
        self.copied: Future[Event | None] = Future()
        """Set once all is queued, or that has failed."""

    def note(self) -> None:
        """Make the sources' checksums. It runs on the training stream, and so before anything the script does next."""
        self._expected = [checksums.of_batch(sources) for _, sources in self._batches]

    def queue(self, side: Stream, noted: Event) -> tuple[Event, Event]:
        """Queue the copies on the side stream, and return the events before and after them."""
        side.wait(noted)
        began = side.record()
        side.run(self._send)
        self.copied.set_result(copied := side.record())
        return began, copied

    def is_torn(self) -> bool:
        if self._differs is not None:
            return bool(self._differs)
        found = (checksums.of_batch(views) for views, _ in self._batches)
        return not all(map(torch.equal, found, (each.cpu() for each in self._expected)))

    def _send(self) -> None:
        try:
            self._differs = self._send_staged()
        except torch.OutOfMemoryError:  # the host makes the checksums, which takes longer
            for views, sources in self._batches:
                _queue(list(zip(views, sources, strict=True)))

    def _send_staged(self) -> torch.Tensor | bool:
        found = []
        for views, sources in self._batches:
            if not all(each.untyped_storage().nbytes() for each in sources):  # the script has offloaded it
                return True
            staged = checksums.joined(sources)
            found.append(checksums.of_batch([staged]))
            for view, part in zip(views, staged.split([each.numel() for each in views]), strict=True):
                view.view(-1).copy_(part, non_blocking=True)
            del staged, part  # so that the next batch can have the memory
        return (torch.cat(found) != torch.cat(self._expected)).any().to("cpu", non_blocking=True)


class CudaCopier(Copier):
    """Copies from a GPU without blocking.

    Stable tensors are copied on a side stream, which the next optimizer step waits for; the rest on the current one. A
    thread queues the side stream's work, since a stream's queue is short, and the caller blocks when it is full.
    """

    def __init__(self, gpu: Gpu, optimizers: Collection[torch.optim.Optimizer]) -> None:
        self._gpu = gpu
        self._overlaps = self._has_pinned_all = True
        self._copied: Future[Event | None] | None = None
        self._thread: threading.Thread | None = None
        self._stable = StableTensors(optimizers)
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))

    @property
    def is_busy(self) -> bool:
        """Whether the last copy is still under way."""
        return bool(self._thread and self._thread.is_alive())

    def prepare(self, owner: object, memory: memoryview) -> None:
        """Pin a new buffer, since a copy into unpinned memory blocks."""
        if self._has_pinned_all and (error := self._gpu.pin(owner, memory)):
            self._overlaps = self._has_pinned_all = False
            log.warning("phalanx: cannot pin %d MiB (%s), so training waits for snapshots", len(memory) >> 20, error)

    def catch_up(self) -> None:
        """Wait for the kernels that the script has queued on the current stream."""
        self._gpu.current().record().synchronize()

    def copy(
        self, copies: Copies, tensors: Mapping[str, torch.Tensor], then: Callable[[CopyOutcome], None], urgent: bool
    ) -> None:
        """Queue the copies and return. A thread calls `then` when they are done."""
        gpu, training = self._gpu, self._gpu.current()
        stable = self._stable.paths if self._overlaps and not urgent else set()
        now: list[Pair] = []
        later: list[Pair] = []
        began = training.record()
        for path, (view, source) in copies.items():
            if not gpu.holds(source):
                _copy(view, source)
            elif source.numel():
                (later if path in stable else now).append((view, source.detach()))
        transfer = self._note(later, training)
        training.run(functools.partial(_queue, now if transfer else now + later))
        stall = began, training.record()
        self._copied = transfer.copied if transfer else None
        self._stable.watch(tensors)
        arguments = stall, transfer, gpu.watch_collectives(), then, now + later
        self._thread = threading.Thread(target=self._finish, args=arguments)
        self._thread.start()

    def join(self) -> None:
        """Wait for the thread that finishes the last copy."""
        if self._thread:
            self._thread.join()

    def _note(self, pairs: list[Pair], training: Stream) -> _Transfer | None:
        if not pairs:
            return None
        transfer = _Transfer(pairs)
        try:
            training.run(transfer.note)
        except torch.OutOfMemoryError:
            self._overlaps = False
            log.warning("phalanx: the GPU is too full to check a copy, so training waits for snapshots")
            return None
        return transfer

    def _finish(
        self,
        stall: tuple[Event, Event],
        transfer: _Transfer | None,
        was_aborted: Callable[[], bool],
        then: Callable[[CopyOutcome], None],
        _held: list[Pair],
    ) -> None:
        """Wait for the copies, in a thread, and call `then` with the outcome.

        `_held` keeps the sources alive, so that their memory is not given to other tensors too soon. The side stream's
        time counts in full towards the cost, since it shares the GPU and its link with training.
        """
        _, ended = stall
        try:
            self._gpu.enter_thread()
            spans = [stall, transfer.queue(self._gpu.side, ended)] if transfer else [stall]
            ended.synchronize()
            is_aborted = was_aborted()  # at once, since a group that the script goes on to destroy looks the same
            spans[-1][1].synchronize()
            self.cost = sum(first.elapsed_time(last) for first, last in spans) / 1000
            outcome = outcome_of(is_aborted, bool(transfer and transfer.is_torn()))
        except RuntimeError:
            outcome = CopyOutcome.FAILED
            with contextlib.suppress(RuntimeError):  # what has been queued still writes to the buffer
                self._gpu.side.record().synchronize()
        finally:
            if transfer and not transfer.copied.done():
                transfer.copied.set_result(None)
        if outcome in (CopyOutcome.TORN, CopyOutcome.FAILED):
            self._overlaps = False
        then(outcome)

    def _before_step(self, *_: object) -> None:
        self._stable.before_step()
        if self._gpu.is_capturing():  # a graph cannot wait for an event from outside it, and its replays call no hook
            self._overlaps, self._copied = False, None
        elif self._copied and (copied := self._copied.result()):
            self._gpu.current().wait(copied)


def outcome_of(was_aborted: bool, is_torn: bool) -> CopyOutcome:
    """The outcome of a copy that has finished.

    An aborted collective lets its stream go on with partial results, which no checksum tells from whole ones.
    """
    return CopyOutcome.ABORTED if was_aborted else CopyOutcome.TORN if is_torn else CopyOutcome.WHOLE


def _queue(pairs: Collection[Pair]) -> None:
    for view, source in pairs:
        view.copy_(source, non_blocking=True)


def _copy(view: torch.Tensor, source: torch.Tensor) -> None:
    if view.nbytes < _SMALL_BYTES and is_flat_in_ram(source):
        ctypes.memmove(view.data_ptr(), source.data_ptr(), view.nbytes)
    else:
        view.copy_(source)
