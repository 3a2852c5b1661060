import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from phalanx_train.checkpoint.fetch import replicated_ranks
from phalanx_train.protocol.amendment import MAX_BYTES, Amendment, Ring, Stretch, amend, diff, publish
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Cause, Checkpoint, Failure, Fault, Job, Peer, Phase, Source, Spec, encode
from phalanx_train.protocol.view import Seen

KEYS = Keys("job")
BLANK = Job(run=1, key="key", spec=Spec("0", 1, 1), epoch=1)


def peer(index, workers=8):
    return Peer(f"n{index:05}", f"{index:016x}", "127.0.0.1", 1, workers, path=(f"rack{index % 1000 // 16:03}",))


def any_job(rng, pool):
    """Gangs that overlap, in any order and even with repeats, and sources that hold anything."""
    members = tuple(rng.choice([rng.sample, lambda peers, k: rng.choices(peers, k=k)])(pool, rng.randrange(len(pool))))
    holders = rng.choices(pool, k=rng.randrange(8))
    job = replace(BLANK, members=members)
    sources = [
        Source(each, tuple(job.ranks(each) if each in members and rng.random() < 0.7 else rng.sample(range(30), 3)))
        for each in holders
    ]
    failure = Failure(0, 1, rng.random(), message="é\n\0")
    return replace(
        job,
        sources=tuple(sources),
        epoch=rng.randrange(3),
        phase=rng.choice(list(Phase)),
        keepers=tuple(rng.sample(pool, rng.randrange(2))),
        cause=rng.choice([None, Cause(Fault.CRASH, 1, "n", "why", failure)]),
        reached=rng.choice([None, 0, 7]),
    )


def replacement(size, replicas=2):
    """A job, and the Commit that replaces one of its members."""
    before = replace(BLANK, spec=Spec("0", size, size, replicas), members=tuple(map(peer, range(size))))
    survivors = before.members[:3] + before.members[4:]
    sources = [
        Source(each, tuple(sorted([*before.ranks(each), *replicated_ranks(before, each)]))) for each in survivors
    ]
    members = (*survivors[:3], peer(size), *survivors[3:])
    arranged = Ring(before.members).arrange(reversed(sources))
    return Seen(before, 5), replace(before, epoch=2, members=members, restore=Checkpoint(1, 9), sources=arranged)


BASE, COMMIT = replacement(6)
AMENDMENT = encode(diff(BASE, COMMIT))


def test_an_amendment_makes_the_very_record_of_its_base_and_nothing_else_of_another():
    rng, folded = random.Random(0), 0
    for _ in range(500):
        pool = [peer(index, rng.randint(1, 3)) for index in rng.sample(range(64), 8)]
        old, other, new = (any_job(rng, pool) for _ in range(3))
        new = replace(new, sources=rng.choice([new.sources, old.sources, old.sources[::-1]]))
        record, amendment = publish(KEYS, Seen(old, 5), new)
        assert encode(amend(Seen(old, 5), amendment.value)) == record.value == encode(new)
        assert amend(Seen(old, 6), amendment.value) is None
        assert amend(Seen(other, 5), amendment.value) in (None, new)
        folded += any(isinstance(part, Stretch) for part in diff(Seen(old, 5), new).sources or ())
    assert folded > 50


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_replacement_is_told_in_as_few_bytes_in_any_gang(replicas):
    for size in (8, 200):
        base, commit = replacement(size, replicas)
        _, amendment = publish(KEYS, base, commit)
        assert amend(base, amendment.value) == commit and len(amendment.value) < 600


def test_a_change_too_large_to_tell_only_says_that_there_is_one():
    _, amendment = publish(KEYS, BASE, replace(COMMIT, reason=random.Random(0).randbytes(2 * MAX_BYTES).hex()))
    assert amendment.value == encode(Amendment()) and amend(BASE, amendment.value) is None


@given(st.integers(0, len(AMENDMENT)), st.integers(0, 8), st.binary(max_size=8) | st.from_regex(rb"\A-?[0-9]{1,9}\Z"))
def test_a_damaged_amendment_gives_the_record_or_nothing(at, cut, junk):
    assert amend(BASE, AMENDMENT[:at] + junk + AMENDMENT[at + cut :]) in (None, COMMIT)


@pytest.mark.parametrize(
    "forged",
    [
        {"format": 2},
        {"digest": "0" * 32},
        {"fields": {"epoch": Raw(b"3")}},
        {"fields": {"epoch": Raw(b'"two"')}},
        {"fields": {"of a later release": Raw(b"1")}},
        {"fields": {"members": Raw(b"[]")}},
        {"members": (Stretch(-1, 2),)},
        {"members": (Stretch(0, 6),) * 1000},
        {"sources": (Stretch(0, 10**15, (0,)),)},
        {"sources": (Stretch(6, 1, (0,)),)},
        {"sources": (Stretch(0, 6, (0,) * 1000),)},
    ],
)
def test_a_wrong_amendment_gives_nothing(forged):
    assert amend(BASE, AMENDMENT) == COMMIT
    assert amend(BASE, encode(replace(diff(BASE, COMMIT), **forged))) is None
