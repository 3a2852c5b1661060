import pytest

from phalanx_train.topology import Node
from tests.topology.inputs import MATRIX, NATIVE


def test_domains_nest_and_hand_down_their_settings(nodes):
    found = nodes(NATIVE)
    assert list(found) == ["login", "n1", "n2", "n3", "n4"]
    assert found["login"].path == ()
    assert found["n2"] == Node("n2", 2, path=("pod1", "rack1"), rails=("nic0", "nic1"))
    assert found["n3"] == Node("n3", 4, path=("pod1", "rack2"), nvlink="pod1/rack2")


def test_paths_may_be_written_out(paths):
    assert paths("domains: {a/b: n1}\nnodes:\n  n[2-3]: {path: a/c}\n  n4:") == {
        "n1": "a/b",
        "n2": "a/c",
        "n3": "a/c",
        "n4": "",
    }


@pytest.mark.parametrize("name", ["no", "010", "1e3", "0x1f", "1:30", "2024-01-01", "true"])
def test_names_stay_text(paths, name):
    assert paths(f"domains:\n  {name}: {name}") == {name: name}


@pytest.mark.parametrize(("value", "nvlink"), [("no", None), ("Yes", "r"), ("'no'", "no"), ("nvl7", "nvl7")])
def test_nvlink_is_a_flag_or_a_name(nodes, value, nvlink):
    assert nodes(f"domains: {{r: {{nodes: n1, nvlink: {value}}}}}")["n1"].nvlink == nvlink


def test_anchors_and_merge_keys_work(nodes):
    found = nodes("domains:\n  a: &rack {gpus: 4, nodes: n1}\n  b: {<<: *rack, nodes: n2}")
    assert found["n2"] == Node("n2", 4, path=("b",))


def test_files_add_to_each_other(nodes):
    found = nodes("SwitchName=s Nodes=n[1-2]", "gpus: 8\nnvlink: x\nnodes: n2", MATRIX)
    assert found["n1"] == Node("n1", 3, path=("s",), rails=("ib1", "ib2", "ib0"))
    assert found["n2"] == Node("n2", 8, path=("s",), nvlink="x")
