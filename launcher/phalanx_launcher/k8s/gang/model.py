"""The parts of Kubernetes objects that decisions use, and the `GangRequest` that a claim and its policy make."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.planner import Layout

Amounts = tuple[tuple[str, int], ...]  # by resource, in thousandths
Pairs = tuple[tuple[str, str], ...]

DEVICES = "devices for resource claims"  # which are not counted: a node's are taken to go to one pod


class Taint(Struct, frozen=True):
    """A Node's taint."""

    key: str
    value: str = ""
    effect: str = ""


class Toleration(Struct, frozen=True):
    """A pod's toleration of a taint."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Requirement(Struct, frozen=True):
    """One test in a node affinity: of a label, or of the Node's name."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class Term(Struct, frozen=True, rename="camel"):
    """One of the alternatives of a required node affinity."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class Needs(Struct, frozen=True):
    """What a pod asks of its node."""

    requests: Amounts = ()
    selector: Pairs = ()
    terms: tuple[Term, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


class KubeNode(Struct, frozen=True):
    """A Kubernetes Node."""

    name: str
    labels: Mapping[str, str]
    allocatable: Mapping[str, int]  # in thousandths
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False
    ready_since: float = 0.0


class Slice(Struct, frozen=True):
    """A ResourceSlice of one Node."""

    node: str
    spec: bytes  # as JSON, which is smaller and can be hashed


class Load(Struct, frozen=True):
    """The resources that a pod holds on a node, or is about to."""

    node: str
    requests: Amounts
    daemon: bool = False  # it is there for as long as the node is
    pod: str = ""  # its uid, if it says that it has been pinned
    unverified: bool = False  # only an annotation, which anyone can write, puts it on this node


class PodStage(Enum):
    """How far a pod has come on its way from the gate to a node."""

    WAITING = auto()  # behind our gate, and no other
    ELSEWHERE = auto()  # behind another's gate too, or never behind ours
    PINNED = auto()
    BOUND = auto()
    OVER = auto()  # it has ended, or is being deleted


class GroupRole(Struct, frozen=True):
    """A pod's place in a LeaderWorkerSet."""

    owner: str  # the LeaderWorkerSet's name
    group: int
    index: int  # 0 leads
    size: int  # of its group. In a rolling update, groups may differ
    revision: str = ""


class Pod(Struct, frozen=True):
    """A pod that names a claim."""

    uid: str
    namespace: str
    name: str
    version: str
    claim: str
    stage: PodStage
    needs: Needs
    node: str = ""  # to which it has been pinned
    unschedulable: str = ""  # what the scheduler says
    job_id: str = ""
    stalled: str = ""  # why the kubelet cannot start it
    ran: bool = False
    creating: bool = False  # the kubelet is mounting its volumes, making its network or pulling an image
    failed: bool = False  # by itself: it was not evicted or deleted
    role: GroupRole | None = None


class GangRequest(Struct, frozen=True):
    """What a claim and its policy ask for."""

    least: int
    most: int
    spares: int = 0
    layout: Layout = Layout()
    levels: tuple[str, ...] = ()  # Node labels, widest first
    depth: int = 0  # how many of those levels all of its nodes must share
    reserves: tuple[tuple[int, int], ...] = ()  # a depth, and how many nodes each domain there keeps for repairs
    bind_timeout: int = 120
    create_timeout: int = 1800

    @property
    def size(self) -> int:
        """The number of nodes, spares included."""
        return self.most + self.spares


class Size(Struct, frozen=True):
    """A claim's range of nodes."""

    min: int
    max: int


class ClaimSpec(Struct, frozen=True, rename="camel"):
    """A GangClaim's `spec`."""

    nodes: Size | None = None  # None with a LeaderWorkerSet, whose pods give each group's size
    spares: int = 0
    workers_per_node: int = 1
    tp: int = 1
    pp: int = 1
    policy: str = ""
    job_id: str = ""
    bind_timeout_seconds: int = 120
    create_timeout_seconds: int = 1800
    leader_worker_set: str = ""


class Condition(Struct, frozen=True, rename="camel"):
    """One of a GangClaim's `status.conditions`."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str = ""
    observed_generation: int = 0


class ClaimStatus(Struct, frozen=True):
    """A GangClaim's `status`, without its `job`."""

    phase: str = ""
    pods: str = ""
    span: str = ""
    conditions: tuple[Condition, ...] = ()


class JobProgress(Struct, frozen=True, rename="camel"):
    """A GangClaim's `status.job`, which is copied from the job's records in etcd."""

    id: str = ""
    phase: str = ""
    epoch: int = 0
    sealed_epoch: int | None = None
    sealed_step: int | None = None
    launch: str = ""  # the JobSet, and its attempt
    exit_code: int | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the job has a verdict that later pods of its launch will take."""
        return self.exit_code not in (None, ExitCode.INFRASTRUCTURE)


class WideJob(Struct, frozen=True):
    """The pods, by uid, of a running job that a repair has spread wider."""

    members: tuple[str, ...]
    spares: tuple[str, ...]
    idle: frozenset[str]  # the spares that hold no shard
    barred: frozenset[str]  # those that the job will not use


class GangClaim(Struct, frozen=True):
    """A GangClaim: the request to admit a set of pods together."""

    uid: str
    namespace: str
    name: str
    version: str
    created: str
    spec: ClaimSpec | str  # or why it cannot be read
    generation: int = 1
    status: ClaimStatus = ClaimStatus()
    progress: JobProgress = JobProgress()

    @property
    def leader_worker_set(self) -> str:
        """The LeaderWorkerSet each of whose groups is a gang; "" if all of the claim's pods are one."""
        return "" if isinstance(self.spec, str) else self.spec.leader_worker_set

    def sized(self, size: int) -> "GangClaim":
        """The claim as it applies to a group of `size` pods."""
        spec = self.spec if isinstance(self.spec, str) else replace(self.spec, nodes=Size(size, size), spares=0)
        return replace(self, spec=spec)


class LeaderWorkerSet(Struct, frozen=True):
    """A LeaderWorkerSet."""

    namespace: str
    name: str
    replicas: int = 1
    leader_ready: bool = False  # its startupPolicy
    exclusive: bool = False  # it has the annotation exclusive-topology


class SpareReserve(Struct, frozen=True):
    """The number of nodes that each domain of a level keeps free for repairs."""

    level: str
    nodes: int


class PolicySpec(Struct, frozen=True):
    """A TopologyPolicy's `spec`."""

    levels: tuple[str, ...] = ()
    alignment: str = ""
    spares: tuple[SpareReserve, ...] = ()


class Policy(Struct, frozen=True):
    """A TopologyPolicy."""

    name: str
    spec: PolicySpec | str  # or why it cannot be read


def request_of(claim: GangClaim, policies: Mapping[str, Policy]) -> GangRequest | str:
    """What a claim asks for under its policy, or why it is invalid.

    The CRDs refuse most invalid claims, but an object may be older than its CRD.
    """
    if isinstance(spec := claim.spec, str):
        return f"the spec cannot be read: {spec}"
    if spec.nodes is None:
        return "the spec has neither nodes nor leaderWorkerSet"
    least, most, layout = spec.nodes.min, spec.nodes.max, Layout(spec.workers_per_node, spec.tp, spec.pp)
    if min(least, layout.slots, layout.tp, layout.pp) < 1 or most < least or spec.spares < 0:
        return "a number in the spec is too small, or nodes.max is below nodes.min"
    if not (sizes := layout.templates(least, most)):
        span = f"{least}" if least == most else f"{least} to {most}"
        return f"{span} nodes of {layout.slots} workers cannot be split by tp {layout.tp} and pp {layout.pp}"
    if spec.policy and spec.policy not in policies:
        return f"there is no TopologyPolicy {spec.policy}"
    if isinstance(policy := policies[spec.policy].spec if spec.policy else PolicySpec(), str):
        return f"TopologyPolicy {spec.policy} cannot be read: {policy}"
    depths = {level: depth for depth, level in enumerate(("", *policy.levels))}
    for level in (policy.alignment, *(reserve.level for reserve in policy.spares)):
        if level not in depths:
            return f"TopologyPolicy {spec.policy} has no level {level}"
    return GangRequest(
        least=sizes[-1],
        most=sizes[0],
        spares=spec.spares + most - sizes[0],  # the pods that no template has a use for
        layout=layout,
        levels=policy.levels,
        depth=depths[policy.alignment],
        reserves=tuple((depths[reserve.level], reserve.nodes) for reserve in policy.spares),
        bind_timeout=spec.bind_timeout_seconds,
        create_timeout=spec.create_timeout_seconds,
    )
