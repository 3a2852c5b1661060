"""Moves a large buffer over several connections at once, in threads.

The buffer is cut into parts, which take the connections in turn. So they arrive nearly in order, and the receiver
can checksum each while it is still in the cache.

The threads are few and shared. One takes a turn at a connection that is ready, and it is the event loop that waits for
one that is not, so a frozen peer holds no thread. However a call ends, no thread uses its buffer afterwards.
"""

import asyncio
import contextlib
import errno
import functools
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from phalanx_train.net.frames import Connection
from phalanx_train.util.aio import Notifier

T = TypeVar("T")
Pace = Callable[[int], Awaitable[None]]  # is told the size of each part that has been sent, and may wait

PART = 4 << 20  # what is no larger takes one connection and no thread
MAX_STREAMS = 4
MAX_THREADS = 16
STALL_TIMEOUT = 30.0  # seconds in which a connection moves nothing. Pacing holds one up for ten at most
MAX_PACED_SECONDS = 10.0  # over which one snapshot is spread
BURST_BYTES = 32 << 20  # of each snapshot go at once: about one of DDP's buckets, and 3 ms of a 100 Gb/s link
_PACED_SHARE = 0.25  # of the time between snapshots. More would delay the seal, and a fault would cost more steps
_BYTES_A_STREAM = 16 << 20  # less is not worth a handshake
_BATCH = 2 << 20  # bytes that a receiving thread waits for. Waking for each packet costs both ends CPU time
_TURN, _LINGER = 0.05, 0.005  # seconds: that a thread gives one connection, and that it waits for it


class Pacer:
    """Spreads a node's replication over time, so that it leaves the network to the collectives."""

    def __init__(self, notifier: Notifier, hurry: Callable[[], object]) -> None:
        """There is no pacing while `hurry` is true, as when a worker waits for the seal."""
        self._notifier = notifier
        self._hurry = hurry
        self._began: float | None = None
        self._seconds_a_byte = 0.0
        self._sent = self._paced_bytes = 0

    @property
    def pace(self) -> Pace | None:
        """`sent`; None if all of this snapshot may go at once, which takes fewer turns of a thread."""
        return self.sent if self._seconds_a_byte and self._paced_bytes else None

    def begin(self, size: int) -> None:
        """Start a snapshot of which the node is to send `size` bytes. An epoch's first is not paced."""
        now = time.monotonic()
        self._paced_bytes = max(size - BURST_BYTES, 0)
        self._seconds_a_byte = min(_PACED_SHARE * (now - (self._began or now)), MAX_PACED_SECONDS) / max(
            self._paced_bytes, 1
        )
        self._began, self._sent = now, 0

    async def sent(self, size: int) -> None:
        """Count `size` bytes as sent, and wait if that is ahead of the schedule."""
        self._sent += size
        due = (self._began or 0.0) + min(self._sent - BURST_BYTES, self._paced_bytes) * self._seconds_a_byte
        if (early := due - time.monotonic()) > 0:
            await self._notifier.until(self._hurry, early)


def count_for(size: int) -> int:
    """How many connections `size` bytes should take. More than the cores can serve only add switches between them."""
    return max(min(size // _BYTES_A_STREAM, MAX_STREAMS, max(_cores(), 2)), 1)


async def send(connections: Sequence[Connection], view: memoryview, fd: int, pace: Pace | None = None) -> None:
    """Send `view`, which maps the start of the file `fd`."""
    if len(view) <= PART:
        await connections[0].send_bytes(view)
        return

    def write(sock: socket.socket, span: range) -> int:
        return os.sendfile(sock.fileno(), fd, span.start, len(span))

    async def run(connection: Connection, parts: list[range]) -> None:
        stream = _Stream(connection.socket, select.POLLOUT, write, lambda _: None)
        if pace is None:
            await stream.move(parts)
            return
        for part in parts:
            if part.start:
                await pace(PART)
            await stream.move([part])

    await together(map(run, connections, _round_robin(len(view), len(connections))))


async def receive(connections: Sequence[Connection], view: memoryview, consume: Callable[[memoryview], None]) -> None:
    """Fill `view`. `consume` is given all of it, in order and a part at a time, as it arrives."""
    if len(view) <= PART:
        await connections[0].receive_into(view)
        consume(view)
        return

    def read(sock: socket.socket, span: range) -> int:
        return sock.recv_into(view[span.start : span.stop])

    arrivals = _Arrivals(view, consume)
    streams = (_Stream(connection.socket, select.POLLIN, read, arrivals.add) for connection in connections)
    await together(map(_Stream.move, streams, _round_robin(len(view), len(connections))))


async def together(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the rest, and all have ended when it does."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        try:
            await _wait_uncancelled([task for task in tasks if task.cancel()])
        finally:
            tasks.clear()  # or an error's traceback would be a cycle, which kept the buffer until a full collection


async def _wait_uncancelled(futures: Collection["asyncio.Future[Any]"]) -> None:
    """Wait for them to end, and be cancelled only then."""
    is_cancelled = False
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError:
            is_cancelled = True
    if is_cancelled:
        raise asyncio.CancelledError


def _round_robin(size: int, count: int) -> list[list[range]]:
    parts = [range(start, min(start + PART, size)) for start in range(0, size, PART)]
    return [parts[first::count] for first in range(count)]


def _cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(2 * _cores(), MAX_THREADS), "phalanx-stream")


os.register_at_fork(after_in_child=_threads.cache_clear)


class _Arrivals:
    """Puts the parts back in order. One thread at a time consumes them, and the others do not wait for it."""

    def __init__(self, view: memoryview, consume: Callable[[memoryview], None]) -> None:
        self._view = view
        self._consume = consume
        self._lock = threading.Lock()
        self._early: set[int] = set()  # the ends of the parts that wait for their turn
        self._consumed = 0  # bytes; only the thread that has the next part moves it

    def add(self, end: int) -> None:
        """The part that ends there has arrived."""
        with self._lock:
            self._early.add(end)
            part = self._take_next()
        while part:
            self._consume(part)
            with self._lock:
                self._consumed += len(part)
                part = self._take_next()

    def _take_next(self) -> memoryview | None:
        if (end := min(self._consumed + PART, len(self._view))) not in self._early:
            return None
        self._early.remove(end)
        return self._view[self._consumed : end]


class _Stream:
    """One connection's share of a transfer."""

    def __init__(
        self,
        sock: socket.socket,
        event: int,
        call: Callable[[socket.socket, range], int],
        on_part: Callable[[int], None],
    ) -> None:
        """`call` moves what it can of a span without blocking. `on_part` is told the end of each part that is done."""
        self._socket = sock
        self._event = event
        self._call = call
        self._on_part = on_part
        self._is_stopped = False

    async def move(self, parts: Iterable[range]) -> None:
        left, loop = deque(parts), asyncio.get_running_loop()
        if self._socket.fileno() < 0:
            raise ConnectionAbortedError("the connection was closed")
        # While this is open, closing the socket does not free its number for another file, while a thread uses it.
        with self._socket.makefile("rb", buffering=0):
            while left:
                if not self._poll(0):
                    await self._ready(loop)
                turn = loop.run_in_executor(_threads(), self._take_turn, left)
                try:
                    problem = await asyncio.shield(turn)
                except asyncio.CancelledError:
                    self._is_stopped = True
                    await _wait_uncancelled([turn])
                    raise
                if problem:
                    raise OSError(problem, os.strerror(problem))

    async def _ready(self, loop: asyncio.AbstractEventLoop) -> None:
        ready, fd, reads = asyncio.Event(), self._socket.fileno(), self._event == select.POLLIN
        (loop.add_reader if reads else loop.add_writer)(fd, ready.set)
        try:
            with contextlib.suppress(TimeoutError):  # its traceback leads to this task, and so would be a cycle
                async with asyncio.timeout(STALL_TIMEOUT):
                    await ready.wait()
        finally:
            (loop.remove_reader if reads else loop.remove_writer)(fd)
        if not ready.is_set():
            raise TimeoutError(f"nothing has moved for {STALL_TIMEOUT:g} s")

    def _take_turn(self, left: deque[range]) -> int | None:
        """Returns the number of the error that has ended the connection, if one has."""
        deadline = time.monotonic() + _TURN
        while left and not self._is_stopped and time.monotonic() < deadline:
            try:
                count = self._call(self._socket, left[0])
            except BlockingIOError:
                if self._linger(len(left[0])):
                    continue
                break
            except OSError as error:
                return error.errno or errno.EIO
            if not count:
                return errno.ECONNRESET
            if count < len(left[0]):
                left[0] = left[0][count:]
            else:
                self._on_part(left.popleft().stop)
        return None

    def _poll(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, self._event)
        return bool(poller.poll(1000 * seconds))

    def _linger(self, wanted: int) -> bool:
        """Wait briefly until the connection can move a batch, or `wanted` bytes if those are fewer."""
        if self._event != select.POLLIN:
            return self._poll(_LINGER)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(wanted, _BATCH))
        try:
            return self._poll(_LINGER)
        finally:  # the event loop must hear of a single byte
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
