"""A file that is too large to build is refused before it is built."""

import re
import tracemalloc

import pytest

from phalanx_train.errors import UsageError
from phalanx_train.sim.trace import read_trace
from phalanx_train.topology import document
from phalanx_train.topology.compiler import compile_files

SIZE = 20 << 20
LINES, COMMAS = "past the limit of 2,000,000 lines", "past the limit of 2,000,000 commas"


def assert_refused_unbuilt(read, path, message):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=f"^{re.escape(str(path))}.*{message}"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < (64 << 20) + 4 * SIZE  # the read buffer, and copies of the text
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("head", "item", "message"),
    [
        ("nodes:\n", "- n1\n", LINES),
        ("nodes:\r", "- n1\r", LINES),
        ("nodes:\n", "- gpu-node-0001\n", "past the limit of 1,000,000 list items"),
        ('{"kind": "List", "items": [', "{},", COMMAS),
        ("", "--- a\n", LINES),
        ("nodes: n[", "1,", COMMAS),
        ("BlockName=b Nodes=n\nBlockSizes=", "1,", COMMAS),
        ("", "SwitchName=s Nodes=n\n", "past the limit of 200,000 keys"),
        ("SwitchName=s ", "a=b ", "past the limit of 200,000 keys"),
        ("GPU0 X\n", "ab ", "past the limit of 8 MiB"),
        ("domains:\n  r:\n    nodes:\n      n:\n        path: ", "ab/", "past the limit of 32 levels"),
    ],
    ids=["list", "cr", "long items", "json", "documents", "hostlist", "sizes", "switches", "keys", "matrix", "path"],
)
def test_a_topology_file_of_countless_items_is_refused_before_they_are_built(tmp_path, head, item, message):
    (tmp_path / "big").write_bytes((head + item * (SIZE // len(item))).encode())
    assert_refused_unbuilt(lambda path: compile_files([str(path)]), tmp_path / "big", message)


def test_values_that_need_no_comma_and_no_line_are_counted_as_they_are_parsed(compiled, monkeypatch):
    monkeypatch.setattr(document, "MAX_VALUES", 100)
    with pytest.raises(UsageError, match=r"^a:11: the file is past the limit of 100 keys and values"):
        compiled("- - - - - - - - - - x\n" * 1000)


@pytest.mark.parametrize("item", ["{},", "[[[[[[[[[[]]]]]]]]]],"])
def test_a_fault_trace_of_countless_items_is_refused_before_they_are_built(tmp_path, item):
    (tmp_path / "big").write_text("[" + item * (SIZE // len(item)) + "{}]")
    assert_refused_unbuilt(read_trace, tmp_path / "big", "5,000,000 commas and opening brackets at most")
