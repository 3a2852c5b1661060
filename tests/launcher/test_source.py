"""What the zygote reads from a script before it runs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx_launcher.zygote.source import ScriptSource

SCRIPT = """'''é'''
import os
from os import environ
os.environ["A"] = environ["B"] = "1"
os.environ.setdefault("PATH", "kept")
os.environ.update({"C": "3"}, D="4")
if os.name:
    os.environ["E"] = "5"
import torch
os.environ["F"] = "6"
"""
PIECES = [
    *SCRIPT.splitlines(),
    "def f():",
    "    ",
    "from ... import x",
    "import s",
    "os.environ['='] = '\\0'",
    "\0",
    "(",
]


def script(folder, data):
    (folder / "s.py").write_bytes(data)
    return ScriptSource([str(folder / "s.py")])


@pytest.mark.parametrize(
    "data",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n{SCRIPT}".encode("latin-1").rstrip(),
    ],
    ids=["clean", "BOM and CRLF", "Latin-1"],
)
def test_the_prologue_is_what_is_always_set_before_the_first_import(tmp_path, data):
    assert script(tmp_path, data).prologue() == {"A": "1", "B": "1", "C": "3", "D": "4"}


def test_writes_are_found_in_the_order_in_which_they_run(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").write_text("from . import inner")
    (tmp_path / "pkg/inner.py").write_text(
        "import os, pkg\nos.environ['EARLY'] = f()\ndef g(): os.environ['LAST'] = ''"
    )
    writes = script(tmp_path, b"import pkg, torch, os\nos.environ['LATE'] = 'x'").writes()
    assert [(write.variable, write.value, "torch" in write.after) for write in writes] == [
        ("EARLY", None, False),
        ("LATE", "x", True),
        ("LAST", "", True),
    ]


@given(st.lists(st.sampled_from(PIECES)).map(lambda lines: "\n".join(lines).encode()) | st.binary())
def test_any_file_gives_a_prologue_that_can_be_set_and_is_among_its_writes(tmp_path_factory, data):
    source = script(tmp_path_factory.mktemp("source"), data)
    assert source.prologue().items() <= {(write.variable, write.value) for write in source.writes()}
    assert not any("=" in name or "\0" in name + value for name, value in source.prologue().items())
