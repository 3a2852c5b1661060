"""The order in which an agent fences, stops, reports and starts, as tables on `next_action`."""

from signal import SIGINT, SIGTERM

import pytest
from msgspec.structs import replace

from phalanx_train.protocol.lifecycle import (
    AgentError,
    BeginExit,
    Exit,
    Fence,
    NodeView,
    OpenVault,
    Propose,
    ReportStopped,
    Signals,
    StartWorkers,
    StopWorkers,
    WorkersView,
    can_propose,
    is_replaced,
    next_action,
)
from phalanx_train.protocol.records import AgentRecord, Cause, Checkpoint, Fault, Job, Move, Peer, Phase, Spec

ME, OTHER = Peer("a", "1", "host", 1, 1), Peer("b", "2", "host", 2, 1)
SEAL = Checkpoint(2, 40)

RUNNING = Job(run=1, key="k", spec=Spec("0", 1, 2), epoch=3, phase=Phase.RUN, members=(ME, OTHER), restore=SEAL)
OVER = replace(RUNNING, phase=Phase.PLAN)
NEXT = replace(RUNNING, epoch=4, phase=Phase.RESTORE)
NEXT_WITHOUT_ME = replace(NEXT, members=(OTHER,))
STOPPING = replace(RUNNING, move=Move("b", "it was signalled", stop="SIGINT"))
FAILED = replace(RUNNING, phase=Phase.FAILED)

STATEFUL, PLAIN = WorkersView(stateful=True), WorkersView()
CRASHED = replace(STATEFUL, failed=True)
RECOVERABLE = replace(STATEFUL, recoverable=True)
LEAVING = Signals(first=SIGTERM, leaving=True)

KILL = StopWorkers(signal=None, fenced=True)
KILL_FAILED = StopWorkers(signal=None, fenced=True, failed=True)
ASK_TO_LEAVE = replace(KILL, may_stay=True)
TERMINATE = StopWorkers(signal=SIGTERM, fenced=False)
RETRY = Propose(Fault.RETRY, "its agent stopped the workers")
HAND_OVER = Propose(Fault.MOVE, "its workers are stopping")
VERDICT, ERROR = Exit(has_verdict=True), Exit(has_verdict=False)


def member(job=RUNNING, workers=STATEFUL, fault=None, done=0, **changes):
    """A node whose workers run in epoch 3, and that has proposed `fault` for it."""
    record = AgentRecord(run=1, peer=ME, stopped=2, done=done, cause=fault and Cause(fault, 3, "a", "why"))
    return replace(NodeView(job=job, record=record, epoch=3, vault_epoch=3, vault_over=2, workers=workers), **changes)


def spare(job, stopped=2, **changes):
    """A node that has never had ranks."""
    record = AgentRecord(run=1, peer=ME, stopped=stopped)
    return replace(NodeView(job=job, record=record, epoch=0, vault_epoch=3, vault_over=stopped), **changes)


def after(node, action):
    match action:
        case OpenVault(epoch):
            return replace(node, vault_epoch=epoch)
        case StartWorkers(job):
            return replace(node, epoch=job.epoch, workers=STATEFUL)
        case Fence(epoch):
            return replace(node, vault_over=epoch, workers=node.workers and replace(node.workers, fenced=True))
        case StopWorkers():
            return replace(node, workers=None)
        case Propose(fault, detail):
            return replace(node, record=replace(node.record, cause=Cause(fault, node.epoch, "a", detail)))
        case BeginExit():
            return replace(node, signals=replace(node.signals, stopping=True))
        case ReportStopped(epoch):
            return replace(node, record=replace(node.record, stopped=epoch))
    return None


def actions(node):
    """What the node does until it waits or exits, while nothing else happens."""
    done = []
    while node and len(done) < 20 and (action := next_action(node)):
        done.append(action)
        node = after(node, action)
    return done


def table(rows):
    return pytest.mark.parametrize(("node", "expected"), rows.values(), ids=rows)


@table(
    {
        "nothing has happened": (member(), []),
        "the workers are done, and others' are not": (member(done=3), []),
        "the store ends the epoch": (member(OVER), [Fence(3), KILL, ReportStopped(3)]),
        "workers without a State get SIGTERM": (
            member(OVER, PLAIN),
            [Fence(3), StopWorkers(signal=SIGTERM, fenced=True), ReportStopped(3)],
        ),
        "a worker fails": (member(workers=CRASHED), [Fence(3), KILL_FAILED, RETRY, ReportStopped(3)]),
        "the agent's own cause stands": (member(fault=Fault.HANG), [Fence(3), KILL, ReportStopped(3)]),
        "a peer's vault has refused it": (member(vault_over=3), [Fence(3), KILL, RETRY, ReportStopped(3)]),
        "a worker has raised, and may yet exit 0": (member(workers=replace(STATEFUL, raised=True)), []),
        "a member is accused, and may yet answer": (member(workers=replace(STATEFUL, member_accused=True)), []),
        "both: a dead node has brought the worker down": (
            member(workers=replace(STATEFUL, raised=True, member_accused=True)),
            [Fence(3), KILL_FAILED, RETRY, ReportStopped(3)],
        ),
        "both, without a State": (member(workers=WorkersView(raised=True, member_accused=True)), []),
        "zombies get no signal": (
            member(NEXT_WITHOUT_ME, PLAIN),
            [Fence(3), KILL, ReportStopped(3), OpenVault(4, SEAL)],
        ),
        "zombies are fenced though the job has ended": (
            member(replace(NEXT_WITHOUT_ME, phase=Phase.SUCCEEDED), PLAIN),
            [Fence(3), KILL, VERDICT],
        ),
        "a superseded agent's workers are zombies": (
            member(workers=PLAIN, error=AgentError.SUPERSEDED),
            [Fence(3), KILL, RETRY, ReportStopped(3), ERROR],
        ),
    }
)
def test_workers_that_the_job_goes_on_without_are_fenced_then_stopped_then_reported(node, expected):
    assert actions(node) == expected


@table(
    {
        "the job has its verdict": (member(FAILED), [TERMINATE, VERDICT]),
        "an abort waits for the verdict": (member(fault=Fault.ABORT), [TERMINATE]),
        "a stop waits for its step": (member(STOPPING), []),
        "a stop has had its step": (member(STOPPING, fault=Fault.MOVE), [BeginExit(), TERMINATE]),
        "a worker fails during a stop": (member(STOPPING, CRASHED), [BeginExit(), HAND_OVER, TERMINATE]),
        "the workers get the agent's signal": (
            member(signals=Signals(first=SIGINT, stopping=True)),
            [HAND_OVER, StopWorkers(signal=SIGINT, fenced=False)],
        ),
        "a worker dies of a signal that may be the job's": (
            member(workers=CRASHED, signals=replace(LEAVING, undecided=True)),
            [],
        ),
        "a leaver waits for its handover": (member(signals=LEAVING), []),
        "a leaver without a State passes its signal on": (
            member(workers=PLAIN, signals=LEAVING),
            [TERMINATE, RETRY, Fence(3), ReportStopped(3)],
        ),
        "unless its workers are done": (member(workers=PLAIN, signals=LEAVING, done=3), []),
        "an agent with an error reports before it exits": (
            member(error=AgentError.OTHER),
            [TERMINATE, RETRY, Fence(3), ReportStopped(3), ERROR],
        ),
    }
)
def test_workers_that_have_no_successors_here_are_stopped_unfenced(node, expected):
    assert actions(node) == expected


@table(
    {
        "the store ends the epoch": (member(OVER, RECOVERABLE), [Fence(3), ASK_TO_LEAVE, ReportStopped(3)]),
        "one of them fails": (
            member(workers=replace(RECOVERABLE, failed=True)),
            [Fence(3), replace(ASK_TO_LEAVE, failed=True), RETRY, ReportStopped(3)],
        ),
        "a planned move": (member(workers=RECOVERABLE, fault=Fault.MOVE), [Fence(3), ASK_TO_LEAVE, ReportStopped(3)]),
        "zombies are killed": (
            member(NEXT_WITHOUT_ME, RECOVERABLE),
            [Fence(3), KILL, ReportStopped(3), OpenVault(4, SEAL)],
        ),
        "so are a superseded agent's": (
            member(workers=RECOVERABLE, error=AgentError.SUPERSEDED),
            [Fence(3), KILL, RETRY, ReportStopped(3), ERROR],
        ),
        "the job has its verdict": (member(FAILED, RECOVERABLE), [TERMINATE, VERDICT]),
        "the verdict comes after the fence": (
            member(FAILED, replace(RECOVERABLE, fenced=True), vault_over=3),
            [KILL, VERDICT],
        ),
        "the agent's signal comes after the fence": (
            member(OVER, replace(RECOVERABLE, fenced=True), vault_over=3, signals=Signals(first=SIGINT, stopping=True)),
            [KILL],
        ),
        "a stop has had its step": (member(STOPPING, RECOVERABLE, fault=Fault.MOVE), [BeginExit(), TERMINATE]),
    }
)
def test_recoverable_workers_may_stay_only_if_they_are_fenced_and_their_agent_goes_on(node, expected):
    assert actions(node) == expected


@table(
    {
        "a spare waits": (spare(replace(RUNNING, members=(OTHER,))), []),
        "a spare fences and reports too": (spare(OVER), [Fence(3), ReportStopped(3)]),
        "the next epoch is not committed": (spare(OVER, stopped=3), []),
        "it is given ranks": (spare(NEXT, stopped=3), [OpenVault(4, SEAL), StartWorkers(NEXT)]),
        "it stays a spare, and may hold replicas": (spare(NEXT_WITHOUT_ME, stopped=3), [OpenVault(4, SEAL)]),
        "it has missed an epoch's end": (
            spare(NEXT_WITHOUT_ME),
            [Fence(3), ReportStopped(3), OpenVault(4, SEAL)],
        ),
        "torch's own agent has stopped the workers": (member(workers=None), [RETRY, Fence(3), ReportStopped(3)]),
        "the job has its verdict": (spare(FAILED), [VERDICT]),
        "a verdict outweighs an error": (spare(FAILED, error=AgentError.OTHER), [VERDICT]),
        "the verdict is not an unfit agent's": (spare(FAILED, error=AgentError.UNFIT), [ERROR]),
        "an unfit agent offers itself for no epoch": (spare(OVER, error=AgentError.UNFIT), [ERROR]),
        "unless it has had ranks, and owes a report": (
            member(OVER, workers=None, error=AgentError.UNFIT),
            [Fence(3), ReportStopped(3), ERROR],
        ),
        "it has an error": (spare(OVER, stopped=3, error=AgentError.OTHER), [ERROR]),
    }
)
def test_a_node_without_workers_reports_each_epochs_end_and_opens_its_vault_before_it_starts_any(node, expected):
    assert actions(node) == expected


@pytest.mark.parametrize(
    ("earlier", "fault", "epoch", "expected"),
    [
        (None, Fault.RETRY, 3, True),
        (Fault.CRASH, Fault.RETRY, 3, False),
        (Fault.CRASH, Fault.RETRY, 4, True),
        (Fault.CRASH, Fault.ABORT, 3, True),
        (Fault.ABORT, Fault.ABORT, 3, False),
        (Fault.ABORT, Fault.RETRY, 4, False),
    ],
)
def test_an_epochs_first_cause_stands_and_an_abort_stands_for_good(earlier, fault, epoch, expected):
    assert can_propose(earlier and Cause(earlier, 3, "a", "why"), fault, epoch) is expected


@pytest.mark.parametrize(
    ("phase", "members", "replenished", "expected"),
    [
        (Phase.RUN, (ME,), True, False),
        (Phase.RESTORE, (OTHER,), True, False),  # its replacement may still be fetching its shards
        (Phase.RUN, (OTHER,), False, True),
        (Phase.WAITING, (ME,), False, False),
        (Phase.WAITING, (ME,), True, True),
    ],
)
def test_a_leaver_stays_until_the_job_runs_without_it_or_needs_its_place(phase, members, replenished, expected):
    job = replace(RUNNING, phase=phase, members=members, spec=replace(RUNNING.spec, replenished=replenished))
    assert is_replaced(job, ME) is expected
