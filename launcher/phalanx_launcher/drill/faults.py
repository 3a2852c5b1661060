"""The faults of a drill, and the steps at which they strike."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    KILL_WORKER = "kill-worker"
    KILL_NODE = "kill-node"
    FREEZE_WORKER = "freeze-worker"
    FREEZE_NODE = "freeze-node"
    DRAIN = "drain"

    @property
    def takes_a_node(self) -> bool:
        return self not in (Kind.KILL_WORKER, Kind.FREEZE_WORKER)


class Wish(NamedTuple):
    kind: Kind
    step: int | None = None


class Fault(NamedTuple):
    step: int
    kind: Kind


class TooShortError(Exception):
    pass


DEFAULT = (Wish(Kind.KILL_WORKER), Wish(Kind.KILL_NODE), Wish(Kind.DRAIN))  # those that wait for no lease


def schedule(wishes: Sequence[Wish], first: int, last: int) -> list[Fault]:
    """Each at a step of its own, with one after it to recover to. With no wishes, as many defaults as fit."""
    faults = [Fault(step, kind) for kind, step in wishes if step is not None]
    span = f"the script commits steps {first} to {last}"
    for fault in faults:
        if not first <= fault.step < last:
            raise TooShortError(f"{span}, and {fault.kind}@{fault.step} must be at one of them, before the last")
    # At the first step there would be no checkpoint to go back to.
    free = sorted(set(range(first + 1, last)) - {fault.step for fault in faults})
    kinds = [kind for kind, step in wishes or DEFAULT[: max(len(free), 1)] if step is None]
    if len(kinds) > len(free):
        raise TooShortError(f"{span}, and the faults need {len(kinds) - len(free)} more")
    for index, kind in enumerate(kinds, 1):
        faults.append(Fault(free[index * (len(free) + 1) // (len(kinds) + 1) - 1], kind))
    return sorted(faults)
