"""What holds for every format: files as people save them, and the refusals."""

import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phalanx_train.errors import UsageError
from phalanx_train.topology import Tree, compiler
from tests.topology.inputs import EVERY_FORMAT, MATRIX, OBJECTS, TREE_CONF

KEYS = r"\b(SwitchName|Switches|Nodes|Block\w+|gpus|domains|nodes|switch\w*|tree|topology|kind|metadata|spec|items)\b"
HABITS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tab for 2": lambda text: re.sub(r"(?m)^(  )+", lambda run: "\t" * (len(run[0]) // 2), text).encode(),
    "tab for 4": lambda text: re.sub(r"(?m)^(    )+", lambda run: "\t" * (len(run[0]) // 4), text).encode(),
    "tab between": lambda text: re.sub(r"(?<=[^\s-]) ", "\t", text).encode(),
    "comments": lambda text: f"# café\n\n{text}\n# end".encode("latin-1"),
    "case": lambda text: re.sub(KEYS, lambda key: key[0].upper(), text).encode(),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
CHAIN = "".join(f"SwitchName=s{n} Switches=s{n + 1}\n" for n in range(40)) + "SwitchName=s40 Nodes=n"


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_saved_files_read_as_clean_ones(nodes, name, habit):
    assert nodes(HABITS[habit](EVERY_FORMAT[name])) == nodes(EVERY_FORMAT[name].encode())


def test_documents_lists_and_wrappers_are_alike(nodes):
    assert nodes(EVERY_FORMAT["objects.yaml"] + "---\n") == nodes(EVERY_FORMAT["objects.json"])
    assert nodes(json.dumps(OBJECTS)) == nodes(EVERY_FORMAT["objects.json"])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["SwitchName=x Switches=y\nSwitchName=y Switches=x"], "a:1: the switches form a cycle: x holds y holds x"),
        ([TREE_CONF + "SwitchName=s3 Nodes=n2"], "a:4: n2 is in two places: s3 here, and top/s1 at a:2"),
        ([TREE_CONF, "domains:\n  r: n3"], "b:2: n3 is in two places: r here, and top/s2 at a:3"),
        (["BlockName=x Nodes=n\nBlockName=y Nodes=n"], "a:2: n is in two places"),
        ([TREE_CONF + "SwitchName=s1 Nodes=n9"], "a:4: the switch s1 is defined twice"),
        (["SwitchName=x Switches=y"], "a:1: x holds the switch y, which is not defined"),
        (["\nSwitchName=x Node=n1"], "a:2: Node is not a key"),
        (["SwitchName=x Nodes n1"], "a:1: SwitchName=x Nodes n1 has a space"),
        ([TREE_CONF + "Include more.conf"], "a:4: Include is not followed"),
        (["BlockName=x Nodes=n\nBlockSizes=4,6"], "a:2: each block size"),
        (["- topology: t\n  ring: {rings: []}"], "a:1: the topology t is not a tree"),
        (["domains:\n  r: n1\n  r: n2"], "a:3: r is in two places: here, and at a:2"),
        (["domains:\n  r:\n    node: n1"], "a:3: a domain has no key node"),
        (["nodes: n\ngpus: eight"], "a:2: gpus must be a whole number"),
        (["nodes: n\ngpus: 8\nrails: ib[0-3]"], "a:1: 4 rails are given for 8 GPUs"),
        (["domains: {r: n[1-2]}"], "a hostlist needs quotes"),
        (["domains: &d\n  r: {domains: *d}"], "a:2: the alias *d makes a cycle"),
        (["# hello\nname,rack\nn1,r1"], "a:2: unknown format"),
        ([b"\x7fELF\x00\xff"], "a:1: unknown format"),
        (["domains:\n  p:\n\tnodes: n\n    gpus: 8"], "line 3 is indented with a tab"),
        (["domains:\n        p:\n\tnodes: n"], "a:3: this line is indented with a tab and others with spaces"),
        (["# nothing"], "a:1: the file is empty"),
        (["kind: Pod"], "a: no node is named"),
        (["kind: List\nitems:\n- kind: Node"], "a:3: this node has no metadata.name"),
        ([MATRIX.replace("\tPIX\tSYS\tSYS\t8", "\tPIX\tSYS\t8")], "a:4: 8-15 is not a kind of link"),
        ([MATRIX, MATRIX.replace("ib0", "ib9")], "b:1: this matrix and a:1 differ"),
        (["\nSwitchName=s Nodes=n[0-99999999999]"], "a:2: the hostlist n[0-99999999999] expands past the limit"),
        (["domains:\n  p: n[1-9]\n  q: m[1-999999]"], "a:3: the file's hostlists expand past the limit"),
        ([BOMB], "a:7: aliases expand past the limit of 1,000,000"),
        (["[" * 200 + "]" * 200], "a:1: values nest past the limit"),
        ([CHAIN], "switches nest past the limit of 32"),
    ],
)
def test_refusals_give_file_line_and_cause(compiled, contents, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        compiled(*contents)


@pytest.mark.parametrize(
    ("path", "message"), [("missing", "No such file"), (".", "directory"), ("/dev/zero", "64 MiB")]
)
def test_what_is_not_a_small_file_is_refused(path, message):
    with pytest.raises(UsageError, match=f"^{path}: .*{message}"):
        compiler.compile_files([path])


@settings(derandomize=True, deadline=None, database=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(EVERY_FORMAT.values())), st.data())
def test_a_damaged_file_compiles_or_is_refused_by_name(compiled, content, data):
    pieces = re.split(r"([\w./]+)", content)
    for _ in range(data.draw(st.integers(1, 3))):
        junk = st.sampled_from(
            ["", "[]", "[x]", "{}", "{x: y}", "~", "\n", "*x", "=", "-1", "0", "\\", '"', *pieces[1::2]]
        )
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(junk)
    try:
        found = compiled("".join(pieces).encode()).nodes
    except UsageError as error:
        assert re.match(r"a:([0-9]+:| no node)", str(error))
    else:
        assert len(Tree(found).nodes) == len(found)
