"""The sealer's decisions, as pure functions: when a snapshot is sealed, and what the vaults must keep.

The sealer runs on an epoch's first member. A snapshot is *open* from its first acknowledgement until it is *settled*,
which is when the members get their answer, a `Retention`. A seal is *in doubt* from its first attempt until it is known
to be in the store. At most one is in doubt at a time, so a vault never has to keep more than two checkpoints.

`checkpoint/sealer.py` does the I/O for these functions, and the simulation in the tests runs them too.
"""

import math
from collections.abc import Collection, Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from phalanx_train.protocol.agent import seal
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Checkpoint, Job
from phalanx_train.protocol.view import Seen
from phalanx_train.store.types import Txn


class Retention(Struct, frozen=True, array_like=True):
    """The sealer's answer to a snapshot: the checkpoints that a vault must not overwrite."""

    as_of: Checkpoint  # the snapshot that this settles
    sealed: Checkpoint  # the newest known to be sealed
    doubtful: Checkpoint | None = None  # one whose seal may have landed without an answer
    cold: bool = False  # `sealed` is to go to the cold tier


class OpenSnapshot(Struct, frozen=True):
    """A snapshot that some member has reported, and that is not settled yet."""

    # Merging these at each acknowledgement would take time in proportion to nodes times ranks.
    acknowledged: tuple[Mapping[int, str], ...] = ()  # the checksums of each acknowledgement, by rank
    ranks: int = 0  # a bit for each rank among those
    submitted: bool = False  # its seal has been started

    @property
    def checksums(self) -> dict[int, str]:
        """By rank, the checksums of the shards that are acknowledged."""
        return {rank: checksum for part in self.acknowledged for rank, checksum in part.items()}


class PendingSeal(Struct, frozen=True):
    """The seal that is in doubt."""

    checkpoint: Checkpoint
    checksums: Mapping[int, str]
    unanswered: bool = False  # an attempt has had no answer from the store


class SealerState(Struct, frozen=True, kw_only=True):
    """All that the sealer knows about one epoch."""

    world_size: int
    keep: Retention  # the latest answer
    sealed: Checkpoint  # the newest known to be sealed
    abandoned: Checkpoint  # no snapshot up to this one is waited for
    snapshots: Mapping[Checkpoint, OpenSnapshot] = {}
    pending: PendingSeal | None = None
    largest: int = 0  # the size of the largest shard, in bytes
    archiving: bool = False  # since the last answer, a node has said that it is still writing to the cold tier
    last_step: float = math.inf  # after which a planned move halts the workers


class Action(Enum):
    """What the sealer does next with an open snapshot."""

    SEAL = auto()  # call `submit`, and send `transaction` until it lands
    SETTLE = auto()  # call `settle`, and answer the members


def initial(job: Job) -> SealerState:
    """The state at the start of the job's epoch."""
    start = Checkpoint(job.epoch, 0)
    return SealerState(
        world_size=job.world_size, keep=Retention(start, job.restore), sealed=job.restore, abandoned=start
    )


# What the sealer is told.


def acknowledge(
    state: SealerState, checkpoint: Checkpoint, checksums: Mapping[int, str], largest: int = 0, archiving: bool = False
) -> SealerState:
    """Record that every copy of one node's shards is stored. A snapshot that is settled is not opened again."""
    if is_settled(state, checkpoint):
        return state
    snapshot = state.snapshots.get(checkpoint, OpenSnapshot())
    added = {rank: checksum for rank, checksum in checksums.items() if 0 <= rank < state.world_size}
    ranks = snapshot.ranks | sum(1 << rank for rank in added)
    snapshot = replace(snapshot, acknowledged=(*snapshot.acknowledged, added), ranks=ranks)
    return replace(
        state,
        snapshots={**state.snapshots, checkpoint: snapshot},
        largest=max(state.largest, largest),
        archiving=state.archiving or archiving,
    )


def abandon(state: SealerState, checkpoint: Checkpoint) -> SealerState:
    """Stop waiting for the missing shards of this snapshot, and of earlier ones."""
    if is_settled(state, checkpoint):
        return state
    return replace(acknowledge(state, checkpoint, {}), abandoned=max(state.abandoned, checkpoint))


def halt_after(state: SealerState, step: int) -> SealerState:
    """Record that a planned move halts the workers after `step`."""
    return replace(state, last_step=step)


def unanswered(state: SealerState) -> SealerState:
    """Record that an attempt at the pending seal has had no answer, so it may or may not have landed."""
    assert state.pending
    return replace(state, pending=replace(state.pending, unanswered=True))


def landed(state: SealerState) -> SealerState:
    """Record that the pending seal is known to be in the store."""
    assert state.pending
    return replace(state, sealed=state.pending.checkpoint, pending=None)


# What it does.


def next_action(state: SealerState, checkpoint: Checkpoint, store_is_down: bool) -> Action | None:
    """What to do now with an open snapshot; None to wait."""
    pending = state.pending
    if state.snapshots[checkpoint].submitted:
        # Rule 8: while the store is down, training goes on and seals pause.
        return Action.SETTLE if not pending or pending.unanswered or store_is_down else None
    if awaits_shards(state, checkpoint):
        return None
    if pending:
        # It is skipped, unless the workers halt at it: no later snapshot would make up for that one.
        return None if checkpoint.step >= state.last_step else Action.SETTLE
    # Vaults may already have reused the slots of a snapshot that a later one has overtaken.
    return Action.SEAL if is_complete(state, checkpoint) and not is_settled(state, checkpoint) else Action.SETTLE


def submit(state: SealerState, checkpoint: Checkpoint) -> SealerState:
    """Start the seal of a complete snapshot."""
    snapshot = state.snapshots[checkpoint]
    return replace(
        state,
        snapshots={**state.snapshots, checkpoint: replace(snapshot, submitted=True)},
        pending=PendingSeal(checkpoint, snapshot.checksums),
    )


def submit_last(state: SealerState, checkpoint: Checkpoint, checksums: Mapping[int, str]) -> SealerState:
    """Start the seal of the step at which every worker has succeeded, even if it was skipped or abandoned before.

    No seal may be in doubt. Nothing is started if the step is sealed already.
    """
    assert not state.pending
    if state.sealed >= checkpoint:
        return state
    return replace(
        state, pending=PendingSeal(checkpoint, checksums), keep=Retention(checkpoint, state.sealed, checkpoint)
    )


def transaction(state: SealerState, keys: Keys, job: Seen[Job]) -> Txn | None:
    """The transaction that writes the pending seal; None unless `job` shows its epoch running."""
    assert state.pending
    return seal(keys, job, state.pending.checkpoint, state.pending.checksums, state.sealed, state.largest)


def settle(state: SealerState, checkpoint: Checkpoint, cold_is_due: bool) -> SealerState:
    """Close an open snapshot. The result's `keep` is the answer to it, and to every earlier one."""
    doubtful = state.pending.checkpoint if state.pending else None
    cold = cold_is_due and state.sealed == checkpoint and not state.archiving
    return replace(
        state,
        snapshots={other: snapshot for other, snapshot in state.snapshots.items() if other != checkpoint},
        keep=Retention(max(checkpoint, state.keep.as_of), state.sealed, doubtful, cold),
        archiving=False,
    )


# What it is asked.


def is_complete(state: SealerState, checkpoint: Checkpoint) -> bool:
    """Whether every rank's shard of an open snapshot is acknowledged."""
    return state.snapshots[checkpoint].ranks.bit_count() == state.world_size


def is_settled(state: SealerState, checkpoint: Checkpoint) -> bool:
    """Whether `state.keep` answers this snapshot."""
    return checkpoint <= state.keep.as_of


def awaits_shards(state: SealerState, checkpoint: Checkpoint) -> bool:
    """Whether an open snapshot lacks shards, and is neither abandoned nor overtaken by a later one."""
    return not is_complete(state, checkpoint) and checkpoint > max(state.abandoned, state.keep.as_of)


def has_settled(state: SealerState, step: int) -> bool:
    """Whether all that can be sealed up to `step` has been."""
    return state.keep.as_of.step >= step and not state.pending


def why_unsaveable(steps: Mapping[int, int], saved: Collection[int]) -> str:
    """Why the last step of a script that has succeeded cannot be sealed; "" if it can, or if no step was committed.

    `steps` has each rank's last committed step, and `saved` the ranks that have a snapshot of theirs.
    """
    behind, ahead = (choose(sorted(steps), key=steps.__getitem__) for choose in (min, max))
    last = steps[ahead]
    if steps[behind] < last:
        return (
            f"the script has ended, but its last step cannot be saved: rank {ahead} committed step {last}, and rank "
            f"{behind} stopped at step {steps[behind]}. Have every rank call commit() equally often"
        )
    if last and (missing := steps.keys() - saved):
        return (
            f"the script has ended, but rank {min(missing)} has no snapshot of its last step, {last}. Leave the loop "
            "between a commit() and the next step's work, or give the last commit() snapshot=True"
        )
    return ""
