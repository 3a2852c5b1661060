"""A simulated agent's part in checkpoints, around the production `Vault` and the sealer's own decisions."""

import contextlib
import math

from phalanx_train.checkpoint.fetch import holders_of, inherited_ranks, peers_to_ask
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.errors import StaleEpochError
from phalanx_train.protocol import sealing
from phalanx_train.protocol.records import Checkpoint, Fault
from phalanx_train.store.types import Span, StoreUnavailableError
from tests.simulation.referee import require


class Shards:
    def __init__(self, agent):
        self.vault = Vault()
        self.job = None  # the record of the epoch whose workers run here
        self.step = self.hung = 0  # the second is the epoch in which they have hung
        self._agent, self._world = agent, agent.world

    def enter(self, job):
        self.job, self.step, self._unsettled = job, job.restore.step, None
        self._gate = math.inf  # the last step that the workers may take; 0 while it is closed
        self._ranks = job.ranks(self._agent.peer)
        self.sealer = sealing.initial(job)  # only the first member's is told anything

    def fetch(self):
        """Fetch what the epoch restores. Failing that, ask for another epoch."""
        agent, job = self._agent, self.job
        if not job or agent.record.ready == job.epoch or self.vault.over >= job.epoch:
            return False
        with self._fenced():
            if not all(self._obtain(rank) for rank in inherited_ranks(job, agent.peer)):
                return agent.propose(Fault.RETRY)
            agent.update(ready=job.epoch)
        return True

    def snapshot(self):
        agent, job = self._agent, self.job
        if not job or agent.record.ready != job.epoch or self._unsettled:
            return False
        if self.step >= self._gate or self.hung == job.epoch or not agent.workers.are_training:
            return False
        with self._fenced():
            # At another world size a worker may want any shard, and later than its agent has fetched its own.
            resized = self.step == job.restore.step and job.saved_ranks != job.world_size
            if resized and not all(self._obtain(rank) for rank in range(job.saved_ranks)):
                return agent.propose(Fault.RETRY)
            self.step += 1
            for rank in self._ranks:
                self.write(job.epoch, rank, Checkpoint(job.epoch, self.step))
            self._unsettled = Checkpoint(job.epoch, self.step)
            agent.workers.note_snapshot(self._unsettled)
        return True

    def hang(self):
        if not self.job or self.hung == self.job.epoch:
            return False
        self.hung = self.job.epoch
        return True

    def hand_over(self):
        """Bid; or heed the step that is named; or, as the first member, end the epoch once that step is settled."""
        agent, job, move = self._agent, self.job, self._agent.job.move
        if not job or not move or not agent.job.phase.active or agent.job.epoch != job.epoch:
            return False
        if self._gate == math.inf:
            reached = self.step if self.step > job.restore.step else 0  # workers say where they are when they commit
            self._gate = 0
            agent.update(bid=Checkpoint(job.epoch, reached + 1))
            return True
        if move.step and not self._gate:
            self._gate, self.sealer = move.step, sealing.halt_after(self.sealer, move.step)
            return True
        if not move.step or not sealing.has_settled(self.sealer, move.step) or not agent.propose(Fault.MOVE):
            return False
        self._world.referee.judge_handover(agent, Checkpoint(job.epoch, move.step))
        return True

    def replicate(self):
        """One put; or, when none is left, the acknowledgement and its answer."""
        if not self.job or not (checkpoint := self._unsettled) or self.vault.over >= self.job.epoch:
            return False
        heard = self._agent.job
        job = heard if (heard.run, heard.epoch) == (self.job.run, self.job.epoch) else self.job
        with self._fenced():
            for peer in holders_of(job, job.members.index(self._agent.peer)):
                if not (holder := self._reach(peer)) or max(holder.vault.epoch, holder.vault.over) < job.epoch:
                    return False
                holder.vault.check(job.epoch)
                for rank in self._ranks:
                    if not holder.vault.find(rank, checkpoint):
                        holder.vault.settle(self.vault.keep)
                        holder.write(job.epoch, rank, checkpoint)
                        return True
            return self._acknowledge(checkpoint)
        return True

    def seal(self, fate):
        """Do what the sealer can without waiting, with at most one attempt at the store."""
        if not self.job:
            return False
        before = self.sealer
        self._advance_sealer()
        sent = bool(self.sealer.pending) and self._send_seal(fate)
        self._advance_sealer()
        return sent or self.sealer != before

    def rot(self, index):
        shards = [(rank, held.checkpoint) for held in self.vault.holdings() for rank in held.checksums]
        if not shards:
            return False
        rank, checkpoint = shards[-1 - index % len(shards)]
        self.vault.discard(self.vault.find(rank, checkpoint))
        self._world.referee.rotten.add((self._agent.peer, checkpoint, rank))
        return True

    def write(self, token, rank, checkpoint):
        self.vault.fill(token, self.vault.reserve(token, rank, checkpoint, 1), _checksum(checkpoint, rank))
        require("ZombiesAreInert", token > self.vault.over)

    def _acknowledge(self, checkpoint):
        if not (first := self._reach(self.job.members[0])):
            return False
        first.vault.check(checkpoint.epoch)
        if not first.job or first.job.epoch != checkpoint.epoch:
            return False
        if sealing.is_settled(first.sealer, checkpoint):
            self.vault.settle(first.sealer.keep)
            self._unsettled = None
            return True
        before, checksums = first.sealer, {rank: _checksum(checkpoint, rank) for rank in self._ranks}
        first.sealer = sealing.acknowledge(before, checkpoint, checksums)
        return first.sealer != before

    def _advance_sealer(self):
        for checkpoint in list(self.sealer.snapshots):
            match sealing.next_action(self.sealer, checkpoint, store_is_down=not self._agent.connected):
                case sealing.Action.SEAL:
                    self.sealer = sealing.submit(self.sealer, checkpoint)
                case sealing.Action.SETTLE:
                    self.sealer = sealing.settle(self.sealer, checkpoint, cold_is_due=False)

    def _send_seal(self, fate):
        agent, world = self._agent, self._world
        if not agent.connected or not (txn := sealing.transaction(self.sealer, agent.keys, agent.record_cache.job)):
            return False
        key = agent.keys.seal(self.sealer.pending.checkpoint)
        try:
            if world.line.send(txn, fate) or world.store.read(Span(key)).entries:
                self.sealer = sealing.landed(self.sealer)
        except StoreUnavailableError:
            self.sealer = sealing.unanswered(self.sealer)
        return True

    def _obtain(self, rank):
        job = self.job
        if self.vault.find(rank, job.restore):
            return True
        for peer in peers_to_ask(job, self._agent.peer, rank):
            if holder := self._reach(peer):
                holder.vault.check(job.epoch)
                if holder.vault.find(rank, job.restore):
                    require("ZombiesAreInert", job.epoch > holder.vault.over)
                    self.write(job.epoch, rank, job.restore)
                    return True
        return False

    def _reach(self, peer):
        if self._agent.reaches(peer):
            return self._world.by_peer[peer].shards
        self._agent.needed.add(peer)
        return None

    @contextlib.contextmanager
    def _fenced(self):
        try:
            yield
        except StaleEpochError:
            self.vault.fence(self.job.epoch)


def _checksum(checkpoint, rank):
    return f"{checkpoint.epoch}/{checkpoint.step}/{rank}"
