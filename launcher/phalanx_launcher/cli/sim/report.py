"""What a simulation has to show. Only this and `plots` put figures before the user, and both label them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Sheet:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    origin: str = "Simulated"


@dataclass(frozen=True)
class Bars:
    title: str
    y_label: str
    heights: Mapping[str, float]


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[float, float]]
    log_x: bool = False


@dataclass(frozen=True)
class SimReport:
    summary: str
    sheets: Sequence[Sheet]
    charts: Sequence[Bars | Curves]


def show(report: SimReport) -> None:
    console = Console(highlight=False, markup=False)
    console.print(f"Simulated: {report.summary}")
    for sheet in report.sheets:
        table = Table(box=None, pad_edge=False)
        for index, column in enumerate(sheet.columns):
            table.add_column(column, justify="right" if index else "left", overflow="fold")
        for row in sheet.rows:
            table.add_row(*row)
        console.print(f"\n{sheet.origin}: {sheet.title}", style="bold")
        console.print(table)
