"""Merges what the readers find about each node."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from phalanx_train.errors import UsageError
from phalanx_train.topology import hostlist
from phalanx_train.topology.tree import Node
from phalanx_train.topology.values import about, origin, refusal, text

MAX_DEPTH = 32
MAX_GPUS = 1024  # of one node

_DISAGREEMENTS = {
    "path": "is in two places",
    "block": "is in two places",
    "nvlink": "is in two NVLink domains",
    "slots": "has two numbers of GPUs",
    "rails": "has two sets of rails",
}

RAILS_ASSUMED = "no NIC is known to be nearest to each GPU; rails are assumed to follow the GPUs' order by PCI address"


class TopologyBuilder:
    """Collects facts about nodes from all inputs. Inputs may add to each other, but it is an error if they disagree."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.flat = False
        """An input says that there is no fabric, so it need name no node."""
        self.switched: set[str] = set()
        """The nodes of inputs that list every switch. Other inputs need not name what joins their widest domains."""
        self.names: dict[str, object] = {}
        """By node: the value that first named it."""
        self._facts: dict[str, dict[str, tuple[Any, object]]] = defaultdict(dict)
        self._expanded = 0

    def next_file(self) -> None:
        """Start counting the names of hostlists afresh, since their limit is for each file."""
        self._expanded = 0

    def expand(self, value: object, what: str) -> list[str]:
        """The names in a hostlist, or in a list of them. All those of a file count towards one limit."""
        patterns = [text(each, what) for each in (value if isinstance(value, list) else [value])]
        for pattern in patterns:
            try:
                self._expanded += hostlist.count(pattern)
            except UsageError as error:
                raise refusal(pattern, str(error)) from None
            if self._expanded > hostlist.MAX_NAMES:
                raise refusal(pattern, f"the file's hostlists expand past the limit of {hostlist.MAX_NAMES:,} names")
        return [name for pattern in patterns for name in hostlist.expand(pattern)]

    def add(
        self,
        names: list[str],
        source: object,
        *,
        path: tuple[str, ...] = (),
        block: tuple[str, ...] = (),
        nvlink: str = "",
        slots: int = 0,
        rails: tuple[str, ...] = (),
    ) -> None:
        """Record these facts for each of `names`. An empty one is unknown. Errors give the line of `source`.

        `block` is a path that ends in an NVLink domain. It is used where no input gives `path` or `nvlink`.
        """
        if max(len(path), len(block)) > MAX_DEPTH:
            raise refusal(source, f"domains nest past the limit of {MAX_DEPTH} levels")
        if max(slots, len(rails)) > MAX_GPUS:
            raise refusal(source, f"{max(slots, len(rails))} GPUs are past the limit of {MAX_GPUS} for a node")
        if slots and rails and slots != len(rails):
            raise refusal(source, f"{len(rails)} rails are given for {slots} GPUs; name one NIC for each GPU")
        facts: dict[str, Any] = {"nvlink": str(nvlink), "slots": slots or len(rails)}
        facts |= {"path": tuple(map(str, path)), "block": tuple(map(str, block)), "rails": tuple(map(str, rails))}
        names = list(map(str, names))
        for name in names:
            self.names.setdefault(name, source)
        if len(self.names) > hostlist.MAX_NAMES:
            raise refusal(source, f"the cluster grows past the limit of {hostlist.MAX_NAMES:,} nodes")
        for kind, fact in facts.items():
            if fact:
                self._record(names, kind, fact, source)

    def notice(self, source: object, message: str) -> None:
        """Add a warning, with the line of `source`."""
        self.notices.append(about(source, message))

    def notice_of(self, names: list[str], message: str) -> None:
        """Add one warning for all of these nodes, if there are any."""
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            self.notice(self.names[names[0]], f"{names[0]}{others}: {message}")

    def node(self, name: str) -> Node:
        """A node, with all that is known of it so far."""
        facts = {kind: known[name][0] for kind, known in self._facts.items() if name in known}
        if block := facts.pop("block", ()):
            facts = {"path": block, "nvlink": block[-1]} | facts
        return Node(name, **facts)

    def nodes(self) -> tuple[Node, ...]:
        """All nodes, in the order in which they were first named."""
        return tuple(map(self.node, self.names))

    def _record(self, names: list[str], kind: str, fact: object, source: object) -> None:
        known, claim = self._facts[kind], (fact, source)
        for name in names:
            earlier, said_by = known.setdefault(name, claim)
            if earlier != fact:
                there = f" at {origin(said_by)}" if origin(said_by) else ""
                raise refusal(source, f"{name} {_DISAGREEMENTS[kind]}: {_show(fact)} here, and {_show(earlier)}{there}")


def _show(fact: object) -> str:
    return "/".join(fact) if isinstance(fact, tuple) else str(fact)


def assign_rails(nearest: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """For each GPU, the least used of its nearest NICs. Empty unless every GPU has one."""
    if not all(nearest):
        return ()
    used: Counter[str] = Counter()
    rails = []
    for nics in nearest:
        rails.append(min(nics, key=used.__getitem__))
        used[rails[-1]] += 1
    return tuple(rails)
