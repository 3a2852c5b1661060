"""Files that other projects published, from the folder that PHALANX_SAMPLES names."""

import os
from pathlib import Path

import pytest

from phalanx_train.topology.compiler import compile_files

SAMPLES = os.environ.get("PHALANX_SAMPLES", "")
pytestmark = pytest.mark.skipif(not SAMPLES, reason="PHALANX_SAMPLES is not set")


def read(*names):
    return {node.name: node for node in compile_files([str(Path(SAMPLES, name)) for name in names]).nodes}


def test_topographs_tree_and_blocks():
    tree, blocks = read("slurm/topograph-tree.conf"), read("slurm/topograph-block.conf")
    assert len(tree) == 96 and tree.keys() == blocks.keys()
    for name in tree:
        spine, leaf = int(name[3]), int(name[4])
        assert tree[name].path == ("switch.3.1", f"switch.2.{spine}", f"switch.1.{2 * spine + leaf - 2}")
        assert blocks[name].path[1:] == (f"rack{spine}1..rack{spine}2", f"rack{spine}{leaf}")
    assert len({node.path[0] for node in blocks.values()}) == 3


def test_kueues_cluster():
    nodes = read("labels/kueue-kind-8-nodes.yaml", "kueue/generic-block-rack.yaml")
    racks = [(block, rack) for block in ("b1", "b2") for rack in ("r1", "r1", "r2", "r2")]
    assert [node.path for node in nodes.values()] == [(), *racks]


@pytest.mark.parametrize(
    ("files", "gpus", "rails"),
    [
        (
            "dra/aws-a100-gpu.yaml dra/aws-a100-efa-dranet.yaml",
            8,
            [f"rdmap{n}s27" for n in (16, 32, 144, 160) for _ in "ab"],
        ),
        ("dra/azure-gb300-gpu.yaml dra/azure-gb300-dranet.yaml", 4, []),
        ("dra/gke-dranet-basic-wrapper.yaml", 0, []),
        ("nvidia-smi/gke-8gpu-8nic.txt", 8, [f"mlx5_{n}" for n in range(8)]),
    ],
)
def test_captures_of_one_node(files, gpus, rails):
    (node,) = read(*files.split()).values()
    assert (node.slots, node.rails, node.nvlink) == (gpus, tuple(rails), None)
