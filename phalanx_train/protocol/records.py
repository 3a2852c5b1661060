"""The records that a job keeps in the store."""

import hashlib
import zlib
from collections.abc import Mapping
from enum import StrEnum
from typing import TypeVar

import msgspec
from msgspec import Struct

from phalanx_train.errors import ExitCode, PhalanxError

FORMAT = 1
_PLAIN_BYTES, _MAX_INFLATED_BYTES = 64 << 10, 128 << 20


class RecordError(PhalanxError):
    """The store holds a record that this version cannot read."""


class Phase(StrEnum):
    """Where a job stands: between epochs, in one, or ended."""

    WAITING = "Waiting"
    PLAN = "Plan"
    RESTORE = "Restore"
    RUN = "Run"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    STOPPED = "Stopped"

    @property
    def forming(self) -> bool:
        """The job's epoch is over, and the next has not been committed."""
        return self in (Phase.WAITING, Phase.PLAN)

    @property
    def active(self) -> bool:
        """The job's epoch is the one whose workers may run."""
        return self in (Phase.RESTORE, Phase.RUN)

    @property
    def final(self) -> bool:
        """The job has its verdict."""
        return self in (Phase.SUCCEEDED, Phase.FAILED, Phase.STOPPED)


class Checkpoint(Struct, frozen=True, order=True, array_like=True):
    """A checkpoint's name. Of two that are both sealed, the greater descends from the lesser."""

    epoch: int
    step: int


START = Checkpoint(0, 0)


class Peer(Struct, frozen=True, array_like=True):
    """One incarnation of an agent, and how to reach it."""

    node: str
    incarnation: str
    host: str
    port: int
    workers: int
    shared: bool = False  # the node has an explicit name, so other jobs may want it too
    role: str = "default"
    path: tuple[str, ...] = ()  # its place in the fabric, widest domain first
    nvlink: str | None = None
    replica_address: tuple[str, int] | None = None  # its IP address and port on --replica-interface
    rails: tuple[str, ...] | None = None  # by GPU: its nearest NIC, where that is known

    @property
    def rack(self) -> tuple[str, ...]:
        """All of its domains; none if its place is unknown."""
        return self.path if self.nvlink is None else (*self.path, self.nvlink)


class Fault(StrEnum):
    """The kinds of reason for an epoch to end."""

    CRASH = "crash"  # a worker failed
    HANG = "hang"  # a worker is stopped, or the job makes no progress
    MOVE = "move"  # no fault: the job changes its nodes as planned
    LOSS = "loss"  # a node died or fell silent
    RETRY = "retry"  # an agent needs a new epoch, and the script is not to blame
    ABORT = "abort"  # an error that no restart can mend
    REFUSAL = "refusal"  # such an error in code that is on trial, which an edit can mend
    CUT_OFF = "cut off"  # the job must stop and the script is not to blame, as when a peer stays out of reach

    @property
    def counted(self) -> bool:
        """Whether it costs a restart."""
        return self in (Fault.CRASH, Fault.HANG, Fault.REFUSAL)


class Failure(Struct, frozen=True):
    """How a worker failed."""

    rank: int
    code: int  # its exit code; negative for a signal
    at: float  # on its node's wall clock
    echo: bool = False  # its error only says that another rank has gone
    message: str = ""
    trace: str = ""
    overdue: bool = False  # it may be a collective's timeout, by its error and by how long it had stood still

    @property
    def order(self) -> tuple[bool, float]:
        """A sort key by which the root cause comes first."""
        return self.echo, self.at


class Cause(Struct, frozen=True):
    """Why an epoch ended."""

    fault: Fault
    epoch: int
    node: str
    detail: str
    failure: Failure | None = None
    spoilt: str = ""  # a cold checkpoint that was found corrupt

    def __str__(self) -> str:
        return f"{self.node}: {self.detail}"


class Standing(StrEnum):
    """Why the job would do without a node, the weightiest first."""

    LEAVING = "leaving"  # its agent has been signalled
    DRAINED = "drained"
    SUSPECT = "suspect"  # a health probe has failed
    UNREACHABLE = "unreachable"  # it reaches the store, but its link to another agent stays broken
    QUARANTINED = "quarantined"  # it keeps causing failures
    SLOW = "slow"

    @property
    def order(self) -> int:
        """Its place by weight; 0 is the weightiest."""
        return list(Standing).index(self)

    @property
    def is_guess(self) -> bool:
        """Whether the script may be to blame, so that the node is still better than none."""
        return self in (Standing.QUARANTINED, Standing.SLOW)


class Concern(Struct, frozen=True):
    """A reason for the job to do without one node."""

    node: str
    standing: Standing
    detail: str = ""
    place: int | None = None  # of the node in the gang, when a guess was made

    def __str__(self) -> str:
        return f"{self.node} is {self._state}"

    @property
    def account(self) -> str:
        """The concern, worded as the detail of a cause."""
        return f"the node is {self._state}"

    @property
    def _state(self) -> str:
        return self.standing + (f" ({self.detail})" if self.detail else "")


class Strike(Struct, frozen=True, array_like=True):
    """The node that ended an epoch, or "" once that is settled."""

    epoch: int
    node: str


class Move(Struct, frozen=True):
    """A planned end of the epoch."""

    node: str  # that it is about
    detail: str
    tighten: bool = False  # the gang is to move to a narrower domain
    step: int | None = None  # after which the workers stop, once every member has bid
    stop: str = ""  # the signal or the command by which the job is to end there
    restart: bool = False  # the next epoch is to begin a generation
    onto: tuple[str, ...] = ()  # the spares with which it is to tighten


class Stall(Struct, frozen=True, array_like=True):
    """A node's workers have made no progress for the hang timeout."""

    epoch: int
    marks: tuple[tuple[int, int], ...]  # by local rank: its step, and the collectives that it has come to since


class BrokenLink(Struct, frozen=True):
    """A peer that an agent cannot connect to."""

    incarnation: str
    lasting: bool = False  # it has been broken for long enough to act on
    needed: bool = False  # a checkpoint could not be copied, sealed or restored for lack of it


class Holding(Struct, frozen=True, array_like=True):
    """The shards of one checkpoint that a vault holds."""

    checkpoint: Checkpoint
    checksums: dict[int, str]  # by rank


class Source(Struct, frozen=True, array_like=True):
    """Where some shards of the checkpoint to restore can be fetched."""

    peer: Peer
    ranks: tuple[int, ...]


class Spec(Struct, frozen=True):
    """What the agents of a job were told on their command lines, and must agree on."""

    version: str
    min_nodes: int
    max_nodes: int
    replicas: int = 2
    snapshot_every: int | None = None  # None is `auto`
    max_restarts: int | None = None
    lease_ttl: int = 5
    join_timeout: float = 600.0
    last_call_timeout: float = 30.0
    tp: int = 1
    pp: int = 1
    workers: int = 1  # on each node. Nodes may differ, and this is 1, unless tp or pp is above 1
    cold_every: float | None = None  # seconds; None without a cold tier
    hang_timeout: float | None = None  # seconds; None unless it was given
    replace_stragglers: bool = False
    replenished: bool = False  # whatever starts the agents replaces one that has left, as a JobSet does
    launch: str = ""  # what started them, if it may start more after the verdict. Those then take the verdict


class Restarts(Struct, frozen=True):
    """The counts by which a job decides whether to restart again."""

    count: int = 0
    futile: int = 0  # the latest counted failures in a row that came with nothing new sealed
    sealed: Checkpoint = START  # the newest seal at the last counted failure


class Record(Struct, frozen=True, kw_only=True):
    """A value in the store. Each names its format."""

    format: int = FORMAT


class Job(Record, frozen=True, kw_only=True):
    """The job's one authoritative record. Its epoch is the fencing token."""

    run: int  # which launch of this id
    key: str  # random. Peers prove that they hold it or, if the job has a secret, a key derived from both
    spec: Spec
    epoch: int
    phase: Phase = Phase.WAITING
    reason: str = ""  # why it is waiting, has failed or was stopped
    exit_code: ExitCode = ExitCode.SUCCESS
    members: tuple[Peer, ...] = ()  # in rank order
    placed: str = ""  # why these, where there was a topology to choose by
    moved: bool = False  # survivors have not all kept their ranks
    widened: bool = False  # a repair or growth has raised the gang's level, so it tightens whenever it can
    keepers: tuple[Peer, ...] = ()  # spares that hold replicas, where the members are too few
    silent: tuple[Peer, ...] = ()  # replaced without being known dead: they may yet hold shards
    engines: tuple[str, ...] = ()
    worker_port: int = 0  # of this epoch's worker store, on the first member
    restore: Checkpoint = START  # with a cold tier, START stands for the newest checkpoint there, if any
    sources: tuple[Source, ...] = ()
    cause: Cause | None = None  # of the last epoch's end
    reached: int | None = 0  # the furthest step of that epoch, unless no member lived to tell
    progressed: bool = False  # something has been sealed in this run, so it may not go back to step 0
    spoilt: tuple[str, ...] = ()  # the cold checkpoints that were found corrupt
    stateful: bool = False  # the script has made a `State`
    restarts: Restarts = Restarts()
    barred: tuple[Concern, ...] = ()  # the nodes that are drained, unreachable, quarantined, or replaced as slow
    strikes: tuple[Strike, ...] = ()  # of the latest failures
    move: Move | None = None
    fingerprint: str = ""  # of the job's secret, if it has one
    command: str = ""  # of its first member, to show in a refusal
    commands: tuple[str, ...] = ()  # the digests of all that its members have had
    generation: int = 0  # of the code. No worker or standby that was started in an earlier one may run in this epoch
    on_trial: bool = False  # that generation has yet to seal a step, and the job waits for another if it fails

    @property
    def world_size(self) -> int:
        """The number of ranks in the epoch."""
        return sum(member.workers for member in self.members)

    @property
    def stop(self) -> str:
        """What has told the job to stop, if anything has."""
        return self.move.stop if self.move else ""

    @property
    def is_restarting(self) -> bool:
        """Whether `phalanx restart` has asked for a generation that has not begun."""
        return bool(self.move and self.move.restart)

    @property
    def over(self) -> int:
        """The newest epoch that is over. The last one never is, so that its workers stop unfenced."""
        return self.epoch if self.phase.forming else self.epoch - 1

    @property
    def holders(self) -> tuple[Peer, ...]:
        """Whoever may have shards that the job needs, nodes that it has moved off included."""
        sources = (source.peer for source in self.sources)
        return tuple(dict.fromkeys((*self.members, *self.keepers, *self.silent, *sources)))

    @property
    def unreachable(self) -> set[str]:
        """The nodes that the job does without until their links work again."""
        return {concern.node for concern in self.barred if concern.standing is Standing.UNREACHABLE}

    @property
    def saved_ranks(self) -> int:
        """The world size that wrote the checkpoint to restore; 0 for the start and the cold tier."""
        return 1 + max((rank for source in self.sources for rank in source.ranks), default=-1)

    def ranks(self, member: Peer) -> range:
        """The ranks that a member runs."""
        first = sum(other.workers for other in self.members[: self.members.index(member)])
        return range(first, first + member.workers)


class AgentRecord(Record, frozen=True, kw_only=True):
    """What an agent says of itself, under its lease. Epochs in it only rise."""

    run: int
    peer: Peer
    position: int | None = None  # from --node-rank
    command: str = ""  # its script and arguments, with secrets masked; none under torch's own agent
    command_digest: str = ""  # of the true ones
    guest: bool = False  # it lacks the embedded store's secret, so it can be no engine before the first gang
    warm: bool = False
    ready: int = 0  # the epoch whose workers it has started, and whose shards it holds
    done: int = 0  # the epoch whose workers have all exited 0 here
    cause: Cause | None = None  # why it wants an epoch to end
    stopped: int = -1  # the epoch that it has fenced and killed. The fields below are as of then
    worker_port: int = 0  # listening, and never used by an epoch
    holdings: tuple[Holding, ...] = ()
    reached: int = 0
    last_marks: Stall | None = None  # where its workers stood when they were stopped, whether or not they had stalled
    stateful: bool = False
    # What follows is current, and may be taken back.
    expects_state: bool = False  # the code that is on trial has made a `State`, or may be about to
    leaving: str = ""  # the signal that it has had
    stopping: str = ""  # in place of that, a signal for which the whole job is to stop
    cordoned: str = ""  # why its scheduler wants the node cleared
    suspect: str = ""  # what its health probes have found
    slow: str = ""  # by how much one of its ranks straggles
    stall: Stall | None = None
    write_error: str | None = None  # once its part of the job's last cold write is over: why that failed, or ""
    broken_links: tuple[BrokenLink, ...] = ()
    bid: Checkpoint | None = (
        None  # the first step that none of its workers has passed, nor will until the move's is named
    )


class Seal(Record, frozen=True, kw_only=True):
    """Says that every copy of every shard of a checkpoint was acknowledged. Its size is constant."""

    checkpoint: Checkpoint
    ranks: int
    manifest: str
    largest: int = 0  # bytes of a shard, for spares to have ready


class Accusation(Record, frozen=True, kw_only=True):
    """One agent's claim that another is dead (rule 9)."""

    accuser: str
    evidence: str


class Claim(Record, frozen=True, kw_only=True):
    """The shared nodes that one job owns."""

    nodes: tuple[str, ...]


def manifest_hash(checksums: Mapping[int, str]) -> str:
    """The digest of a checkpoint's shard checksums, which the holders' reports can rebuild."""
    return hashlib.sha256(msgspec.json.encode(sorted(checksums.items()))).hexdigest()


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    """JSON; deflated if it is large, so that the record of any gang fits one request to etcd."""
    text = msgspec.json.encode(record)
    return zlib.compress(text, 1) if len(text) > _PLAIN_BYTES else text


def _inflate(value: bytes) -> bytes:
    return zlib.decompressobj().decompress(value, _MAX_INFLATED_BYTES) if value.startswith(b"x") else value


def decode(key: str, value: bytes, kind: type[R]) -> R:
    """Read what `encode` wrote. Raises `RecordError`, which names `key`, if that cannot be done."""
    try:
        value = _inflate(value)
        found = msgspec.json.decode(value, type=Record).format
        if found != FORMAT:
            raise RecordError(f"{key} has format {found}, and this Phalanx reads {FORMAT}; upgrade it")
        return msgspec.json.decode(value, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError, zlib.error) as error:
        raise RecordError(f"{key} in the store is not a Phalanx record ({error})") from None
