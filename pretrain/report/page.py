"""The report: one self-contained page, with each table and plot also as files."""

import base64
import html
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_pipeline.console import printable
from data_pipeline.errors import UserError
from pretrain.evaluation.tasks import TASKS
from pretrain.report.by_loops import loop_plots
from pretrain.report.equal_entropy import equal_entropy_table
from pretrain.report.frontiers import open_questions
from pretrain.report.pictures import moons_plots, samples_table, sudoku_plots
from pretrain.report.plots import Plot, text_plot
from pretrain.report.results import loop_tables, result_tables
from pretrain.report.runs import Group, find_runs, group_runs
from pretrain.report.search import search_table
from pretrain.report.tables import Table
from pretrain.report.training_results import matched_table, nll_curves, nll_plot

_MARK = '<meta name="generator" content="dlm-pretrain">'
_HEAD = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{_MARK}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>dlm-pretrain report</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
        max-width: 74rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ border-bottom: 2px solid #1c2128; margin-top: 2.5rem }}
h3 {{ margin: 2rem 0 0.5rem }}
.wide {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ padding: 0.25rem 0.6rem; text-align: right; vertical-align: top; white-space: nowrap;
          border-bottom: 1px solid #d8dee4 }}
th {{ border-color: #1c2128; white-space: normal; vertical-align: bottom }}
.words {{ text-align: left; white-space: pre-wrap }}
.note {{ color: #57606a; font-size: 13px; margin: 0.3rem 0 }}
img {{ max-width: 100% }}
</style></head><body><h1>dlm-pretrain report</h1>
"""


def _items(group: Group, samples: int) -> Iterator[Table | Plot]:
    baseline = group.baseline.label
    loops = group.baseline.runs[0].recipe.loop.max
    yield matched_table(group)
    yield nll_plot(group)
    yield search_table(group)
    if samples:
        yield samples_table(group, samples)
    with_frontier = []
    for name, task in TASKS.items():
        if task.has_table:
            yield from result_tables(name, group.results(name, trials=True), (baseline, loops))
        if task.by_loops is not None:
            yield from loop_plots(name, task.by_loops, group)
        if task.has_frontier:
            yield equal_entropy_table(group, name)
            with_frontier += group.results(name)
    yield from open_questions(with_frontier, baseline)
    yield from sudoku_plots(group.results("sudoku"))
    yield from moons_plots(group.results("moons"))
    for method in group.methods:
        for run in method.runs:
            label = method.label
            if len(method.runs) > 1:
                label += f", seed {run.recipe.seed}"
            for result in run.results("loops"):
                yield from loop_tables(label, result)


def _plot_html(plot: Plot) -> str:
    title = html.escape(plot.title)
    source = base64.b64encode(plot.png).decode()
    notes = "".join(f'<p class="note">{html.escape(note)}</p>' for note in plot.notes)
    return f'<h3>{title}</h3><img alt="{title}" src="data:image/png;base64,{source}">{notes}'


def _for_terminal(group: Group, items: Sequence[Table | Plot]) -> Iterator[str]:
    tables = {item.name: item for item in items if isinstance(item, Table)}
    if samples := tables.get("samples"):
        for row in samples.rows:
            yield f"{row['method']}:\n    " + printable(str(row["sample"])).replace("\n", "\n    ")
        entropies = [
            {key: cell for key, cell in row.items() if key != "sample"} for row in samples.rows
        ]
        yield Table("", samples.title, entropies, samples.notes).text()
    yield text_plot(nll_curves(group))
    yield from (tables[name].text() for name in ("search", "matched") if name in tables)


def write_report(
    paths: Sequence[Path],
    out: Path,
    baseline: str | None = None,
    samples: int = 16,
    together: bool = False,
) -> str:
    """Write the report into `out`, in place of an earlier one. Returns its core for a terminal."""
    page = out / "index.html"
    ours = page.is_file() and _MARK.encode() in page.read_bytes()
    if not ours and any((out / name).exists() for name in (page.name, "tables", "plots")):
        raise UserError(f"{out} holds files that are not a report's; choose another --out")
    groups = group_runs(find_runs(paths), baseline, together=together)
    body = [_HEAD]
    text: list[str] = []
    files: dict[str, bytes] = {}
    used = Counter[str]()
    for number, group in enumerate(groups, 1):
        items = [item for item in _items(group, samples) if isinstance(item, Plot) or item.rows]
        if len(groups) > 1:
            body.append(f"<h2>Comparison {number}</h2>")
        for item in items:
            stem = f"plots/{item.name}" if isinstance(item, Plot) else f"tables/{item.name}"
            used[stem] += 1
            if used[stem] > 1:
                stem += f".{used[stem]}"
            if isinstance(item, Plot):
                body.append(_plot_html(item))
                files[f"{stem}.png"] = item.png
            else:
                body.append(item.html())
                forms = {"md": item.markdown(), "csv": item.csv(), "tex": item.latex()}
                files |= {f"{stem}.{suffix}": form.encode() for suffix, form in forms.items()}
        text += _for_terminal(group, items)
    out.mkdir(parents=True, exist_ok=True)
    page.write_text("\n".join([*body, "</body></html>\n"]), "utf-8")
    for folder in ("tables", "plots"):
        shutil.rmtree(out / folder, ignore_errors=True)
        (out / folder).mkdir()
    for name, content in files.items():
        (out / name).write_bytes(content)
    return "\n\n".join([*text, f"The report is {page}, and the plot {out / 'plots/nll.png'}"])
