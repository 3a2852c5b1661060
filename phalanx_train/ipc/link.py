"""How a worker talks to its agent: small messages, and descriptors, over a Unix socket."""

import os
import socket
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
TP_VARIABLE, PP_VARIABLE = "PHALANX_TP", "PHALANX_PP"
MAX_PACKET_BYTES = 8192


class Hello(Struct, tag=True):
    epoch: int
    rank: int


class WatchHello(Struct, tag=True):
    """As `Hello`, from a worker that only wants the control page."""

    epoch: int
    rank: int


class Welcome(Struct, tag=True):
    """Comes with the control page."""

    local_rank: int
    snapshot_every: int | None
    fence: bool
    saved_ranks: int  # of the checkpoint to restore; 0 at the start
    launch_id: str = ""  # the same in every epoch of this job, and new at a relaunch
    resizable: bool = False
    has_cold_tier: bool = False


class Borrow(Struct, tag=True):
    """A shard of the checkpoint to restore. Answered by `Lent`, which comes with it."""

    rank: Rank
    header_only: bool


class Lent(Struct, tag=True):
    pass


class Weigh(Struct, tag=True):
    """Whether there would be room for shards of this size. Answered by `Granted`, without a buffer."""

    size: Size


class Reserve(Struct, tag=True):
    step: int
    size: Size


class Granted(Struct, tag=True):
    """Comes with the buffer to write the snapshot into, unless the job is stopping and wants no more."""

    serial: int


class Written(Struct, tag=True):
    final: bool = False  # the script has left its loop, so this is to be sealed only if the workers succeed


class Dropped(Struct, tag=True):
    """In place of `Written`: the buffer does not hold the step's state, and training goes on."""


class Diverged(Struct, tag=True):
    """In place of `Written`: the weights are no longer finite. It counts as a crash of the worker."""

    message: str


class AwaitDue(Struct, tag=True):
    """Answered by `Granted`, once the agents have chosen the step of the next snapshot."""


class Admit(Struct, tag=True):
    """Answered by `Granted`, once a planned move has named its step; or, for a `halted` worker, is called off."""

    halted: bool


class Passed(Struct, tag=True):
    milestone: Literal["restore", "first step"]


class Fatal(Struct, tag=True):
    """The worker is about to die of something that a restart cannot mend."""

    message: str


class Failed(Struct, tag=True):
    """An exception has ended the script of a worker that started cold. The connection lasts as long as its process."""

    epoch: int
    rank: int
    message: str


class Refused(Struct, tag=True):
    reason: str
    stale: bool = True  # or else it is the state that is at fault


_OfSnapshots = Weigh | Reserve | Written | Dropped | Diverged | AwaitDue
Request = Hello | WatchHello | Borrow | _OfSnapshots | Admit | Passed | Fatal | Failed


def socket_address(name: str) -> str:
    """In the abstract namespace, which leaves no file behind."""
    return "\0" + name


class AgentLink:
    def __init__(self, name: str, epoch: int) -> None:
        self._epoch = epoch
        self._replies = msgspec.msgpack.Decoder(Welcome | Lent | Granted | Refused)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)  # whatever default the script has set
        try:
            self._socket.connect(socket_address(name))
        except OSError:
            raise self._gone() from None

    def tell(self, message: Request) -> None:
        try:
            self._socket.send(msgspec.msgpack.encode(message))
        except ConnectionError:
            raise self._gone() from None

    def ask(self, request: Request, expected: type[M]) -> tuple[M, list[int]]:
        """The agent's reply and the descriptors in it. The agent ends any wait when the epoch ends."""
        self.tell(request)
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

    def close(self) -> None:
        self._socket.close()

    def keep_open(self) -> None:
        """Until the process ends, which may be long after the interpreter has closed its files."""
        self._socket.detach()

    def _gone(self) -> StaleEpochError:
        return StaleEpochError(f"the agent that started this worker in RRP epoch {self._epoch} no longer answers it")
