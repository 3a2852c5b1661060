"""From Slurm's switches and blocks to each node's path."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, pairwise

from phalanx_train.topology import hostlist
from phalanx_train.topology.readers.survey import MAX_DEPTH, Survey
from phalanx_train.topology.readers.values import number, origin, refusal
from phalanx_train.topology.tree import natural


@dataclass(frozen=True)
class Group:
    """A switch or a block."""

    name: str
    nodes: list[str]
    children: list[str]


def add_switches(groups: list[Group], survey: Survey) -> None:
    """The switches of one height above a node count as one domain, as they do in SLURM_TOPOLOGY_ADDR."""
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
            survey.add(switch.nodes, switch.name, path=(*paths[above], switch.name))
            survey.switched.update(switch.nodes)
    if shared := next((switch.name for switch in groups if len(parents[switch.name]) > 1), None):
        survey.notice(shared, f"{shared} has several parents; switches of one height above a node count as one domain")


def add_blocks(blocks: list[Group], sizes: list[object], survey: Survey) -> None:
    """Each size after the first joins consecutive blocks, the empty ones included, into a wider domain."""
    _by_name(blocks, "block")
    counts = [number(size, "a block size") for size in sizes]
    if 0 in counts or any(wider <= size or wider % size for size, wider in pairwise(counts)):
        raise refusal(sizes[0], "each block size must be above 0, and a larger multiple of the one before it")
    for index, block in enumerate(blocks):
        wider = []
        for width in (size // counts[0] for size in reversed(counts[1:])):
            first = index - index % width
            wider.append(f"{blocks[first].name}..{blocks[min(first + width, len(blocks)) - 1].name}")
        survey.add(block.nodes, block.name, block=(*wider, block.name))


def _by_name(groups: list[Group], kind: str) -> dict[str, Group]:
    found: dict[str, Group] = {}
    for group in groups:
        if (first := found.setdefault(group.name, group)) is not group:
            raise refusal(group.name, f"the {kind} {group.name} is defined twice: here, and at {origin(first.name)}")
    return found


def _heights(switches: dict[str, Group]) -> dict[str, int]:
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
