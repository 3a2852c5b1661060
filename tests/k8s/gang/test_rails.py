"""Rails, from ResourceSlices, steer a gang and its replacements."""

import pytest

from phalanx_launcher.k8s.gang.model import GangRequest, Slice
from phalanx_launcher.k8s.gang.nodes import RailReader
from phalanx_launcher.k8s.gang.placement import choose
from phalanx_train.topology import Node, Tree
from tests.k8s.gang.ground import SITE


@pytest.mark.parametrize(
    ("nodes", "spares", "chosen"),
    [
        ("a1x a2y b1x b2x b3x", 0, "b1 b2"),  # though rack a is the better fit
        ("a1x a2y b1x", 0, "a1 a2"),
        ("a1x a2x a3y a4x", 1, "a1 a2 a4"),
        ("a1x a2y b1x c1x", 1, "a1 a2 b1"),  # the gang would be no wider, but its members would
    ],
)
def test_a_gang_has_one_set_of_rails_unless_that_costs_a_level(nodes, spares, chosen):
    tree = Tree(Node(name[:2], path=(name[0],), rails=(name[2],)) for name in nodes.split())
    assert [node.name for node in choose(tree, tree.nodes, GangRequest(2, 2, spares))] == chosen.split()


def test_a_slice_that_cannot_be_read_gives_no_rails():
    assert RailReader().read([Slice("a1", b'{"nodeName": "a1", "devices": 3}')]) == {"a1": ()}


def publish(site, node, nic):
    root = {"resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"}}
    attributes = {
        "gpu.nvidia.com": {"type": {"string": "gpu"}},
        "dra.net": {"rdma": {"bool": True}, "rdmaDevice": {"string": nic}},
    }
    for driver, own in attributes.items():
        pool = {"name": site.node(node), "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": "device", "attributes": own | root}]
        metadata = {"name": f"{site.node(node)}-{driver}", "labels": {SITE: site.name}}
        spec = {"driver": driver, "nodeName": site.node(node), "pool": pool, "devices": devices}
        site.ask("POST", "/apis/resource.k8s.io/v1/resourceslices", {"metadata": metadata, "spec": spec})


def test_the_controller_passes_over_nodes_on_another_rail(site):
    for index in range(7):
        site.add_node(f"a{index}")
        publish(site, f"a{index}", "usual" if index in (1, 3, 5) else f"other{index}")
    site.add_gang("job", 2, policy=site.add_policy())
    site.controller()
    lost, kept = site.bound("job", 2)
    (third,) = {"a1", "a3", "a5"} - {lost, kept}
    site.change_node(lost, unschedulable=True)
    site.reaches("job", "Placed")
    (pod,) = (pod["metadata"]["name"] for pod in site.pods("job") if pod["spec"]["nodeName"] == site.node(lost))
    site.delete_pod(pod)
    site.reaches("job", "Degraded")
    site.add_pod("job-2", "job")
    assert site.bound("job", 2) == sorted([kept, third])
