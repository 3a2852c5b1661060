"""`phalanx drain`: moves a running job off a node, or lets it use the node again."""

import logging
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from phalanx_launcher.cli.orders import Orders, run_order
from phalanx_launcher.config.pod_identity import answers_to
from phalanx_launcher.util.jobs import add_job_flags, connected, endpoint_of
from phalanx_launcher.util.text import some
from phalanx_train.errors import PhalanxError
from phalanx_train.protocol import orders
from phalanx_train.protocol.decision import Decision
from phalanx_train.protocol.obstacles import names
from phalanx_train.protocol.records import Phase
from phalanx_train.protocol.view import View, host_of

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx drain`."""
    parser.description = "Move a job off a node without losing a step. The node then idles until --undo."
    parser.add_argument("node", help="its --node-id, or else its host name; in a JobSet, a pod or its Node")
    parser.add_argument("--undo", action="store_true", help="let the job use a drained or quarantined node again")
    parser.add_argument("--no-wait", action="store_true", help="return before the job has moved")
    add_job_flags(parser)
    parser.set_defaults(run=partial(run_order, _order))


async def _order(flags: Namespace) -> dict[str, Any]:
    async with connected(endpoint := endpoint_of(flags)) as store:
        job = Orders(store, endpoint, flags.rdzv_id)
        node = _resolve_node(await job.view(), flags.node)
        view, message = await (_undo(job, node) if flags.undo else _drain(job, node, not flags.no_wait))
    return {"node": node, "drained": not flags.undo, "epoch": view.job.epoch, "message": message}


async def _undo(job: Orders, node: str) -> tuple[View, str]:
    view = await job.give(lambda view: orders.pardon(view, node))
    if (report := view.live.get(node)) and report.suspect:
        return view, f"{node} stays unused while it is suspect ({report.suspect})"
    if node in view.job.unreachable:
        return view, f"{node} stays unused while it is unreachable"
    was_barred = any(concern.node == node for concern in view.job.barred)
    return view, f"{node} may be used again" if was_barred else f"{node} was not drained"


async def _drain(job: Orders, node: str, wait: bool) -> tuple[View, str]:
    def order(view: View) -> Decision:
        if decision := orders.drain(view, node):
            return decision
        raise _nowhere_to_go(view, node)

    def is_stuck(view: View) -> bool:
        return view.job.phase is Phase.RUN and not view.job.move and not orders.drain(view, node)

    before = await job.give(order)
    if not _is_member(before, node):
        return before, f"{node} is drained; it had no ranks"
    if not wait:
        return before, f"{node} is drained; the job moves off it after its next step"
    log.info("waiting for the job's next step; the drain stands if this is interrupted")

    def is_settled(view: View) -> bool:
        moved = view.job.phase is Phase.RUN and not _is_member(view, node)
        return moved or is_stuck(view) or node not in view.concerns

    view = await job.follow(is_settled)
    if not _is_member(view, node) or view.job.phase.final or not view.agents:
        return view, f"{node} is drained; " + _describe_outcome(view, before)
    if node not in view.concerns:
        raise PhalanxError(f"the drain of {node} has been undone")
    await job.give(lambda view: orders.pardon(view, node))  # the spare has gone since
    raise _nowhere_to_go(view, node)


def _describe_outcome(view: View, before: View) -> str:
    job = view.job
    if job.phase.final or not view.agents:
        return "the job has ended"
    replacements = [member.node for member in job.members if member not in before.job.members]
    where = f"on {names(replacements)}" if replacements else f"with {some(len(job.members), 'node')}"
    return f"the job goes on {where}" + (f", from step {job.restore.step}" if job.restore.step else "")


def _nowhere_to_go(view: View, node: str) -> PhalanxError:
    return PhalanxError(
        f"{view.keys.title} has nowhere to go: no spare can replace {node}, and it needs "
        f"{view.job.spec.min_nodes} or more nodes. Nothing is changed"
    )


def _is_member(view: View, node: str) -> bool:
    return any(member.node == node for member in view.job.members)


def _resolve_node(view: View, name: str) -> str:
    """The node id that `name` stands for.

    An agent without a --node-id is named after its host and its process, or its pod and its Node, and the user may give
    just the host, the pod or the Node.
    """
    known = {*view.agents, *(member.node for member in view.job.members), *view.concerns}
    found = [name] if name in known else [node for node in known if host_of(node) == name]
    if not found:  # a Node may have had other pods before this one
        pods = [node for node in known if answers_to(node, name)]
        found = [node for node in pods if node in view.agents] or pods
    if len(found) != 1:
        raise PhalanxError(
            f"{name} has several agents of the job; name one of {names(found)}"
            if found
            else f"{view.keys.title} has no node {name}; its nodes are {names(known)}"
        )
    return found[0]
