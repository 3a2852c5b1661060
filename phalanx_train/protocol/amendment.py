"""How a rewrite of the job's record reaches every agent, in a size that does not depend on the gang's.

An amendment is only a short way to say what the record is. It names its base and the digest of its result, so an agent
either arrives at the very record that is in the store, or knows that it has to read it.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Job, Peer, Record, RecordError, Source, decode, encode
from phalanx_train.protocol.view import Seen
from phalanx_train.store.types import Put

T = TypeVar("T", Peer, Source)

MAX_BYTES = 128 << 10  # it shares a request with the record
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Job) if field.name not in ("members", "sources")}


class Stretch(Struct, frozen=True, omit_defaults=True):
    """Consecutive members of the base: in rank order among members, and in the order of its `Ring` among sources."""

    first: int
    count: int
    offsets: tuple[int, ...] = ()  # each of these sources holds the shards of the members so far round the ring


class Amendment(Record, frozen=True, kw_only=True):
    """The difference between one record of the job and the next."""

    base: int = 0  # the revision of the record that it changes. With 0 it only says that there is a new one
    digest: str = ""  # of the record that results
    fields: dict[str, Raw] = msgspec.field(default_factory=dict)  # those that have changed, but for the next two
    members: tuple[Stretch | list[Peer], ...] | None = None
    sources: tuple[Stretch | list[Source], ...] | None = None


class Ring:
    """A gang in the order of its domains. Replicas go a fixed way round it, so every member's holdings look alike."""

    def __init__(self, members: Sequence[Peer]) -> None:
        order = sorted(range(len(members)), key=lambda index: members[index].rack)
        firsts = list(accumulate((member.workers for member in members), initial=0))
        self._peers = [members[index] for index in order]
        self._ranks = [range(firsts[index], firsts[index + 1]) for index in order]

    def arrange(self, sources: Iterable[Source]) -> tuple[Source, ...]:
        """Sort sources into the order that folds best."""
        places = _places(self._peers)
        return tuple(sorted(sources, key=lambda source: places.get(source.peer, len(places))))

    def fold(self, sources: Iterable[Source]) -> Iterator[Stretch | Source]:
        """Shorten each source that follows the ring's pattern to a `Stretch`."""
        places, size = _places(self._peers), len(self._peers)
        owners = {rank: place for place, ranks in enumerate(self._ranks) for rank in ranks}
        for source in sources:
            if (place := places.pop(source.peer, None)) is not None:
                offsets = tuple(sorted({(owners[rank] - place) % size for rank in source.ranks if rank in owners}))
                if self._source(place, offsets) == source:
                    yield Stretch(place, 1, offsets)
                    continue
            yield source

    def unfold(self, stretch: Stretch) -> list[Source]:
        """The sources that a stretch stands for."""
        return [self._source(place, stretch.offsets) for place in range(stretch.first, stretch.first + stretch.count)]

    def _source(self, place: int, offsets: tuple[int, ...]) -> Source:
        ranks: list[int] = []
        for offset in offsets:
            ranks += self._ranks[(place + offset) % len(self._ranks)]
        return Source(self._peers[place], tuple(sorted(ranks)))


def publish(keys: Keys, base: Seen[Job] | None, job: Job) -> tuple[Put, Put]:
    """The writes that make `job` the record, in a transaction that is guarded by the revision of `base`."""
    amendment = encode(diff(base, job)) if base else b""
    if not 0 < len(amendment) <= MAX_BYTES:
        amendment = encode(Amendment())
    return Put(keys.job, encode(job)), Put(keys.amendment, amendment)


def diff(base: Seen[Job], job: Job) -> Amendment:
    """The amendment that makes `job` of `base`."""
    old = base.record
    changed = {name: getattr(job, name) for name in _TYPES if getattr(job, name) != getattr(old, name)}
    return Amendment(
        base=base.revision,
        digest=_digest(job),
        fields={name: Raw(msgspec.json.encode(value)) for name, value in changed.items()},
        members=None if job.members == old.members else _joined(_kept(old.members, job.members)),
        sources=None if job.sources == old.sources else _joined(Ring(old.members).fold(job.sources)),
    )


def amend(base: Seen[Job], value: bytes) -> Job | None:
    """The record that a stored amendment makes of `base`; None if it is for another base, or cannot be trusted."""
    old = base.record
    try:
        amendment = decode("the amendment", value, Amendment)
        changes = {name: msgspec.json.decode(raw, type=_TYPES[name]) for name, raw in amendment.fields.items()}
    except (RecordError, msgspec.DecodeError, UnicodeError, KeyError):
        return None
    members, sources = amendment.members, amendment.sources
    if amendment.base != base.revision or not all(_fit(parts or (), len(old.members)) for parts in (members, sources)):
        return None
    if members is not None:
        stretches = (old.members[p.first : p.first + p.count] if isinstance(p, Stretch) else p for p in members)
        changes["members"] = tuple(member for stretch in stretches for member in stretch)
    if sources is not None:
        ring = Ring(old.members)
        unfolded = (ring.unfold(part) if isinstance(part, Stretch) else part for part in sources)
        changes["sources"] = tuple(source for stretch in unfolded for source in stretch)
    job = replace(old, **changes)
    return job if _digest(job) == amendment.digest else None


def _digest(job: Job) -> str:
    return hashlib.sha256(msgspec.json.encode(job)).hexdigest()[:32]


def _places(peers: Sequence[Peer]) -> dict[Peer, int]:
    return {peer: place for place, peer in enumerate(peers)}


def _kept(before: Sequence[Peer], after: Sequence[Peer]) -> Iterator[Stretch | Peer]:
    places = _places(before)
    return (Stretch(places.pop(member), 1) if member in places else member for member in after)


def _joined(parts: Iterable[Stretch | T]) -> tuple[Stretch | list[T], ...]:
    joined: list[Stretch | list[T]] = []
    for part in parts:
        last = joined[-1] if joined else None
        if isinstance(last, Stretch) and part == Stretch(last.first + last.count, 1, last.offsets):
            joined[-1] = Stretch(last.first, last.count + 1, last.offsets)
        elif isinstance(part, Stretch):
            joined.append(part)
        elif isinstance(last, list):
            last.append(part)
        else:
            joined.append([part])
    return tuple(joined)


def _fit(parts: Iterable[object], size: int) -> bool:
    """Whether the stretches lie within a gang of `size`, and name no more members than it has."""
    stretches = [part for part in parts if isinstance(part, Stretch)]
    within = all(0 <= each.first < each.first + each.count <= size >= len(each.offsets) for each in stretches)
    return within and sum(each.count for each in stretches) <= size
