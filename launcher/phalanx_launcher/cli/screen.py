"""A job's summary, as lines for a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.tree import Tree

from phalanx_launcher.cli.terminal import branch, columns, lines_of
from phalanx_launcher.util.text import effective_time, printable, some
from phalanx_train.protocol.keys import UNNAMED

Row = tuple[str, ...]

_HEADING = "node", "role", "ranks", "health", "warm", "host"


def draw(summary: dict[str, Any]) -> str:
    """The text of `phalanx status`: the job's facts, its nodes by domain, and the concerns about them."""
    notes = [printable(_note(concern)) for concern in summary["concerns"]]
    blocks = columns(list(_facts(summary))), _node_table(summary["nodes"]), notes
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _facts(summary: dict[str, Any]) -> Iterator[Row]:
    sealed, spent, move = summary["sealed"], summary["effective"], summary["move"]
    if summary["job"] != UNNAMED:
        yield "job", summary["job"]
    yield "phase", summary["phase"] + (f": {summary['reason']}" if summary["reason"] else "")
    yield "RRP epoch", str(summary["epoch"])
    yield "restarts", str(summary["restarts"])
    yield "last seal", f"step {sealed['step']}, in RRP epoch {sealed['epoch']}" if sealed else "none"
    yield "effective", effective_time(spent["elapsed"], spent["kept"], spent["ran"]) if spent else "not known yet"
    yield "last move" if summary["last_fault"] == "move" else "last fault", summary["last_cause"] or "none"
    if summary["placed"]:
        yield "placed", summary["placed"]
    if move:
        when = "" if move["step"] is None else f", after step {move['step']}"
        yield "moving", f"{move['node']}: {move['detail']}{when}"


def _note(concern: dict[str, str]) -> str:
    return f"{concern['node']} is {concern['standing']}" + (f": {concern['detail']}" if concern["detail"] else "")


def _node_table(nodes: list[dict[str, Any]]) -> list[str]:
    """The tree, with columns beside each node. A domain's line has no columns, and widens none."""
    cells: list[Row] = []  # for each line of the tree

    def branches(nodes: list[dict[str, Any]], depth: int) -> Iterator[Tree]:
        """The nodes of one domain, and then its domains in the order of their first ranks."""
        domains = defaultdict(list)
        for node in nodes:
            if len(node["path"]) > depth:
                domains[node["path"][depth]].append(node)
            else:
                cells.append(_cells(node))
                yield branch(node["node"])
        for name, inside in domains.items():
            members = sum(node["role"] == "member" for node in inside)
            counts = (some(n, role) for role, n in (("member", members), ("spare", len(inside) - members)) if n)
            cells.append(())
            yield branch(f"{name} ({', '.join(counts)})", list(branches(inside, depth + 1)))

    tree = list(zip(lines_of(branch("", list(branches(nodes, 0)), hide_root=True)), cells, strict=True))
    aligned = iter(columns([_HEADING, *((line, *row) for line, row in tree if row)]))
    return [next(aligned), *(next(aligned) if row else line for line, row in tree)]


def _cells(node: dict[str, Any]) -> Row:
    ranks = "-".join(dict.fromkeys(map(str, node["ranks"][:1] + node["ranks"][-1:])))
    health = ", ".join([node["health"].replace("_", " "), *node["standings"]])
    return node["role"], ranks, health, "yes" if node["warm"] else "no", node["host"]
