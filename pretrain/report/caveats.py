"""The warnings that undercut a verdict."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from pretrain.evaluation.tasks import TASKS
from pretrain.report.groups import Group, Method
from pretrain.report.intervals import has_blocks
from pretrain.report.presets import preset_differences
from pretrain.report.runs import ImportedModel, Run
from pretrain.report.tables import Cell, Table

# Loops that lower the NLL by fewer nats than this have no job.
LEAST_LOOP_GAIN = 0.02
# Runs of one budget end within a step of it.
FLOPS_TOLERANCE = 0.02
_MOST_NAMED = 5


def listed(labels: Sequence[str]) -> str:
    rest = len(labels) - _MOST_NAMED
    return "; ".join(labels[:_MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def _collapsed(run: Run) -> bool:
    """At its last validation, or in samples at temperature 1."""
    if run.log.collapsed:
        return True
    for task in (name for name in TASKS if TASKS[name].has_frontier):
        for result in run.results(task):
            protocol = result["protocol"]
            if result["collapsed"] and protocol["temperature"] == protocol["top_p"] == 1:
                return True
    return False


def _has_idle_loops(method: Method) -> bool:
    tables = [run.summary["val_nll_by_loops"] for run in method.runs]
    looped = method.runs[0].recipe.loop.max > 1
    return looped and fmean(table["1"] for table in tables) - method.val_nll < LEAST_LOOP_GAIN


def _shares_a_parent(method: Method) -> bool:
    parents = [run.summary["parent"] for run in method.runs if run.summary["parent"]]
    return len({parent["weights_sha256"] for parent in parents}) < len(parents)


def _is_above(control: str) -> Callable[[Method], bool]:
    def test(method: Method) -> bool:
        nll = method.runs[0].summary[control]
        return nll is not None and method.val_nll >= nll

    return test


def _about_methods(group: Group) -> Iterator[tuple[str, str]]:
    most_epochs = max((m.runs[0].summary["epochs"] for m in group.methods), default=0)
    tests: list[tuple[str, str, Callable[[Method], bool]]] = [
        (
            "Collapse",
            "The samples repeat themselves, so a low generative perplexity is no merit",
            lambda method: any(map(_collapsed, method.runs)),
        ),
        (
            "Its own likelihood",
            "A plug-in's own code computed its NLL",
            lambda method: method.runs[0].has_own_likelihood,
        ),
        (
            "No interval",
            "Its validation text is a single document or a few rows, or an earlier release stored "
            "no sound blocks of it. Prepare more held-out documents, or for such runs give "
            "`pretrain eval RUN nll` to every run that is compared",
            lambda method: len(group.methods) > 1 and not has_blocks(method, group.methods),
        ),
        ("No better than the unigram", "Its rank means nothing", _is_above("unigram_nll")),
        (
            "Worse than the bigram",
            "A table of counts does better, so the ranks say little",
            _is_above("bigram_nll"),
        ),
        (
            "Loops that do nothing",
            f"Its best loop count is under {LEAST_LOOP_GAIN} nats better than a single pass",
            _has_idle_loops,
        ),
        (
            "Repeated data",
            f"Up to {most_epochs:.1f} epochs, which methods may bear differently",
            lambda method: method.runs[0].summary["epochs"] > 1,
        ),
        (
            "Changed on the way",
            "Its first steps were a parent's, with another objective, loops, batch or mixture",
            lambda method: bool((method.runs[0].summary["parent"] or {}).get("changed_keys")),
        ),
        (
            "Seeds of one parent",
            "They go on from the same checkpoint, so they vary less than separate runs would",
            _shares_a_parent,
        ),
        (
            "One seed",
            "Another seed could change the order",
            lambda method: len(method.runs) == 1 and method in group.contenders,
        ),
    ]
    for name, meaning, applies in tests:
        if labels := [method.label for method in group.ranking if applies(method)]:
            yield name, f"{meaning}: {listed(labels)}."


def not_matched(models: Sequence[ImportedModel]) -> str:
    costs = [
        f"{m.label} ({'unknown' if m.flops is None else f'{m.flops:.3g}'} FLOPs)" for m in models
    ]
    return f"Their training is not matched with any run's, so they are not ranked: {listed(costs)}."


def _by_sides(differences: dict[str, dict[str, list[str]]]) -> Iterator[tuple[str, str]]:
    """Keys that divide the methods in the same way are named together."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for key, labels_by_value in differences.items():
        alike.setdefault(tuple(map(listed, labels_by_value.values())), []).append(key)
    for sides, keys in alike.items():
        values = map(", ".join, zip(*(differences[key] for key in keys), strict=True))
        parts = (f"{own} for {side}" for own, side in zip(values, sides, strict=True))
        yield ", ".join(keys), ", but ".join(parts)


def _about_terms(group: Group) -> Iterator[tuple[str, str]]:
    summaries = [run.summary for method in group.methods for run in method.runs]
    spent = [summary["flops"] for summary in summaries]
    if spent and ("budget" in group.unmatched or min(spent) < (1 - FLOPS_TOLERANCE) * max(spent)):
        yield "Unequal budgets", f"The runs spent from {min(spent):.4g} to {max(spent):.4g} FLOPs."
    if group.unmatched:
        yield "Not matched", f"These runs differ in {', '.join(group.unmatched)}."
    if any(summary["val_nll_is_given_length"] for summary in summaries):
        yield (
            "Given the length",
            "An earlier release left the cost of the rows' lengths out of a diffusion model's NLL. "
            "The report adds it once the run's data is back in its place.",
        )
    if any(summary.get("later_tokens_in_sight") for summary in summaries):
        yield (
            "Later turns are seen",
            "A diffusion model sees the later turns of its row or block as it predicts an answer. "
            "So its NLL is no bound, and is ranked only with models that see as far.",
        )
    for problem in dict.fromkeys(summary.get("likelihood_problem") for summary in summaries):
        if problem:
            yield "A wrong likelihood", f"Its NLL means nothing: {problem}."
    for keys, sides in _by_sides(preset_differences(group.ranking)):
        yield "Unequal tuning", f"The preset chose {keys}: {sides}."
    if group.methods and not group.baseline.finished:
        yield (
            "No baseline yet",
            f"{group.baseline.label} is unfinished, so none is compared with it.",
        )
    if not all(summary["flops_are_known"] for summary in summaries):
        yield "Unknown compute", "The FLOPs leave out the imported model that a run started from."
    if group.imported:
        yield "Imported models", not_matched(group.imported)
    if group.repeats:
        folders = listed(list(map(str, group.repeats)))
        yield (
            "Repeated runs",
            f"They have another's settings and seed, and are left out: {folders}.",
        )
    if group.unfinished:
        labels = [label for label, _ in group.unfinished]
        yield "Unfinished runs", f"They are not ranked: {listed(labels)}."


def caveats_table(group: Group) -> Table:
    found = [*_about_terms(group), *_about_methods(group)]
    rows: list[dict[str, Cell]] = [{"warning": name, "why": text} for name, text in found]
    return Table("warnings", "What undercuts it", rows)
