"""Which of a node's processes may outlive an epoch, and which of them takes each rank of the next. Pure functions.

No worker of an epoch may run once its node has reported it stopped. For a script with a `recoverable` function, a
worker's word that it is quiet takes the place of its death in that rule.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from signal import SIGKILL

from msgspec import Struct

MEMORY_SHARE = 0.25  # of a node's free memory, for its copies of the set-up's weights; and as much for its standbys


class Stage(Enum):
    """How far a process has come in a script with a `recoverable` function."""

    SET_UP = auto()  # it runs the set-up, and has asked for nothing that belongs to an epoch
    BOUND = auto()  # it uses an epoch outside the function, and so cannot leave that epoch
    INSIDE = auto()  # it has entered the function, and has not said since that it is quiet
    QUIET = auto()  # it waits at the call, with no group, no loader worker and no snapshot under way


class Process(Struct, frozen=True, kw_only=True):
    """What an agent knows of a worker or a standby."""

    pid: int
    stage: Stage = Stage.SET_UP
    local_rank: int | None = None  # that it is meant for; None if it can take any
    has_entered: bool = False  # it is a survivor, and no standby
    assumed: Mapping[str, str] = {}  # the ranks and sizes that its set-up has read, by variable


def may_outlive(process: Process) -> bool:
    """Whether nothing that the process has begun in this epoch can reach the next. Any other must be killed."""
    return process.stage in (Stage.SET_UP, Stage.QUIET)


class Ending(Struct, frozen=True, kw_only=True):
    """What an agent has heard of a worker's part in the end of an epoch."""

    exit_code: int | None = None  # negative for a signal; None if it lives
    has_raised: bool = False  # an exception of its own, and not for another rank's death
    is_blamed: bool = False  # the epoch has ended for its failure or its hang

    @property
    def has_failed(self) -> bool:
        """Whether its script has ended in an error."""
        return self.has_raised or (self.exit_code or 0) > 0


def stays(process: Process, ending: Ending) -> bool:
    """Whether a worker keeps its process, once it has had its time to leave the function."""
    return may_outlive(process) and ending.exit_code is None and not (ending.has_raised or ending.is_blamed)


def suspects_set_up(ending: Ending, has_trained: bool) -> bool:
    """Whether a worker's set-up may be why it does not stay, so that its forks would fare no better."""
    was_killed = ending.exit_code == -SIGKILL
    return not has_trained and (ending.has_failed or (not was_killed and bool(ending.exit_code or ending.is_blamed)))


def mismatch(process: Process, env: Mapping[str, str]) -> str:
    """Why the process cannot be the worker that has these variables; "" if it can."""
    for variable, value in sorted(process.assumed.items()):
        if env.get(variable) != value:
            return f"its set-up read {variable}, which was {value} and is now {env.get(variable, 'not set')}"
    return ""


def assign(processes: Sequence[Process], envs: Sequence[Mapping[str, str]]) -> list[Process | None]:
    """The process for each local rank, given each one's variables; None where a new one must be started.

    A survivor comes first, since it has compiled its model; then a standby that has finished its set-up.
    """
    free = sorted(
        filter(may_outlive, processes),
        key=lambda each: (not each.has_entered, each.stage is not Stage.QUIET, each.local_rank is None),
    )
    chosen: list[Process | None] = []
    for local_rank, env in enumerate(envs):
        fitting = (each for each in free if each.local_rank in (None, local_rank) and not mismatch(each, env))
        chosen.append(next((each for each in fitting if each not in chosen), None))
    return chosen
