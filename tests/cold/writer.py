"""Writes a cold checkpoint of three shards, as agents do."""

import xxhash

from phalanx_train.checkpoint.buffer import Buffer
from phalanx_train.checkpoint.cold.shelf import folder_name


def shelve(shelf, step, size=5000, ranks=3):
    folder = folder_name(step, "0" * 8)
    for rank in range(ranks):
        buffer = Buffer(size)
        buffer.view[:] = content(step, rank, size)
        shelf.put(folder, rank, xxhash.xxh3_64_hexdigest(buffer.view), buffer)
        finished = shelf.finish(folder, step, ranks)
        assert finished == (rank == ranks - 1)
    shelf.prune(step)
    return folder


def content(step, rank, size=5000):
    return bytes([step, rank]) * (size // 2)
