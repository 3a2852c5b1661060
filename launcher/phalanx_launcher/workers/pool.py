"""A node's processes of a script with a `recoverable` function: its workers, survivors and standbys.

It tells them when to enter the function and when to leave it. `protocol.survivors` says which may stay, and which
takes each rank.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec.structs import replace

from phalanx_launcher.config.options import Options
from phalanx_launcher.observe.events import WorkerStart
from phalanx_launcher.util.processes import is_alive, kill_tree, set_idle
from phalanx_launcher.workers.environment import nccl_for_aborts
from phalanx_launcher.workers.failures import how_it_ended
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import Raised, WorkerLaunch
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc import link
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.serving import receive, send
from phalanx_train.protocol import survivors
from phalanx_train.protocol.records import Job
from phalanx_train.protocol.survivors import Ending, Process, Stage
from phalanx_train.util.aio import Notifier
from phalanx_train.util.stamps import Stamp, first_edited

LEAVE_TIMEOUT = 5.0  # seconds for a worker to leave its function and say that it is quiet


@dataclass(eq=False)
class Pooled:
    """One process of the pool."""

    process: psutil.Process
    state: Process
    launch: WorkerLaunch  # that it has as a worker, or that it was started with as a standby
    has_rank: bool = False
    needs_streams: bool = False  # its output still goes where it went before it had this rank
    may_be_forked: bool = True
    is_forking: bool = False  # it was asked for a fork, which has yet to say that it waits
    is_idle: bool = False  # it runs at low priority
    waiting: link.Waiting | None = None  # what it has said at the call of its function
    connection: socket.socket | None = None
    why: str = ""  # it will not stay

    def set_idle(self, is_idle: bool) -> None:
        """Lower its priority, or make that normal again."""
        if is_idle != self.is_idle:
            self.is_idle = is_idle
            set_idle(self.process, is_idle)


@dataclass(eq=False)
class ProcessPool:
    """Starts each epoch's workers, from among the processes that are there if it can."""

    options: Options
    zygote: Zygote
    notifier: Notifier
    page: ControlPage
    processes: dict[int, Pooled] = field(default_factory=dict)  # by pid

    def __post_init__(self) -> None:
        self.is_recoverable = self.options.is_recoverable  # by the script's source, or since a worker has said so
        self._launches: list[WorkerLaunch] = []  # of the last epoch's workers
        self._epoch = 0
        self._origins: list[str] = []
        self._reasons: dict[int, str] = {}  # `_why`, as it was when they got their ranks
        self._why: dict[int, str] = {}  # by local rank: why its last worker is gone
        self._spawning = 0
        self._generation = 0
        self._stamps: dict[Path, Stamp] = {}  # of the code that its processes run

    @property
    def pids(self) -> list[int]:
        """Its processes."""
        return list(self.processes)

    @property
    def workers(self) -> list[Pooled]:
        """Those of its processes that have ranks."""
        return [each for each in self.processes.values() if each.has_rank]

    async def start(self, job: Job, launches: list[WorkerLaunch]) -> None:
        """Give each local rank a survivor, a standby or a new process."""
        self._epoch, self._launches, self._origins, self._reasons = job.epoch, launches, [], {}
        self.refresh(job)
        self._note_stamps()  # a module that the script imports may have been made since
        with self.spawning():
            await self.zygote.spawn(job.epoch, launches, self._adopt)
            for local_rank, pid in enumerate(self.zygote.pids):
                if self._origins[local_rank] == "new":
                    self.add(pid, launches[local_rank], local_rank, has_rank=True)

    def starts(self, epoch: int, ranks: range) -> tuple[WorkerStart, ...]:
        """Where each of the epoch's workers has come from; nothing for a script that is not recoverable.

        It is known once the ranks are given out. Survivors and standbys may train before `start` has returned.
        """
        origins = self._origins if self.is_recoverable and epoch == self._epoch else []
        return tuple(WorkerStart(ranks[i], each, self._reasons.get(i, "")) for i, each in enumerate(origins))

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        """While a process is started. It may ask for something before it is added."""
        self._spawning += 1
        try:
            yield
        finally:
            self._spawning -= 1
            self.notifier.notify()

    def add(self, pid: int, launch: WorkerLaunch, local_rank: int | None, has_rank: bool) -> Pooled | None:
        """Take in a process that has just been started, unless it has died."""
        stage = Stage.SET_UP if link.RECOVERABLE_VARIABLE in launch.env else Stage.BOUND
        with contextlib.suppress(psutil.Error):
            state = Process(pid=pid, stage=stage, local_rank=local_rank)
            self.processes[pid] = Pooled(process := psutil.Process(pid), state, launch, has_rank)
            self.zygote.note_child(process)
        return self.processes.get(pid)

    def refresh(self, job: Job) -> None:
        """Forget the standbys that have died, and kill those that run other code than a new process would."""
        if not self.processes and not self.is_recoverable:
            self._generation = job.generation
            return
        why = None
        if not self.workers:  # which go on with their code, as do their standbys, until the epoch ends
            edited, is_restarted = first_edited(self._stamps), job.generation != self._generation
            why = "the job was restarted" if is_restarted else edited and f"{edited} has changed"
            self._generation = job.generation
            if why or not self._stamps:
                self._stamps = {}
                self._note_stamps()
        for each in list(self.processes.values()):
            if not each.has_rank and (why or not is_alive(each.process)):
                self.dismiss(each, why or "it died while it waited")

    def fork_ahead(self) -> None:
        """Have a local rank's only standby fork a second. Whichever takes the rank then leaves the other behind."""
        for local_rank in {each.state.local_rank for each in self.processes.values()} - {None}:
            match self._standbys_for(local_rank):
                case [Pooled(connection=socket.socket() as connection, is_forking=False) as standby]:
                    standby.is_forking = True
                    with contextlib.suppress(OSError):
                        send(connection, link.Fork())

    def dismiss(self, pooled: Pooled, why: str = "") -> None:
        """Kill a process that has no rank, and all that it has started."""
        if why and pooled.state.has_entered:
            self._why.setdefault(_local_rank(pooled), why)
        self._forget(pooled)
        pooled.set_idle(False)  # or on a busy node its exit takes many seconds
        kill_tree(pooled.process)

    async def ask_to_leave(self, blamed: Mapping[int, str], hurry: Callable[[], object]) -> None:
        """Have the workers leave their function, and forget those that are not quiet in time. They are to be killed.

        `blamed` has the local ranks that have ended the epoch, and how.
        """
        workers = {_local_rank(each): each for each in self.workers}
        exits, raised = self.zygote.exits, self.zygote.raised
        for index, each in workers.items():
            each.has_rank, each.why = False, blamed.get(index, each.why)

        def leaving() -> list[socket.socket]:
            inside = (workers[index] for index in workers.keys() - exits if workers[index].state.stage is Stage.INSIDE)
            return [each.connection for each in inside if each.connection and not each.why]

        for connection in leaving():
            with contextlib.suppress(OSError):
                send(connection, link.Leave())
        await self.notifier.until(lambda: not leaving() or hurry(), LEAVE_TIMEOUT)
        for index, each in workers.items():
            is_waiting = each.connection and each.state.stage is not Stage.SET_UP  # after another rank's error
            ending = Ending(
                exit_code=exits[index].code if index in exits else None,
                has_raised=index in raised and not is_waiting and not each.why,
                is_blamed=index in blamed,
            )
            if not survivors.stays(each.state, ending):
                self._why[index] = _why_not(each, ending)
                self._forget(each)
                if survivors.suspects_set_up(ending, self.page.has_trained):
                    self._dismiss_forks(each)

    def give_up(self) -> None:
        """Kill the standbys, and let no worker wait for another epoch."""
        for each in list(self.processes.values()):
            if each.has_rank:
                self._why[_local_rank(each)] = "the script has no State, or the job had gone on without this node"
                self._forget(each)
            else:
                self.dismiss(each)

    async def serve(self, connection: socket.socket, request: link.Reads | link.Waiting) -> None:
        """Serve a process that reads a variable in its set-up, or that has come to the call of its function."""
        parent = self.processes.get(request.forked_from) if isinstance(request, link.Waiting) else None
        if parent:
            parent.is_forking = False
        if (
            parent
            and parent.may_be_forked
            and (fork := self.add(request.pid, parent.launch, parent.state.local_rank, has_rank=False))
        ):
            fork.state = replace(fork.state, assumed=parent.state.assumed)
        await self.notifier.until(lambda: request.pid in self.processes or not self._spawning)
        if not (pooled := self.processes.get(request.pid)):
            raise StaleEpochError("this process is no worker of the agent's, and no standby")
        if isinstance(request, link.Reads):
            await self._answer_read(connection, pooled, request.variable)
            return
        self.is_recoverable = True
        unwatched = {} if request.is_watched else {name: pooled.launch.env[name] for name in link.OF_RANK}
        stage = Stage.BOUND if request.is_bound else Stage.QUIET
        pooled.state = replace(pooled.state, stage=stage, assumed={**unwatched, **pooled.state.assumed})
        pooled.waiting, pooled.connection, pooled.why = request, connection, request.obstacle
        pooled.set_idle(False)
        try:
            while True:
                self._enter(pooled)
                self._hear(pooled, await receive(connection))
        finally:
            pooled.connection = None
            self.notifier.notify()

    async def _answer_read(self, connection: socket.socket, pooled: Pooled, variable: str) -> None:
        is_guess = variable in link.OF_SIZE or (variable == "LOCAL_RANK" and pooled.state.local_rank is not None)
        if not is_guess:
            await self.notifier.until(lambda: pooled.has_rank or pooled.state.pid not in self.processes)
        if pooled.state.pid in self.processes:
            assumed = {**pooled.state.assumed, variable: pooled.launch.env[variable]}
            is_bound = not is_guess and pooled.state.stage is Stage.SET_UP  # it may make a group at any time now
            pooled.state = replace(pooled.state, assumed=assumed, stage=Stage.BOUND if is_bound else pooled.state.stage)
            self._send_launch(connection, pooled)

    def _note_stamps(self) -> None:
        if self.is_recoverable and self.options.script:
            self._stamps = self.options.script.stamps() | self._stamps

    def _hear(self, pooled: Pooled, message: link.Request) -> None:
        match message:
            case link.Runs(file, stamp):
                self._stamps.setdefault(Path(os.fsdecode(file)), stamp)
                return
            case link.Quiet():
                pooled.state = replace(pooled.state, stage=Stage.QUIET)
            case link.CannotStay(reason):
                pooled.why = reason
            case link.CleansUp():
                self._dismiss_forks(pooled)
            case link.Caught(at, text, trace) if pooled.has_rank:
                self.zygote.raised[_local_rank(pooled)] = Raised(at, 1, text, trace)
        self.notifier.notify()

    def _adopt(self) -> list[int]:
        """Give the ranks to the processes that fit them, and have those enter. Returns their pids, or 0 for none."""
        free = [each.state for each in self.processes.values() if is_alive(each.process)]
        envs = [launch.env for launch in self._launches]
        chosen = survivors.assign(free, envs)
        self._origins = ["new" if not each else "survivor" if each.has_entered else "standby" for each in chosen]
        for local_rank, state in enumerate(chosen):
            if state and not (pooled := self.processes[state.pid]).has_rank:
                pooled.launch, pooled.has_rank, pooled.needs_streams = self._launches[local_rank], True, True
                pooled.state = replace(state, local_rank=local_rank)
                pooled.set_idle(False)
                with contextlib.suppress(OSError):  # the zygote reports its death
                    self._enter(pooled)
        for each in list(self.processes.values()):
            if not each.has_rank and (why := survivors.mismatch(each.state, envs[each.state.local_rank or 0])):
                self.dismiss(each, why)
        self._reasons, self._why = self._reasons | self._why, {}
        self.notifier.notify()
        return [state.pid if state else 0 for state in chosen]

    def _enter(self, pooled: Pooled) -> None:
        """Let a process enter its function, if it waits at the call and has a rank."""
        is_waiting = pooled.state.stage is Stage.QUIET or (pooled.waiting and not pooled.state.has_entered)
        if pooled.has_rank and pooled.connection and is_waiting:
            pooled.state = replace(pooled.state, stage=Stage.INSIDE, has_entered=True)
            self._send_launch(pooled.connection, pooled)

    def _send_launch(self, connection: socket.socket, pooled: Pooled) -> None:
        launch, needs_streams, pooled.needs_streams = pooled.launch, pooled.needs_streams, False
        with contextlib.ExitStack() as files:
            paths = enumerate((launch.stdout, launch.stderr) if needs_streams else (), start=1)
            streams = [files.enter_context(open(path, "wb")).fileno() if path else own for own, path in paths]
            may_stay = pooled.state.stage is Stage.INSIDE and not pooled.why
            variables = launch.env | (nccl_for_aborts() if may_stay else {})
            env = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
            has_standby = pooled.is_forking or bool(self._standbys_for(pooled.state.local_rank))
            pooled.is_forking = False  # that fork may never come, and the next epoch must not count on it
            send(connection, link.Launch(env, has_standby=has_standby), streams)

    def _standbys_for(self, local_rank: int | None) -> list[Pooled]:
        """The standbys that wait at the call for this local rank in particular."""
        free = (each for each in self.processes.values() if not (each.has_rank or each.state.has_entered))
        return [each for each in free if each.connection and each.state.local_rank == local_rank]

    def _dismiss_forks(self, worker: Pooled) -> None:
        """Kill the standbys that share the worker's set-up, and take no more that are on their way."""
        worker.may_be_forked = False
        for standby in self._standbys_for(worker.state.local_rank):
            self.dismiss(standby)

    def _forget(self, pooled: Pooled) -> None:
        self.processes.pop(pooled.state.pid, None)
        if pooled.connection:
            with contextlib.suppress(OSError):
                pooled.connection.shutdown(socket.SHUT_RDWR)
        self.notifier.notify()


def _local_rank(worker: Pooled) -> int:
    assert worker.state.local_rank is not None
    return worker.state.local_rank


def _why_not(worker: Pooled, ending: Ending) -> str:
    if ending.exit_code is not None:
        return f"it {how_it_ended(ending.exit_code)}"
    if worker.why or ending.has_raised:
        return worker.why or "it raised an exception"
    if worker.state.stage is not Stage.INSIDE:
        return "it had not finished its set-up"
    return f"it was not quiet within {LEAVE_TIMEOUT:g} s" if worker.connection else "its function had ended"
