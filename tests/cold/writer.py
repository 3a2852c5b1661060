"""Launches on a cold folder, and writes a checkpoint of three shards there, as agents do."""

import asyncio
import functools
import secrets

import xxhash

from phalanx_train.checkpoint.cold.launch import Request
from phalanx_train.checkpoint.cold.store import Shelf
from phalanx_train.checkpoint.cold.takeover import await_vacancy, take
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.command import describe

SALT = "0" * 32


@functools.cache
def command(text):
    return describe(text.split(), SALT)


def own(shelf, *commands, silence=60, **request):
    """Make `shelf` that of a new launch, whose agent is this process."""
    launch_id = secrets.token_hex(8)
    number = asyncio.run(await_vacancy(shelf, launch_id, silence, timeout=60))
    commands = list(map(command, commands or ["train.py"]))
    shelf.launch = take(shelf, launch_id, number, Request(**request), commands, SALT)
    shelf.registry.tidy(shelf.launch)
    return shelf


def end(shelf):
    shelf.registry.unregister(shelf.launch.id)


def relaunch(shelf, *commands, **request):
    end(shelf)
    return own(Shelf(shelf.place), *commands, **request)


def shelve(shelf, step, size=5000, ranks=3):
    folder = (shelf if shelf.launch else own(shelf)).folder_of(1, step)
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


def newest(shelf, warnings=None):
    """The step that loads, once all of its shards have been checked."""
    volume = shelf.newest((warnings if warnings is not None else []).append)
    step = volume.manifest.step
    assert [bytes(volume.shard(rank).view) for rank in range(3)] == [content(step, rank) for rank in range(3)]
    return step
