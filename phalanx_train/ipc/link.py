"""How a worker talks to its agent: small messages, and descriptors, over a Unix socket."""

import contextlib
import os
import select
import socket
import struct
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.shards.buffer import MAX_SHARD_BYTES

M = TypeVar("M", bound=Struct)
Rank = Annotated[int, Meta(ge=0, lt=1 << 24)]
Size = Annotated[int, Meta(gt=0, le=MAX_SHARD_BYTES)]

SOCKET_VARIABLE = "PHALANX_AGENT"
EPOCH_VARIABLE = "PHALANX_EPOCH"
RECOVERABLE_VARIABLE = "PHALANX_RECOVERABLE"  # set if the script's source shows a `recoverable` function
TP_VARIABLE, PP_VARIABLE = "PHALANX_TP", "PHALANX_PP"
MAX_PACKET_BYTES = 8192
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
# The variables that tie a process to a place in the job if its set-up reads them. A group's store is found by the last.
OF_SIZE = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")
OF_RANK = (*OF_SIZE, "RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK")
OF_PLACE = (*OF_RANK, "TORCHELASTIC_RESTART_COUNT", EPOCH_VARIABLE, "TORCHELASTIC_USE_AGENT_STORE")


class Hello(Struct, tag=True):
    """A worker's first message. Answered by `Welcome`, once the checkpoint to restore is known."""

    epoch: int
    rank: int


class WatchHello(Struct, tag=True):
    """As `Hello`, from a worker that only wants the control page."""

    epoch: int
    rank: int


class Welcome(Struct, tag=True):
    """The worker's settings. The control page's descriptor comes with it."""

    local_rank: int
    snapshot_every: int | None
    fence: bool
    saved_ranks: int  # of the checkpoint to restore; 0 at the start
    launch_id: str = ""  # the same in every epoch of this job, and new at a relaunch
    resizable: bool = False
    has_cold_tier: bool = False


class GetShard(Struct, tag=True):
    """Asks for a shard of the checkpoint to restore. Answered by `ShardReady`."""

    rank: Rank
    header_only: bool


class ShardReady(Struct, tag=True):
    """The shard's descriptor comes with this."""


class CheckRoom(Struct, tag=True):
    """Asks whether the vault has room for shards of this size. Answered by `Granted`, without a buffer."""

    size: Size


class Reserve(Struct, tag=True):
    """Asks for a buffer for the snapshot of `step`. Answered by `Granted`."""

    step: int
    size: Size


class Granted(Struct, tag=True):
    """Lets the worker go on. After `Reserve` a buffer comes with it, unless the job is stopping."""

    serial: int


class Written(Struct, tag=True):
    """Says that the reserved buffer holds the snapshot."""

    final: bool = False  # the script has left its loop, so this is to be sealed only if the workers succeed


class Dropped(Struct, tag=True):
    """In place of `Written`: the buffer does not hold the step's state, and training goes on."""


class Diverged(Struct, tag=True):
    """In place of `Written`: the weights are no longer finite. It counts as a crash of the worker."""

    message: str


class AwaitDue(Struct, tag=True):
    """Waits until the agents have chosen the step of the next snapshot. Answered by `Granted`."""


class Admit(Struct, tag=True):
    """Waits until a planned move has named its step; if `halted`, until it is called off. Answered by `Granted`."""

    halted: bool


class Passed(Struct, tag=True):
    """Says that the worker has reached a milestone of its recovery."""

    milestone: Literal["restore", "first step"]


class Fatal(Struct, tag=True):
    """The worker is about to die of something that a restart cannot mend."""

    message: str


class Failed(Struct, tag=True):
    """An exception has ended the script of a worker that started cold. The connection lasts as long as its process."""

    epoch: int
    rank: int
    message: str


class Reads(Struct, tag=True):
    """A set-up is about to read a variable that the launcher sets. Answered by `Launch`, once the value is known."""

    pid: int
    variable: str


class Waiting(Struct, tag=True):
    """A process has come to the call of its `recoverable` function. Answered by `Launch`, once it has a rank."""

    pid: int
    forked_from: int = 0  # the process that it is a standby for
    is_bound: bool = False  # its set-up has made a process group or a State
    has_started_cuda: bool = False
    is_watched: bool = True  # it has sent `Reads` for each variable that its set-up read
    private_bytes: int = 0
    obstacle: str = ""  # why it will not be able to leave the function


class Runs(Struct, tag=True):
    """One of the script's own modules, which the set-up has imported. These follow `Waiting`."""

    file: bytes
    stamp: tuple[int, int] | None  # when it was written, and its size


class Launch(Struct, tag=True):
    """The launcher's variables. A process that is new to its rank also gets descriptors for its stdout and stderr."""

    env: dict[bytes, bytes]
    has_standby: bool = False  # another waits for this rank already, so this process need not leave a fork


class Fork(Struct, tag=True):
    """The agent's word to a standby to fork another, so that none need be made during a recovery."""


class Leave(Struct, tag=True):
    """The agent's word to a worker inside its function that the epoch is over. Answered by `Quiet` or `CannotStay`."""


class Quiet(Struct, tag=True):
    """Nothing that the worker began in its epoch goes on. Answered by `Launch`, once it has a rank again."""


class CannotStay(Struct, tag=True):
    """The worker is to be killed at the end of its epoch."""

    reason: str


class CleansUp(Struct, tag=True):
    """The script goes on after its function, and may delete what the set-up made and its forks rely on."""


class Caught(Struct, tag=True):
    """An exception has ended the script's function."""

    at: float
    message: str
    trace: str


class Refused(Struct, tag=True):
    """The answer to any request that the agent will not serve."""

    reason: str
    stale: bool = True  # or else it is the state that is at fault


_OfSnapshots = CheckRoom | Reserve | Written | Dropped | Diverged | AwaitDue
_OfRecoverables = Reads | Waiting | Runs | Quiet | CannotStay | CleansUp | Caught
Request = Hello | WatchHello | GetShard | _OfSnapshots | Admit | Passed | Fatal | Failed | _OfRecoverables


def socket_address(name: str) -> str:
    """The address of the agent's socket. It is in the abstract namespace, which leaves no file behind."""
    return "\0" + name


def credentials(connection: socket.socket) -> tuple[int, ...]:
    """The pid, the uid and the gid of the process at the other end."""
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def is_own_user(connection: socket.socket) -> bool:
    """Whether this user is at the other end. The abstract namespace has no permissions."""
    return credentials(connection)[1] == os.geteuid()


class AgentLink:
    """A worker's connection to its agent. A call raises `StaleEpochError` if the agent has gone."""

    def __init__(self, name: str, epoch: int) -> None:
        self._epoch = epoch
        self._replies = msgspec.msgpack.Decoder(Welcome | ShardReady | Granted | Launch | Fork | Leave | Refused)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)  # whatever default the script has set
        try:
            self._socket.connect(socket_address(name))
        except OSError:
            raise self._gone() from None

    def tell(self, message: Request) -> None:
        """Send a message that has no answer."""
        try:
            self._socket.send(msgspec.msgpack.encode(message))
        except ConnectionError:
            raise self._gone() from None

    def ask(self, request: Request, expected: type[M]) -> tuple[M, list[int]]:
        """Send a request, and return the reply and its descriptors. The agent ends any wait when the epoch ends."""
        self.tell(request)
        return self.receive(expected)

    def receive(self, *expected: type[M]) -> tuple[M, list[int]]:
        """Wait for the agent's next message, and return it and its descriptors."""
        try:
            packet, fds, _, _ = socket.recv_fds(self._socket, MAX_PACKET_BYTES, 2)
        except ConnectionError:
            raise self._gone() from None
        for fd in fds:
            os.set_inheritable(fd, False)
        if not packet:
            raise self._gone()
        reply = self._replies.decode(packet)
        if not isinstance(reply, expected):
            raise (StaleEpochError if reply.stale else StateError)(reply.reason)
        return reply, fds

    def has_news(self, timeout: float) -> bool:
        """Wait until `receive` would not block, and say whether that came in time."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def close(self) -> None:
        """Close the connection."""
        self._socket.close()

    def shut_down(self) -> None:
        """End the connection, also for a thread that waits in `receive`, and for forks that have inherited it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def keep_open(self) -> None:
        """Leave the connection open until the process ends, which may be long after Python closes its files."""
        self._socket.detach()

    def _gone(self) -> StaleEpochError:
        return StaleEpochError(f"the agent that started this worker in RRP epoch {self._epoch} no longer answers it")
