"""A table as text, CSV and LaTeX. In each, a user's or a model's text stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from tabulate import tabulate

from data_pipeline.console import printable
from pretrain.evaluation.statistics import Mean


@dataclass(frozen=True)
class Compound:
    """A compound cell has several figures. A CSV gives each of its `parts` a column."""

    text: str
    parts: Mapping[str, float | Mean]


Cell = str | bool | int | float | Mean | Compound | None
Row = dict[str, Cell]

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
    # After the \\ that ends a row, LaTeX would take these for its own.
    "[": "{[}",
    "*": "{*}",
}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class Table:
    """`name` is for its files. A row may leave cells out, and an empty column is dropped."""

    def __init__(
        self, name: str, title: str, rows: Sequence[Row] | pd.DataFrame, notes: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.title = title
        self.notes = notes
        # As objects, whole numbers stay whole beside an empty cell.
        cells = pd.DataFrame(rows, dtype=object).dropna(axis="columns", how="all")
        self.cells = cells.where(cells.notna(), None)

    @property
    def shown(self) -> pd.DataFrame:
        """Return the cells as a reader sees them."""
        return self.cells.map(_shown).rename(columns=printable)

    @property
    def has_words(self) -> list[bool]:
        """Say of each column whether it holds text, which is set flush left."""
        return self.cells.map(lambda cell: isinstance(cell, str)).any().tolist()

    def text(self) -> str:
        table = self._tabulated("simple", escapes={"\n": "\\n"})
        return "\n".join(filter(None, [printable(self.title), table, *map(printable, self.notes)]))

    def latex(self) -> str:
        return self._tabulated("latex_raw", escapes=_LATEX) + "\n"

    def csv(self) -> str:
        """Numbers keep every digit, and each error has a column of its own."""
        columns = [
            pd.DataFrame([_fields(heading, cell) for cell in cells], dtype=object)
            for heading, cells in self.cells.items()
        ]
        fields = pd.concat(columns, axis="columns").rename(columns=_no_formula)
        return fields.to_csv(index=False, lineterminator="\r\n")

    def _tabulated(self, form: str, escapes: dict[str, str]) -> str:
        translation = str.maketrans(escapes)
        shown = self.shown
        return tabulate(
            shown.map(lambda text: text.translate(translation)).to_numpy().tolist(),
            headers=[heading.translate(translation) for heading in shown.columns],
            tablefmt=form,
            colalign=["left"] + ["right" for _ in shown.columns[1:]],
            disable_numparse=True,
        )


def _shown(cell: Cell) -> str:
    if isinstance(cell, Compound):
        return cell.text
    if isinstance(cell, Mean):
        decimals = 3 if abs(cell.value) < 20 else 1
        error = "" if cell.stderr is None else f" ± {cell.stderr:.{decimals}f}"
        return f"{cell.value:.{decimals}f}{error}"
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, int) and cell < 10**12:
        return f"{cell:,}"
    if isinstance(cell, int | float):
        return f"{cell:.4g}"
    return printable(cell or "")


def _fields(heading: str, cell: Cell) -> Row:
    """Split a cell into the fields of a CSV."""
    if isinstance(cell, Compound):
        fields: Row = {}
        for name, part in cell.parts.items():
            fields |= _fields(f"{heading} {name}".strip(), part)
        return fields
    if isinstance(cell, Mean):
        return {heading: cell.value, f"{heading} stderr": cell.stderr}
    return {} if cell is None else {heading: _no_formula(cell)}


def _no_formula(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts with one of these signs."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
