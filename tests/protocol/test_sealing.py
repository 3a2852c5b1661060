"""The sealer's decisions, as tables. The job has two ranks, and its epoch restores step 2."""

import pytest

from phalanx_train.protocol import sealing
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Checkpoint, Job, Peer, Phase, Seal, Spec, decode, manifest_hash
from phalanx_train.protocol.sealing import Action, Retention
from phalanx_train.protocol.view import Seen

RESTORED = Checkpoint(1, 2)
MEMBERS = tuple(Peer(node, node, "host", 1, 1) for node in "ab")
JOB = Job(run=1, key="k", spec=Spec("0", 2, 2), epoch=2, phase=Phase.RUN, members=MEMBERS, restore=RESTORED)
CHECKSUMS = {0: "sum 0", 1: "sum 1"}


def at(step):
    return Checkpoint(2, step)


def after(events):
    """The state after events such as `ack 3 0 1, submit 3`: a verb, its step, and for `ack` the ranks."""
    state = sealing.initial(JOB)
    for verb, *words in map(str.split, events.split(",")):
        step, *ranks = map(int, words or [0])
        match verb:
            case "ack" | "busy":  # the second from a node that is still writing to the cold tier
                checksums = {rank: f"sum {rank}" for rank in ranks}
                state = sealing.acknowledge(state, at(step), checksums, archiving=verb == "busy")
            case "abandon" | "submit":
                state = getattr(sealing, verb)(state, at(step))
            case "settle" | "due":  # the second when a cold checkpoint is due
                state = sealing.settle(state, at(step), cold_is_due=verb == "due")
            case "halt":
                state = sealing.halt_after(state, step)
            case "last":
                state = sealing.submit_last(state, at(step), CHECKSUMS)
            case _:
                state = getattr(sealing, verb)(state)
    return state


SENT = "ack 3 0 1, submit 3"
IN_DOUBT = f"{SENT}, unanswered, settle 3"
SEALED = f"{SENT}, landed, settle 3"


@pytest.mark.parametrize(
    ("events", "step", "store_is_down", "action"),
    [
        pytest.param("ack 3 0", 3, False, None, id="waits for every rank"),
        pytest.param("ack 3 0", 3, True, None, id="waits for every rank in an outage"),
        pytest.param("ack 3 0, ack 3 0", 3, False, None, id="counts a rank once"),
        pytest.param("ack 3 0 2", 3, False, None, id="ignores a rank outside the job"),
        pytest.param("ack 3 0, ack 3 1", 3, False, Action.SEAL, id="seals a complete snapshot"),
        pytest.param(SENT, 3, False, None, id="waits for the store's answer"),
        pytest.param(f"{SENT}, ack 3 1", 3, False, None, id="waits on when a request is repeated"),
        pytest.param(f"{SENT}, landed", 3, False, Action.SETTLE, id="answers once the seal has landed"),
        pytest.param(f"{SENT}, unanswered", 3, False, Action.SETTLE, id="trains on without an answer"),
        pytest.param(SENT, 3, True, Action.SETTLE, id="trains on in an outage"),
        pytest.param("abandon 3", 3, False, Action.SETTLE, id="answers an abandoned snapshot"),
        pytest.param("ack 3 0, abandon 4", 3, False, Action.SETTLE, id="abandons the earlier ones too"),
        pytest.param("ack 4 0, abandon 5, abandon 3", 4, False, Action.SETTLE, id="takes no abandonment back"),
        pytest.param("ack 4 0, abandon 3", 4, False, None, id="does not abandon a later one"),
        pytest.param("ack 3 0 1, abandon 3", 3, False, Action.SEAL, id="seals what is complete, though abandoned"),
        pytest.param(f"ack 1 0, {SEALED}", 1, False, Action.SETTLE, id="stops waiting for an overtaken one"),
        pytest.param(f"ack 1 0 1, {SEALED}", 1, False, Action.SETTLE, id="never seals an overtaken one"),
        pytest.param(f"{IN_DOUBT}, ack 4 0 1", 4, False, Action.SETTLE, id="has one seal in doubt at a time"),
        pytest.param(f"{IN_DOUBT}, landed, ack 4 0 1", 4, False, Action.SEAL, id="seals again after the doubt"),
        pytest.param(f"{IN_DOUBT}, halt 4, ack 4 0 1", 4, True, None, id="does not skip a move's step"),
        pytest.param(f"{IN_DOUBT}, halt 4, ack 4 0 1, landed", 4, False, Action.SEAL, id="seals a move's step"),
        pytest.param(f"{IN_DOUBT}, halt 5, ack 4 0 1", 4, False, Action.SETTLE, id="skips a step before a move's"),
    ],
)
def test_the_next_action(events, step, store_is_down, action):
    assert sealing.next_action(after(events), at(step), store_is_down) is action


@pytest.mark.parametrize(
    ("events", "keep"),
    [
        (SENT, Retention(at(0), RESTORED)),
        (SEALED, Retention(at(3), at(3))),
        (IN_DOUBT, Retention(at(3), RESTORED, doubtful=at(3))),
        (f"{IN_DOUBT}, ack 4 0 1, settle 4", Retention(at(4), RESTORED, doubtful=at(3))),
        (f"{IN_DOUBT}, landed, abandon 4, settle 4", Retention(at(4), at(3))),
        (f"ack 1 0, {SEALED}, settle 1", Retention(at(3), at(3))),
        (f"{SENT}, landed, due 3", Retention(at(3), at(3), cold=True)),
        (f"{SENT}, unanswered, due 3", Retention(at(3), RESTORED, doubtful=at(3))),
        (f"{SEALED}, abandon 4, due 4", Retention(at(4), at(3))),
        (f"busy 3 0, {SENT}, landed, due 3", Retention(at(3), at(3))),
        (f"busy 3 0, {SEALED}, ack 4 0 1, submit 4, landed, due 4", Retention(at(4), at(4), cold=True)),
        ("abandon 3, settle 3, last 3", Retention(at(3), RESTORED, doubtful=at(3))),
    ],
)
def test_what_the_vaults_are_told_to_keep(events, keep):
    assert after(events).keep == keep


@pytest.mark.parametrize("late", ["ack 3 1", "busy 1 0", "abandon 3", "last 3"])
def test_a_late_request_about_a_sealed_step_changes_nothing(late):
    assert after(f"{SEALED}, {late}") == after(SEALED)


@pytest.mark.parametrize(
    ("events", "step", "settled"),
    [
        (SENT, 3, False),
        (IN_DOUBT, 3, False),
        (f"{IN_DOUBT}, landed", 3, True),
        (SEALED, 3, True),
        (SEALED, 4, False),
        ("abandon 3, settle 3", 3, True),
    ],
)
def test_whether_a_move_may_end_the_epoch(events, step, settled):
    assert sealing.has_settled(after(events), step) == settled


@pytest.mark.parametrize("events", ["ack 4 1, ack 4 0, submit 4", "abandon 4, settle 4, last 4"])
def test_the_seal_has_every_checksum_and_the_largest_size_and_spares_the_previous_seal(events):
    state, keys = after(f"{SEALED}, {events}"), Keys("job")
    for largest in (70, 50):
        state = sealing.acknowledge(state, at(5), {}, largest)
    put, delete = sealing.transaction(state, keys, Seen(JOB, 9)).writes
    manifest = manifest_hash(CHECKSUMS)
    assert decode(put.key, put.value, Seal) == Seal(checkpoint=at(4), ranks=2, manifest=manifest, largest=70)
    assert delete.span == keys.seals_before(at(3))


@pytest.mark.parametrize(
    ("steps", "saved", "problem"),
    [
        ((7, 7, 7), (0, 1, 2), ""),
        ((0, 0, 0), (), ""),
        ((7, 7, 7), (0, 2), "rank 1 has no snapshot of its last step, 7"),
        ((7, 9, 7), (0, 1, 2), "rank 1 committed step 9, and rank 0 stopped at step 7"),
        ((7, 7, 0), (0, 1), "rank 2 stopped at step 0"),
    ],
)
def test_whether_the_last_step_can_be_sealed(steps, saved, problem):
    found = sealing.why_unsaveable(dict(enumerate(steps)), saved)
    assert problem in found and bool(found) == bool(problem)
