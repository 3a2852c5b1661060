"""The node's vault: the shards that it holds, and the fence that guards them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

from phalanx_train.errors import StaleEpochError
from phalanx_train.protocol.records import START, Checkpoint, Holding
from phalanx_train.protocol.sealing import Retention
from phalanx_train.shards.buffer import Buffer, unfreed
from phalanx_train.util.cgroups import memory_limits

SLOTS_PER_RANK = 3
_CGROUPS = Path("/sys/fs/cgroup")


class VaultFullError(OSError):
    """Every slot of the rank is kept or being written. That passes when a transfer ends."""


@dataclass(eq=False)
class Slot:
    """The memory for one rank's shard of one checkpoint."""

    rank: int
    checkpoint: Checkpoint
    buffer: Buffer
    checksum: str | None = None  # None while it is being written
    pinned: bool = False  # the cold tier is reading its buffer


class Vault:
    """A node's shards in RAM, with three slots for each rank: the newest sealed, the one being written, and one more.

    A call's `token` is its caller's epoch. Once that epoch is fenced, the call raises `StaleEpochError`.
    """

    def __init__(self) -> None:
        self.over = 0  # tokens up to this epoch are stale
        self.epoch = 0
        self.keep = Retention(START, START)
        self.prefaulted: list[Buffer] = []  # whose pages a spare has touched in advance
        self.serving = 0  # how many shards peers are fetching now
        self._slots: defaultdict[int, list[Slot]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        """The size of all its slots."""
        return sum(slot.buffer.size for slot in self._all())

    @property
    def resident(self) -> int:
        """The bytes of RAM that its buffers take now."""
        buffers = (*self.prefaulted, *(slot.buffer for slot in self._all()))
        return sum(buffer.resident for buffer in buffers)

    def check(self, token: int) -> None:
        """Raise `StaleEpochError` if the epoch `token` is over."""
        if token <= self.over:
            raise StaleEpochError(f"RRP epoch {token} is over")

    def fence(self, epoch: int) -> None:
        """End `epoch`. Half-written slots are given up, so that a zombie's writes land nowhere."""
        if epoch > self.over:
            self.over = epoch
            self._drop([slot for slot in self._all() if slot.checksum is None])

    def begin(self, epoch: int, restore: Checkpoint) -> None:
        """Start `epoch`. What is newer than the checkpoint that it restores is a dead branch (rule 6)."""
        if epoch > self.epoch:
            self.epoch = epoch
            self.keep = Retention(Checkpoint(epoch, 0), restore)
            for slot in self._all():
                if slot.checkpoint > restore:
                    slot.checkpoint = START  # its memory is the first to be reused

    def settle(self, keep: Retention) -> None:
        """Apply the sealer's answer. The first seal of an epoch frees the ranks that this node no longer holds."""
        if keep.as_of > self.keep.as_of:
            self.keep = keep
            if keep.sealed.epoch == self.epoch:
                for slots in list(self._slots.values()):
                    if all(slot.checkpoint.epoch < self.epoch for slot in slots):
                        self._drop(slots)

    def reserve(self, token: int, rank: int, checkpoint: Checkpoint, size: int) -> Slot:
        """A slot to write a shard into. It counts as held only after `fill`."""
        self.check(token)
        self._drop([slot for slot in self._slots[rank] if slot.checkpoint == checkpoint])
        slots, buffer = self._slots[rank], None
        kept = {self.keep.sealed, self.keep.doubtful} - {START}
        spent = [slot for slot in slots if slot.checksum and slot.checkpoint not in kept]
        oldest = min(spent, key=lambda slot: slot.checkpoint, default=None)
        if oldest and (len(slots) >= SLOTS_PER_RANK or oldest.checkpoint == START):
            slots.remove(oldest)
            buffer = oldest.buffer if oldest.buffer.size == size and not oldest.pinned else None
        if len(slots) >= SLOTS_PER_RANK:
            raise VaultFullError(f"no slot is free for rank {rank}")
        slots.append(Slot(rank, checkpoint, buffer or self._fresh(size)))
        return slots[-1]

    def fill(self, token: int, slot: Slot, checksum: str) -> None:
        """Mark a reserved slot as holding a whole shard."""
        self.check(token)
        if slot not in self._slots[slot.rank]:
            raise VaultFullError(f"the slot of rank {slot.rank} has gone to a later transfer")
        slot.checksum = checksum

    def find(self, rank: int, checkpoint: Checkpoint) -> Slot | None:
        """The slot that holds this shard whole, if one does."""
        slots = self._slots.get(rank, ())
        return next((slot for slot in slots if slot.checkpoint == checkpoint and slot.checksum), None)

    def discard(self, slot: Slot) -> None:
        """Free a slot."""
        self._drop([slot])

    def drop_before(self, checkpoint: Checkpoint) -> None:
        """Free the slots of older checkpoints."""
        self._drop([slot for slot in self._all() if slot.checkpoint < checkpoint])

    def shards(self) -> dict[Checkpoint, list[Slot]]:
        """The filled slots by checkpoint, oldest first."""
        slots: defaultdict[Checkpoint, list[Slot]] = defaultdict(list)
        for slot in sorted(self._all(), key=lambda slot: slot.checkpoint):
            if slot.checksum and slot.checkpoint != START:
                slots[slot.checkpoint].append(slot)
        return slots

    def holdings(self) -> tuple[Holding, ...]:
        """The checksums of its shards, as the agent reports them."""
        held = self.shards().items()
        return tuple(Holding(name, {slot.rank: slot.checksum or "" for slot in slots}) for name, slots in held)

    def _fresh(self, size: int) -> Buffer:
        prefaulted = self.prefaulted.pop() if self.prefaulted else None
        return prefaulted.shrunk(size) if prefaulted and prefaulted.size >= size else Buffer(size)

    def _all(self) -> list[Slot]:
        return [slot for slots in self._slots.values() for slot in slots]

    def _drop(self, doomed: list[Slot]) -> None:
        for slot in list(doomed):
            if slot in self._slots[slot.rank]:
                self._slots[slot.rank].remove(slot)


def memory_room(held: int) -> int:
    """The bytes that a vault could grow to, if it has touched `held` of them, and nothing else grew."""
    under_limits = (limit.size - limit.private for limit in memory_limits(_CGROUPS))
    return min([unfreed() + psutil.virtual_memory().available + held, *under_limits])
