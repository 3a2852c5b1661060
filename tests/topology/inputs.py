"""One small input in each format."""

import json

import yaml

NATIVE = """\
gpus: 2
rails: nic[0-1]
domains:
  pod1:
    domains:
      rack1: n[1-2]
      rack2:
        nodes:
          - n3
          - n4
        nvlink: true
        gpus: 4
nodes: login
"""

TREE_CONF = """\
SwitchName=top Switches=s[1-2]
SwitchName=s1 Nodes=n[1-2] LinkSpeed=100
SwitchName=s2 Nodes=n3
"""

BLOCK_CONF = """\
BlockName=b1 Nodes=n[1-2]
BlockName=b2
BlockName=b3 Nodes=n3
BlockSizes=2,4
"""

TREE_YAML = """\
- topology: fabric
  tree:
    switches:
      - switch: top
        children: s[1-2]
      - switch: s1
        nodes: n[1-2]
      - switch: s2
        nodes: n3
"""

BLOCK_YAML = """\
- topology: racks
  cluster_default: true
  block:
    block_sizes: [2, 4]
    blocks:
      - block: b1
        nodes: n[1-2]
      - block: b2
      - block: b3
        nodes: n3
"""

MATRIX = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tNV12\tSYS\tPXB\tPXB\t0-7\t0\t\tN/A
GPU1\tNV12\t X \tNV12\tSYS\tPXB\tPXB\t0-7\t0\t\tN/A
GPU2\tNV12\tNV12\t X \tPIX\tSYS\tSYS\t8-15\t1\t\tN/A
NIC0\tSYS\tSYS\tPIX\t X \tSYS\tSYS
NIC1\tPXB\tPXB\tSYS\tSYS\t X \tPIX
NIC2\tPXB\tPXB\tSYS\tSYS\tPIX\t X

NIC Legend:

  NIC0: ib0
  NIC1: ib1
  NIC2: ib2
"""


def node(name, labels, gpus=0):
    return {
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": {"nvidia.com/gpu": gpus}},
    }


def gpu(name, bus, root, kind="gpu"):
    values = {"type": kind, "resource.kubernetes.io/pciBusID": bus, "resource.kubernetes.io/pcieRoot": root}
    return {"name": name, "attributes": {key: {"string": value} for key, value in values.items()}}


def nic(name, root, rdma=True):
    return {
        "name": name,
        "attributes": {"dra.net/rdma": {"bool": rdma}, "resource.kubernetes.io/pcieRoot": {"string": root}},
    }


def resource_slice(driver, devices, generation=1, count=1):
    pool = {"name": "n1", "generation": generation, "resourceSliceCount": count}
    return {"kind": "ResourceSlice", "spec": {"driver": driver, "nodeName": "n1", "pool": pool, "devices": devices}}


GPUS = resource_slice("gpu.nvidia.com", [gpu("gpu-0", "0000:a0:00.0", "far"), gpu("gpu-1", "0000:10:00.0", "near")])
NICS = resource_slice("dra.net", [nic("eth0", "near", rdma=False), nic("ib0", "near"), nic("ib1", "far")])
OBJECTS = [node("n1", {"network.topology.nvidia.com/leaf": "l1", "nvidia.com/gpu.clique": "c.1"}), GPUS, NICS]

EVERY_FORMAT = {
    "native": NATIVE,
    "tree.conf": TREE_CONF,
    "block.conf": BLOCK_CONF,
    "tree.yaml": TREE_YAML,
    "block.yaml": BLOCK_YAML,
    "matrix": MATRIX,
    "objects.yaml": yaml.safe_dump_all(OBJECTS),
    "objects.json": json.dumps({"kind": "List", "items": OBJECTS}, indent=2),
}
