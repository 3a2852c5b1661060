"""All that the controller knows when it decides."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from phalanx_launcher.k8s.gang.fit import objection
from phalanx_launcher.k8s.gang.fleet import Fleet
from phalanx_launcher.k8s.gang.model import GangClaim, Load, Needs, Pod, Policy, Stage
from phalanx_launcher.k8s.gang.tenure import Queue, Tenure
from phalanx_train.protocol.records import Claim
from phalanx_train.protocol.view import Seen
from phalanx_train.topology.tree import natural


@dataclass(frozen=True)
class Gang:
    """A claim, its record and its pods. A claim that waits has no record, and a record may outlive its claim."""

    uid: str
    namespace: str
    name: str
    claim: GangClaim | None
    tenure: Seen[Tenure] | None
    pods: Sequence[Pod]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def at(self, *stages: Stage) -> list[Pod]:
        return sorted((pod for pod in self.pods if pod.stage in stages), key=lambda pod: natural(pod.name))


@dataclass(frozen=True)
class World:
    fleet: Fleet
    claims: Collection[GangClaim]
    pods: Collection[Pod]
    loads: Collection[Load] = ()
    policies: Mapping[str, Policy] = field(default_factory=dict)
    owners: Mapping[str, Seen[Claim]] = field(default_factory=dict)  # by key: the claims of jobs, and of gangs
    revision: int = 0  # at which those are all of them
    queue: Seen[Queue] = field(default_factory=lambda: Seen(Queue(), 0))
    stuck_since: Mapping[str, float] = field(default_factory=dict)  # by uid: the pods that cannot be pinned or bound
    now: float = 0.0

    @cached_property
    def gangs(self) -> list[Gang]:
        """The oldest claim first, after the records that have lost theirs."""
        pods = defaultdict(list)
        for pod in self.pods:
            pods[pod.namespace, pod.claim].append(pod)
        records = ((seen.record, seen.revision) for seen in self.owners.values())
        tenures = {each.uid: Seen(each, revision) for each, revision in records if isinstance(each, Tenure)}
        claimed = [
            Gang(
                each.uid, each.namespace, each.name, each, tenures.pop(each.uid, None), pods[each.namespace, each.name]
            )
            for each in sorted(self.claims, key=lambda claim: (claim.created, claim.namespace, claim.name))
        ]
        left = ((uid, seen.record.namespace, seen.record.name, seen) for uid, seen in tenures.items())
        return [Gang(uid, space, name, None, seen, pods[space, name]) for uid, space, name, seen in left] + claimed

    @cached_property
    def taken(self) -> frozenset[str]:
        return frozenset(node for seen in self.owners.values() for node in seen.record.nodes)

    def objections(self, pods: Iterable[Pod], if_idle: bool = False) -> dict[str, str]:
        """By node: why it cannot take any one of these pods, or "". `if_idle`, as if only DaemonSets ran."""
        kinds = tuple(dict.fromkeys(pod.needs for pod in pods))
        if (kinds, if_idle) not in self._objections:
            used = self._used_by_daemons if if_idle else self._used
            self._objections[kinds, if_idle] = {
                name: next(filter(None, (objection(machine, needs, used.get(name, {})) for needs in kinds)), "")
                for name, machine in self.fleet.machines.items()
            }
        return self._objections[kinds, if_idle]

    @cached_property
    def _objections(self) -> dict[tuple[tuple[Needs, ...], bool], dict[str, str]]:
        return {}

    @cached_property
    def _used(self) -> dict[str, Counter[str]]:
        return _by_node(self.loads)

    @cached_property
    def _used_by_daemons(self) -> dict[str, Counter[str]]:
        return _by_node(load for load in self.loads if load.daemon)


def _by_node(loads: Iterable[Load]) -> dict[str, Counter[str]]:
    used: dict[str, Counter[str]] = defaultdict(Counter)
    for load in loads:
        for resource, amount in load.requests:
            used[load.node][resource] += amount
    return used
