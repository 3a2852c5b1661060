"""What release 0.2.0 stored still opens whole. Its own code wrote the files in 0.2.0/: never write them again.

`report.json` is what its `phalanx report --json` made of `events.jsonl`. The other two map etcd's keys to their values.
"""

import json
from pathlib import Path

import msgspec
import pytest

from phalanx_launcher.cli.main import run_operator
from phalanx_launcher.cli.report.reader import Reader
from phalanx_launcher.k8s.gang.allocation import QUEUE, Queue, hold, read_claim
from phalanx_launcher.k8s.gang.decide import Evict, Pin, pod_actions
from phalanx_launcher.observe.tally import EffectiveTime, effective, tally_in
from phalanx_train.protocol.keys import CLAIMS, Keys
from phalanx_train.protocol.records import Job, Phase, Spec, decode, encode
from phalanx_train.store.types import Entry
from tests.k8s.gang.test_decisions import Model

FOLDER = Path(__file__).with_name("0.2.0")


def records(name):
    return {key: json.dumps(value).encode() for key, value in json.loads((FOLDER / name).read_text()).items()}


def without_additions(new, old):
    """`new`, less the fields that later releases have added at any depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old))
    return new


def without_detail(fields):
    return {key: value for key, value in fields.items() if key != "detail"}


def assert_nothing_is_lost(new, old):
    assert without_additions(json.loads(new), json.loads(old)) == json.loads(old)


def test_every_kind_of_event_is_read_and_is_still_written_under_its_name():
    reader = Reader()
    events = list(reader.events([FOLDER / "events.jsonl"]))
    lines = (FOLDER / "events.jsonl").read_text().splitlines()
    assert not reader.notices
    assert len({type(event) for event in events}) == 13
    for event, line in zip(events, lines, strict=True):
        assert_nothing_is_lost(msgspec.json.encode(event), line)


def test_the_event_log_gives_the_same_report(tmp_path):
    assert run_operator(["report", str(FOLDER / "events.jsonl"), "--json", "-o", str(tmp_path / "report.json")]) == 0
    # How the report words a `detail` is free to change.
    old = json.loads((FOLDER / "report.json").read_text(), object_hook=without_detail)
    assert_nothing_is_lost((tmp_path / "report.json").read_text(), json.dumps(old))


@pytest.mark.parametrize(
    ("job_id", "phase", "sealed", "expected"),
    [
        ("stateful", Phase.RUN, 150, EffectiveTime(elapsed=100.0, kept=86.0, ran=None)),
        ("stateful", Phase.PLAN, 130, EffectiveTime(elapsed=110.0, kept=68.0, ran=None)),
        ("plain", Phase.RUN, 0, EffectiveTime(elapsed=50.0, kept=None, ran=45.0)),
    ],
)
def test_a_tally_gives_the_same_effective_time(job_id, phase, sealed, expected):
    key = Keys(job_id).tally
    stored = records("tally.json")[key]
    tally = tally_in([Entry(key, stored, 1)], run=1)
    assert_nothing_is_lost(encode(tally), stored)
    job = Job(run=1, key="k", spec=Spec("0.2.0", 2, 2), epoch=2, phase=phase)
    assert effective(tally, job, sealed, now=1_790_000_110.0) == expected


def test_the_controllers_records_are_read_and_are_still_written_under_their_keys():
    stored = records("controller.json")
    written = {QUEUE: encode(decode(QUEUE, stored[QUEUE], Queue))}
    for key in filter(CLAIMS.holds, stored):
        written |= {put.key: put.value for put in hold(read_claim(key, stored[key]))}
    assert written.keys() == stored.keys()
    for key, value in stored.items():
        assert_nothing_is_lost(written[key], value)


def test_the_controller_goes_on_from_its_records():
    model = Model("a1 a2 a3 a4 b1 b2 b3 b4 b5")
    model.store = {key: (value, 1) for key, value in records("controller.json").items()}
    for name, size in (("running", 3), ("stuck", 2)):
        model.claim(name, size)
    world = model.world()
    assert world.taken == {"a1", "a2", "a3", "b1", "b2", "b3"}
    assert world.queue.record.overtaken == {"uid-large": 1}
    todo = {
        (type(pod_action), pod_action.pod.uid, pod_action.node)
        for gang in world.gangs
        for pod_action in pod_actions(gang)
    }
    pins = {(Pin, f"running-{number}", f"a{number}") for number in (1, 2, 3)}
    assert todo == pins | {(Evict, "stuck-5", "b1"), (Evict, "stuck-6", "b2")}
    # A seat is stored as an array, so its fields must also keep their order.
    seat = world.gangs[-1].allocation.record.seats[0]
    assert (seat.path, seat.nvlink) == (("b",), "clique-b")
