import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phalanx_train.topology import Node
from tests.topology.inputs import BLOCK_CONF, BLOCK_YAML, TREE_CONF, TREE_YAML


@pytest.mark.parametrize("content", [TREE_CONF, TREE_YAML])
def test_switches_make_paths(paths, content):
    assert paths(content) == {"n1": "top/s1", "n2": "top/s1", "n3": "top/s2"}


@pytest.mark.parametrize("content", [BLOCK_CONF, BLOCK_YAML])
def test_blocks_are_nvlink_domains_and_empty_ones_keep_their_place(nodes, content):
    found = nodes(content)
    assert found["n2"] == Node("n2", path=("b1..b2", "b1"), nvlink="b1")
    assert found["n3"] == Node("n3", path=("b3..b3", "b3"), nvlink="b3")


def test_blocks_give_way_to_switches_and_to_named_nvlink_domains(nodes):
    found = nodes(BLOCK_CONF, TREE_CONF, "nodes: n3\nnvlink: clique")
    assert found["n1"] == Node("n1", path=("top", "s1"), nvlink="b1")
    assert found["n3"].nvlink == "clique"


def test_roots_may_be_several_and_depths_uneven(paths):
    more = "SwitchName=core Switches=top,x.1\nSwitchName=x.1 Nodes=n4\nSwitchName=island Nodes=n5"
    found = paths(TREE_CONF + more)
    assert (found["n3"], found["n4"], found["n5"]) == ("core/top/s2", "core/x.1", "island")


def test_the_spines_of_a_fat_tree_are_one_domain(compiled):
    found = compiled(TREE_CONF.replace("top", "spine2") + "SwitchName=spine1 Switches=s[1-2]")
    assert {node.path for node in found.nodes} == {("spine[1-2]", "s1"), ("spine[1-2]", "s2")}
    assert "a:2: s1 has several parents" in found.notices[0]


def test_lines_may_be_continued_spaced_and_quoted(paths):
    assert paths('switchname = s \\\n  NODES="n1, n2" # two') == {"n1": "s", "n2": "s"}


def test_the_default_topology_is_the_one_read(compiled):
    found = compiled(TREE_YAML + BLOCK_YAML)
    assert found.nodes == compiled(BLOCK_YAML).nodes
    assert "only racks is read" in found.notices[0]


@pytest.mark.parametrize("value", ["true", "{alpha_step_rank: true}"])
def test_a_flat_topology_has_no_nodes(compiled, value):
    assert compiled(f"- topology: t\n  flat: {value}").nodes == ()


@settings(derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, 99), min_size=1, max_size=12), st.randoms())
def test_any_forest_reads_back_whatever_the_order_of_its_lines(paths, choices, random):
    above = {}
    for index, choice in enumerate(choices):
        above[index] = (*above.get(choice % (index + 1), ()), index)
    lines = []
    for index, path in above.items():
        children = ",".join(f"s{child}" for child in above if above[child][:-1] == path)
        lines.append(f"SwitchName=s{index} Nodes=n{index}" + f" Switches={children}" * bool(children))
    random.shuffle(lines)
    assert paths("\n".join(lines)) == {f"n{index}": "/".join(f"s{s}" for s in path) for index, path in above.items()}


def test_scontrol_lists_the_nodes_under_every_switch(paths):
    shown = "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n1\nSwitchName=top Level=1 LinkSpeed=1 Nodes=n1 Switches=s1"
    assert paths(shown) == {"n1": "top/s1"}
