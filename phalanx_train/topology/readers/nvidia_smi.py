"""The matrix that `nvidia-smi topo -m` prints. It names no node, so it describes each one whose GPUs it could be."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from phalanx_train.errors import UsageError
from phalanx_train.topology.builder import RAILS_ASSUMED, TopologyBuilder, assign_rails
from phalanx_train.topology.values import Text, origin, refusal

MAX_CHARACTERS = 8 << 20

_DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 3, "SYS": 4, "SOC": 4}
_STYLE = re.compile(r"\x1b?\[[0-9]{1,2}m")  # the header is underlined even in a pipe, and pasting loses the escape
_HEADER = re.compile(r"^[ \t]*GPU0[ \t]+(?!X\s)\w", re.IGNORECASE | re.MULTILINE)
_FIRST_ROW = re.compile(r"^[ \t]*GPU0[ \t]+X\b", re.IGNORECASE | re.MULTILINE)
_LEGEND = re.compile(r"^[ \t]*(NIC[0-9]+):[ \t]*(\S+)", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class GpuMatrix:
    """What one matrix says of a node: its number of GPUs, and the NIC of each."""

    source: Text
    gpus: int
    rails: tuple[str, ...]


def recognises(content: str) -> bool:
    """Whether a file's text has a matrix."""
    return bool(_FIRST_ROW.search(content))


def parse(content: str, file: str, builder: TopologyBuilder) -> GpuMatrix:
    """Read a file's one matrix, and add the warnings about it."""
    if len(content) > MAX_CHARACTERS:
        raise UsageError(f"{file}: this matrix of nvidia-smi is past the limit of {MAX_CHARACTERS >> 20} MiB")
    lines = [Text.at(f"{file}:{index}", line) for index, line in enumerate(_STYLE.sub("", content).split("\n"), 1)]
    header, *others = [line for line in lines if _HEADER.match(line)] or [Text.at(f"{file}:1", "")]
    if not header:
        raise refusal(header, "the matrix of nvidia-smi has no header row")
    if others:
        raise refusal(others[0], "a second matrix of nvidia-smi starts here; give one, which stands for every node")
    columns = list(takewhile(lambda word: word.upper() not in ("CPU", "NUMA"), header.split()))
    gpus = [column.upper() for column in columns if re.fullmatch(r"GPU[0-9]+", column.upper())]
    legend = {label.upper(): name for label, name in _LEGEND.findall(content)}
    nics = [legend.get(column.upper(), column) for column in columns[len(gpus) :]]
    rows = {line.split()[0].upper(): line for line in lines if line.strip() and line is not header}
    nearest, linked = [], True
    for gpu in gpus:
        if gpu not in rows:
            raise refusal(header, f"the matrix has a column for {gpu}, but no row")
        links = _links(rows[gpu], len(columns))
        linked &= not any(link in _DISTANCES for link in links[: len(gpus)])
        distances = [_DISTANCES.get(link, 0) for link in links[len(gpus) :]]
        least = min([*distances, _DISTANCES["NODE"]])  # a NIC on another socket is no GPU's rail
        nearest.append([nic for nic, distance in zip(nics, distances, strict=True) if distance == least])
    if not linked:
        builder.notice(header, "NVLink does not join all of these GPUs; a node still counts as one NVLink domain")
    if not (chosen := assign_rails(nearest)):
        builder.notice(header, RAILS_ASSUMED)
    return GpuMatrix(header, len(gpus), chosen)


def apply(machines: Sequence[GpuMatrix], builder: TopologyBuilder) -> None:
    """Give the matrices' GPUs and rails to the nodes that the other inputs name or, if they name none, to this host."""
    kinds = {machine.gpus: machine for machine in machines}
    for machine in machines:
        if machine.rails != (other := kinds[machine.gpus]).rails:
            raise refusal(other.source, f"this matrix and {origin(machine.source)} differ, and neither names its node")
    if not builder.names:
        builder.add([socket.gethostname()], machines[0].source)
    nodes = builder.nodes()
    for machine in kinds.values():
        fitting = [node for node in nodes if node.slots in (0, machine.gpus)]
        if not fitting:
            builder.notice(machine.source, f"no node has {machine.gpus} GPUs, so this matrix describes none")
        names = [node.name for node in fitting if not node.rails]
        builder.add(names, machine.source, slots=machine.gpus, rails=machine.rails)


def _links(row: Text, count: int) -> list[str]:
    links = row.upper().split()[1 : count + 1]
    if len(links) < count:
        raise refusal(row, f"this row has {len(links)} links, and the header has {count} devices")
    for link in links:
        if link not in _DISTANCES and not re.fullmatch(r"X|NV[0-9]+|C2C", link):
            raise refusal(row, f"{link[:40]} is not a kind of link; is a column missing?")
    return links
