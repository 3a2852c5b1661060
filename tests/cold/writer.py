"""Launches on a cold folder, and writes a checkpoint of three shards there, as agents do."""

import asyncio
import functools
import secrets

import xxhash

from phalanx_train.checkpoint.cold.launch import Request
from phalanx_train.checkpoint.cold.store import ColdStore
from phalanx_train.checkpoint.cold.takeover import await_vacancy, take
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.command import describe

SALT = "0" * 32


@functools.cache
def command(text):
    return describe(text.split(), SALT)


def own(cold_store, *commands, silence=60, **request):
    """Make `cold_store` that of a new launch, whose agent is this process."""
    launch_id = secrets.token_hex(8)
    number = asyncio.run(await_vacancy(cold_store, launch_id, silence, timeout=60))
    commands = list(map(command, commands or ["train.py"]))
    cold_store.launch = take(cold_store, launch_id, number, Request(**request), commands, SALT)
    cold_store.registry.tidy(cold_store.launch)
    return cold_store


def end(cold_store):
    cold_store.registry.unregister(cold_store.launch.id)


def relaunch(cold_store, *commands, **request):
    end(cold_store)
    return own(ColdStore(cold_store.backend), *commands, **request)


def save(cold_store, step, size=5000, ranks=3):
    folder = (cold_store if cold_store.launch else own(cold_store)).folder_of(1, step)
    for rank in range(ranks):
        buffer = Buffer(size)
        buffer.view[:] = content(step, rank, size)
        cold_store.put(folder, rank, xxhash.xxh3_64_hexdigest(buffer.view), buffer)
        finished = cold_store.finish(folder, step, ranks)
        assert finished == (rank == ranks - 1)
    cold_store.prune(step)
    return folder


def content(step, rank, size=5000):
    return bytes([step, rank]) * (size // 2)


def newest(cold_store, warnings=None):
    """The step that loads, once all of its shards have been checked."""
    checkpoint = cold_store.newest((warnings if warnings is not None else []).append)
    step = checkpoint.manifest.step
    assert [bytes(checkpoint.shard(rank).view) for rank in range(3)] == [content(step, rank) for rank in range(3)]
    return step
