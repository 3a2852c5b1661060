"""The properties of specs/, under the same names, checked on a simulated world after every step."""

import math
from collections import defaultdict
from itertools import combinations

from phalanx_train.checkpoint.fetch import holders_of
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import START, Phase, Standing
from phalanx_train.protocol.stops import BY_OPERATOR
from phalanx_train.protocol.trials import is_held
from phalanx_train.protocol.view import RecordCache
from phalanx_train.store.types import Span

EVERYTHING = Span.prefix("/")
UNFIT = (Standing.LEAVING, Standing.DRAINED, Standing.SUSPECT, Standing.UNREACHABLE)


class ViolationError(AssertionError):
    """Its first argument names the property."""


def require(name, holds):
    if not holds:
        raise ViolationError(name)


class Referee:
    def __init__(self, world):
        self.views = {}
        self.rotten = set()
        self.overdue = set()  # the revisions that began an epoch after the join timeout had passed
        self._world, self._revision, self._record_caches = world, world.store.revision, {}
        self._lineage = defaultdict(set)
        self._kept = {}  # by job: the copies that vaults had of its newest seal, when it became the newest
        self._halted = {}  # by job: the checkpoint at which its epoch has ended as planned

    def follow(self):
        """Judge the store's latest revision."""
        changes = self._world.store.changes(EVERYTHING, self._revision)
        self._revision = self._world.store.revision
        for job_id in sorted({Keys.of(change.key).job_id for change in changes}):
            record_cache = self._record_caches.setdefault(job_id, RecordCache(Keys(job_id)))
            record_cache.apply([change for change in changes if Keys.of(change.key).job_id == job_id], self._world.now)
            old, new = self.views.get(job_id), record_cache.view(math.inf)
            self.views[job_id] = new
            if old:
                self._judge(job_id, old, new, registered=bool(old.agents) or len(record_cache.agents) > 1)
        require("OneOwner", not any(_owns(a) & _owns(b) for a, b in combinations(self.views.values(), 2)))

    def check_vaults(self):
        for copies in self._kept.values():
            require("SealsAreKept", all(self._has(*copy) for copy in copies))

    def check_agent(self, agent):
        """The specs stop and start a node in one step each. An agent takes several, and must keep their order."""
        vault, stopped, running = agent.shards.vault, agent.record.stopped, agent.shards.job
        require("StoppedMeansFenced", not agent.has_reported or vault.over >= stopped)
        require("StoppedMeansDead", not running or running.epoch > stopped)
        require("StoppedMeansQuiet", not any(0 < worker.epoch <= stopped for worker in agent.workers.alive))
        require("WorkersHaveTheirVault", not running or vault.epoch == running.epoch)

    def is_intact(self, view):
        """Whether the agents that are up hold a whole sealed checkpoint between them, or none is sealed."""
        vaults = [agent.shards.vault for agent in self._world.staff(view)]
        wholes = ([any(v.find(rank, s.checkpoint) for v in vaults) for rank in range(s.ranks)] for s in view.seals)
        return not view.seals or any(map(all, wholes))

    def depends_on(self, view, node):
        """Whether a sealed checkpoint that the job could restore is whole only with this node's copies."""
        agents = self._world.staff(view)

        def is_whole(seal, agents):
            return all(any(a.shards.vault.find(rank, seal.checkpoint) for a in agents) for rank in range(seal.ranks))

        others = [agent for agent in agents if agent.peer.node != node]
        return any(is_whole(seal, agents) and not is_whole(seal, others) for seal in view.seals)

    def judge_handover(self, first, checkpoint):
        job_id = first.keys.job_id
        members = (self._world.by_peer[member] for member in first.job.members)
        steps = {member.shards.step for member in members if member.epoch == checkpoint.epoch}
        require("MovesLoseNoStep", steps == {checkpoint.step})
        if self.views[job_id].job.epoch == checkpoint.epoch:
            require(
                "MovesLoseNoStep", checkpoint in self._lineage[job_id] or self.views[job_id].job.run != first.job.run
            )
            self._halted[job_id] = checkpoint

    def _judge(self, job_id, old, new, registered):
        before, after = old.job, new.job
        commits = after.phase.active and after.epoch != before.epoch
        require("EpochsRise", after.epoch >= before.epoch)
        if after.phase.active and not commits:
            require("EpochsRise", before.phase.active and after.members == before.members)
        require("NoTheft", _claim(old) <= _claim(new) or commits or after.phase.final or not old.agents)
        if after.run != before.run:
            require("LiveRunsStand", not registered)
            self._lineage[job_id], self._kept[job_id] = set(), []
        if before.phase.active and after.phase is Phase.PLAN:
            reports = [old.report(member) for member in before.members]
            asked = any(report and report.cause and report.cause.epoch == before.epoch for report in reports)
            hung = all(r and before.epoch in (r.done, r.stall and r.stall.epoch) for r in reports)
            members = {member.incarnation for member in before.members}
            cut = any(link.lasting and link.incarnation in members for r in reports if r for link in r.broken_links)
            lost = any(map(old.is_lost, before.members))
            require("EpochsEndForCause", asked or hung or cut or lost or after.is_restarting)
        if before.phase is Phase.RESTORE and after.phase is Phase.RUN:
            owners = [member for member in after.members for _ in range(member.workers)]
            replacements = [(owners[rank % len(owners)], after.restore, rank) for rank in range(after.saved_ranks)]
            require("ShardsCanBeHad", all(self._has(*copy) for copy in replacements))
        if after.phase is Phase.FAILED and not before.phase.final:
            self._judge_failure(old, after)
        if before.stop and after.run == before.run:
            require("StopsStand", after.stop and not commits and after.phase is not Phase.SUCCEEDED)
        if after.run == before.run:
            self._judge_trial(old, after, commits)
        if after.phase is Phase.STOPPED and not before.phase.final:
            self._judge_stop(job_id, old, after)
        if commits:
            self._judge_commit(job_id, old, after)
        for seal in set(new.seals) - set(old.seals):
            self._judge_seal(job_id, old, seal.checkpoint)
        require("NoDeadBranch", {seal.checkpoint for seal in new.seals} <= self._lineage[job_id])

    def _judge_trial(self, old, job, commits):
        before, begins = old.job, commits and old.job.is_restarting
        require("RestartsTakeEffect", job.generation == before.generation + begins)
        require("RestartsTakeEffect", job.on_trial if begins else job.is_restarting >= before.is_restarting)
        if before.on_trial or before.is_restarting:
            require("TrialsAreFree", job.restarts == before.restarts)
        if before.on_trial and not job.on_trial and before.stateful:
            require("TrialsEndInASeal", old.seals and old.seals[0].checkpoint.epoch == job.epoch)
        if before.on_trial and commits and not begins:
            require("HoldsStand", not job.cause.fault.counted)
        if is_held(before) and old.agents:
            require("HoldsStand", is_held(job) or job.phase.final or job.is_restarting)

    def _judge_failure(self, old, job):
        if job.reason.startswith("the checkpoint is lost"):
            holders = [agent.peer for agent in self._world.staff(old) if agent.shards.vault.holdings()]
            accused = any(peer.incarnation in old.accusations for peer in holders)
            written_off = any(peer not in job.holders and not old.report(peer) for peer in holders)
            require("NoFalseLoss", not self.is_intact(old) or accused or written_off)
        else:
            aborted = any(self._world.by_peer[member].aborted for member in job.members)
            used_up = job.restarts.count == job.spec.max_restarts
            require("VerdictsHaveCause", self._has_timed_out(old) or aborted or used_up)

    def _has_timed_out(self, view):
        return view.job.phase.forming and self._world.now >= view.forming_since + view.job.spec.join_timeout

    def _judge_stop(self, job_id, old, job):
        records = [self._world.by_peer[member].record for member in job.members]
        signalled = any(job.stop in (record.leaving, record.stopping) for record in records)
        require("VerdictsHaveCause", signalled or job.stop == BY_OPERATOR)
        if job.spec.cold_every is None:
            return
        ended = any(record.cause and record.cause.epoch == job.epoch for record in records)
        require("StopsLoseNoStep", old.job.phase.forming or ended or all(r.done == job.epoch for r in records))
        newest = old.seals[0].checkpoint if old.seals else None
        if (halted := self._halted.pop(job_id, None)) in self._lineage[job_id] and halted.epoch == job.epoch:
            require("StopsLoseNoStep", newest == halted)
        require("StopsNameTheirStep", not newest or job.reason.endswith(f" at step {newest.step}"))

    def _judge_commit(self, job_id, old, job):
        if self._has_timed_out(old):
            self.overdue.add(self._revision)
        reports = map(old.report, job.members)
        require("MembersAreFit", all(report and report.stopped >= old.job.epoch for report in reports))
        seated = {member.node for member in old.job.members}
        for member in job.members:
            standing = standing_of(old, member.node)
            require("NewcomersAreSound", standing is not Standing.LEAVING)
            require("NewcomersAreSound", standing not in UNFIT or member.node in seated)
        for place, member in enumerate(old.job.members):
            stays = job.members[place] == member if len(job.members) >= len(old.job.members) else member in job.members
            evicted = member.shared and member.node not in _claim(old)
            shed = standing_of(old, member.node) and member not in job.members
            require(
                "SurvivorsKeepRanks", stays or shed or old.is_lost(member) or evicted or (job.moved and member.rack)
            )
        if (halted := self._halted.pop(job_id, None)) in self._lineage[job_id] and halted.epoch == old.job.epoch:
            undisturbed = all(map(old.report, old.job.members)) and not any(map(old.is_lost, old.job.members))
            rotten = any(checkpoint == halted for _, checkpoint, _ in self.rotten)
            require("MovesLoseNoStep", job.restore == halted or rotten or not undisturbed)
        goes_cold = job.spec.cold_every is not None and job.restore == START
        require("OwnLineage", goes_cold or job.restore in (self._lineage[job_id] or {START}))
        self._lineage[job_id] = {sealed for sealed in self._lineage[job_id] if sealed <= job.restore}
        sources = ((source.peer, job.restore, rank) for source in job.sources for rank in source.ranks)
        self._kept[job_id] = list(sources)

    def _judge_seal(self, job_id, old, checkpoint):
        job, lineage = old.job, self._lineage[job_id]
        require("SealsAreCurrent", job.phase is Phase.RUN and checkpoint.epoch == job.epoch)
        require("SealsAreCurrent", all(sealed < checkpoint for sealed in lineage))
        self._kept[job_id] = [
            (peer, checkpoint, rank)
            for index, owner in enumerate(job.members)
            for peer in (owner, *holders_of(job, index))
            for rank in job.ranks(owner)
            if peer in job.members  # a keeper may have been appointed since
        ]
        require("SealsAreComplete", all(self._has(*copy) for copy in self._kept[job_id]))
        lineage.add(checkpoint)

    def _has(self, peer, checkpoint, rank):
        agent = self._world.by_peer[peer]
        return not agent.up or agent.shards.vault.find(rank, checkpoint) or (peer, checkpoint, rank) in self.rotten


def standing_of(view, node):
    """Read from the records themselves, so as not to trust `View.concerns`."""
    report = view.agents[node].record if node in view.agents else None
    if report and (report.leaving or report.cordoned or report.suspect):
        return Standing.LEAVING if report.leaving else Standing.DRAINED if report.cordoned else Standing.SUSPECT
    barred = {concern.standing for concern in view.job.barred if concern.node == node}
    return next((standing for standing in Standing if standing in barred), None)


def _claim(view):
    return {node for seen in view.claims.values() for node in seen.record.nodes}


def _owns(view):
    return _claim(view) | {member.node for member in view.job.members if member.shared and view.job.phase.active}
