"""Finds an agent's own place in the tree."""

import os
import socket
from collections.abc import Sequence
from dataclasses import replace

from phalanx_train.errors import UsageError
from phalanx_train.topology import nvml
from phalanx_train.topology.builder import MAX_DEPTH
from phalanx_train.topology.tree import Node


def locate(files: Sequence[str], path: str | None, node_id: str | None) -> tuple[Node, list[str]]:
    """This node, and the warnings from finding it.

    Its path comes from the first of these that has one: `path`, the files, Slurm's variables. Its NVLink domain comes
    from NVML, if NVML knows it.
    """
    name = node_id or socket.gethostname()
    notices: list[str] = []
    node = None
    if path:
        node = Node(name, path=_split_path(path))
        if files:
            notices.append("--topology is not read, because --topology-path gives this node's place")
    elif files:
        node = _from_files(files, name, node_id is not None, notices)
    if not (node and node.path) and (slurm := _from_slurm(name, notices)):
        node = replace(node, path=slurm.path, nvlink=node.nvlink or slurm.nvlink) if node else slurm
    node = node or Node(name)
    clique, doubts = nvml.clique()
    return replace(node, name=name, nvlink=clique or node.nvlink), notices + doubts


def _split_path(path: str) -> tuple[str, ...]:
    domains = tuple(domain.strip() for domain in path.strip().strip("/").split("/"))
    if not all(domains):
        raise UsageError(f"--topology-path {path} has a domain with no name; give them widest first, as in pod1/rack2")
    if len(domains) > MAX_DEPTH:
        raise UsageError(f"--topology-path nests past the limit of {MAX_DEPTH} levels")
    return domains


def _from_files(files: Sequence[str], name: str, explicit: bool, notices: list[str]) -> Node | None:
    from phalanx_train.topology.compiler import compile_files  # YAML is slow to import

    compiled = compile_files(files)
    notices += compiled.notices
    found = [node for node in compiled.nodes if node.name == name]
    if not explicit:
        found = found or [node for node in compiled.nodes if node.name == os.environ.get("SLURMD_NODENAME")]
        found = found or [node for node in compiled.nodes if _same_host(node.name.lower(), name.lower())]
    if len(found) > 1:
        raise UsageError(f"{', '.join(files)}: {name} could be {found[0].name} or {found[1].name}; give --node-id")
    if not found and compiled.nodes:
        remedy = "check --node-id" if explicit else "--node-id gives its name there"
        notices.append(f"{name} is not in {', '.join(files)}, so it gets no place from there; {remedy}")
    return found[0] if found else None


def _same_host(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _from_slurm(name: str, notices: list[str]) -> Node | None:
    """This node's place by SLURM_TOPOLOGY_ADDR.

    Slurm joins the levels with dots, though names may have dots too, and leaves a level that a node skips empty.
    """
    address = os.environ.get("SLURM_TOPOLOGY_ADDR", "")
    kinds = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")
    hosts = filter(None, (os.environ.get("SLURMD_NODENAME"), socket.gethostname(), name))
    host = next((host for host in hosts if f".{address}".endswith(f".{host}")), address.rpartition(".")[2])
    above = address.removesuffix(host).removesuffix(".")
    if kinds == ["node"] or not above:
        return None
    levels = above.split(".")
    if 0 < (depth := len(kinds) - 1) < len(levels):
        width, rest = divmod(len(levels), depth)
        if rest or not all(levels):
            notices.append(f"dots in names hide the levels of SLURM_TOPOLOGY_ADDR={address}; give --topology instead")
            levels = [above]
        else:
            levels = [".".join(levels[start : start + width]) for start in range(0, len(levels), width)]
    path = tuple(filter(None, levels))[-MAX_DEPTH:]
    return Node(name, path=path, nvlink=path[-1] if path and kinds[-2:] == ["block", "node"] else None)
