"""What an agent writes to its event log, and how."""

import fcntl
import logging
from types import SimpleNamespace

from msgspec.structs import replace

from phalanx_launcher.observe.emitter import EventEmitter
from phalanx_launcher.observe.log_writer import EventLogWriter
from phalanx_train.protocol.records import AgentRecord, Checkpoint, Concern, Job, Move, Peer, Phase, Spec, Standing
from tests.observe.looks import json_lines


def test_writers_share_a_file_after_a_torn_line_and_past_a_frozen_lock(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text('{"torn')
    with path.open() as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        first = EventLogWriter(path)
        first.append(b"first")
        first.close()
    lines = {letter: letter * 20_000 for letter in "abc"}
    log_writers = {letter: EventLogWriter(path) for letter in lines}
    for letter in [*lines] * 50:
        log_writers[letter].append(lines[letter].encode())
    for log_writer in log_writers.values():
        log_writer.close()
    written = path.read_text().splitlines()
    assert written[:2] == ['{"torn', "first"] and sorted(written[2:]) == sorted([*lines.values()] * 50)


def test_each_change_is_one_event_and_seals_are_few(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("phalanx_train"), "propagate", False)  # xdist cannot report a surrogate
    me = Peer("a", "1", "host", 1, 2)
    job = Job(run=1, key="k", spec=Spec("", 1, 1), epoch=1, phase=Phase.RUN, members=(me,))
    settings = SimpleNamespace(job_id="j", node="a", workers=2, path=())
    view = SimpleNamespace(job=job, record=AgentRecord(run=1, peer=me), seen=SimpleNamespace(revision=1))
    emitter = EventEmitter(settings, EventLogWriter(tmp_path / "log"))
    emitter.catch_up(view)
    for step in range(1, 100):
        emitter.progressed(Checkpoint(1, step), None, is_last=False)
    view.record = replace(view.record, suspect="Xid 79\n\x1b[2J")
    view.job = replace(job, move=Move("a", "it is suspect"), barred=(Concern("b", Standing.DRAINED),))
    emitter.catch_up(view)
    emitter.catch_up(view)
    logging.getLogger("phalanx_train.anything").warning("cannot read %s", "caf\udce9")
    view.job = job
    emitter.end(0, view)
    logging.getLogger("phalanx_train.anything").warning("too late")

    text = (tmp_path / "log").read_text()
    events = json_lines(text)
    assert text.replace("\n", "").isprintable()
    assert [event["event"] for event in events] == [
        *("start", "epoch", "phase", "role", "seal", "move", "concern", "concern", "role", "log", "cleared", "exit")
    ]
    barred, suspect, role, warning = events[6:10]
    assert (barred["about"], barred["standing"], barred["barred"]) == ("b", "drained", True)
    assert (suspect["detail"], role["standing"], role["ranks"]) == ("Xid 79\n\x1b[2J", "suspect", [0, 1])
    assert warning["message"] == r"cannot read caf\udce9"
