"""Slurm's topology.conf and topology.yaml, which spell the same switches and blocks in two ways."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, pairwise
from typing import Any

from phalanx_train.errors import UsageError
from phalanx_train.topology import hostlist
from phalanx_train.topology.builder import MAX_DEPTH, TopologyBuilder
from phalanx_train.topology.tree import natural
from phalanx_train.topology.values import Text, dig, fields, flag, items, number, only, origin, refusal, text

MAX_CONF_KEYS = 200_000

_KEYS = {
    "switchname": ("switchname", "switches", "nodes", "linkspeed", "level"),  # `scontrol show topology` adds the level
    "blockname": ("blockname", "nodes", "blockindex", "blocksize"),
    "blocksizes": ("blocksizes",),
}
_OPENING = re.compile(r"^[ \t]*(switchname|blockname|blocksizes)[ \t]*=", re.IGNORECASE | re.MULTILINE)
_KEY = re.compile(r"(?<!\S)(\w++)\s*+=")


@dataclass(frozen=True)
class _Group:
    """A switch or a block."""

    name: str
    nodes: list[str]
    children: list[str]


def recognises_conf(content: str) -> bool:
    """Whether a file's text is a topology.conf."""
    return bool(_OPENING.search(content))


def read_conf(content: str, file: str, builder: TopologyBuilder) -> None:
    """Add the nodes of a topology.conf, or of the output of `scontrol show topology`."""
    if content.count("=") > MAX_CONF_KEYS:
        raise UsageError(f"{file}: this topology.conf is past the limit of {MAX_CONF_KEYS:,} keys")
    switches: list[_Group] = []
    blocks: list[_Group] = []
    sizes: list[Any] = []
    for line in _lines(content, file):
        kind, given = _pairs(line)
        if kind == "blocksizes":
            sizes = [Text.at(line.origin, size.strip()) for size in given[kind].split(",")]
        else:
            nodes = given.get("nodes") if given.get("level", "0") == "0" else None  # scontrol repeats its children's
            group = _group(line, given[kind], nodes, given.get("switches"), builder)
            (switches if kind == "switchname" else blocks).append(group)
    _add_switches(switches, builder)
    _add_blocks(blocks, sizes, builder)


def recognises_yaml(document: object) -> bool:
    """Whether a document is a topology.yaml."""
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, Mapping) and any(key.lower() == "topology" for key in first)


def read_yaml(documents: list[Any], builder: TopologyBuilder) -> None:
    """Add the nodes of a topology.yaml's default topology, or else of its first."""
    topologies = [topology for document in documents for topology in document]
    chosen = next((each for each in topologies if flag(dig(each, "cluster_default"))), topologies[0])
    given = fields(chosen, "a topology")
    name = text(given.get("topology"), "topology")
    if len(topologies) > 1:
        builder.notice(chosen, f"of {len(topologies)} topologies, only {name} is read: the default, or else the first")
    if "tree" in given:
        switches = []
        for entry in items(dig(chosen, "tree", "switches"), "switches"):
            keys = only(entry, "a switch", ("switch", "children", "nodes", "link_speed"))
            switches.append(_group(entry, keys.get("switch"), keys.get("nodes"), keys.get("children"), builder))
        _add_switches(switches, builder)
    elif "block" in given:
        blocks = []
        for entry in items(dig(chosen, "block", "blocks"), "blocks"):
            keys = only(entry, "a block", ("block", "nodes"))
            blocks.append(_group(entry, keys.get("block"), keys.get("nodes"), None, builder))
        _add_blocks(blocks, items(dig(chosen, "block", "block_sizes"), "block_sizes"), builder)
    elif "flat" in given and flag(given["flat"]) is not False:  # true, or a mapping of options
        builder.flat = True
        builder.notice(chosen, f"the topology {name} is flat, and names no node")
    else:
        raise refusal(chosen, f"the topology {name} is not a tree, a block or flat, which are the kinds that are read")


def _group(source: object, name: object, nodes: object, children: object, builder: TopologyBuilder) -> _Group:
    if not (name := text(name, "a name")):
        raise refusal(source, "this switch or block has no name")
    return _Group(name, builder.expand(nodes, "nodes"), builder.expand(children, "children"))


def _lines(content: str, file: str) -> Iterator[Text]:
    """The file's lines without comments, joined where one ends in a backslash."""
    parts: list[str] = []
    for index, line in enumerate([*content.split("\n"), ""], start=1):
        line = line.partition("#")[0].rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield Text.at(f"{file}:{index - len(parts) + 1}", whole)
            parts = []


def _pairs(line: Text) -> tuple[str, dict[str, Text]]:
    before, *rest = _KEY.split(line)
    if before.lower().startswith("include"):
        raise refusal(line, "Include is not followed; join the files into one")
    if before or (kind := rest[0].lower()) not in _KEYS:
        raise refusal(line, f"a line must start with SwitchName=, BlockName= or BlockSizes=, not {line[:40]}")
    given = {}
    for key, value in zip(rest[::2], rest[1::2], strict=True):
        if key.lower() not in _KEYS[kind]:
            raise refusal(line, f"{key[:40]} is not a key of a {rest[0]} line")
        if key.lower() in given:
            raise refusal(line, f"{key} is given twice")
        value = value.strip().strip('"')
        if re.search(r"\s", re.sub(r"\[[^\[\]]*+\]|,\s*+|\s++(?=,)", "", value)):
            raise refusal(line, f"{key}={value[:80]} has a space in it; is a comma or an = missing?")
        given[key.lower()] = Text.at(line.origin, value)
    return kind, given


def _add_switches(groups: list[_Group], builder: TopologyBuilder) -> None:
    """Give each node its path of switches. Those of one height count as one domain, as in SLURM_TOPOLOGY_ADDR."""
    switches = _by_name(groups, "switch")
    parents: dict[str, set[str]] = {name: set() for name in switches}
    for switch in groups:
        for child in switch.children:
            if child not in switches:
                raise refusal(switch.name, f"{switch.name} holds the switch {child}, which is not defined")
            parents[child].add(switch.name)
    heights = _heights(switches)
    paths: dict[frozenset[str], tuple[str, ...]] = {}  # leaves with the same parents share the walk
    for switch in groups:
        if switch.nodes:
            if (above := frozenset(parents[switch.name])) not in paths:
                paths[above] = _path(above, parents, heights)
            builder.add(switch.nodes, switch.name, path=(*paths[above], switch.name))
            builder.switched.update(switch.nodes)
    if shared := next((switch.name for switch in groups if len(parents[switch.name]) > 1), None):
        builder.notice(shared, f"{shared} has several parents; switches of one height above a node count as one domain")


def _add_blocks(blocks: list[_Group], sizes: list[object], builder: TopologyBuilder) -> None:
    """Give each node its block. Each size after the first joins consecutive blocks, even empty ones, into a domain."""
    _by_name(blocks, "block")
    counts = [number(size, "a block size") for size in sizes]
    if 0 in counts or any(wider <= size or wider % size for size, wider in pairwise(counts)):
        raise refusal(sizes[0], "each block size must be above 0, and a larger multiple of the one before it")
    for index, block in enumerate(blocks):
        wider = []
        for width in (size // counts[0] for size in reversed(counts[1:])):
            first = index - index % width
            wider.append(f"{blocks[first].name}..{blocks[min(first + width, len(blocks)) - 1].name}")
        builder.add(block.nodes, block.name, block=(*wider, block.name))


def _by_name(groups: list[_Group], kind: str) -> dict[str, _Group]:
    found: dict[str, _Group] = {}
    for group in groups:
        if (first := found.setdefault(group.name, group)) is not group:
            raise refusal(group.name, f"the {kind} {group.name} is defined twice: here, and at {origin(first.name)}")
    return found


def _heights(switches: dict[str, _Group]) -> dict[str, int]:
    heights: dict[str, int] = {}
    try:
        for name in TopologicalSorter({name: switch.children for name, switch in switches.items()}).static_order():
            heights[name] = max((heights[child] + 1 for child in switches[name].children), default=0)
            if heights[name] >= MAX_DEPTH:
                raise refusal(switches[name].name, f"switches nest past the limit of {MAX_DEPTH} levels")
    except CycleError as error:
        cycle = error.args[1][::-1]
        shown = " holds ".join(cycle if len(cycle) < 12 else [*cycle[:10], "...", cycle[-1]])
        raise refusal(switches[cycle[0]].name, f"the switches form a cycle: {shown}") from None
    return heights


def _path(nearest: frozenset[str], parents: dict[str, set[str]], heights: dict[str, int]) -> tuple[str, ...]:
    above, frontier = set(nearest), set(nearest)
    while frontier := {parent for name in frontier for parent in parents[name]} - above:
        above |= frontier
    ordered = sorted(above, key=lambda name: (-heights[name], natural(name)))
    return tuple(hostlist.compress(peers) for _, peers in groupby(ordered, heights.__getitem__))
