"""All that the controller knows when it decides."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from phalanx_launcher.k8s.gang.allocation import Allocation, Queue, keys_of
from phalanx_launcher.k8s.gang.model import (
    GangClaim,
    GroupRole,
    LeaderWorkerSet,
    Load,
    Needs,
    Pod,
    PodStage,
    Policy,
    WideJob,
)
from phalanx_launcher.k8s.gang.nodes import NodeInventory, objection
from phalanx_train.protocol.records import Claim
from phalanx_train.protocol.view import Seen
from phalanx_train.topology.tree import natural


class Counting(Enum):
    """Which pods' requests count against a node's capacity."""

    ALL = auto()
    NO_GANGS = auto()
    DAEMONS = auto()


@dataclass(frozen=True)
class GangState:
    """A claim, its record and its pods. A claim that waits has no record, and a record may outlive its claim.

    A LeaderWorkerSet's claim makes one of these for each group, whose `claim` has that group's size.
    """

    uid: str
    namespace: str
    name: str
    claim: GangClaim | None
    allocation: Seen[Allocation] | None
    pods: Sequence[Pod]
    group: int | None = None

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" + ("" if self.group is None else f" group {self.group}")

    def at(self, *stages: PodStage) -> list[Pod]:
        """The gang's pods that are in any of these stages, sorted by name."""
        return sorted((pod for pod in self.pods if pod.stage in stages), key=lambda pod: natural(pod.name))

    @cached_property
    def waiting(self) -> list[Pod]:
        """The pods that can be given a node, in the order of their seats.

        A group's are of its leader's revision. The others, and all of a group with no leader, are about to be deleted.
        """
        pods = self.at(PodStage.WAITING)
        if self.group is None:
            return pods
        leader = _leader(self.pods)
        return [pod for pod in pods if leader and pod.role and pod.role.revision == leader.revision]

    @property
    def has_run(self) -> bool:
        """Whether its waiting pods are replacements, in a JobSet's attempt that has begun."""
        begun = {pod.job_id for pod in self.pods if pod.ran} | {self.claim.progress.launch if self.claim else ""}
        return any(pod.job_id and pod.job_id in begun for pod in self.pods if pod.stage is PodStage.WAITING)


@dataclass(frozen=True)
class World:
    """A snapshot of the cluster and the store: the input of every decision."""

    inventory: NodeInventory
    claims: Collection[GangClaim]
    pods: Collection[Pod]
    loads: Collection[Load] = ()
    policies: Mapping[str, Policy] = field(default_factory=dict)
    owners: Mapping[str, Seen[Claim]] = field(default_factory=dict)  # by key: the claims of jobs, and of gangs
    revision: int = 0  # of the store, at which `owners` is complete
    queue: Seen[Queue] = field(default_factory=lambda: Seen(Queue(), 0))
    stuck_since: Mapping[str, float] = field(default_factory=dict)  # by uid: the pods that cannot be pinned or bound
    now: float = 0.0
    creating_since: Mapping[str, float] = field(default_factory=dict)  # by uid: the pods that wait for their kubelet
    dra: frozenset[str] = frozenset()  # the resources that DeviceClasses name
    sets: Mapping[tuple[str, str], LeaderWorkerSet] = field(default_factory=dict)  # by namespace and name
    wide: Mapping[str, WideJob] = field(default_factory=dict)  # by the gang's uid

    @cached_property
    def gangs(self) -> list[GangState]:
        """All gangs: first the records whose claim is gone, and then the claims, the oldest first."""
        claimed = [gang for gangs in self.gangs_by_claim.values() for gang in gangs]
        uids, left = {gang.uid for gang in claimed}, []
        for uid, seen in self._allocations.items():
            if uid not in uids:
                space, name, group = seen.record.namespace, seen.record.name, seen.record.group
                left.append(GangState(uid, space, name, None, seen, self.pods_naming(space, name), group))
        return left + claimed

    @cached_property
    def gangs_by_claim(self) -> dict[str, list[GangState]]:
        """By uid, the oldest first: a claim's one gang, or its LeaderWorkerSet's groups in order."""
        claims = sorted(self.claims, key=lambda claim: (claim.created, claim.namespace, claim.name))
        return {claim.uid: self._groups(claim) if claim.leader_worker_set else [self._gang(claim)] for claim in claims}

    def pods_naming(self, namespace: str, claim: str) -> Sequence[Pod]:
        """The pods that have this claim's label."""
        return self._pods.get((namespace, claim), ())

    def set_of(self, claim: GangClaim) -> LeaderWorkerSet | None:
        """The claim's LeaderWorkerSet, if it has one that the controller can see."""
        return self.sets.get((claim.namespace, claim.leader_worker_set))

    def _gang(self, claim: GangClaim) -> GangState:
        uid, space, name = claim.uid, claim.namespace, claim.name
        return GangState(uid, space, name, claim, self._allocations.get(uid), self.pods_naming(space, name))

    def _groups(self, claim: GangClaim) -> list[GangState]:
        """The groups that have a pod that is not over, or a record."""
        pods: dict[int, list[Pod]] = defaultdict(list)
        sizes: dict[int, int] = {}
        for pod in self.pods_naming(claim.namespace, claim.name):
            if pod.role and pod.role.owner == claim.leader_worker_set:
                pods[pod.role.group].append(pod)
                if pod.stage is not PodStage.OVER:
                    sizes[pod.role.group] = max(pod.role.size, sizes.get(pod.role.group, 0))
        for uid, seen in self._allocations.items():
            if (group := seen.record.group) is not None and uid == f"{claim.uid}.{group}":
                sizes[group] = seen.record.want.size
        groups = []
        for group, size in sorted(sizes.items()):
            uid, leader = f"{claim.uid}.{group}", _leader(pods[group])
            sized, allocation = claim.sized(leader.size if leader else size), self._allocations.get(uid)
            groups.append(GangState(uid, claim.namespace, claim.name, sized, allocation, pods[group], group))
        return groups

    @cached_property
    def _pods(self) -> dict[tuple[str, str], list[Pod]]:
        pods = defaultdict(list)
        for pod in self.pods:
            pods[pod.namespace, pod.claim].append(pod)
        return pods

    @cached_property
    def _allocations(self) -> dict[str, Seen[Allocation]]:
        records = ((seen.record, seen.revision) for seen in self.owners.values())
        return {each.uid: Seen(each, revision) for each, revision in records if isinstance(each, Allocation)}

    @cached_property
    def taken(self) -> frozenset[str]:
        """The nodes that any job or gang owns."""
        return frozenset(node for seen in self.owners.values() for node in seen.record.nodes)

    @cached_property
    def taken_by_jobs(self) -> frozenset[str]:
        """The nodes that jobs have claimed without the controller."""
        records = (seen.record for seen in self.owners.values())
        return frozenset(node for record in records if not isinstance(record, Allocation) for node in record.nodes)

    def is_unreadable(self, gang: GangState) -> bool:
        """Whether the gang has a record that cannot be read, such as another version's."""
        return gang.allocation is None and keys_of(gang.uid).claim in self.owners

    def objections(self, pods: Iterable[Pod], counting: Counting = Counting.ALL) -> dict[str, str]:
        """By node: why it cannot take any one of these pods, or ""."""
        kinds = tuple(dict.fromkeys(pod.needs for pod in pods))
        if (kinds, counting) not in self._objections:
            used, dra = self._used(counting), self.dra
            self._objections[kinds, counting] = {
                name: next(filter(None, (objection(node, needs, used.get(name, {}), dra) for needs in kinds)), "")
                for name, node in self.inventory.nodes.items()
            }
        return self._objections[kinds, counting]

    @cached_property
    def _objections(self) -> dict[tuple[tuple[Needs, ...], Counting], dict[str, str]]:
        return {}

    @cached_property
    def _usage(self) -> dict[Counting, dict[str, Counter[str]]]:
        return {}

    def _used(self, counting: Counting) -> dict[str, Counter[str]]:
        if counting not in self._usage:
            allocations = (gang.allocation.record for gang in self.gangs if gang.allocation)
            seats = {(seat.pod, seat.node) for allocation in allocations for seat in allocation.seats}
            loads = (load for load in self.loads if not load.unverified or (load.pod, load.node) in seats)
            if counting is not Counting.ALL:
                loads = (load for load in loads if load.daemon or (counting is Counting.NO_GANGS and not load.pod))
            self._usage[counting] = _by_node(loads)
        return self._usage[counting]


def _leader(pods: Iterable[Pod]) -> GroupRole | None:
    return next((pod.role for pod in pods if pod.role and pod.role.index == 0 and pod.stage is not PodStage.OVER), None)


def _by_node(loads: Iterable[Load]) -> dict[str, Counter[str]]:
    used: dict[str, Counter[str]] = defaultdict(Counter)
    for load in loads:
        for resource, amount in load.requests:
            used[load.node][resource] += amount
    return used
