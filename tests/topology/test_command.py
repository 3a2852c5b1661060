import json
from argparse import ArgumentParser

import pytest

from phalanx_launcher.cli import topology
from tests.observe.looks import phalanx
from tests.topology.inputs import EVERY_FORMAT, NATIVE


@pytest.fixture
def run(save, capsys):
    def run(content, *flags):
        topology.register(parser := ArgumentParser())
        parsed = parser.parse_args([*save(content), *flags])
        assert parsed.run(parsed) == 0
        return capsys.readouterr().out

    return run


def test_draws_the_tree(run):
    assert run(NATIVE).splitlines() == [
        "cluster (5 nodes, 14 GPUs)",
        "├─ login: 2 GPUs, rails nic[0-1]",
        "└─ pod1 (4 nodes, 12 GPUs)",
        "   ├─ rack1 (2 nodes, 4 GPUs)",
        "   │  └─ n[1-2]: 2 GPUs each, rails nic[0-1]",
        "   └─ rack2 (2 nodes, 8 GPUs)",
        "      └─ nvlink:pod1/rack2 (2 nodes, 8 GPUs)",
        "         └─ n[3-4]: 4 GPUs each",
    ]


def test_names_are_neither_markup_nor_escapes(run):
    assert "└─ [red]\\x1b[2J\\n (1 node)\n" in run('domains: {"[red]\\e[2J\\n": n1}')


def test_an_ascii_terminal_gets_ascii_guides_and_escaped_names(save):
    drawn = phalanx("topology", *save("domains: {é: n1, z: n2}".encode()), PYTHONIOENCODING="ascii").stdout
    assert drawn.splitlines()[1:] == ["|- z (1 node)", "|  `- n2", "`- \\xe9 (1 node)", "   `- n1"]


def test_a_long_line_is_neither_wrapped_nor_cut(run):
    names = ",".join(f"n{number}x{number}" for number in range(500))
    assert run(f"nodes: {names}").splitlines()[1:] == [f"└─ {names}"]


def test_json_gives_each_nodes_path(run):
    node = json.loads(run(NATIVE, "--json"))["nodes"]["n3"]
    assert node == {"path": ["pod1", "rack2"], "gpus": 4, "nvlink": "pod1/rack2", "rails": []}


@pytest.mark.parametrize("content", [*EVERY_FORMAT.values(), "nodes: {'null': {path: [a/b, 🚀], nvlink: 'true'}}"])
def test_json_is_a_topology_file(run, nodes, content):
    assert nodes(run(content, "--json")) == nodes(content)
