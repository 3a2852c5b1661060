"""The zygote's process. It has one thread, and is the last to die: it kills what the agent leaves behind."""

import contextlib
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from typing import NamedTuple, NoReturn

from phalanx_launcher.util.processes import adopt_orphans, descendants, is_child, kill_all, signal_if_handled
from phalanx_launcher.zygote import messages, monitor, trial_import, worker
from phalanx_launcher.zygote.messages import (
    Exited,
    MonitorState,
    Preloaded,
    Spawn,
    TraceEntry,
    WorkerLaunch,
    ZygoteConfig,
)
from phalanx_launcher.zygote.preloaded import CORE, PreloadedModules
from phalanx_launcher.zygote.source import ScriptSource
from phalanx_launcher.zygote.worker_reports import WorkerReports
from phalanx_train.compat import linux
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.link import RECOVERABLE_VARIABLE

# Slurm and Kubernetes signal every process of a job. It is the agent's part to act on that.
_LEFT_TO_THE_AGENT = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SESSION_TIMEOUT = 2.0  # seconds
_READING_INTERVAL = 0.5  # seconds between reads of the workers' reports


class _ForkedWorker(NamedTuple):
    epoch: int
    launch: WorkerLaunch
    reports: WorkerReports | None  # None for a cold start
    local_rank: int


def main() -> None:
    """Run the zygote, and in each of its forks the worker. The arguments are its socket's and control page's fds."""
    channel, page_fd = map(int, sys.argv[1:])
    os.set_inheritable(page_fd, False)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_AGENT)
    adopt_orphans()
    zygote = _Zygote(socket.socket(fileno=channel))
    epoch, launch, reports, local_rank = zygote.serve()

    # From here on, this is a worker.
    worker.prepare(launch)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # A set-up may outlast this epoch. The worker is fenced and watched from the call of its `recoverable` function.
    is_of_epoch = RECOVERABLE_VARIABLE not in launch.env
    watched = launch.watched and is_of_epoch
    if not reports:
        worker.execute(launch.command, os.environ, watched)
    page = ControlPage(page_fd)
    if zygote.config.fence and is_of_epoch:
        sys.modules["phalanx_train.worker.progress.fence"].arm(page, epoch, local_rank)
    if watched:
        page.offer_stacks(local_rank)
    worker.interpret(launch.command, zygote.preloaded, reports, watched)


def _wait_for_end(child: int, timeout: float) -> None:
    with contextlib.suppress(OSError), open(linux.pidfd_open(child)) as ended:  # old kernels have no pidfd
        select.select([ended], [], [], timeout)


def _wait_for_session(child: int) -> None:
    """Wait until a fork has its own session, whose priority the agent can lower, or has died."""
    deadline = time.monotonic() + _SESSION_TIMEOUT
    while os.getsid(child) != child and not monitor.has_ended(child) and time.monotonic() < deadline:
        time.sleep(0.002)


class _Zygote:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._workers: dict[int, int] = {}  # local ranks by pid
        self._worker_reports: dict[int, WorkerReports] = {}  # by pid, also of standbys
        self._import_trace: list[TraceEntry] = []  # that is yet to be preloaded
        self._trial_import: int | None = None  # the pipe of the one that is under way
        self._deferred_spawn: Spawn | None = None  # that came during an import
        self._monitoring: int | None = None  # in the monitor: its zygote
        self._cold_because: str | None = None  # once set, all later workers start cold
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._pending = b""
        (line,) = self._receive()
        self.config: ZygoteConfig = messages.decode(line, ZygoteConfig)
        self.preloaded = PreloadedModules(self.config.prologue)

    def serve(self) -> _ForkedWorker:
        """Handle the agent's commands. Returns only in a forked worker."""
        if self.config.warm:
            self._preload([*CORE])
            if self.config.fence and not self._cold_because:
                importlib.import_module("phalanx_train.worker.progress.fence").install()
        self._send(messages.Ready())
        while True:
            if self._import_trace and self._trial_import is None:
                self._trial_import = trial_import.start(self.preloaded, self._import_trace)
            watched = [fd for fd in (self._channel.fileno(), self._woken, self._trial_import) if fd is not None]
            readable, _, _ = select.select(watched, [], [], _READING_INTERVAL if self._worker_reports else None)
            self._read_worker_reports()
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._reap()
            if self._channel.fileno() in readable:
                for line in self._receive():
                    if forked := self._handle(messages.decode(line, messages.Command)):
                        return forked
            elif self._trial_import in readable:
                self._finish_trial_import()
                spawn, self._deferred_spawn = self._deferred_spawn, None
                if spawn and (forked := self._handle(spawn)):
                    return forked

    def _handle(self, command: messages.Command) -> _ForkedWorker | None:
        match command:
            case Spawn():
                return self._spawn(command)
            case messages.StandBy(launch):
                pid, reports = self._fork(self.config.warm and not self._why_cold([launch]))
                if pid == 0:
                    return _ForkedWorker(0, launch, reports, 0)
                _wait_for_session(pid)
                self._send(messages.StandingBy(pid))
            case messages.Signal(number):
                self._signal(number)
            case messages.Forward(number):
                for pid in self._workers:
                    signal_if_handled(pid, number)
            case messages.Sweep(keep):
                self._sweep(keep)
                self._forget_workers(keep)
                self._send(messages.Swept())
            case messages.Preload(import_trace) if self._cold_because or not trial_import.has_candidates(import_trace):
                self._send(Preloaded(len(import_trace), [], {}))
            case messages.Preload(import_trace):
                self._import_trace = import_trace
        return None

    def _preload(self, names: list[str]) -> None:
        try:
            for name in names:
                self.preloaded.load(name)
        except Exception as error:
            self._cold_because = f"preloading failed ({error!r})"
        else:
            if importlib.import_module("phalanx_train.compat.forks").has_started_cuda():
                self._cold_because = "preloading started CUDA, which a fork could not use"

    def _finish_trial_import(self) -> None:
        assert self._trial_import is not None
        with open(self._trial_import, "rb") as pipe:
            line, self._trial_import = pipe.readline(), None
        result = (
            messages.decode(line, Preloaded) if line.endswith(b"\n") else Preloaded(len(self._import_trace), [], {})
        )
        if result.modules:
            with self._monitored():
                self._preload(result.modules)
        if self._cold_because:  # no worker will use any of it
            result = Preloaded(result.length, [], {})
        if result.length == len(self._import_trace):
            self._import_trace = []
        self._send(result)

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[None]:
        """Have a fork, the monitor, take over the channel and the workers during an import, which may take minutes."""
        zygote, (ours, theirs) = os.getpid(), socket.socketpair()
        if (fork := os.fork()) == 0:
            try:
                linux.die_with(zygote)
                signal.set_wakeup_fd(-1)
                self._monitoring = zygote
                theirs.sendall(messages.encode(self._monitor(zygote, theirs)))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        with ours, ours.makefile("rb") as answer:
            yield
            ours.shutdown(socket.SHUT_WR)
            line = answer.readline()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(fork, 0)
        if not line.endswith(b"\n"):  # the monitor was killed, perhaps with a command that it had read
            self._die()
        state: MonitorState = messages.decode(line, MonitorState)
        self._workers, self._pending = dict(state.workers), state.pending.encode()
        self._deferred_spawn = state.deferred_spawn
        self._cold_because = self._cold_because or state.cold_because
        self._worker_reports = {pid: self._worker_reports[pid] for pid, _ in state.positions}
        for pid, position in state.positions:
            self._worker_reports[pid].position = position
        if state.swept:
            self._sweep()

    def _monitor(self, zygote: int, done: socket.socket) -> MonitorState:
        """The monitor's loop. It does all that `serve` does, except that it defers a `Spawn` that must fork.

        The new workers would otherwise have to do the same import themselves.
        """
        swept = False
        while done not in (readable := select.select([self._channel, done], [], [], monitor.POLL_INTERVAL)[0]):
            ended = {pid: code for pid in self._workers if (code := monitor.exit_code(pid)) is not None}
            self._read_worker_reports()
            for pid, code in ended.items():
                self._send(Exited(self._workers.pop(pid), code, time.time()))
            for line in self._receive() if readable else ():
                match command := messages.decode(line, messages.Command):
                    case Spawn(adopted=pids) if all(pids):
                        self._workers = {pid: local_rank for local_rank, pid in enumerate(pids)}
                        self._send(messages.Spawned(pids, self._cold_because))
                    case Spawn():
                        self._deferred_spawn = command
                    case messages.Signal(number) if self._deferred_spawn:
                        for local_rank in range(len(self._deferred_spawn.workers)):
                            self._send(Exited(local_rank, -number, time.time()))
                        self._deferred_spawn = None
                    case messages.StandBy():
                        self._send(messages.StandingBy(0))
                    case messages.Sweep(keep):
                        self._signal(signal.SIGKILL, keep)
                        monitor.kill_workers(zygote, self._workers, keep)
                        self._forget_workers(keep)
                        self._deferred_spawn, swept = None, not keep
                        self._send(messages.Swept())
                    case messages.Signal() | messages.Forward():
                        self._handle(command)
        positions = [(pid, reports.position) for pid, reports in self._worker_reports.items()]
        return MonitorState(
            workers=list(self._workers.items()),
            positions=positions,
            pending=self._pending.decode(),
            deferred_spawn=self._deferred_spawn,
            cold_because=self._cold_because,
            swept=swept,
        )

    def _send(self, event: messages.Event) -> None:
        try:
            self._channel.sendall(messages.encode(event))
        except ConnectionError:
            self._die()

    def _receive(self) -> list[bytes]:
        lines: list[bytes] = []
        with contextlib.suppress(ConnectionError):
            while not lines and (data := self._channel.recv(1 << 16)):
                *lines, self._pending = (self._pending + data).split(b"\n")
        return lines or self._die()

    def _read_worker_reports(self) -> None:
        for pid, reports in self._worker_reports.items():
            if new := reports.read():
                mismatches = (report.reason for report in new if isinstance(report, messages.Mismatch))
                self._cold_because = self._cold_because or next(mismatches, None)
                self._send(messages.Reported(self._workers.get(pid), new))

    def _spawn(self, spawn: Spawn) -> _ForkedWorker | None:
        may_be_warm = self.config.warm and not all(spawn.adopted)
        cold_because = self._why_cold(spawn.workers) if may_be_warm else self._cold_because
        pids = list(spawn.adopted)
        for local_rank, launch in enumerate(spawn.workers):
            if not pids[local_rank]:
                pids[local_rank], reports = self._fork(may_be_warm and not cold_because)
                if pids[local_rank] == 0:
                    return _ForkedWorker(spawn.epoch, launch, reports, local_rank)
        self._send(messages.Spawned(pids, cold_because))
        for local_rank, pid in enumerate(pids):
            if is_child(pid):
                self._workers[pid] = local_rank
            else:  # it has died since the agent chose it
                self._send(Exited(local_rank, -signal.SIGKILL, time.time()))
        return None

    def _fork(self, warm: bool) -> tuple[int, WorkerReports | None]:
        zygote, reports = os.getpid(), WorkerReports() if warm else None
        if (pid := self.preloaded.fork()) == 0:
            os.setsid()
            linux.die_with(zygote)
            self._close_in_worker()
        elif reports:
            self._worker_reports[pid] = reports
        return pid, reports

    def _forget_workers(self, keep: Collection[int]) -> None:
        self._read_worker_reports()
        self._workers = {}
        self._worker_reports = {pid: reports for pid, reports in self._worker_reports.items() if pid in keep}

    def _why_cold(self, launches: list[WorkerLaunch]) -> str | None:
        # The ranks' variables differ in value, but not in which of them are set.
        env = {**os.environ, **launches[-1].env}
        return self._cold_because or self.preloaded.predict_mismatch(ScriptSource(launches[-1].command[2:]), env)

    def _close_in_worker(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._woken)
        os.close(self._waker)
        self._channel.close()
        self._close_trial_import()

    def _close_trial_import(self) -> None:
        if self._trial_import is not None:
            os.close(self._trial_import)
            self._trial_import = None

    def _reap(self, swept: Collection[int] = ()) -> bool:
        """Collect the children that have ended, and say whether any remain. Those in `swept` go unreported."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._workers and ended[0] not in swept:
                    self._read_worker_reports()
                    self._send(Exited(self._workers.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]), time.time()))
        except ChildProcessError:
            return False
        return True

    def _signal(self, number: int, keep: Collection[int] = ()) -> None:
        for pid in self._workers.keys() - keep:  # not reaped, so each pid is still ours
            try:
                os.killpg(pid, number)
            except ProcessLookupError:  # it has not made its session yet
                os.kill(pid, number)

    def _sweep(self, keep: Collection[int] = ()) -> None:
        """Kill and reap all descendants but for `keep`. A trial import dies with the rest, and is begun again."""
        self._signal(signal.SIGKILL, keep)
        dying = self._workers.keys() - keep
        self._close_trial_import()
        for pid in dying:  # they mostly leave nothing behind, which saves a walk of all the machine's processes
            _wait_for_end(pid, 0.1 / len(dying))
        while self._reap(swept=self._workers) and (left := descendants(but=keep)):
            # Whatever a dying process forks in the meantime comes to us, and is found on the next round.
            kill_all(left)
            if select.select([self._woken], [], [], 0.1)[0]:
                os.read(self._woken, 4096)

    def _die(self) -> NoReturn:
        if self._monitoring:
            monitor.kill_workers(self._monitoring, self._workers)
            os.killpg(self._monitoring, signal.SIGKILL)  # the zygote, what its import has started, and this process
        self._sweep()
        os._exit(0)
