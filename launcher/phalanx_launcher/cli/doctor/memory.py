"""Memory for the vault."""

import psutil

from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Finding, Reports
from phalanx_train.checkpoint import memory
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK
from phalanx_train.shards.buffer import Buffer

_LITTLE = 1 << 30


def check_memory(replicas: int, state_bytes: int | None) -> Reports:
    yield CheckStage(
        "memory", "making a buffer of the vault", "let this container call memfd_create, and lift `ulimit -f`"
    )
    Buffer(1 << 20, touched=True)
    room, copies = max(memory.room(0), 0), SLOTS_PER_RANK * replicas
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
