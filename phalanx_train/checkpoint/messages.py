"""What vaults and the sealer say to each other. Every request carries the sender's epoch as its token."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from phalanx_train.ipc.link import Rank, Size
from phalanx_train.net.streams import MAX_STREAMS
from phalanx_train.protocol.records import Checkpoint
from phalanx_train.protocol.sealing import Retention
from phalanx_train.shards.buffer import MAX_SHARD_BYTES


class PutShard(Struct, tag=True):
    """Offers a shard to a holder. Answered by `Proceed`, after which the bytes follow, and then by `Stored`."""

    checkpoint: Checkpoint  # its epoch is the token
    rank: Rank
    size: Size
    checksum: str
    keep: Retention  # the sender may have heard of a seal before the receiver has


class FetchShard(Struct, tag=True):
    """Asks for a shard. Answered by `ShardMissing`, or by `Sending` and the bytes."""

    token: int
    checkpoint: Checkpoint
    rank: Rank
    verify: bool = False  # a copy has arrived corrupt, so the holder is to test its own first


class FetchHeader(FetchShard):
    """As `FetchShard`, for the shard's header alone. That has no checksum."""


class Attach(Struct, tag=True):
    """Makes a connection one of a transfer's streams. It gets no answer, and is closed when the transfer ends."""

    ticket: int  # which stands for the token
    stream: int


class Acknowledge(Struct, tag=True):
    """Every copy of one node's shards is stored. Answered by `Settled`, once all nodes have said so."""

    checkpoint: Checkpoint  # its epoch is the token
    checksums: dict[Rank, str]
    largest: Annotated[int, Meta(ge=0, le=MAX_SHARD_BYTES)] = 0  # the size of its largest shard
    archiving: bool = False  # the node is still writing an earlier checkpoint to the cold tier


class Abandon(Struct, tag=True):
    """Stop waiting for ranks that have not taken this snapshot, or an earlier one. Answered by `Settled`."""

    checkpoint: Checkpoint  # its epoch is the token


class Vote(Struct, tag=True):
    """Gives a member's value in one round. Answered by `Greatest`, once every member has voted."""

    token: int
    round: int
    member: int
    value: tuple[int | float, ...]


class Greatest(Struct, tag=True):
    """The greatest value of a round of votes."""

    value: tuple[int | float, ...]


class Finish(Struct, tag=True):
    """One member's workers have all succeeded, and its shards are replicated. Answered by `Finished`."""

    token: int
    member: int
    steps: dict[Rank, int]  # the last that each rank committed in this epoch
    checksums: dict[Rank, str]  # of the shards of those steps


class Finished(Struct, tag=True):
    """Answers `Finish`: the last member's once the last step is sealed, and the others' at once."""

    problem: str  # why that step cannot be sealed


class AskRestoreSource(Struct, tag=True):
    """Asks the first member which cold checkpoint the epoch restores. Answered by `Chosen`."""

    token: int


class Chosen(Struct, tag=True):
    """The cold checkpoint that the epoch restores."""

    folder: str  # "" for the start


class Streams(Struct, frozen=True, array_like=True):
    """The connections that a shard's bytes take. The request's own is the first, and the caller attaches the rest."""

    count: Annotated[int, Meta(ge=1, le=MAX_STREAMS)] = 1
    ticket: int = 0


class Proceed(Struct, tag=True):
    """Tells the sender of `PutShard` to send the bytes."""

    streams: Streams


class Stored(Struct, tag=True):
    """Says that the vault has the shard."""


class ShardMissing(Struct, tag=True):
    """Says that the vault has no good copy of the shard."""


class Sending(Struct, tag=True):
    """Announces the bytes of a shard or a header."""

    size: Size
    checksum: str
    streams: Streams = Streams()


class Settled(Struct, tag=True):
    """Says that a snapshot is sealed, abandoned or skipped, and what the vaults must now keep."""

    keep: Retention


class Stale(Struct, tag=True):
    """The answer to any request whose epoch is over."""


Reply = Proceed | Stored | ShardMissing | Sending | Settled | Greatest | Finished | Chosen | Stale
REPLY: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)
