"""Trees and columns for a terminal. Users' names and messages stay text: never markup or escape sequences."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from phalanx_train.util.escaping import printable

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
    # A `rich.table.Table` would take a second for a few thousand nodes.
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells]


def lines_of(tree: Tree) -> list[str]:
    """The plain lines of a tree. Its guides are ASCII unless standard output takes Unicode."""
    lines = Console(width=_WIDTH, height=1).render_lines(tree, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
