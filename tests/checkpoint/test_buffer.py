"""Where, and when, a shard's memory is given back."""

import gc
import mmap
import os
import threading
from pathlib import Path

import pytest
import xxhash

from phalanx_train.checkpoint.vault import Vault
from phalanx_train.compat import linux
from phalanx_train.protocol.records import Checkpoint
from phalanx_train.shards import buffer as buffers
from phalanx_train.shards.buffer import Buffer
from tests.harness.machine import TIMEOUT, eventually

SIZE = 5 << 20


def is_held(inode):
    """Whether this process maps the file, or has it open."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    if any(line.split()[4] == str(inode) for line in lines if "phalanx-shard" in line):
        return True
    for path in Path("/proc/self/fd").iterdir():
        try:
            if "phalanx-shard" in str(path.readlink()) and path.stat().st_ino == inode:
                return True
        except FileNotFoundError:
            continue
    return False


@pytest.mark.parametrize("last", ["the vault", "a view", "a cycle"])
def test_whoever_drops_the_last_reference_leaves_the_freeing_to_another_thread(monkeypatch, last):
    may_free, madvise, vault = threading.Event(), linux.madvise, Vault()
    buffer = vault.reserve(1, 0, Checkpoint(1, 1), SIZE).buffer
    buffer.view[:] = bytes(SIZE)
    inode, views = os.fstat(buffer.fd).st_ino, [buffer.view[:8]] * (last != "the vault")
    if last == "a cycle":
        views.append(views)
    del buffer
    monkeypatch.setattr(linux, "madvise", lambda *arguments: may_free.wait(TIMEOUT) and madvise(*arguments))
    try:
        vault.fence(1)
        del views
        gc.collect()
        assert is_held(inode) and buffers.unfreed() >= SIZE
    finally:
        may_free.set()
    eventually(lambda: not is_held(inode) and not buffers.unfreed(), "the buffer to be freed")


def test_a_borrower_keeps_the_bytes_of_a_buffer_that_the_agent_has_freed():
    buffer, data = Buffer(SIZE), os.urandom(SIZE)
    buffer.view[:] = data
    with mmap.mmap(buffer.fd, 0, access=mmap.ACCESS_COPY) as borrowed:
        del buffer
        eventually(lambda: not buffers.unfreed(), "the buffer to be freed")
        assert borrowed[:] == data


def test_memory_is_touched_on_a_kernel_that_does_not_know_the_advice(monkeypatch):
    monkeypatch.setattr(buffers, "_MADV_POPULATE_WRITE", 9999)
    assert Buffer(SIZE, touched=True).resident >= SIZE


async def test_shrinking_frees_nothing_until_the_buffer_is_trimmed():
    buffer = Buffer(SIZE, touched=True).shrunk(5)
    buffer.view[:] = b"shard"
    assert buffer.resident >= SIZE
    await buffer.trim()
    assert os.pread(buffer.fd, SIZE, 0) == b"shard"


@pytest.mark.parametrize("size", [SIZE, 70 << 20], ids=["at once", "in a thread"])
async def test_the_checksum_is_of_the_buffers_bytes_and_not_of_its_whole_file(size):
    buffer = Buffer(size + 4096).shrunk(size)
    buffer.view[-3:] = b"end"
    assert await buffer.checksum() == xxhash.xxh3_64_hexdigest(bytes(size - 3) + b"end")
