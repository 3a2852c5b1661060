"""`phalanx report`, on logs as people have them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_launcher.cli.main import run_operator
from phalanx_launcher.cli.report import reader
from phalanx_launcher.cli.report.fold import fold
from phalanx_launcher.cli.report.page import render
from phalanx_train.errors import UsageError
from tests.observe.histories import history
from tests.observe.looks import HOSTILE, Page, phalanx

LINES = history(name="gpü{}".format)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "events.jsonl"

    def read(lines, encoding="utf-8", newline="\n"):
        path.write_bytes(newline.join(lines).encode(encoding))
        source = reader.Reader()
        return fold(source.events([path])), source.notices

    return read


def test_a_run_has_each_nodes_roles_and_the_slowest_members_recoveries(read):
    (run,), notices = read(LINES)
    assert not notices
    assert {node.node: [role.state for role in node.roles] for node in run.nodes} == {
        "gpü0": ["member"],
        "gpü1": ["member", "lost"],
        "gpü2": ["spare", "member"],
        "gpü3": ["spare", "set aside"],
    }
    assert [(one.epoch, one.node, one.cause.fault, one.lost) for one in run.recoveries] == [
        (2, "gpü2", "loss", 1),
        (3, "gpü2", "crash", 2),
    ]
    assert [note.kind for note in run.notes] == ["warning", "drained"]


def test_sorted_keys_and_whole_numbers_with_a_point_give_the_same_page(read):
    rewritten = [json.dumps(json.loads(line, parse_int=float), sort_keys=True) for line in LINES]
    assert render(*read(rewritten)) == render(*read(LINES))


def test_one_log_shows_the_other_members_and_a_log_that_stops_is_marked(read):
    (run,), _ = read([line for line in LINES if json.loads(line)["node"] == "gpü0"])
    assert [[role.state for role in node.roles] for node in run.nodes] == [["member"], ["member", "lost"], ["member"]]
    stops = [line.replace("gpü0", "late") for line in LINES[1:4]]
    (run,), _ = read(LINES + stops)
    assert [role.state for role in run.nodes[-1].roles] == ["member", "unknown"]


@settings(max_examples=30)
@given(
    lines=st.permutations(LINES + LINES[::3]),
    debris=st.lists(st.tuples(st.integers(0, len(LINES) - 1), st.integers(1, 100), st.sampled_from(["", "\n"]))),
    noise=st.text(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_order_duplicates_torn_lines_and_encodings_change_nothing(read, lines, debris, noise, encoding, newline):
    for index, cut, ending in debris:
        lines[index] = LINES[index][:cut] + ending + lines[index]
    assert read([*lines, noise, LINES[0][:-9]], encoding, newline)[0] == read(LINES)[0]


@settings(max_examples=120)
@given(
    data=st.data(),
    value=st.none()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from([0, 1e11, 2**63 - 1, [], {}, "nan", "9" * 5000]),
)
def test_no_value_in_any_field_breaks_the_page(read, data, value):
    event = json.loads(data.draw(st.sampled_from(LINES)))
    event[data.draw(st.sampled_from(list(event)))] = value
    page = render(*read([*LINES, json.dumps(event)]))
    assert page.replace("\n", "").isprintable(), "so it has no control character, and can be written as UTF-8"


def test_what_is_skipped_is_said_and_limits_hold(read, monkeypatch):
    newer = [LINES[0].replace('"epoch",', '"eclipse",'), LINES[0].replace('"format": 1', '"format": 2')]
    too_long = LINES[-1].replace("drained", "x" * reader.MAX_LINE)
    runs, notices = read([too_long, *newer, *LINES])
    assert runs == read(LINES)[0]
    assert [notice.partition(": ")[2] for notice in notices] == [
        "skipped 1 line, the first at line 1: not an event",
        "skipped 2 lines, the first at line 2: from a newer Phalanx",
    ]
    monkeypatch.setattr(reader, "MAX_EVENTS", 10)
    with pytest.raises(UsageError, match="limit of 10 events"):
        read(LINES)


def test_names_and_messages_stay_text(read):
    page = Page(render(*read(history(job=HOSTILE, name=f"{HOSTILE}{{}}".format, detail="</style><script>\x1b\u202e"))))
    page.assert_inert()
    assert f"{HOSTILE}1: </style><script>\\x1b\\u202e" in page.text


def test_the_page_is_utf8_in_a_file_and_on_any_terminal(read, tmp_path):
    (log := tmp_path / "events.jsonl").write_text("\n".join(LINES), encoding="utf-8")
    printed = phalanx("report", log, "-o", "-", PYTHONIOENCODING="ascii").stdout
    assert run_operator(["report", str(log), "-o", str(tmp_path / "page.html")]) == 0
    assert printed == (tmp_path / "page.html").read_text(encoding="utf-8") == render(*read(LINES)) + "\n"
    assert "gpü0" in printed


@pytest.mark.parametrize("between", ["\ufeff", "\0\0", "\x1a", " step 7: loss 0.3 "])
def test_logs_that_are_joined_without_a_newline_lose_no_event(read, between):
    assert read([between.join(LINES) + between]) == read(LINES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_characters_and_line_ends_may_straddle_the_chunks_that_are_read(read, monkeypatch, encoding):
    clean = read([*LINES, "noise"])
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 1)
    assert read([*LINES, "noise"], encoding, "\r\n") == clean


def test_a_large_run_makes_a_page_of_modest_size(read):
    html = render(*read(history(nodes=500, recoveries=1000)))
    page = Page(html)
    assert page.count("recovery") == 1000 and page.count("lane") < 250 and len(html) < 1.5e6
    bars = [element for _, element in page.elements if element.get("class") == "bar run"]
    assert sum(float(bar["style"].partition("width:")[2].rstrip("%")) for bar in bars) > 95, "it trained for 99%"


def test_the_command_tells_runs_and_jobs_apart_and_spares_its_input(tmp_path, capsys):
    log = tmp_path / "all.jsonl"
    log.write_text("\n".join(history() + history(launch="2", start=1.9e9, recoveries=1) + history(job="other")))
    assert run_operator(["report", str(tmp_path), "--json", "--rdzv-id", "run7"]) == 0
    assert [len(run["recoveries"]) for run in json.loads(capsys.readouterr().out)["runs"]] == [1, 2]
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    for arguments, problem in (
        ([log, "-o", log], "is one of the logs"),
        ([log, "-o", tmp_path], "cannot write"),
        ([log, "--rdzv-id", "typo"], "their jobs are: other, run7"),
        ([tmp_path / "absent"], "No such file"),
        ([tmp_path / "empty"], "holds no event log"),
        ([tmp_path / "notes.txt"], "no event of an agent"),
    ):
        with pytest.raises(UsageError, match=problem):
            run_operator(["report", *map(str, arguments)])
