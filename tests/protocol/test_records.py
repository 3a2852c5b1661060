import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    Checkpoint,
    Claim,
    Job,
    RecordError,
    Seal,
    decode,
    encode,
)
from tests.protocol.stage import running

names = st.text(st.characters(codec="utf-8"), min_size=1)
checkpoints = st.builds(Checkpoint, st.integers(0, 10**9), st.integers(0, 10**12))
JOB = running().job


@given(names, names, names)
def test_no_name_reaches_into_another_jobs_keys(job_id, suffix, node):
    ours, theirs = Keys(job_id), Keys(job_id + suffix)
    assert Keys.of(ours.agent(node)) == Keys.of(ours.claim) == ours
    assert ours.agents.holds(ours.agent(node))
    assert not ours.everything.holds(theirs.agent(node))


@given(checkpoints, checkpoints)
def test_seals_sort_as_their_checkpoints_do(one, other):
    keys = Keys("job")
    assert keys.seals_before(one).holds(keys.seal(other)) == (other < one)
    assert keys.seals_after(one).holds(keys.seal(other)) == (other > one)


def keeps(now, stored):
    """Whether every stored value is there. Later fields are more keys, or nulls at the end of an array."""
    if isinstance(stored, dict):
        return all(key in now and keeps(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        later = now[len(stored) :]
        return len(now) >= len(stored) and all(map(keeps, now, stored)) and later == [None] * len(later)
    return now == stored


def test_the_records_of_the_first_release_open_whole():
    kinds = {"board/job": Job, "accused/": Accusation, "agents/": AgentRecord, "seals/": Seal, "claims/": Claim}
    stored = json.loads(Path(__file__).with_name("version-1.json").read_text())
    opened = set()
    for key, record in stored.items():
        (kind,) = (kind for part, kind in kinds.items() if part in key)
        now = json.loads(encode(decode(key, json.dumps(record).encode(), kind)))
        assert keeps(now, record), (now, record)
        opened.add(kind)
    assert opened == set(kinds.values())


def test_a_record_of_a_later_format_is_refused_by_name():
    assert decode("k", encode(JOB), Job) == JOB
    with pytest.raises(RecordError, match="k has format 2"):
        decode("k", encode(JOB).replace(b'"format":1', b'"format":2'), Job)


@given(st.integers(0, len(encode(JOB))), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_record_is_read_or_refused_and_nothing_else(at, cut, junk):
    with contextlib.suppress(RecordError):
        assert isinstance(decode("k", encode(JOB)[:at] + junk + encode(JOB)[at + cut :], Job), Job)
