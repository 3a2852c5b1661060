"""Stops: a planned move after which the job ends. It is asked for by a signal, or by `phalanx stop`.

With a cold tier the members first seal their current step, as in any move. A stop is never taken back, so a job whose
epoch ends meanwhile stops at the seal that it has.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.protocol.decision import Decision, conclude, rewrite
from phalanx_train.protocol.faults import reported
from phalanx_train.protocol.obstacles import Short
from phalanx_train.protocol.records import AgentRecord, Cause, Fault, Move, Phase
from phalanx_train.protocol.succession import successor
from phalanx_train.protocol.view import View
from phalanx_train.store.types import Guard, absent

BY_OPERATOR = "phalanx stop"


def plan_stop(view: View) -> Decision | None:
    """Ask for a stop if a member's signal calls for one, or give the verdict of the one that was asked for."""
    job = view.job
    if job.stop:
        return _end(view) if _is_due(view) else None
    if agent := next((report for m in job.members if (report := view.report(m)) and report.stopping), None):
        return ask(view, agent.peer.node, agent.stopping)
    if agent := _needed_leaver(view):
        return ask(view, agent.peer.node, agent.leaving, [view.evidence(agent.peer)])
    return None


def ask(view: View, node: str, by: str, guards: Iterable[Guard] = ()) -> Decision:
    """Ask the job to stop. A move that is under way becomes the stop and keeps its step, where workers may wait."""
    move = replace(view.job.move or Move("", ""), node=node, detail=f"stopped by {by}", stop=by)
    return rewrite(view, replace(view.job, move=move), f"Ask: {move.detail}", guards)


def _needed_leaver(view: View) -> AgentRecord | None:
    """A signal to a member that the job cannot do without stops the job, as under torchrun.

    Where that member will be replaced, the job waits for that instead, unless nobody stays to hold the checkpoint.
    """
    if view.job.spec.replenished and not all(agent.leaving for agent in view.hopefuls.values()):
        return None
    if not view.leavers or any(not view.report(m) and not view.is_lost(m) for m in view.job.members):  # rule 8
        return None
    # After an outage in this epoch, the spares may have yet to register again.
    may_lack_spares = view.epoch_since <= view.reachable_since and view.agents_may_return
    if may_lack_spares and len(view.leavers) < len(view.job.members):
        return None
    return view.leavers[0] if isinstance(successor(view, view.hopefuls), Short) else None


def _is_due(view: View) -> bool:
    """Whether no more can be saved. Workers that exit 0 may have been signalled, so that is no success."""
    job = view.job
    if job.phase.forming or job.spec.cold_every is None or reported(view):
        return True
    return all((report := view.report(member)) and report.done == job.epoch for member in job.members)


def _end(view: View) -> Decision:
    job, move, guards = view.job, view.job.move, []
    assert move
    reason = move.detail + (f" to {move.node}" if move.node else "")
    if job.spec.cold_every is not None:
        # The verdict names the step that the agents then write to the cold tier, so no later seal may land first.
        newest = view.seals[0].checkpoint if view.seals else None
        guards.append(absent(view.keys.seals_after(newest) if newest else view.keys.seals))
        reason += f" at step {newest.step}" if newest else " before it had a new step to save"
    # An evicted pod must not fail its Job.
    exit_code = ExitCode.INFRASTRUCTURE if job.spec.replenished and move.stop == "SIGTERM" else ExitCode.FAILURE
    job = replace(job, cause=Cause(Fault.MOVE, job.epoch, move.node, move.detail))
    return conclude(view, job, exit_code, reason, guards, Phase.STOPPED)
