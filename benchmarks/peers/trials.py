"""The three trials: one fault, no fault, and a fault every twenty seconds. Each is on a job of its own."""

import contextlib
import itertools
import math
import random
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace as Point

import psutil

from benchmarks.common import fresh_job
from benchmarks.peers import readings
from benchmarks.peers.contenders import HOST, RANKS, Contender
from benchmarks.peers.results import UNSTARTED
from tests.harness.job import Job, Node
from tests.harness.machine import eventually, send

TIMEOUT = 60  # seconds, after which a job has failed to recover
WARM_UP = 4  # seconds of training before anything is measured
_GLANCE = 0.25  # seconds between looks at the job, which take little from it


class NoResult(Exception):
    """The contender did not start, or did not recover."""


class Race:
    """A contender's job, and the hand that strikes it."""

    def __init__(self, contender: Contender, job: Job) -> None:
        self._contender, self.job = contender, job
        self._names = (f"n{number}" for number in itertools.count(1))
        self._nodes: dict[str, Node] = {}
        self._spares = 0

    def launch(self, spares: int) -> None:
        self._contender.prepare(self.job)
        self._contender.start(self.job, HOST)
        self._add_node()
        self.job.points.wait("step", RANKS, world=RANKS)
        if ready := self._contender.standing_by:
            waiting = [self._add_node() for _ in range(spares)]
            eventually(lambda: all(ready in node.log for node in waiting), "the spares", TIMEOUT + 15 * spares)
            self._spares = spares
        time.sleep(WARM_UP + random.random() * 2)  # so that faults fall anywhere between two checkpoints

    def victim(self) -> tuple[psutil.Process, Node] | None:
        """The youngest live worker that is not on the store's host."""
        for point in reversed(self.job.points.seen("start")):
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
            self._spares -= 1
        else:
            self._add_node()
        return struck_at

    def points(self) -> list[Point]:
        return [point for name in (*readings.PHASES, "step") for point in self.job.points.seen(name)]

    @property
    def has_ended(self) -> bool:
        return not next(node for node in self.job.nodes if node.name == HOST).running

    def _add_node(self) -> Node:
        node = self._contender.start(self.job, next(self._names))
        self._nodes[node.name] = node
        return node


@contextlib.contextmanager
def race(contender: Contender, spares: int = 0) -> Iterator[Race]:
    with fresh_job() as job:
        running = Race(contender, job)
        try:
            running.launch(spares)
        except AssertionError as error:
            raise NoResult(f"{UNSTARTED}: {error}") from None
        yield running


def one_fault(contender: Contender, fault: str) -> readings.Recovery:
    with race(contender, spares=int(fault != "dead worker")) as running:
        struck_at = running.strike(fault, *eventually(running.victim, "a worker"))
        time.sleep(1)
        while time.monotonic() < struck_at + TIMEOUT:
            if found := readings.recovery(running.points(), struck_at):
                if any(step.time > struck_at for step in running.job.points.seen("step", step=1)):
                    raise NoResult("it began again from the first step")
                return found
            if running.has_ended:
                raise NoResult("the job ended")
            time.sleep(_GLANCE)
        raise NoResult(f"no recovery in {TIMEOUT} s")


def no_fault(contender: Contender, seconds: float) -> float:
    """Steps a second."""
    with race(contender) as running:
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


def many_faults(contender: Contender, seconds: float, interval: float) -> Churn:
    """Workers and nodes are killed in turn. Spares start beforehand, as they would on cores of their own."""
    count = math.ceil(seconds / interval)
    with race(contender, spares=0 if contender.spare_disturbs else count // 2) as running:
        began, struck, gave_up = time.monotonic(), [], None
        for number, fault in zip(range(count), itertools.cycle(("dead worker", "dead node"))):
            time.sleep(max(began + (number + 0.5) * interval - time.monotonic(), 0))
            if gave_up := _is_hopeless(running, number * interval):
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


def _is_hopeless(running: Race, elapsed: float) -> str | None:
    if running.has_ended:
        return "the job ended"
    if elapsed >= TIMEOUT and time.monotonic() - running.job.points.seen("step", rank=0)[-1].time > TIMEOUT:
        return f"no step in {TIMEOUT} s"
    return None
