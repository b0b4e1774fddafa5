"""The report: one self-contained page, with each table and plot also as files."""

import base64
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from data_pipeline.console import printable
from data_pipeline.errors import UserError
from data_pipeline.shards import checksum
from data_pipeline.stored import read_json, write_bytes, write_json
from pretrain.evaluation.tasks import TASKS
from pretrain.experiments.sweep import Published
from pretrain.recipe.precedence import size_layer
from pretrain.report import evaluations, training, verdict
from pretrain.report.comparisons import Comparison, compare_runs
from pretrain.report.few_steps import FewSteps, equal_entropy_table
from pretrain.report.plots import Plot
from pretrain.report.runs import ImportedModel, find_runs
from pretrain.report.scarce_data import best_by_epochs
from pretrain.report.tables import Row, Table

logger = logging.getLogger(__name__)

PAGE = "index.html"
_TEMPLATE = Path(__file__).with_name("page.html")
_MARK = b'<meta name="generator" content="dlm-pretrain">'
# The checksums of the tables and plots that a report wrote, by their paths in the folder.
_CHECKSUMS = ".report-files.json"

Item = Table | Plot


@dataclass(frozen=True)
class Chapter:
    """A chapter is the page's part on one comparison. Its `folded` sections open on a click."""

    title: str
    sections: dict[str, list[Item]]
    folded: dict[str, list[Item]]
    note: str = ""
    headlines: Sequence[str] = ()

    @property
    def contents(self) -> list[Item]:
        return [item for items in (self.sections | self.folded).values() for item in items]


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
    """Write the report into `out`, in place of an earlier one, and return its core for a terminal.

    The samples are drawn on `device`, or else on a GPU if there is one.
    """
    earlier_page = (out / PAGE).read_bytes() if (out / PAGE).exists() else b""
    if earlier_page and _MARK not in earlier_page:
        raise UserError(f"{out / PAGE} is not a report's page; choose another --out")
    runs, imported, left_out = find_runs(paths)
    ignoring = ["budget"] if unequal_budgets else []
    if together and runs:
        ignoring = list(runs[0].key)
    comparisons = compare_runs(runs, imported, baseline, ignoring)
    chapters = [_chapter(each, samples, published, device) for each in comparisons]
    text = [part for chapter in chapters for part in _for_terminal(chapter)]
    if not chapters:
        chapters = [_imported_chapter(imported)]
        text = [item.text() for item in chapters[0].contents if isinstance(item, Table)]

    gaps = [*verdict.gaps_by_budget(comparisons), *best_by_epochs(comparisons)]
    text += [item.text() for item in gaps if isinstance(item, Table)]
    unread: list[Row] = []
    for path, reason in left_out.items():
        logger.warning("%s is left out: %s", path, reason)
        unread.append({"path": str(path), "why": reason})
    overview = _filled([Table("left-out", "Left out", unread), _overview(comparisons), *gaps])

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.from_string(_TEMPLATE.read_text("utf-8"))
    page = template.render(overview=overview, chapters=chapters)
    items = [*overview, *(item for chapter in chapters for item in chapter.contents)]
    _replace_files(out, page, dict(_as_files(items)))
    return "\n\n".join([*text, f"The report is {out / PAGE}"])


def _overview(comparisons: Sequence[Comparison]) -> Table:
    rows: list[Row] = [
        {
            "data": each.baseline.first.corpora,
            "FLOPs": each.budget,
            "verdict": verdict.headline(each),
        }
        for each in comparisons
    ]
    title = f"These runs make {len(rows)} comparisons"
    note = "Only runs on equal terms are ranked together. --rank-together overrides that."
    return Table("comparisons", title, rows if len(rows) > 1 else [], [note])


def _chapter(
    comparison: Comparison, samples: int, published: Sequence[Published], device: str | None
) -> Chapter:
    results = evaluations.final_results(comparison.ranking, comparison.imported)
    few_steps = FewSteps.all_of(comparison, results)
    own_data = {each for _, run in comparison.all_runs for each in run.data_fingerprints}
    palette = comparison.palette

    evaluated: list[Item] = []
    for name, task, own in evaluations.by_task(results):
        evaluated += evaluations.paper_tables(name, own, own_data)
        if name not in TASKS:
            evaluated += evaluations.result_tables(name, own)
        if task.has_frontier:
            evaluated.append(equal_entropy_table(name, own, comparison))
        if task.by_loops and task.measure:
            evaluated += evaluations.measure_plots(own, task.measure, palette)
    details: list[Item] = list(_every_evaluation(comparison))
    over_training = evaluations.results_over_training(comparison.begun)
    for name, task, own in evaluations.by_task(over_training):
        if task.measure:
            evaluated += evaluations.measure_plots(own, task.measure, palette, over_training=True)
            details += evaluations.result_tables(f"{name}-over-training", own)

    sections: dict[str, list[Item]] = {
        "Likelihood": [
            verdict.verdict_table(comparison),
            verdict.warnings_table(comparison),
            *training.nll_plot(comparison),
        ],
        "Few steps": [item for each in few_steps for item in each.table_and_plots()],
        "Evaluations": evaluated,
        "Runs": [training.runs_table(comparison)],
    }
    folded: dict[str, list[Item]] = {
        "Compute and loop counts": [training.matched_table(comparison)],
        "Samples": [training.samples_table(comparison, samples, device)] if samples else [],
        "Every evaluation, with its protocol": details,
    }
    figures = _published_for(comparison, published)
    return Chapter(
        title=f"{comparison.baseline.first.corpora}, at {comparison.budget:.3g} FLOPs",
        sections={title: _filled(items, figures) for title, items in sections.items()},
        folded={title: _filled(items, figures) for title, items in folded.items()},
        note=comparison.apart,
        headlines=[verdict.headline(comparison), *(few_steps[0].headlines() if few_steps else ())],
    )


def _every_evaluation(comparison: Comparison) -> Iterator[Table]:
    methods = [each for method in comparison.ranking for each in (method, *method.trials)]
    results = evaluations.final_results(methods, comparison.imported)
    for name, _, own in evaluations.by_task(results):
        if name in TASKS:
            yield from evaluations.result_tables(name, own, comparison.baseline.label)


def _imported_chapter(models: Sequence[ImportedModel]) -> Chapter:
    """A report without runs has only this chapter."""
    warning: Row = {"warning": "Imported", "why": verdict.not_matched(models)}
    items: list[Item] = [Table("warnings", "Not ranked", [warning])]
    for name, _, own in evaluations.by_task(evaluations.final_results([], models)):
        items += evaluations.paper_tables(name, own, own_data=())
        items += evaluations.result_tables(name, own)
    return Chapter("Imported models", sections={"Evaluations": _filled(items)}, folded={})


def _published_for(comparison: Comparison, published: Sequence[Published]) -> list[Published]:
    run = comparison.baseline.first
    recipe = run.recipe
    fitting = [
        figures
        for figures in published
        if (figures.corpus, figures.size) == (run.corpora, recipe.size)
        and figures.flops in (None, recipe.budget.flops)
    ]
    if not fitting:
        return []
    size = size_layer(recipe.size, recipe.budget.convention)
    shape = size["model.layers"].value, size["model.width"].value
    return fitting if (recipe.model.layers, recipe.model.width) == shape else []


def _filled(items: Iterable[Item], published: Sequence[Published] = ()) -> list[Item]:
    """Drop the empty tables, and put published figures after the last table that they name."""
    filled = [item for item in items if isinstance(item, Plot) or not item.cells.empty]
    last = {item.name: item for item in filled}
    shown: list[Item] = []
    for item in filled:
        shown.append(item)
        for paper in (paper for paper in published if last.get(paper.beside) is item):
            rows: list[Row] = [dict(zip(paper.columns, row, strict=True)) for row in paper.rows]
            shown.append(Table(f"{item.name}-published", f"Published: {paper.title}", rows))
    return shown


def _for_terminal(chapter: Chapter) -> Iterator[str]:
    """The verdict comes last, where a terminal leaves it in sight."""
    tables = {item.name: item for item in chapter.contents if isinstance(item, Table)}
    if samples := tables.get("samples"):
        for method, sample in samples.cells[["method", "sample"]].to_numpy():
            yield printable(f"{method}:\n{sample}").replace("\n", "\n    ")
        yield Table("", samples.title, samples.cells.drop(columns="sample"), samples.notes).text()
    for name in ("matched", "few-steps", "verdict"):
        if name in tables:
            yield tables[name].text()
    warnings = tables["warnings"].cells.to_numpy() if "warnings" in tables else []
    lines = [chapter.note, *chapter.headlines, *(f"- {name}. {why}" for name, why in warnings)]
    yield printable("\n".join(filter(None, lines)))


def _as_files(items: Sequence[Item]) -> Iterator[tuple[str, bytes]]:
    """Yield the tables and plots, with their paths in the report's folder."""
    used = Counter[str]()
    for item in items:
        stem = f"plots/{item.name}" if isinstance(item, Plot) else f"tables/{item.name}"
        used[stem] += 1
        if used[stem] > 1:
            stem += f".{used[stem]}"
        if isinstance(item, Plot):
            yield f"{stem}.png", item.png
        else:
            yield f"{stem}.csv", item.csv().encode()
            yield f"{stem}.tex", item.latex().encode()


def _replace_files(out: Path, page: str, files: Mapping[str, bytes]) -> None:
    """Replace or remove only what a report wrote. After a kill, the same command completes it."""
    written = read_json(out / _CHECKSUMS) if (out / _CHECKSUMS).exists() else {}
    paths = [path for path in (*out.glob("tables/*"), *out.glob("plots/*")) if path.is_file()]
    present = {path.relative_to(out).as_posix(): checksum(path) for path in paths}
    earlier = {name: [own] for name, own in present.items() if own in written.get(name, [])}
    new = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
    for name in (new.keys() & present.keys()) - earlier.keys():
        if present[name] not in new[name]:
            raise UserError(
                f"{out / name} is not as a report wrote it, and would be replaced; rename or "
                "delete it, or choose another --out"
            )
    for folder in ("tables", "plots"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    both = {name: earlier.get(name, []) + new.get(name, []) for name in earlier | new}
    write_json(out / _CHECKSUMS, both)
    for name, content in files.items():
        write_bytes(out / name, content)
    write_bytes(out / PAGE, page.encode())
    for name in earlier.keys() - new.keys():
        (out / name).unlink()
    write_json(out / _CHECKSUMS, new)
