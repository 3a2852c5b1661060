import json

import pytest
import yaml

from phalanx_train.errors import UsageError
from phalanx_train.topology import Node
from phalanx_train.topology.compiler import compile_objects
from tests.topology.inputs import GPUS, NICS, OBJECTS, gpu, nic, node, resource_slice

KUEUE = {
    "kind": "Topology",
    "spec": {"levels": [{"nodeLabel": key} for key in ("Hall", "row", "kubernetes.io/hostname")]},
}


@pytest.mark.parametrize(
    ("prefix", "widest_first"),
    [
        ("cloud.google.com/gce-topology-", ["block", "subblock", "host"]),
        ("topology.k8s.aws/network-node-layer-", [1, 2, 3, 4]),
        ("network.topology.nvidia.com/", ["core", "spine", "leaf"]),
        ("network.topology.nvidia.com/", ["spine", "leaf"]),
        ("fabric.topograph.run/tier-", [10, 2, 1, 0]),
    ],
)
def test_vendors_labels_make_paths(prefix, widest_first):
    labels = dict(sorted((f"{prefix}{level}", f"d{level}") for level in widest_first))
    (found,) = compile_objects([node("n1", labels, gpus="8")]).nodes
    assert found == Node("n1", 8, path=tuple(f"d{level}" for level in widest_first))


@pytest.mark.parametrize(
    "key", ["nvidia.com/gpu.clique", "accelerator.topograph.run/domain", "network.topology.nvidia.com/accelerator"]
)
def test_labels_name_the_nvlink_domain(key):
    assert compile_objects([node("n1", {key: "x.0"})]).nodes == (Node("n1", nvlink="x.0"),)


def test_time_slices_are_not_gpus():
    assert compile_objects([node("n1", {"nvidia.com/gpu.count": "4"}, gpus=40)]).nodes[0].slots == 4


def test_a_kueue_topology_in_another_file_decides(paths):
    labels = {"Hall": "h", "row": "r", "kubernetes.io/hostname": "n1", "network.topology.nvidia.com/leaf": "l"}
    files = json.dumps(node("n1", labels)), yaml.safe_dump_all([{"kind": "LocalQueue"}, KUEUE])
    assert paths(*files) == paths(*files[::-1]) == {"n1": "h/r"}


def test_nodes_without_labels_share_one_notice():
    listed = {"kind": "NodeList", "items": [{"metadata": {"name": name}} for name in "xyz"]}
    found = compile_objects([listed])
    assert found.nodes == tuple(map(Node, "xyz"))
    assert [notice.partition(":")[0] for notice in found.notices] == ["x and 2 more"]


def test_a_kind_configuration_gets_kinds_names(paths):
    workers = [{"role": "worker", "labels": {"Hall": "h", "row": row}} for row in "pq"]
    found = paths(json.dumps([{"kind": "Cluster", "nodes": [{"role": "control-plane"}, *workers]}, KUEUE]))
    assert found == {"kind-control-plane": "", "kind-worker": "h/p", "kind-worker2": "h/q"}


def test_gpus_in_pci_order_get_the_rdma_nic_on_their_root(compiled):
    found = compile_objects(OBJECTS)
    assert found.nodes == (Node("n1", 2, path=("l1",), nvlink="c.1", rails=("ib0", "ib1")),)
    assert not found.notices
    assert compiled(*map(yaml.safe_dump, OBJECTS)) == found


def test_rails_that_cannot_be_derived_are_said_to_be_assumed():
    found = compile_objects([GPUS, resource_slice("dra.net", [nic("ib0", "")])])
    assert found.nodes == (Node("n1", 2),)
    assert "assumed" in found.notices[0]


def test_only_the_newest_generation_of_a_pool_counts():
    newer = resource_slice("gpu.nvidia.com", [gpu("gpu-0", "0", "far")], generation=10, count=2)
    found = compile_objects([newer, GPUS, NICS])
    assert found.nodes == (Node("n1", 1, rails=("ib1",)),)
    assert "only 1 of the 2 slices" in found.notices[0]


def test_mig_devices_are_not_gpus_and_old_slices_are_read():
    devices = [gpu("gpu-0", "0", "near"), gpu("gpu-1-mig", "1", "near", kind="mig")]
    old = [{"name": device["name"], "basic": {"attributes": device["attributes"]}} for device in devices]
    found = compile_objects([resource_slice("gpu.nvidia.com", old), NICS])
    assert found.nodes[0].slots == 1
    assert found.notices == ("n1: MIG devices are not counted as GPUs",)


def test_objects_from_the_api_are_refused_without_a_line():
    with pytest.raises(UsageError, match=r"^n1 has two numbers of GPUs: 2 here, and 8$"):
        compile_objects([node("n1", {}, gpus=8), GPUS])


def test_nodes_without_a_gpu_are_left_out_where_others_have_some():
    control = {"kind": "Node", "metadata": {"name": "control"}, "status": {"capacity": {"cpu": "4"}}}
    compiled = compile_objects([control, node("n1", {}, gpus="8")])
    assert [each.name for each in compiled.nodes] == ["n1"] and "no GPU" in compiled.notices[0]
    assert [each.name for each in compile_objects([control]).nodes] == ["control"]
