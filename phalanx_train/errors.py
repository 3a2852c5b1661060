"""The errors that Phalanx explains in a sentence, and the exit codes they lead to."""

from enum import IntEnum


class ExitCode(IntEnum):
    """The exit codes of the commands."""

    SUCCESS = 0
    FAILURE = 1
    USAGE = 2
    INFRASTRUCTURE = 75  # EX_TEMPFAIL: a requeue may help


class PhalanxError(Exception):
    """Something that the user can act on. Commands print it without a traceback."""

    exit_code = ExitCode.FAILURE


class UsageError(PhalanxError):
    """A flag or a value that cannot work."""

    exit_code = ExitCode.USAGE


class UnfitError(UsageError):
    """The flags cannot work on this node, or beside the agents that are there, though they may elsewhere."""


class InfrastructureError(PhalanxError):
    """The store, the network or the supply of nodes failed, and the script is not to blame."""

    exit_code = ExitCode.INFRASTRUCTURE


class SupersededError(InfrastructureError):
    """While this agent was cut off, another took its name, or its job was launched again."""


class StateError(PhalanxError):
    """`State` cannot save an object, or the checkpoint does not fit the objects."""


class StaleEpochError(PhalanxError):
    """The epoch that this worker belongs to is over: the job goes on without it."""
