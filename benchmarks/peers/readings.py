"""What the points that workers passed say of a run. Nothing here knows which launcher ran them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace as Point

from benchmarks.peers.contenders import RANKS

# Each phase ends when the last rank passes the point. For a process that had done its set-up, "entered" is the start.
PHASES = {"start": "detect and re-form", "built": "imports and model", "grouped": "group", "restored": "restore"}
SETTLED = 5  # steps at full size, after which a job counts as recovered


@dataclass(frozen=True)
class Recovery:
    value: float  # seconds from the fault to the first new step at full size
    phases: dict[str, float]
    stalled: float  # the longest time in which no rank made a step
    steps_lost: int


def recovery(points: Sequence[Point], struck_at: float) -> Recovery | None:
    """None until the job trains at full size, with a process that did not train before the fault."""
    steps = [point for point in points if point.name == "step"]
    later = sorted((point for point in points if point.time > struck_at), key=lambda point: point.time)
    old = {step.pid for step in steps if step.time <= struck_at}
    # An old process may end the step that the fault met, and counts only once it has been restored.
    counted = {point.pid for point in later} - old
    full: defaultdict[int, list[Point]] = defaultdict(list)
    for point in later:
        if point.name == "restored":
            counted.add(point.pid)
        elif point.name == "step" and point.world == RANKS and point.pid in counted:
            full[point.pid].append(point)
    if not any(len(each) >= SETTLED for pid, each in full.items() if pid not in old):
        return None
    firsts = {pid: each[0] for pid, each in full.items()}
    ended = max(first.time for first in firsts.values())
    born = {point.pid for point in later if point.name == "start"}
    times = defaultdict(list)
    for point in (each for each in later if each.pid in firsts and each.time < ended):
        times["start" if point.name == "entered" and point.pid not in born else point.name].append(point.time)
    marks = [struck_at]
    for name in PHASES:
        marks.append(max([marks[-1], *times[name]]))
    lengths = [end - start for start, end in pairwise([*marks, ended])]
    phases = dict(zip([*PHASES.values(), "first step"], lengths, strict=True))
    resumed = min(firsts.values(), key=lambda first: first.time)
    # Survivors that have trained on may end that very step a moment sooner.
    before = (s for s in steps if s.time <= struck_at or (s.time < resumed.time and s.step != resumed.step))
    lost = max(max(before, key=lambda step: step.time).step + 1 - resumed.step, 0)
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
