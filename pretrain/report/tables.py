"""A table, and its five forms. In each, a user's or a model's text stays text."""

import csv
import html
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tabulate import tabulate

from data_pipeline.console import markdown_text, printable
from pretrain.evaluation.statistics import Mean


@dataclass(frozen=True)
class Compound:
    """Several figures in one cell. A CSV gives each of the `parts` a column."""

    text: str
    parts: Mapping[str, float | Mean]


Cell = str | bool | int | float | Mean | Compound | None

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


def text_table(headings: Sequence[str], rows: Sequence[Sequence[str]], form: str = "simple") -> str:
    """In one of tabulate's forms, the first column on the left. No cell is ever cut to fit."""
    alignments = ["left"] + ["right" for _ in headings[1:]]
    return tabulate(rows, headings, tablefmt=form, colalign=alignments, disable_numparse=True)


def shown(cell: Cell) -> str:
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


def _one_figure_a_cell(row: dict[str, Cell]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for key, cell in row.items():
        if isinstance(cell, Compound):
            cells |= {f"{key} {name}".strip(): part for name, part in cell.parts.items()}
        else:
            cells[key] = cell
    return cells


def _no_formula(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts with one of these signs."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


@dataclass(frozen=True)
class Table:
    """`name` is for its files. Each row maps headings to cells, and may leave some out."""

    name: str
    title: str
    rows: list[dict[str, Cell]]
    notes: Sequence[str] = ()

    @property
    def headings(self) -> list[str]:
        filled = {key for row in self.rows for key, cell in row.items() if cell is not None}
        return list(dict.fromkeys(key for row in self.rows for key in row if key in filled))

    def _grid(self) -> list[list[str]]:
        headings = self.headings
        return [headings, *([shown(row.get(key)) for key in headings] for row in self.rows)]

    def text(self) -> str:
        headings, *rows = ([cell.replace("\n", "\\n") for cell in row] for row in self._grid())
        return "\n".join(
            [printable(self.title), text_table(headings, rows), *map(printable, self.notes)]
        )

    def markdown(self) -> str:
        headings, *rows = (list(map(markdown_text, row)) for row in self._grid())
        title = f"**{markdown_text(self.title)}**"
        table = text_table(headings, rows, "pipe")
        return "\n\n".join([title, table, *map(markdown_text, self.notes)]) + "\n"

    def latex(self) -> str:
        escapes = str.maketrans(_LATEX)
        headings, *rows = ([cell.translate(escapes) for cell in row] for row in self._grid())
        return text_table(headings, rows, "latex_raw") + "\n"

    def csv(self) -> str:
        """Numbers keep every digit, and each error has a column of its own."""
        rows = list(map(_one_figure_a_cell, self.rows))
        with_error = {key for row in rows for key, cell in row.items() if isinstance(cell, Mean)}
        names = []
        for key in replace(self, rows=rows).headings:
            names += [key, f"{key} stderr"] if key in with_error else [key]
        out = io.StringIO()
        writer = csv.writer(out)
        writer.writerow(map(_no_formula, names))
        for row in rows:
            fields = dict(row)
            for key, cell in row.items():
                if isinstance(cell, Mean):
                    fields[key], fields[f"{key} stderr"] = cell
            writer.writerow(_no_formula(fields.get(name)) for name in names)
        return out.getvalue()

    def html(self) -> str:
        attributes = []
        for key in self.headings:
            has_words = any(isinstance(row.get(key), str) for row in self.rows)
            attributes.append(' class="words"' if has_words else "")

        def line(tag: str, row: list[str]) -> str:
            cells = (
                f"<{tag}{attribute}>{html.escape(text)}</{tag}>"
                for attribute, text in zip(attributes, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._grid()
        rows = "\n".join([line("th", head), *(line("td", row) for row in body)])
        notes = "".join(f'<p class="note">{html.escape(note)}</p>' for note in self.notes)
        title = html.escape(self.title)
        return f'<h3>{title}</h3><div class="wide"><table>{rows}</table></div>{notes}'
