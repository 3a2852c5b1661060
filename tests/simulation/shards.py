"""A simulated agent's part in checkpoints, around a production `Vault`."""

import contextlib
import math
from collections import defaultdict

from phalanx_train.checkpoint.fetch import holders_of, inherited_ranks, lenders_of
from phalanx_train.checkpoint.vault import Retention, Vault
from phalanx_train.errors import StaleEpochError
from phalanx_train.protocol import agent as actions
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
        self.sealer = Sealer(self._agent, job)

    def stock(self):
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
        if self.step >= self._gate or self.hung == job.epoch:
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
            self._gate = move.step
            return True
        if not move.step or not self.sealer.has_settled(move.step) or not agent.propose(Fault.MOVE):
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
        return bool(self.job) and self.sealer.seal(fate)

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
        if first.sealer.keep.as_of >= checkpoint:
            self.vault.settle(first.sealer.keep)
            self._unsettled = None
            return True
        told = first.sealer.rounds[checkpoint]
        news = self._ranks[0] not in told
        told |= {rank: _checksum(checkpoint, rank) for rank in self._ranks}
        return news

    def _obtain(self, rank):
        job = self.job
        if self.vault.find(rank, job.restore):
            return True
        for peer in lenders_of(job, self._agent.peer, rank):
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


class Sealer:
    def __init__(self, agent, job):
        self.rounds, self.keep = defaultdict(dict), Retention(Checkpoint(job.epoch, 0), job.restore)
        self._agent, self._world_size = agent, job.world_size
        self._sealed, self._doubtful, self._checksums, self._unanswered = job.restore, None, {}, False

    def has_settled(self, step):
        return self.keep.as_of.step >= step and not self._doubtful

    def seal(self, fate):
        complete = next((name for name, told in self.rounds.items() if len(told) == self._world_size), None)
        if complete and not self._doubtful:
            self._doubtful, self._checksums, self._unanswered = complete, self.rounds[complete], False
        tried = bool(self._doubtful) and self._try(fate)
        if complete and (self._unanswered or complete != self._doubtful):
            move = self._agent.job.move
            if complete not in (self._doubtful, self._sealed) and move and move.step and complete.step >= move.step:
                return tried  # a move's step waits for the doubt to end
            del self.rounds[complete]
            self.keep = Retention(complete, self._sealed, self._doubtful)
            return True
        return tried

    def _try(self, fate):
        agent, world = self._agent, self._agent.world
        if not agent.connected:
            self._unanswered = True
            return False
        txn = actions.seal(agent.keys, agent.record_cache.job, self._doubtful, self._checksums, self._sealed)
        try:
            if txn and (world.line.send(txn, fate) or world.store.read(Span(agent.keys.seal(self._doubtful))).entries):
                self._sealed, self._doubtful = self._doubtful, None
        except StoreUnavailableError:
            self._unanswered = True
        return bool(txn)


def _checksum(checkpoint, rank):
    return f"{checkpoint.epoch}/{checkpoint.step}/{rank}"
