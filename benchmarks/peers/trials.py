"""The three trials: faults one by one, no fault, and a fault every twenty seconds."""

import contextlib
import itertools
import math
import random
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace as Point

import psutil

from benchmarks.common import fresh_job
from benchmarks.peers import readings
from benchmarks.peers.contenders import HOST, NODES, RANKS, WORKERS, Contender
from benchmarks.peers.results import UNSTARTED
from benchmarks.peers.workloads import MLP, Workload
from tests.harness.job import Job, Node
from tests.harness.machine import eventually, send

WARM_UP = 2  # seconds of training before anything is measured
_FIRST_STEPS = 25  # after which every contender has a checkpoint
_GLANCE = 0.25  # seconds between looks at the job, which take little from it
_REST, _BUSY = 2.5, 0.3  # a job is at rest if for so many seconds no process takes this share of a core


class NoResult(Exception):
    """The contender did not start, or did not recover."""


class Race:
    """A contender's job, and the hand that strikes it."""

    def __init__(self, contender: Contender, workload: Workload, job: Job) -> None:
        self._contender, self._workload, self.job = contender, workload, job
        self._names = itertools.chain([HOST], (f"n{number}" for number in itertools.count(1)))
        self._nodes: dict[str, Node] = {}
        self._spares: list[Node] = []
        job.env |= {"TEST_WORKLOAD": workload.key, "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}

    def launch(self, faults: Sequence[str], spares: int) -> None:
        """A contender that takes no latecomer gets a rank in reserve for each that `faults` will cost it."""
        lost = sum(1 if fault == "dead worker" else WORKERS for fault in faults)
        nodes = NODES + math.ceil(lost / WORKERS) * self._contender.has_reserves
        self._contender.prepare(self.job, nodes)
        for _ in range(nodes):
            self._add_node()
        self.job.points.wait("step", RANKS, self._workload.timeout * nodes // NODES, world=RANKS)
        self.get_ready(spares)
        time.sleep(WARM_UP)
        if faults:
            self.job.points.wait("step", 1, self._workload.timeout, step=_FIRST_STEPS)

    def get_ready(self, spares: int) -> None:
        """Have so many spares waiting, and every standby through its set-up."""
        missing = max(spares - len(self._spares), 0) if self._contender.standing_by else 0
        is_first = self._contender.works_ahead and not self.job.points.seen("restored")[RANKS:]
        if not (missing or is_first or self._is_setting_up()):
            return
        timeout, hold = self._workload.timeout * (1 + missing), None
        if self._workload.slow:
            hold = self.job.points.hold("step", step=self.job.points.seen("step")[-1].step + 5)
        self._spares += [self._add_node() for _ in range(missing)]
        eventually(lambda: all(map(self._stands_by, self._spares)), "the spares", timeout, _GLANCE)
        if hold:
            eventually(self._is_at_rest, "the job to come to rest", timeout)
        eventually(lambda: not self._is_setting_up(), "the standbys", timeout, _GLANCE)
        if hold:
            hold.release()

    def victim(self) -> tuple[psutil.Process, Node] | None:
        """The youngest live worker that is not on the store's host. Where ranks stand by, it is one that trains."""
        for point in reversed(self.job.points.seen("step" if self._contender.in_place else "start")[-100:]):
            if point.node != HOST and (node := self._nodes[point.node]).running:
                for process in node.agent.children(recursive=True):
                    if process.pid == point.pid:
                        return process, node
        return None

    def strike(self, fault: str, worker: psutil.Process, node: Node) -> float:
        """Returns when it struck. Where no spare waits, a replacement starts at that very moment."""
        struck_at = time.monotonic()
        if fault == "dead worker":
            send([worker], signal.SIGKILL)
            return struck_at
        {"dead node": node.kill, "frozen node": node.freeze, "drain": node.agent.terminate}[fault]()
        if self._spares:
            del self._spares[0]
        elif not self._contender.has_reserves:
            self._add_node()
        return struck_at

    def recover_from(self, fault: str) -> readings.Recovery:
        try:
            self.get_ready(spares=int(fault != "dead worker"))
            time.sleep(1 + random.random() * 2)  # so that faults fall anywhere between two checkpoints
            struck_at = self.strike(fault, *eventually(self.victim, "a worker"))
        except AssertionError as error:
            raise NoResult(f"{UNSTARTED}: {error}") from None
        time.sleep(1)
        while time.monotonic() < struck_at + self._workload.timeout:
            if found := readings.recovery(self.points(), struck_at):
                if any(step.time > struck_at for step in self.job.points.seen("step", step=1)):
                    raise NoResult("it began again from the first step")
                return found
            if self.has_ended:
                raise NoResult("the job ended")
            time.sleep(_GLANCE)
        raise NoResult(f"no recovery in {self._workload.timeout} s")

    def points(self) -> list[Point]:
        return [point for name in (*readings.PHASES, "entered", "step") for point in self.job.points.seen(name)]

    @property
    def has_ended(self) -> bool:
        return not self._nodes[HOST].running

    def _add_node(self) -> Node:
        name, contender = next(self._names), self._contender
        if self._workload.compiles:
            (disk := self.job.folder / name).mkdir()
            contender = replace(contender, env=contender.env | {"TMPDIR": str(disk), "TORCHINDUCTOR_CACHE_DIR": None})
        self._nodes[name] = contender.start(self.job, name)
        return self._nodes[name]

    def _stands_by(self, spare: Node) -> bool:
        lines = [self._contender.standing_by or "", "loaded the compile caches" * self._workload.compiles]
        has_standby = not self._contender.in_place or bool(self.job.points.seen("built", node=spare.name))
        return has_standby and all(line in spare.log for line in lines)

    def _is_setting_up(self) -> bool:
        started, built = ({point.pid for point in self.job.points.seen(name)} for name in ("start", "built"))
        return bool(started - built) and any(process.pid in started - built for process in self.job.processes())

    def _is_at_rest(self) -> bool:
        def cpu_times() -> Iterator[tuple[int, float]]:
            for process in self.job.processes():
                with contextlib.suppress(psutil.Error):
                    yield process.pid, sum(process.cpu_times()[:4])

        before = dict(cpu_times())
        time.sleep(_REST)
        return all(spent - before.get(pid, 0) < _BUSY * _REST for pid, spent in cpu_times())


@contextlib.contextmanager
def race(contender: Contender, workload: Workload, faults: Sequence[str] = (), spares: int = 0) -> Iterator[Race]:
    with fresh_job() as job:
        running = Race(contender, workload, job)
        try:
            running.launch(faults, spares)
        except AssertionError as error:
            raise NoResult(f"{UNSTARTED}: {error}") from None
        yield running


def one_fault(contender: Contender, fault: str) -> readings.Recovery:
    with race(contender, MLP, [fault], spares=int(fault != "dead worker")) as running:
        return running.recover_from(fault)


def no_fault(contender: Contender, workload: Workload, seconds: float) -> float:
    """Steps a second."""
    with race(contender, workload) as running:
        began = time.monotonic()
        time.sleep(seconds)
        return readings.pace(running.job.points.seen("step"), began, began + seconds)


@dataclass(frozen=True)
class Churn:
    kept_steps: float
    made_steps: float  # those that were lost again included
    stalled: float  # seconds, in all
    faults: int
    failure: str | None  # why the run was cut short; the rest of its time counts as lost


def many_faults(contender: Contender, workload: Workload, seconds: float, interval: float) -> Churn:
    """Workers and nodes are killed in turn. Spares start beforehand, as they would on cores of their own."""
    faults = list(itertools.islice(itertools.cycle(("dead worker", "dead node")), math.ceil(seconds / interval)))
    spares = 0 if contender.spare_disturbs else faults.count("dead node")
    with race(contender, workload, faults, spares) as running:
        began, struck, gave_up = time.monotonic(), [], None
        for number, fault in enumerate(faults):
            time.sleep(max(began + (number + 0.5) * interval - time.monotonic(), 0))
            if gave_up := _is_hopeless(running, number * interval, workload.timeout):
                break
            while not (victim := running.victim()) and time.monotonic() < began + (number + 1) * interval:
                time.sleep(_GLANCE)
            if victim:
                struck.append(running.strike(fault, *victim))
        else:
            time.sleep(max(began + seconds - time.monotonic(), 0))
        steps, ended = running.job.points.seen("step"), began + seconds
        made = sum(began < step.time <= ended for step in steps) / RANKS
        stalled = sum(readings.longest_stall(steps, *span) for span in itertools.pairwise([*struck, ended]))
        return Churn(readings.kept_steps(steps, began, ended), made, stalled, len(struck), gave_up)


def _is_hopeless(running: Race, elapsed: float, timeout: float) -> str | None:
    if running.has_ended:
        return "the job ended"
    if elapsed >= timeout and time.monotonic() - running.job.points.seen("step", rank=0)[-1].time > timeout:
        return f"no step in {timeout} s"
    return None
