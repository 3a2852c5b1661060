"""Which nodes the job does without when agents that all reach the store cannot reach each other.

Each agent reports its broken links. One end of each link that stays broken is barred as unreachable, until it works
again. A member is barred only if the job can replace it or shrink. No step can be sealed across the cut, so the epoch
then ends at once, as after a node's loss.
"""

from collections import defaultdict
from dataclasses import replace as with_fields

from msgspec.structs import replace

from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.obstacles import names
from phalanx_train.protocol.records import BrokenLink, Cause, Concern, Fault, Job, Phase, Standing
from phalanx_train.protocol.succession import Gang, successor
from phalanx_train.protocol.view import View


def bar_unreachable(view: View) -> Decision | None:
    """Bar one end of each lasting broken link.

    The choice is made afresh each time, so a wrong first guess is undone as more links are reported.
    """
    job = view.job
    if not job.unreachable and not any(seen.record.broken_links for seen in view.agents.values()):
        return None
    if job.phase.active and not _is_training(view):
        return None
    links, members = _Links(view), {member.node for member in job.members}
    barred = links.barring(links.choose(among_members=True))
    leavers = [concern for concern in barred.barred if _is_unreachable(concern) and concern.node in members]
    if leavers and not (_may_end_epoch(view, links) and _can_do_without(view, barred)):
        barred, leavers = links.barring(links.choose(among_members=False)), []
    if leavers and job.phase.active:
        cause = Cause(Fault.LOSS, job.epoch, leavers[0].node, leavers[0].account)
        reporters = (view.live[node].peer for node in links.members_that_report())
        guards = [*view.claims_are_known(), *map(view.evidence, reporters)]
        return rewrite(view, replace(barred, phase=Phase.PLAN, cause=cause), f"Detect: {cause}", guards)
    if barred.unreachable == job.unreachable:
        return None
    return rewrite(view, barred, f"Bar: the unreachable nodes are {names(barred.unreachable)}")


class _Links:
    """The broken links between the agents that hold a lease and are not leaving."""

    def __init__(self, view: View) -> None:
        self._job = view.job
        self._ranks = {member.node: rank for rank, member in enumerate(view.job.members)}
        agents = {agent.peer.incarnation: agent for agent in view.hopefuls.values() if not agent.leaving}
        self.lasting: dict[tuple[str, str], BrokenLink] = {}  # by the node that reports it, and the other end
        self._cut_from: defaultdict[str, set[str]] = defaultdict(set)  # by node; newly broken links count too
        for agent in agents.values():
            for link in agent.broken_links:
                if other := agents.get(link.incarnation):
                    self._cut_from[agent.peer.node].add(other.peer.node)
                    self._cut_from[other.peer.node].add(agent.peer.node)
                    if link.lasting:
                        self.lasting[agent.peer.node, other.peer.node] = link

    def members_that_report(self) -> list[str]:
        return sorted({node for node, other in self.lasting if node in self._ranks and other in self._ranks})

    def choose(self, among_members: bool) -> list[str]:
        """One end of each lasting link. A member is chosen only for a link to another member, and those come first."""
        keepers = {keeper.node for keeper in self._job.keepers}

        def suspicion(node: str) -> tuple[int, int, bool, str]:
            return len(self._cut_from[node]), self._ranks.get(node, -1), node not in keepers, node

        chosen: list[str] = []
        for members in (2, 1, 0) if among_members else (1, 0):
            links = [set(ends) for ends in self.lasting if sum(node in self._ranks for node in ends) == members]
            while links := [ends for ends in links if ends.isdisjoint(chosen)]:
                candidates = (node for ends in links for node in ends if members == 2 or node not in self._ranks)
                chosen.append(max(candidates, key=suspicion))
        return chosen

    def barring(self, nodes: list[str]) -> Job:
        """The job's record with just these nodes unreachable. They keep any other standing that they have."""
        others = (concern for concern in self._job.barred if not _is_unreachable(concern))
        concerns = (Concern(node, Standing.UNREACHABLE, f"no link to {names(self._cut_from[node])}") for node in nodes)
        return replace(self._job, barred=(*others, *concerns))


def _is_unreachable(concern: Concern) -> bool:
    return concern.standing is Standing.UNREACHABLE


def _is_training(view: View) -> bool:
    """Whether all members are live and not all are done. If not, a loss or a success is about to be decided."""
    reports = [view.live.get(member.node) for member in view.job.members]
    if not all(report and report.peer == member for report, member in zip(reports, view.job.members, strict=True)):
        return False
    return not all(report and report.done == view.job.epoch for report in reports)


def _may_end_epoch(view: View, links: _Links) -> bool:
    """Workers without a State may be training well over another network, and would have to start from nothing."""
    job = view.job
    return job.phase.forming or job.stateful or bool(view.seals) or any(link.needed for link in links.lasting.values())


def _can_do_without(view: View, job: Job) -> bool:
    gang = successor(with_fields(view, job=job), view.hopefuls)
    return isinstance(gang, Gang) and job.unreachable.isdisjoint(member.node for member in gang.members)
