"""A simulated node's processes, for a script with a `recoverable` function: specs/Survivors.tla, a step at a time.

Which of them outlive an epoch, and which takes each rank, is decided by production code, on what the agent has heard.
"""

import contextlib
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from phalanx_train.errors import StaleEpochError
from phalanx_train.protocol import survivors
from phalanx_train.protocol.records import Checkpoint, Fault
from phalanx_train.protocol.survivors import Ending, Process, Stage
from tests.simulation.referee import require

PATIENCE = 5  # seconds that an agent waits for its workers to be quiet
_MOST_STANDBYS = 2


@dataclass(eq=False)
class Worker:
    known: Process  # to its agent. The rest is the truth
    at: str = "set-up"
    epoch: int = 0  # of which it has, or has been sent, a part
    rank: int = 0
    copy: Checkpoint | None = None  # a snapshot that a thread has under way
    is_jammed: bool = False


class Workers:
    def __init__(self, agent, recoverable):
        self.recoverable, self.alive = recoverable, []
        self.entries = []  # an epoch and a pid, for each time that a process was let into the function
        self._agent, self._pids, self._read = agent, count(1), set()
        self._seats, self._deadline = {}, None  # the variables of each process that has a rank

    @property
    def are_training(self):
        return all(worker.at in ("training", "bound") for worker in self._seats)

    def start(self, job):
        if not self.recoverable:
            return
        envs = [
            {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(job.world_size)}
            for local_rank, rank in enumerate(job.ranks(self._agent.peer))
        ]
        by_pid = {worker.known.pid: worker for worker in self.alive}
        chosen = survivors.assign([worker.known for worker in self.alive], envs)
        for local_rank, (process, env) in enumerate(zip(chosen, envs, strict=True)):
            worker = by_pid[process.pid] if process else self._spawn(local_rank)
            require("RanksFitTheirProcess", worker not in self._seats and worker.known.assumed.items() <= env.items())
            require("RanksFitTheirProcess", worker.known.local_rank in (None, local_rank))
            worker.known, self._seats[worker] = replace(worker.known, local_rank=local_rank), env

    def stop(self, may_stay):
        """False while the agent waits for workers to leave."""
        now = self._agent.world.now
        self._deadline = self._deadline or now + PATIENCE
        if may_stay and now < self._deadline and any(worker.known.stage is Stage.INSIDE for worker in self.alive):
            return False
        spared = (worker for worker in self.alive if may_stay or worker not in self._seats)
        self.alive = [worker for worker in spared if survivors.stays(worker.known, Ending())]
        self._seats, self._deadline = {}, None
        return True

    def note_snapshot(self, checkpoint):
        """The workers train on, so the next snapshot may be under way when the epoch ends."""
        for worker in self._seats:
            worker.copy = Checkpoint(checkpoint.epoch, checkpoint.step + 1)

    # Events. `which` is an index among the living.

    def work(self, which="all"):
        """One process takes its next step, or all go as far as they can."""
        if which != "all":
            return bool(worker := self._pick(which)) and self._advance(worker)
        steps = 0
        for worker in self.alive:
            while self._advance(worker):
                steps += 1
        return bool(steps)

    def stand_by(self, local_rank):
        if not self.recoverable or len(self.alive) >= len(self._seats) + _MOST_STANDBYS:
            return False
        self._spawn(None if local_rank == "any" else int(local_rank))
        return True

    def assume(self, variable):
        """From now on, the set-up of each process that has a rank reads this variable."""
        fresh = self.recoverable and variable not in self._read
        self._read.add(variable)
        return fresh

    def bind(self, which):
        """A set-up makes a group."""
        if (worker := self._pick(which)) not in self._seats or worker.at != "set-up":
            return False
        self._give_epoch(worker, "bound", stage=Stage.BOUND)
        return True

    def jam(self, which):
        """A worker will never get to the end of leaving."""
        if not (worker := self._pick(which)) or worker.is_jammed:
            return False
        worker.is_jammed = True
        return True

    def lose(self, which):
        if not (worker := self._pick(which)):
            return False
        self.alive.remove(worker)
        worker.at = "dead"
        if worker in self._seats:
            self._agent.propose(Fault.CRASH)
        return True

    def _advance(self, worker):
        shards = self._agent.shards
        match worker.at:
            case "set-up":
                assumed = {name: value for name, value in self._seats.get(worker, {}).items() if name in self._read}
                worker.at, worker.known = "unheard", replace(worker.known, assumed=assumed)
            case "unheard":
                worker.at, worker.known = "call", replace(worker.known, stage=Stage.QUIET)
            case "call" if worker in self._seats and shards.vault.over < self._agent.epoch:
                self._give_epoch(worker, "entering", stage=Stage.INSIDE, has_entered=True)
                self.entries.append((worker.epoch, worker.known.pid))
            case "entering" | "training" if self._deadline:
                worker.at = "leaving"
            case "entering":
                worker.at = "training"
            case "leaving" if worker.copy:
                with contextlib.suppress(StaleEpochError):
                    shards.write(worker.epoch, worker.rank, worker.copy)
                worker.copy = None
            case "leaving" if not worker.is_jammed:
                worker.at, worker.epoch = "unheard", 0
            case _:
                return False
        return True

    def _give_epoch(self, worker, at, **known):
        worker.at, worker.epoch, worker.rank = at, self._agent.epoch, int(self._seats[worker]["RANK"])
        worker.known = replace(worker.known, **known)

    def _spawn(self, local_rank):
        self.alive.append(Worker(Process(pid=next(self._pids), local_rank=local_rank)))
        return self.alive[-1]

    def _pick(self, which):
        return self.alive[int(which) % len(self.alive)] if self.alive else None
