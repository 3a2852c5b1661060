"""As much of each Kubernetes object as a decision can rest on."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from phalanx_train.errors import ExitCode
from phalanx_train.planner import Layout

Amounts = tuple[tuple[str, int], ...]  # by resource, in thousandths
Pairs = tuple[tuple[str, str], ...]


class Taint(Struct, frozen=True):
    key: str
    value: str = ""
    effect: str = ""


class Toleration(Struct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Requirement(Struct, frozen=True):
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
    """A Node."""

    name: str
    labels: Mapping[str, str]
    allocatable: Mapping[str, int]  # in thousandths
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False


class Load(Struct, frozen=True):
    """What a pod holds of a node, or is about to."""

    node: str
    requests: Amounts
    daemon: bool = False  # it is there for as long as the node is
    pod: str = ""  # its uid, if it says that it has been pinned
    on_its_word: bool = False  # only an annotation, which anyone can write, puts it on this node


class PodStage(Enum):
    WAITING = auto()  # behind our gate, and no other
    ELSEWHERE = auto()  # behind another's gate too, or never behind ours
    PINNED = auto()
    BOUND = auto()
    OVER = auto()  # it has ended, or is being deleted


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

    @property
    def size(self) -> int:
        return self.most + self.spares


class Size(Struct, frozen=True):
    min: int
    max: int


class ClaimSpec(Struct, frozen=True, rename="camel"):
    nodes: Size
    spares: int = 0
    workers_per_node: int = 1
    tp: int = 1
    pp: int = 1
    policy: str = ""
    job_id: str = ""
    bind_timeout_seconds: int = 120


class Condition(Struct, frozen=True, rename="camel"):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str = ""
    observed_generation: int = 0


class ClaimStatus(Struct, frozen=True):
    phase: str = ""
    pods: str = ""
    span: str = ""
    conditions: tuple[Condition, ...] = ()


class JobProgress(Struct, frozen=True, rename="camel"):
    """What the job's own records say."""

    id: str = ""
    phase: str = ""
    epoch: int = 0
    sealed_epoch: int | None = None
    sealed_step: int | None = None
    launch: str = ""  # the JobSet, and its attempt
    exit_code: int | None = None

    @property
    def is_settled(self) -> bool:
        """It has a verdict that later pods of its launch will take."""
        return self.exit_code not in (None, ExitCode.INFRASTRUCTURE)


class GangClaim(Struct, frozen=True):
    uid: str
    namespace: str
    name: str
    version: str
    created: str
    spec: ClaimSpec | str  # or why it cannot be read
    generation: int = 1
    status: ClaimStatus = ClaimStatus()
    progress: JobProgress = JobProgress()


class SpareReserve(Struct, frozen=True):
    level: str
    nodes: int


class PolicySpec(Struct, frozen=True):
    levels: tuple[str, ...] = ()
    alignment: str = ""
    spares: tuple[SpareReserve, ...] = ()


class Policy(Struct, frozen=True):
    name: str
    spec: PolicySpec | str  # or why it cannot be read
