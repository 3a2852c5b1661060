"""The faults of a drill, and the steps at which they strike."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from phalanx_train.worker.drill.hook import Committed, Stop


class Kind(StrEnum):
    """The faults that --fault can name."""

    KILL_WORKER = "kill-worker"
    KILL_NODE = "kill-node"
    FREEZE_WORKER = "freeze-worker"
    FREEZE_NODE = "freeze-node"
    DRAIN = "drain"

    @property
    def takes_a_node(self) -> bool:
        """Whether the job loses a node by it, and so needs a spare."""
        return self not in (Kind.KILL_WORKER, Kind.FREEZE_WORKER)


class Aim(StrEnum):
    """A place in the script's loops at which a resume often goes wrong."""

    LAST_BATCH = "last-batch"  # the job resumes from a pass's last batch
    ACCUMULATION = "accumulation"  # between two backward passes of one optimizer step
    AFTER_PASS = "after-pass"  # in the code after a pass's last batch


class FaultRequest(NamedTuple):
    """A fault as --fault gives it, with or without a step."""

    kind: Kind
    step: int | None = None


class PlannedFault(NamedTuple):
    """A fault with the step at which it strikes."""

    step: int
    kind: Kind
    aim: Aim | None = None
    snapshot: int | None = None  # the step at which the workers are asked for a snapshot
    stop: Stop | None = None  # where it strikes, if before the step's commit


class TooShortError(Exception):
    """The script commits too few steps for the faults."""


# None of these waits for a lease to expire.
DEFAULT = (FaultRequest(Kind.KILL_WORKER), FaultRequest(Kind.KILL_NODE), FaultRequest(Kind.DRAIN))


def schedule(requests: Sequence[FaultRequest], first: int, last: int) -> list[PlannedFault]:
    """Give each fault a step of its own, with one after it to recover to. With no requests, as many defaults as fit."""
    faults = [PlannedFault(step, kind) for kind, step in requests if step is not None]
    span = f"the script commits steps {first} to {last}"
    for fault in faults:
        if not first <= fault.step < last:
            raise TooShortError(f"{span}, and {fault.kind}@{fault.step} must be at one of them, before the last")
    # At the first step there would be no checkpoint to go back to.
    free = sorted(set(range(first + 1, last)) - {fault.step for fault in faults})
    kinds = [kind for kind, step in requests or DEFAULT[: max(len(free), 1)] if step is None]
    if len(kinds) > len(free):
        raise TooShortError(f"{span}, and the faults need {len(kinds) - len(free)} more")
    for index, kind in enumerate(kinds, 1):
        faults.append(PlannedFault(free[index * (len(free) + 1) // (len(kinds) + 1) - 1], kind))
    return sorted(faults)


def aimed(faults: Sequence[PlannedFault], commits: Mapping[int, Committed], restarts: int | None) -> list[PlannedFault]:
    """The default faults, with the worker's kill replaced by one for each `Aim` that the clean run's commits offer.

    Each asks for a snapshot of its own, since a job gives up on crashes that come with nothing new sealed.
    """
    kill, middle = Kind.KILL_WORKER, (min(commits) + max(commits)) / 2
    taken = {fault.step + late for fault in faults if fault.kind is not kill for late in range(_reach(fault))}
    steps = [step for step in commits if step - 1 in commits and step + 1 in commits]
    ends = [step for step in steps if commits[step - 1].ends_pass]
    candidates = [
        [PlannedFault(step, kill, Aim.LAST_BATCH, step - 1) for step in ends if not commits[step - 1].accumulating],
        [fault for step in steps if (fault := _in_accumulation(step, commits))],
        [PlannedFault(step, kill, Aim.AFTER_PASS, step - 2, Stop.FIRST_WORK) for step in ends],
    ]
    kills: list[PlannedFault] = []
    for choices in candidates:
        free = [fault for fault in choices if fault.step not in {each.step for each in kills}]
        if free:
            kills.append(min(free, key=lambda fault: (fault.step in taken, abs(fault.step - middle))))
        elif choices and choices[0].aim is Aim.AFTER_PASS and kills[0].aim is Aim.LAST_BATCH:
            # With one such place, one fault does for both.
            kills[0] = kills[0]._replace(aim=Aim.AFTER_PASS, stop=Stop.FIRST_WORK)
    if not (kills := kills[:restarts]):
        return list(faults)
    for fault in faults:
        if fault.kind is not kill:  # a pass's end is rare, so the other faults move
            clear = [step for step in steps if all(not 0 <= each.step - step < _reach(fault) for each in kills)]
            if clear:
                kills.append(fault._replace(step=min(clear, key=lambda step: abs(step - fault.step))))
    return sorted(kills)


def _reach(fault: PlannedFault) -> int:
    """How many steps a fault needs to itself.

    A drain takes effect some steps late, and would carry the job past a fault that followed it closely.
    """
    return 4 if fault.kind is Kind.DRAIN else 1


def _in_accumulation(step: int, commits: Mapping[int, Committed]) -> PlannedFault | None:
    if commits[step].accumulating:  # so the script commits after each backward pass
        if not commits[step - 1].accumulating and step - 2 in commits and commits[step - 2].accumulating:
            return PlannedFault(step, Kind.KILL_WORKER, Aim.ACCUMULATION, step - 2)
    elif commits[step].backwards > 1:
        return PlannedFault(step, Kind.KILL_WORKER, Aim.ACCUMULATION, step - 1, Stop.SECOND_BACKWARD)
    return None
