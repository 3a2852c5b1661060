"""Trees and columns for a terminal. Users' names and messages stay text: never markup or escape sequences."""

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from phalanx_launcher.util.text import printable

_WIDTH = 1 << 30  # so that rich neither wraps nor cuts a line


class _NarrowTree(Tree):
    ASCII_GUIDES = ("   ", "|  ", "|- ", "`- ")
    TREE_GUIDES = [("   ", "│  ", "├─ ", "└─ ")]  # noqa: RUF012


def branch(label: str, children: Sequence[Tree] = (), hide_root: bool = False) -> Tree:
    """A tree with this label above its children, for `lines_of`."""
    tree = _NarrowTree(Text(printable(label)), hide_root=hide_root)
    tree.children.extend(children)
    return tree


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line for each row, with the cells aligned in columns."""
    table = Table.grid(padding=(0, 2, 0, 0))
    # One cell for each column: rich lays that out many times faster than thousands of rows.
    table.add_row(*(Text("\n".join(map(printable, column))) for column in zip(*rows, strict=True)))
    return lines_of(table)


def lines_of(renderable: RenderableType) -> list[str]:
    """The plain lines that rich draws. A tree's guides are ASCII unless standard output takes Unicode."""
    lines = Console(width=_WIDTH, height=1).render_lines(renderable, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
