"""What a launch records in its cold folder, and the decision of which checkpoints it may resume from and delete."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from phalanx_train.errors import UsageError
from phalanx_train.util.command import Command

FORMAT = 1
DEFAULT_KEEP = 2

Resume = Literal["latest"] | int | None  # --cold-resume
Prefix = Annotated[str, Meta(pattern=r"\A[0-9a-f]{5}\Z")]
LaunchId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]

_FOLDER = re.compile(r"step-([0-9]{12,20})-([0-9a-f]{5})[0-9a-f]{3}")


class Versioned(Struct, frozen=True):
    """The base of the records under `launches/`. The format is read first, so that a newer one is recognized."""

    phalanx_format: int


class FolderClaim(Versioned, frozen=True):
    """A job's claim to a cold folder. The job with the highest-numbered claim owns the folder."""

    id: LaunchId
    host: str  # of the agent that made the claim


class Launch(Versioned, frozen=True):
    """The record of one launch. It is written after the claim, so it lists all that the previous owner finished."""

    id: LaunchId
    number: int  # of its claim
    prefix: Prefix  # of the tag of each checkpoint that it writes
    salt: str  # of the commands' digests
    commands: Annotated[tuple[Command, ...], Meta(min_length=1)]  # of its first gang, whose agents may differ
    keep: Annotated[int, Meta(ge=1)]
    inherited: tuple[str, ...]  # the older checkpoints that it may resume from
    protected: tuple[str, ...]  # the checkpoints that no launch deletes
    earlier: tuple[Prefix, ...]  # of the launches that may have left half-written checkpoints
    from_step: int | None  # --cold-resume STEP
    submission: str  # the scheduler's name for the job

    def has(self, folder: str) -> bool:
        """Whether the checkpoint is in the run's history."""
        return prefix_of(folder) == self.prefix or folder in self.inherited

    def may_delete(self, folder: str) -> bool:
        """Whether the checkpoint is in the run's history, and is not protected."""
        return self.has(folder) and folder not in self.protected


@dataclass(frozen=True)
class Request:
    """What the command line asks of the cold folder."""

    resume: Resume = None
    keep: int | None = None
    submission: str = ""
    requeued: bool = False  # the scheduler may have run this very submission before


@dataclass(frozen=True)
class Listing:
    """The checkpoints in the folder, each list with the newest first."""

    finished: Sequence[str] = ()
    half_written: Sequence[str] = ()
    damaged: Collection[str] = ()  # of the finished ones


def folder_name(step: int, prefix: str, epoch: int) -> str:
    """The name of a checkpoint's folder. Its tag is the launch's prefix and the epoch."""
    return f"step-{step:012}-{prefix}{epoch % 4096:03x}"


def step_of(folder: str) -> int | None:
    """The step in a checkpoint folder's name; None for any other name."""
    return int(match[1]) if (match := _FOLDER.fullmatch(folder)) else None


def prefix_of(folder: str) -> str | None:
    """The launch's prefix in a checkpoint folder's name; None for any other name."""
    return match[2] if (match := _FOLDER.fullmatch(folder)) else None


def history(last: Launch | None, finished: Sequence[str]) -> list[str]:
    """The checkpoints that the next launch resumes from. Those that were copied in count only if the run has none."""
    if last is None:
        return list(finished)
    return list(filter(last.has, finished)) or [each for each in finished if _is_foreign(last, each)]


def plan(
    last: Launch | None,
    listing: Listing,
    request: Request,
    commands: Sequence[Command],
    *,
    launch_id: str,
    number: int,
    prefix: str,
    salt: str,
) -> Launch:
    """The record of a new launch, or `UsageError` with a text that follows the folder's name."""
    inherited = history(last, listing.finished)
    step = request.resume if isinstance(request.resume, int) else None
    protected = {each for each in listing.finished if not (last and last.may_delete(each))}
    if step is not None and not (last and inherited and _is_requeue(last, request)):
        inherited, protected = [_at_step(step, inherited, listing)], set(listing.finished)
    elif not inherited and listing.finished:
        raise UsageError(f"has no checkpoint of its last launch; --cold-resume STEP takes one of {_steps(listing)}")
    elif inherited and not (last and last.has(inherited[0])):  # release 0.2 wrote them, or they were copied in
        protected.discard(next((each for each in inherited if each not in listing.damaged), ""))  # the one to resume
    elif last and inherited and request.resume is None:
        _check_commands(last.commands, commands, inherited[0])
        commands = last.commands
    return Launch(
        FORMAT,
        launch_id,
        number,
        prefix,
        salt,
        tuple(dict.fromkeys(commands)),
        request.keep or (last.keep if last else DEFAULT_KEEP),
        tuple(inherited),
        tuple(sorted(protected, reverse=True)),
        _earlier(last, listing) if last else (),
        step,
        request.submission,
    )


def _earlier(last: Launch, listing: Listing) -> tuple[str, ...]:
    """The last launch's prefix, and those of the others that still have a checkpoint, or one that is half deleted."""
    known = {*last.earlier, *(prefix_of(each) for each in listing.half_written if last.may_delete(each))}
    present = map(prefix_of, (*listing.finished, *listing.half_written))
    return tuple(sorted({last.prefix, *(each for each in present if each and each in known)}))


def _is_foreign(last: Launch, folder: str) -> bool:
    return folder not in last.protected and prefix_of(folder) not in last.earlier


def _is_requeue(last: Launch, request: Request) -> bool:
    """Whether a scheduler is repeating the command line. The run must not go back to the same step each time."""
    return request.requeued and (last.submission, last.from_step) == (request.submission, request.resume)


def _at_step(step: int, own: Sequence[str], listing: Listing) -> str:
    """The run's own checkpoint of that step, or else the only other."""
    found = [each for each in listing.finished if step_of(each) == step and each not in listing.damaged]
    if not found:
        raise UsageError(f"has no good checkpoint of step {step} for --cold-resume; it has {_steps(listing)}")
    if len(found) > 1 and not set(found) & set(own):
        raise UsageError(f"has several checkpoints of step {step}: {', '.join(found)}; move all but one away")
    return next((each for each in found if each in own), found[0])


def _check_commands(recorded: Sequence[Command], commands: Iterable[Command], newest: str) -> None:
    for command in commands:
        if not any(map(command.matches, recorded)):
            theirs = next((each for each in recorded if not any(map(each.matches, commands))), recorded[0])
            hidden = ", which differs in a part that is not shown" if str(theirs) == str(command) else ""
            raise UsageError(
                f"belongs to the run of `{theirs}`, and this is `{command}`{hidden}. For a new run, give another "
                f"--cold-dir; to go on from step {step_of(newest)} with this command, add --cold-resume latest"
            )


def _steps(listing: Listing) -> str:
    steps = dict.fromkeys(str(step_of(each)) for each in listing.finished if each not in listing.damaged)
    return f"steps {', '.join(steps)}" if steps else "none"
