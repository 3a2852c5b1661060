"""What the points that workers passed say of a run. Nothing here knows which launcher ran them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace as Point

from benchmarks.peers.contenders import RANKS

# Each phase ends when the last of the new processes passes the point.
PHASES = {"start": "detect and re-form", "built": "imports and model", "grouped": "group", "restored": "restore"}
SETTLED = 5  # steps at full size, after which a job counts as recovered


@dataclass(frozen=True)
class Recovery:
    value: float  # seconds from the fault to the first new step at full size
    phases: dict[str, float]
    stalled: float  # the longest time in which no rank made a step
    steps_lost: int


def recovery(points: Sequence[Point], struck_at: float) -> Recovery | None:
    """None until processes that began after the fault train at full size."""
    born = {point.pid for point in points if point.name == "start" and point.time > struck_at}
    steps = [point for point in points if point.name == "step"]
    full = {pid: [step for step in steps if step.pid == pid and step.world == RANKS] for pid in born}
    if not any(len(each) >= SETTLED for each in full.values()):
        return None
    firsts = {pid: each[0] for pid, each in full.items() if each}
    ended = max(first.time for first in firsts.values())
    marks = [struck_at]
    for name in PHASES:
        passed = (point.time for point in points if point.name == name and point.pid in firsts and point.time < ended)
        marks.append(max(marks[-1], *passed, 0.0))
    lengths = [later - earlier for earlier, later in pairwise([*marks, ended])]
    phases = dict(zip([*PHASES.values(), "first step"], lengths, strict=True))
    resumed = min(firsts.values(), key=lambda first: first.time)
    reached = max(step.step for step in steps if step.pid not in born and step.time < resumed.time)
    lost = max(reached + 1 - resumed.step, 0)
    return Recovery(ended - struck_at, phases, longest_stall(steps, struck_at, ended), lost)


def longest_stall(steps: Sequence[Point], began: float, ended: float) -> float:
    moments = sorted([began, ended, *(step.time for step in steps if began < step.time < ended)])
    return max(later - earlier for earlier, later in pairwise(moments))


def kept_steps(steps: Sequence[Point], began: float, ended: float) -> float:
    """The steps by which training advanced. One that is redone counts once; one by half of the ranks, half."""
    steps = sorted((step for step in steps if step.time <= ended), key=lambda step: step.time)
    first = [step.step for step in steps if step.time <= began][-1]
    sizes = {step.step: step.world for step in steps if first < step.step <= steps[-1].step}
    return sum(sizes.values()) / RANKS


def pace(steps: Sequence[Point], began: float, ended: float) -> float:
    """Steps a second, of a job that nothing disturbs."""
    inside = [step for step in steps if began <= step.time <= ended]
    own = [step for step in inside if step.pid == inside[0].pid]
    return (own[-1].step - own[0].step) / (own[-1].time - own[0].time)
