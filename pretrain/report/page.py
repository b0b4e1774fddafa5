"""The report: one self-contained page, with each table and plot also as files."""

import base64
import html
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_pipeline.console import printable
from pretrain.experiments.sweep import Published
from pretrain.report import few_steps
from pretrain.report.folder import MARK, PAGE, replace_report, require_free
from pretrain.report.groups import Group, group_runs
from pretrain.report.over_budgets import over_budgets
from pretrain.report.plots import Plot, text_plot
from pretrain.report.runs import find_runs
from pretrain.report.sections import Item, Section, imported_items, sections
from pretrain.report.tables import Cell, Table
from pretrain.report.training_results import nll_curves
from pretrain.report.verdict import headline

logger = logging.getLogger(__name__)

_HEAD = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{MARK}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>dlm-pretrain report</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
        max-width: 74rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ border-bottom: 2px solid #1c2128; margin-top: 2.5rem }}
h3 {{ margin: 1.6rem 0 0.5rem; font-size: 1rem }}
summary {{ font-weight: 600; margin-top: 1.2rem; cursor: pointer }}
.headline {{ font-size: 1.25rem; overflow-wrap: anywhere }}
.warnings {{ background: #fff8e1; border-left: 4px solid #d4a017; padding: 0.1rem 1rem 0.8rem;
             margin-top: 1rem }}
.warnings h3 {{ margin-top: 0.7rem }}
.warnings tr:first-child {{ display: none }}
.warnings td:first-child {{ font-weight: 600 }}
.wide {{ overflow: auto; max-height: 30rem }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ padding: 0.25rem 0.6rem; text-align: right; vertical-align: top; white-space: nowrap;
          border-bottom: 1px solid #d8dee4 }}
th {{ border-color: #1c2128; white-space: normal; vertical-align: bottom;
      position: sticky; top: 0; background: white }}
.words {{ text-align: left; white-space: pre-wrap }}
.note {{ color: #57606a; font-size: 13px; margin: 0.3rem 0 }}
img {{ max-width: min(100%, 56rem) }}
</style></head><body><h1>dlm-pretrain report</h1>
"""


def _as_files(items: Sequence[Item]) -> Iterator[tuple[str, bytes]]:
    """The tables and plots, with their paths in the report's folder."""
    used = Counter[str]()
    for item in items:
        stem = f"plots/{item.name}" if isinstance(item, Plot) else f"tables/{item.name}"
        used[stem] += 1
        if used[stem] > 1:
            stem += f".{used[stem]}"
        if isinstance(item, Plot):
            yield f"{stem}.png", item.png
            continue
        forms = {"md": item.markdown(), "csv": item.csv(), "tex": item.latex(), "html": item.html()}
        yield from ((f"{stem}.{suffix}", form.encode()) for suffix, form in forms.items())


def _item_html(item: Item) -> str:
    if isinstance(item, Table):
        return (
            f'<div class="warnings">{item.html()}</div>' if item.name == "warnings" else item.html()
        )
    title = html.escape(item.title)
    source = base64.b64encode(item.png).decode()
    notes = "".join(f'<p class="note">{html.escape(note)}</p>' for note in item.notes)
    return f'<h3>{title}</h3><img alt="{title}" src="data:image/png;base64,{source}">{notes}'


def _group_html(group: Group, parts: Sequence[Section], prefix: str) -> Iterator[str]:
    yield f"<h2>{prefix}Verdict</h2>"
    if group.apart:
        yield f'<p class="note">The data is {html.escape(group.baseline.runs[0].corpora)}.</p>'
        yield f'<p class="note">{html.escape(group.apart)}</p>'
    for sentence in (headline(group), *few_steps.headlines(group)):
        yield f'<p class="headline">{html.escape(sentence)}</p>'
    for part in parts:
        content = "\n".join(map(_item_html, part.items))
        if part.folded:
            yield f"<details><summary>{part.title}</summary>{content}</details>"
        elif part.title == "Verdict":
            yield content
        else:
            yield f"<h2>{prefix}{part.title}</h2>{content}"


def _overview(groups: Sequence[Group]) -> str:
    rows: list[dict[str, Cell]] = []
    for number, group in enumerate(groups, 1):
        first = group.baseline.runs[0]
        rows.append(
            {
                "comparison": number,
                "data": first.corpora,
                "FLOPs": float(first.summary["budget_flops"]),
                "verdict": headline(group),
                "unfinished runs": len(group.unfinished) or None,
            }
        )
    note = "Only runs on equal terms are ranked together. --rank-together overrides that."
    return Table("", f"These runs make {len(groups)} comparisons", rows, [note]).html()


def _for_terminal(group: Group, parts: Sequence[Section]) -> Iterator[str]:
    """The verdict comes last, where a terminal leaves it in sight."""
    tables = {item.name: item for part in parts for item in part.items if isinstance(item, Table)}
    if samples := tables.get("samples"):
        for row in samples.rows:
            yield printable(f"{row['method']}:\n{row['sample']}").replace("\n", "\n    ")
        entropies = [
            {key: cell for key, cell in row.items() if key != "sample"} for row in samples.rows
        ]
        yield Table("", samples.title, entropies, samples.notes).text()
    yield text_plot(nll_curves(group))
    for name in ("search", "matched", "standing", "few-steps", "verdict"):
        if name in tables:
            yield tables[name].text()
    warnings = tables["warnings"].rows if "warnings" in tables else []
    lines = [
        group.apart,
        headline(group),
        *few_steps.headlines(group),
        *(f"- {row['warning']}. {row['why']}" for row in warnings),
    ]
    yield printable("\n".join(filter(None, lines)))


def write_report(
    paths: Sequence[Path],
    out: Path,
    baseline: str | None = None,
    samples: int = 16,
    *,
    device: str | None = None,
    together: bool = False,
    unequal_budgets: bool = False,
    published: Sequence[Published] = (),
) -> str:
    """Write the report into `out`, in place of an earlier one. Returns its core for a terminal.

    The samples are drawn on `device`, or else on a GPU if there is one.
    """
    require_free(out)
    runs, imported, left_out = find_runs(paths)
    ignoring = ["budget"] if unequal_budgets else []
    if together and runs:
        ignoring = list(runs[0].terms)
    groups = group_runs(runs, imported, baseline, ignoring)
    body = [_HEAD]
    text: list[str] = []
    trends = list(over_budgets(groups))
    items: list[Item] = [*trends]
    if len(groups) > 1:
        body += [_overview(groups), *map(_item_html, trends)]
    for number, group in enumerate(groups, 1):
        parts = sections(group, samples, published, device=device)
        body += _group_html(
            group, parts, prefix=f"Comparison {number}: " if len(groups) > 1 else ""
        )
        text += _for_terminal(group, parts)
        items += [item for part in parts for item in part.items]
    text += [item.text() for item in trends if isinstance(item, Table)]
    if not groups:
        items = imported_items(imported)
        body += ["<h2>Imported models</h2>", *map(_item_html, items)]
        text += [item.text() for item in items if isinstance(item, Table)]
    if left_out:
        table = Table("left-out", "Left out", [{"path": str(p), "why": why} for p, why in left_out])
        body.insert(1, f'<div class="warnings">{table.html()}</div>')
        items.append(table)
    for path, reason in left_out:
        logger.warning("%s is left out: %s", path, reason)

    replace_report(out, "\n".join([*body, "</body></html>\n"]), dict(_as_files(items)))
    return "\n\n".join([*filter(None, text), f"The report is {out / PAGE}"])
