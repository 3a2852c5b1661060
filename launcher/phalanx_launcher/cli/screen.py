"""A job's summary, as lines for a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.cells import cell_len

from phalanx_launcher.util.text import effective_time, printable, some
from phalanx_train.protocol.keys import UNNAMED

Row = tuple[str, ...]


def draw(summary: dict[str, Any], encoding: str) -> str:
    """Names and messages are users' text: neither markup nor escape sequences."""
    strokes = ("├─ ", "│  ", "└─ ") if encoding.lower().startswith("utf") else ("|- ", "|  ", "`- ")
    heading = ("node", "role", "ranks", "health", "warm", "host")
    notes: list[Row] = [(_note(concern),) for concern in summary["concerns"]]
    blocks = (list(_facts(summary)), [heading, *_tree(summary["nodes"], 0, strokes)], notes)
    return "\n\n".join(_align(rows, encoding) for rows in blocks if rows)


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
        yield (
            "moving",
            f"{move['node']}: {move['detail']}" + f", after step {move['step']}" * (move["step"] is not None),
        )


def _note(concern: dict[str, str]) -> str:
    return f"{concern['node']} is {concern['standing']}" + f": {concern['detail']}" * bool(concern["detail"])


def _tree(nodes: list[dict[str, Any]], depth: int, strokes: tuple[str, str, str]) -> Iterator[Row]:
    """The nodes of one domain, and then its domains in the order of their first ranks."""
    domains = defaultdict(list)
    for node in nodes:
        if len(node["path"]) > depth:
            domains[node["path"][depth]].append(node)
    branches = [[_row(node)] for node in nodes if len(node["path"]) == depth]
    for name, inside in domains.items():
        members = sum(node["role"] == "member" for node in inside)
        counts = (some(n, role) for role, n in (("member", members), ("spare", len(inside) - members)) if n)
        branches.append([(f"{name} ({', '.join(counts)})",), *_tree(inside, depth + 1, strokes)])
    fork, trunk, corner = strokes
    for branch in branches:
        first, rest = ("", "") if not depth else (corner, "   ") if branch is branches[-1] else (fork, trunk)
        for index, (name, *cells) in enumerate(branch):
            yield ((rest if index else first) + name, *cells)


def _row(node: dict[str, Any]) -> Row:
    ranks = "-".join(dict.fromkeys(map(str, node["ranks"][:1] + node["ranks"][-1:])))
    health = ", ".join([node["health"].replace("_", " "), *node["standings"]])
    return node["node"], node["role"], ranks, health, "yes" if node["warm"] else "no", node["host"]


def _align(rows: list[Row], encoding: str) -> str:
    """A row's last cell takes the room that it needs, and widens no column."""
    table = [[printable(cell).encode(encoding, "backslashreplace").decode(encoding) for cell in row] for row in rows]
    widths: defaultdict[int, int] = defaultdict(int)
    for row in table:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths[column], cell_len(cell))
    padded = ([cell + " " * (widths[column] - cell_len(cell)) for column, cell in enumerate(row)] for row in table)
    return "\n".join("  ".join(row).rstrip() for row in padded)
