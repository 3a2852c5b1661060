"""Memory for shards, which an agent owns and shares with its workers by descriptor.

Touching or freeing a GiB takes longer than the event loop may wait, and a thread alone is no cure. `mmap.mmap` and
`mmap.madvise` hold the GIL, so pages are handled through libc. The kernel holds a lock on the process's mappings
meanwhile, which `malloc` and every new thread need, so they are handled a piece at a time.
"""

import asyncio
import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import queue
import threading
import time

import xxhash

from phalanx_train.compat import linux

MAX_SHARD_BYTES = 1 << 40
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CHECKSUM_CHUNK = 64 << 20
_CHECKSUM_INLINE = 8 << 20  # takes a millisecond or two
_PIECE = 2 << 20  # is touched or freed in a millisecond or two
_MADV_POPULATE_WRITE = 23  # since Linux 5.14
_serials = itertools.count(1)
_unfreed: dict[int, int] = {}  # by serial: the bytes that the freeing thread has yet to give back


class _Mapping(mmap.mmap):
    """A buffer's mapping. Every view refers to it, so it is freed when this, and not `Buffer`, is collected."""

    serial: int
    address: int
    fd = -1
    freeing: "queue.SimpleQueue[_Mapping] | None" = None

    def __del__(self) -> None:
        """It runs in any thread, and even within the garbage collector, so it takes no lock."""
        if self.freeing is not None:
            _unfreed[self.serial] = self.resident()
            self.freeing.put(self)
        elif self.fd >= 0:
            os.close(self.fd)

    def resident(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    def free(self) -> None:
        """Unmap it. The file's contents are left alone, since a worker may still be reading them."""
        with contextlib.suppress(OSError):  # as for locked memory, which `close` unmaps all the same
            for start in range(0, len(self), _PIECE):
                linux.madvise(self.address + start, min(_PIECE, len(self) - start), mmap.MADV_DONTNEED)
        while not self.closed:
            try:
                self.close()
            except BufferError:  # it was found by the garbage collector, which clears the views last
                time.sleep(0.01)
        os.close(self.fd)
        del _unfreed[self.serial]


@functools.cache
def _freeing() -> "queue.SimpleQueue[_Mapping]":
    """Starts the thread that frees what is put in the queue."""
    mappings: queue.SimpleQueue[_Mapping] = queue.SimpleQueue()

    def run() -> None:
        while True:
            mappings.get().free()

    threading.Thread(target=run, name="phalanx-free", daemon=True).start()
    return mappings


os.register_at_fork(after_in_child=_freeing.cache_clear)


def unfreed() -> int:
    """The bytes of buffers that have lost their last reference, and that the kernel is about to get back."""
    return sum(_unfreed.copy().values())


class Buffer:
    """One shard's memory, freed once it and its views have gone. It is a memfd, so /dev/shm's size does not matter."""

    def __init__(self, size: int, touched: bool = False) -> None:
        """It is made at once, unless its pages are to be `touched`; do that in a thread."""
        self.serial = next(_serials)
        self.size = size
        self.fd = linux.memfd_create("phalanx-shard")
        try:
            os.ftruncate(self.fd, size)
            self._mapping = mapping = _Mapping(self.fd, size)
        except BaseException:
            os.close(self.fd)
            raise
        mapping.serial, mapping.fd = self.serial, self.fd
        mapping.address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        mapping.freeing = _freeing() if size > _PIECE else None
        self.view = memoryview(mapping)
        if touched:
            self._touch()

    @property
    def resident(self) -> int:
        """The bytes of RAM that it takes now."""
        return self._mapping.resident()

    def shrunk(self, size: int) -> "Buffer":
        """Make this buffer smaller, and return it. Its file keeps the old size until `trim`."""
        self.size, self.view = size, self.view[:size]
        return self

    async def trim(self) -> None:
        """Cut the file to the buffer's size. A worker that maps it takes all of the file to be the shard."""
        if os.fstat(self.fd).st_size > self.size:
            await asyncio.to_thread(self._truncate)

    async def checksum(self) -> str:
        """Its XXH3 in hex, computed in a thread unless it is small."""
        if self.size <= _CHECKSUM_INLINE:
            return xxhash.xxh3_64_hexdigest(self.view)
        digest = xxhash.xxh3_64()
        for start in range(0, self.size, _CHECKSUM_CHUNK):
            await asyncio.to_thread(digest.update, self.view[start : start + _CHECKSUM_CHUNK])
        return digest.hexdigest()

    def _truncate(self) -> None:
        for size in reversed(range(self.size, os.fstat(self.fd).st_size, _PIECE)):
            os.ftruncate(self.fd, size)

    def _touch(self) -> None:
        for start in range(0, self.size, _PIECE):
            address, size = self._mapping.address + start, min(_PIECE, self.size - start)
            try:
                linux.madvise(address, size, _MADV_POPULATE_WRITE)
            except OSError:
                ctypes.memset(address, 0, size)
