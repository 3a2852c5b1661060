"""Has TLC check a store's history against the spec. This only renames and omits: it knows none of the rules."""

import re
from dataclasses import dataclass
from itertools import groupby
from urllib.parse import unquote

from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import START, AgentRecord, Claim, Fault, Job, Seal, decode
from phalanx_train.protocol.stops import BY_OPERATOR
from phalanx_train.protocol.trials import is_held
from tests.harness import tlc

PROPERTIES = (
    "KeepsToRecords",
    "NoTheft",
    "EpochsRise",
    "SealsAreCurrent",
    "MembersAreFit",
    "NewcomersAreSound",
    "EpochsEndForCause",
    "SurvivorsKeepRanks",
    "NewestIsRestored",
    "StopsStand",
    "RestartsTakeEffect",
    "HoldsStand",
)
_FATAL = (Fault.ABORT, Fault.CUT_OFF)


@dataclass(frozen=True)
class Divergence:
    broken: str
    history: int
    writes: str
    output: str

    def __str__(self):
        return f"history {self.history} breaks {self.broken} with {self.writes}\n{self.output[-5000:]}"


def validate(histories, **options):
    """The first divergence in these `History`s, or None."""
    constants = {"Histories": _tuple(f"\n{history}" for history in histories)}
    result = tlc.check("Trace", constants, ["OneOwner"], PROPERTIES, **options)
    if result.broken is None:
        assert result.states == sum(len(history.revisions) + 1 for history in histories), "TLC did not read it all"
        return None
    index, revision = (int(re.findall(rf"{name} = (\d+)", result.output)[-1]) - 1 for name in ("history", "revision"))
    return Divergence(result.broken, index, histories[index].revisions[revision], result.output)


class History:
    """A store's changes in TLA+. Revisions that change nothing that the spec speaks of are left out.

    `overdue` has the store's revisions that were written after a join timeout had passed.
    """

    def __init__(self, changes, overdue=()):
        self._jobs, self._nodes, self._lives = {}, {}, {}  # numbers for names
        self._peers, self._specs, self._last = {}, {}, {}
        self.revisions, self._overdue = [], []
        for number, revision in groupby(changes, key=lambda change: change.revision):
            records = (change for change in revision if change.key != Keys.of(change.key).amendment)
            ordered = sorted(records, key=lambda change: change.key != Keys.of(change.key).job)
            if writes := [write for change in ordered if (write := self._write(change))]:
                self.revisions.append(_tuple(writes))
                if number in overdue:
                    self._overdue.append(len(self.revisions))

    def __str__(self):
        revisions = ",\n".join(self.revisions)
        return f"[jobs |-> {len(self._jobs)}, overdue |-> {_set(self._overdue)}, revisions |-> <<{revisions}>>]"

    def _write(self, change):
        keys = Keys.of(change.key)
        what, value = self._project(keys, change.key, change.value)
        write = _tuple([_number(self._jobs, keys.job_id), f'"{what}"', value])
        repeated, self._last[change.key] = self._last.get(change.key) == write, write
        return None if repeated else write

    def _project(self, keys, key, value):
        name = unquote(key.rpartition("/")[2])
        if key == keys.job:
            return "job", self._job(keys, decode(key, value, Job))
        if key == keys.claim:
            return "claim", _set(map(self._node, decode(key, value, Claim).nodes if value else ()))
        if keys.agents.holds(key):
            return (
                ("report", self._report(keys, decode(key, value, AgentRecord)))
                if value
                else ("expiry", self._node(name))
            )
        if keys.accusations.holds(key):
            return "accuse" if value else "withdraw", self._peers[name]
        if value:
            seal = decode(key, value, Seal)
            return "seal", _tuple([_checkpoint(seal.checkpoint), seal.ranks])
        return "unseal", _tuple(map(int, name.split("-")))

    def _job(self, keys, job):
        spec = self._specs[keys] = job.spec
        phase = "Lost" if job.reason.startswith("the checkpoint is lost") else job.phase
        phase = "Aborted" if job.cause and job.cause.fault in _FATAL else "Held" if is_held(job) else phase
        members, keepers, silent = (list(map(self._peer, peers)) for peers in (job.members, job.keepers, job.silent))
        fields = job.run, job.epoch, f'"{phase}"', _tuple(members), job.moved, _set(keepers), _set(silent)
        sources = _set(_tuple([self._peer(source.peer), rank]) for source in job.sources for rank in source.ranks)
        barred = _set(sorted(_tuple([self._node(concern.node), f'"{concern.standing}"']) for concern in job.barred))
        stop = job.stop and ("order" if job.stop == BY_OPERATOR else "signal")
        move = _call("M", job.move.tighten, job.move.step or 0, f'"{stop}"', job.move.restart) if job.move else "NoMove"
        sizes = spec.min_nodes, spec.max_nodes, spec.replicas
        flags = spec.tp * spec.pp > 1, spec.cold_every is not None, bool(spec.hang_timeout)
        settings = _call("S", *sizes, *flags, spec.replace_stragglers, spec.replenished)
        return _call(
            "J", *fields, _checkpoint(job.restore), sources, barred, move, job.generation, job.on_trial, settings
        )

    def _report(self, keys, agent):
        cause, reserve = agent.cause, (agent.position or 0) >= self._specs[keys].max_nodes
        epochs = agent.stopped, agent.ready, agent.done, *(each.epoch if each else 0 for each in (cause, agent.stall))
        fatal = cause is not None and cause.fault in _FATAL
        shards = (_tuple([_checkpoint(held.checkpoint), rank]) for held in agent.holdings for rank in held.checksums)
        current = (
            *map(bool, (agent.leaving, agent.stopping, agent.cordoned, agent.suspect or agent.cordoned, agent.slow)),
            _checkpoint(agent.bid or START),
            _set(sorted(self._peers[link.incarnation] for link in agent.broken_links if link.lasting)),
        )
        return _call("R", self._peer(agent.peer), agent.run, reserve, *epochs, fatal, _set(shards), *current)

    def _peer(self, peer):
        life = _number(self._lives, peer.incarnation)
        self._peers[peer.incarnation] = _call(
            "P", self._node(peer.node), life, peer.workers, peer.shared, bool(peer.rack)
        )
        return self._peers[peer.incarnation]

    def _node(self, name):
        return _number(self._nodes, name)


def _number(numbers, name):
    return numbers.setdefault(name, len(numbers) + 1)


def _join(items):
    return ", ".join(str(item).upper() if isinstance(item, bool) else str(item) for item in items)


def _call(operator, *arguments):
    return f"{operator}({_join(arguments)})"


def _tuple(items):
    return f"<<{_join(items)}>>"


def _set(items):
    return f"{{{_join(items)}}}"


def _checkpoint(checkpoint):
    return _tuple([checkpoint.epoch, checkpoint.step])
