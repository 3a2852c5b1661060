"""An agent's lifecycle, as a pure function: given what a node knows, `next_action` says what it does next.

A driver performs the action and asks again. It waits for a change when the answer is None. A member goes through

    OpenVault, StartWorkers, (the workers train), Fence, StopWorkers, ReportStopped

in each epoch, and a spare through the same without the workers. The launcher's agent, the backend for torch's own
agent and the simulation in the tests are all drivers of this function.
"""

from enum import Enum, auto
from signal import SIGTERM

from msgspec import Struct

from phalanx_train.protocol.records import AgentRecord, Cause, Checkpoint, Fault, Job, Peer, Phase


class WorkersView(Struct, frozen=True, kw_only=True):
    """The node's workers, from `StartWorkers` until `StopWorkers` is done."""

    stateful: bool = False  # the script has made a `State`, in this epoch or in an earlier one
    recoverable: bool = False  # the script has a `recoverable` function, and a `State` to resume it from
    failed: bool = False  # one has exited with an error, or has not ended in time after its script failed
    raised: bool = False  # one's script has raised an exception, though its process may live
    member_accused: bool = False  # some agent says that a member is dead
    fenced: bool = False  # their collectives and `commit()` fail


class Signals(Struct, frozen=True, kw_only=True):
    """What has come so far of the signals to the agent, and of an order to stop the job."""

    first: int | None = None
    leaving: bool = False  # the agent has asked the job to go on without this node
    undecided: bool = False  # the signal may yet prove to be for the whole job
    stopping: bool = False  # no step is waited for any more: the workers are to end now, and then the agent


class AgentError(Enum):
    """The kinds of error after which an agent cannot go on."""

    SUPERSEDED = auto()  # another launch, or another agent of this name, has taken its place
    UNFIT = auto()  # it does not belong in this job, as when it was given another command
    OTHER = auto()


class NodeView(Struct, frozen=True, kw_only=True):
    """All that an agent's next action depends on."""

    job: Job
    record: AgentRecord  # the agent's own, whether or not the store has it yet
    epoch: int  # the last in which the node was given ranks; 0 if there was none
    vault_epoch: int  # the newest epoch that its vault was opened for
    vault_over: int  # the newest epoch that its vault has fenced
    workers: WorkersView | None = None
    signals: Signals = Signals()
    error: AgentError | None = None


class OpenVault(Struct, frozen=True):
    """Have the vault take this epoch's shards, and drop what is newer than the checkpoint that it restores."""

    epoch: int
    restore: Checkpoint


class StartWorkers(Struct, frozen=True):
    """Start the node's ranks of the job's epoch."""

    job: Job


class Fence(Struct, frozen=True):
    """Have the vault refuse this epoch and all earlier ones, and fail the collectives of any workers."""

    epoch: int


class StopWorkers(Struct, frozen=True, kw_only=True):
    """End the workers and all that they have started."""

    signal: int | None  # to send first, with time to exit; None kills at once
    fenced: bool  # the job goes on without them, so a failure of theirs is reported
    failed: bool = False  # that failure is to be reported at once, and not only when they are dead
    may_stay: bool = False  # first ask them to leave their `recoverable` function, and spare those that `may_outlive`


class Propose(Struct, frozen=True):
    """Ask the job to end the node's epoch."""

    fault: Fault
    detail: str


class BeginExit(Struct, frozen=True):
    """Set `Signals.stopping`: the job is stopping, and these workers will not finish another step."""


class ReportStopped(Struct, frozen=True):
    """Tell the job that each worker of this epoch here is dead or quiet, and which shards the vault holds."""

    epoch: int


class Exit(Struct, frozen=True):
    """Leave the job."""

    has_verdict: bool  # the job has ended. Otherwise the agent leaves with its own error


Action = OpenVault | StartWorkers | Fence | StopWorkers | Propose | BeginExit | ReportStopped | Exit


def next_action(node: NodeView) -> Action | None:
    """What the agent does next; None if it waits."""
    return _with_workers(node, node.workers) if node.workers else _without_workers(node)


def can_propose(earlier: Cause | None, fault: Fault, epoch: int) -> bool:
    """Whether a new cause replaces the one in an agent's record. An epoch's first yields to an abort or refusal."""
    prevails = fault in (Fault.ABORT, Fault.REFUSAL) and not (earlier and earlier.fault is fault)
    return earlier is None or (earlier.fault is not Fault.ABORT and (earlier.epoch != epoch or prevails))


def is_replaced(job: Job, leaver: Peer) -> bool:
    """Whether the job can do without a node that has asked to leave."""
    # A replacement that is yet to be started comes only once this agent has gone.
    return (job.phase is Phase.RUN and leaver not in job.members) or (
        job.phase is Phase.WAITING and job.spec.replenished
    )


def _with_workers(node: NodeView, workers: WorkersView) -> Action | None:
    job, epoch, signals, cause = node.job, node.epoch, node.signals, node.record.cause
    # Workers that a dead node has brought down are stopped while that node is given its time to answer.
    has_failed = workers.failed or (workers.raised and workers.stateful and workers.member_accused)
    # Workers without a State have nothing to hand over, and may need all of the time to save.
    passes_signal_on = signals.leaving and not workers.stateful and node.record.done != epoch
    is_exiting = passes_signal_on or _is_stopping(node)
    is_over = max(job.over, node.vault_over) >= epoch or (cause is not None and cause.epoch == epoch)
    # If the signal is for the whole job, the other workers must get it unfenced, though one has died of it.
    if not (is_over or is_exiting or (has_failed and not signals.undecided)):
        return None

    # The job has gone on without these workers: a signal handler that saved now could overwrite newer files.
    are_zombies = job.epoch > epoch or node.error is AgentError.SUPERSEDED
    if workers.fenced:
        signal = None if workers.stateful or are_zombies else SIGTERM
        may_stay = workers.recoverable and not (are_zombies or is_exiting)
        return StopWorkers(signal=signal, fenced=True, failed=has_failed, may_stay=may_stay)
    if are_zombies or not (is_exiting or job.stop):
        return Fence(epoch)

    # No epoch follows on this node, so the workers stay unfenced and their signal handlers can still save.
    if job.stop and not signals.stopping:
        return BeginExit()
    if signals.stopping and can_propose(cause, Fault.MOVE, epoch):
        return Propose(Fault.MOVE, "its workers are stopping")
    return StopWorkers(signal=signals.first or SIGTERM, fenced=False)


def _without_workers(node: NodeView) -> Action | None:
    job, record = node.job, node.record
    if node.error is AgentError.UNFIT and not node.epoch:
        return Exit(has_verdict=False)  # the verdict on another command is not this agent's
    if job.phase.final:
        return Exit(has_verdict=True)
    if node.epoch > record.stopped:  # its workers have just been stopped
        if _is_stopping(node) and not node.error:
            return None  # a report would offer the node for another epoch
        if job.over < node.epoch and can_propose(record.cause, Fault.RETRY, node.epoch):
            return Propose(Fault.RETRY, "its agent stopped the workers")
    over = max(job.over, node.epoch)
    if over > record.stopped:
        # The fence comes first: a shard that arrived after the report could be sealed and yet unknown.
        return Fence(over) if node.vault_over < over else ReportStopped(over)
    if job.phase.active and job.epoch > over:
        if node.vault_epoch < job.epoch:
            return OpenVault(job.epoch, job.restore)
        if record.peer in job.members:
            return StartWorkers(job)
    return Exit(has_verdict=False) if node.error else None


def _is_stopping(node: NodeView) -> bool:
    """Whether the whole job or this agent is to end, and not only the epoch."""
    cause = node.record.cause
    has_aborted = cause is not None and cause.fault is Fault.ABORT
    return node.signals.stopping or has_aborted or node.error is not None or node.job.phase.final
