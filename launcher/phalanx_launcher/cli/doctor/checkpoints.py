"""The checks of where checkpoints go: the vault's memory, and the cold tier."""

import contextlib
import secrets
import shutil

import psutil

from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Finding, Reports, require
from phalanx_launcher.cli.doctor.redaction import url_password
from phalanx_launcher.util.text import some
from phalanx_train.checkpoint.cold.backend import Folder, StorageBackend
from phalanx_train.checkpoint.cold.store import ColdStore, open_cold_dir
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK, memory_room
from phalanx_train.shards.buffer import Buffer

_LITTLE = 1 << 30


def check_memory(replicas: int, state_bytes: int | None) -> Reports:
    """Check that a vault's buffer can be made, and that memory has room for the checkpoints."""
    yield CheckStage(
        "memory", "making a buffer of the vault", "let this container call memfd_create, and lift `ulimit -f`"
    )
    Buffer(1 << 20, touched=True)
    room, copies = max(memory_room(0), 0), SLOTS_PER_RANK * replicas
    limited = " under its cgroup's limit" if room < 0.9 * psutil.virtual_memory().available else ""
    detail = (
        f"the vault has room for {room / 2**30:,.1f} GiB{limited}: {SLOTS_PER_RANK} checkpoints with --replicas "
        f"{replicas} of a state of {room / copies / 2**30:,.1f} GiB on each node"
    )
    fix = "give the job more memory, or lower --replicas"
    if state_bytes and copies * state_bytes > room:
        yield Finding("memory", CheckStatus.FAILED, f"{detail}, and not of {state_bytes / 2**30:,g}", fix)
    elif not state_bytes and room < _LITTLE:
        yield Finding("memory", CheckStatus.WARNING, detail, fix)
    else:
        yield Finding("memory", CheckStatus.OK, detail)


def check_cold(location: str, state_bytes: int | None) -> Reports:
    """Check that --cold-dir can be listed, written, read and deleted from.

    It writes in a folder of its own, whose name no job takes for a checkpoint's.
    """
    yield CheckStage("cold", "reading --cold-dir", "correct it, or the bucket's variables")
    require("://" not in location or not url_password(location), "credentials belong in the environment, not in a URL")
    place = trial = open_cold_dir(location)
    fix = "check the bucket's name, endpoint and credentials"
    if isinstance(place, Folder):
        # Making the folder and removing it again could pull it from under a job that starts meanwhile.
        trial = Folder(place.nearest())
        fix = "give a folder that is mounted on every node, has room, and can be written to by this user"
    yield CheckStage("cold", f"listing {place}", fix)
    cold_store = ColdStore(place)
    checkpoints = some(sum(map(cold_store.is_finished, cold_store.folders())), "checkpoint")
    folder = f"doctor-{secrets.token_hex(8)}"
    yield CheckStage("cold", f"writing, reading and deleting {trial}/{folder}", fix)
    _exercise(trial, folder)
    detail = f"{place} takes writes, reads and deletions, and holds {checkpoints}"
    if isinstance(trial, Folder):
        free = shutil.disk_usage(trial.root).free
        detail += f"; {free / 2**30:,.1f} GiB are free"
        if free < (state_bytes or 0):
            yield Finding("cold", CheckStatus.WARNING, f"{detail}, less than --state-size", "make room there")
            return
    yield Finding("cold", CheckStatus.OK, detail)


def _exercise(place: StorageBackend, folder: str) -> None:
    claim, shard, data = "claim", "shard", secrets.token_bytes(1 << 16)
    try:
        require(place.create(folder, claim, b"first"), "a new file was said to be there already")
        require(not place.create(folder, claim, b"second"), "a file was made twice, so two jobs could both own it")
        place.write(folder, shard, memoryview(data))
        require(place.sizes(folder).get(shard) == len(data), "a file that was written is not listed with its size")
        place.read(folder, shard, memoryview(read := bytearray(len(data))))
        require(read == data, "what was read is not what was written")
    except BaseException:
        with contextlib.suppress(OSError):  # the first error says more
            place.remove(folder, claim)
        raise
    place.remove(folder, claim)
    require(not place.sizes(folder), "files that were deleted are still there")
