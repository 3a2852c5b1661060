"""Reading fault traces."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_train.errors import UsageError
from phalanx_train.sim.ettr import DAY
from phalanx_train.sim.trace import MAX_BYTES, read_trace


def event(node, day, kind):
    return {"node_id": node, "event_time": day, "event_type": f"fault_{kind}", "fault_type": {"Desc": "défaut"}}


EVENTS = [
    event("overlapping", 1, "start"),
    event("overlapping", 2, "start"),
    event("instant", 2.5, "end"),
    event("instant", 2.5, "start"),
    event("overlapping", 3, "end"),
    event("endless", 3.5, "start"),
    event("overlapping", 4, "end"),
]
TEXT = json.dumps(EVENTS, indent=4, ensure_ascii=False)


def read(folder, content):
    (folder / "faults.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_trace(folder / "faults.json")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").replace("    ", "\t").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("fault_start", " Fault_Start").replace("2.5", '"2.5"').encode(),
        EVENTS[::-1],
    ],
    ids=["clean", "BOM, CRLF and tabs", "UTF-16", "typed loosely", "newest first"],
)
def test_a_trace_as_people_save_it(tmp_path, content):
    trace = read(tmp_path, content)
    days = {(node, start / DAY, end / DAY) for node, start, end in trace.outages}
    assert days == {("overlapping", 1, 4), ("instant", 2.5, 2.5), ("endless", 3.5, 4)}
    assert trace.duration == 4 * DAY


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1: not JSON"),
        (b"[\n{},\n{", "line 3: not JSON"),
        (TEXT.encode("latin-1"), "save the file as UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        ([], "expected a list of events"),
        ({"events": EVENTS}, "expected a list of events"),
        ([EVENTS[0], {"node_id": "a", "event_time": 1}], "event 2: .*event_type"),
        ([event("a", -1, "start")], "event 1: .*event_time"),
        ([event("a", float("nan"), "start")], "event 1: .*event_time"),
        ([event("a", 1.7e9, "start")], "event 1: .*must be in days"),
        ([event(" ", 1, "start")], "event 1: .*node_id"),
        ([event("a", 1, "pause")], "event 1: .*must be fault_start or fault_end"),
        ([event("a", 1, "start"), event("b", 2, "end")], "event 2: a fault of 'b' ends on day 2, and none had started"),
        ([event("a", 0, "start")], "every event is at time 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_trace_is_refused_with_its_file_and_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=rf"faults\.json: .*{cause}"):
        read(tmp_path, content)


def test_a_missing_or_oversized_file_is_refused(tmp_path):
    path = tmp_path / "faults.json"
    with pytest.raises(UsageError, match=r"faults\.json: No such file"):
        read_trace(path)
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(UsageError, match="64 MiB at most"):
        read_trace(path)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 9), st.integers(0, 4)), min_size=1), st.integers())
def test_a_node_is_down_exactly_while_it_has_a_fault(tmp_path_factory, faults, seed):
    events = [e for node, day, days in faults for e in (event(node, day, "start"), event(node, day + days, "end"))]
    Random(seed).shuffle(events)
    outages = read(tmp_path_factory.mktemp("trace"), events).outages
    down = [(node, day) for node, start, end in outages for day in range(round(start / DAY), round(end / DAY))]
    assert sorted(down) == sorted({(node, day + each) for node, day, days in faults for each in range(days)})


VALUES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "1e999", "\ud800", "fault_end"])
    | st.just([])
)


@settings(max_examples=50)
@given(
    st.binary()
    | st.builds(lambda key, value: [*EVENTS, EVENTS[0] | {key: value}], st.sampled_from([*EVENTS[0]]), VALUES)
)
def test_any_file_gives_a_sound_trace_or_a_message(tmp_path_factory, content):
    try:
        trace = read(tmp_path_factory.mktemp("trace"), content)
    except UsageError as error:
        assert "faults.json: " in str(error)
    else:
        assert all(node and 0 <= start <= end <= trace.duration for node, start, end in trace.outages)
