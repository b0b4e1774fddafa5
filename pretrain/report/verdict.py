"""The first verdict: which method wins, whether that is more than chance, and what undercuts it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from data_pipeline.errors import UserError
from pretrain.evaluation.statistics import Mean, mean
from pretrain.evaluation.tasks import TASKS
from pretrain.formats.results import OVERFIT_REMEDY
from pretrain.recipe.precedence import preset_layer
from pretrain.report.comparisons import CONFIDENCE, Comparison, Difference, Method
from pretrain.report.plots import Curve, Plot, line_plot, literal
from pretrain.report.runs import ImportedModel, Run, listed
from pretrain.report.tables import Row, Table
from pretrain.sampling.prompts import is_collapsed

# Loops that lower the NLL by fewer nats than this have no job.
_LEAST_LOOP_GAIN = 0.02
# Runs of one budget end within a step of it.
_FLOPS_TOLERANCE = 0.02
_TIMES = "objective.times"


def headline(comparison: Comparison) -> str:
    if not comparison.ranking:
        return "No run is finished, so there is no verdict yet."
    best = comparison.contenders[0]
    if best.first.summary.likelihood_problem:
        return f"The likelihood of {best.label} fails its check, so there is no verdict."
    sentences = list(_among_contenders(comparison))
    for reference in comparison.references[:1]:
        gap = best.minus(reference)
        finding = f"lies {gap.cell.text} from it, but is only a bound"
        if gap.outcome == "better":
            finding = f"beats it, at {gap.cell.text} nats"
        sentences.append(
            f"For reference, {reference.label} has an exact NLL of {reference.val_nll:.3f}. "
            f"The bound of {best.label} {finding}."
        )
    if overfit := [method.label for method in comparison.ranking if method.best_epochs]:
        sentences.append(f"A run that has overfit counts with its best: {listed(overfit)}.")
    return " ".join(sentences)


def _among_contenders(comparison: Comparison) -> Iterator[str]:
    best, *others = comparison.contenders
    kind = "diffusion " if comparison.references else ""
    if not others:
        nll = f"{best.val_nll:.3f}"
        yield f"{best.label} has a validation NLL of {nll}, and no {kind}rival on equal terms."
        return
    if _is_above(best, best.first.summary.unigram_nll):
        yield f"No {kind}method beats a table of token frequencies, so there is no verdict."
        return
    terms = _terms(comparison)
    close = [method for method in others if best.minus(method).outcome != "better"]
    rival = (close or others)[0]
    gap = best.minus(rival).cell.text
    if close:
        more = f", or against {len(close) - 1} more" if len(close) > 1 else ""
        yield (
            f"{terms}, {best.label} has the lowest validation NLL, but its lead is not resolved "
            f"against {rival.label}, at {gap} nats{more}."
        )
    else:
        yield f"{terms}, {best.label} wins. Its validation NLL against {rival.label} is {gap} nats."
    for method in (best, rival):
        if method.first.has_own_likelihood:
            yield f"{method.label} is scored by its own likelihood."
    if keys := _preset_differences([best, rival]):
        yield f"The two differ in {', '.join(keys)}, which the preset chose."
    if len(best.runs) == len(rival.runs) == 1:
        yield "Each has one seed, and other seeds could change the order."


def _terms(comparison: Comparison) -> str:
    record = comparison.contenders[0].first.record
    if comparison.unmatched:
        terms = "On unequal terms"
    elif record.flops_are_known:
        terms = f"At equal compute ({record.budget_flops:.3g} FLOPs)"
    else:
        terms = "At equal added compute, after imported models"
    if comparison.unfinished:
        terms += " and among the finished runs"
    return f"{terms}, of the diffusion methods" if comparison.references else terms


def verdict_table(comparison: Comparison) -> Table:
    contenders = comparison.contenders
    baseline = comparison.baseline
    rows = []
    for rank, method in enumerate([*contenders, *comparison.references], 1):
        loops = sorted({count for run in method.runs for count in run.ranked.loops})
        finals = [] if method.best_epochs else [run.validation for run in method.runs]
        row: Row = {
            "rank": rank if rank <= len(contenders) else "reference",
            "method": method.label,
            "val NLL": mean([run.ranked.nll for run in method.runs]),
            "S": " or ".join(map(str, loops)) if method.first.recipe.loop.max > 1 else None,
            "best at epoch": method.best_epochs and f"{method.best_epochs:.3g}",
            "given the length": _mean_of_all([each.nll_given_length for each in finals]),
            "on the answers": _mean_of_all([each.answer_nll for each in finals]),
            "likelihood": "its own" if method.first.has_own_likelihood else None,
            "seeds": len(method.runs),
            "minus the baseline": None,
            "than the baseline": None,
        }
        if method is baseline:
            row["than the baseline"] = "baseline" if len(comparison.ranking) > 1 else None
        elif baseline.runs:
            gap = method.minus(baseline)
            row["minus the baseline"] = gap.cell
            row["than the baseline"] = _outcome(method, baseline, gap)
        if rank < len(contenders):
            gap = method.minus(contenders[rank])
            row |= {"minus the next": gap.cell, "than the next": gap.outcome}
        rows.append(row)
    notes = []
    if len(rows) > 1:
        notes.append(
            f"Nats a token; lower is better. Brackets hold {CONFIDENCE:.0%} intervals, which cover "
            "the choice of validation text, and the seeds where a method has several. They are not "
            "widened for the number of comparisons."
        )
    if any(row["S"] for row in rows):
        notes.append(
            "S is the loop count. Each half of the validation text is scored at the count that "
            "does best on the other half. Any parts of the NLL beside it are at S_max."
        )
    if any(row["best at epoch"] for row in rows):
        notes.append(
            "A run that has overfit is ranked by its best validation. Each half of the text is "
            "scored at the one that does best on the other half."
        )
    return Table("verdict", "The methods, ranked by validation NLL", rows, notes)


def _mean_of_all(nlls: Sequence[Any]) -> Mean | None:
    return None if None in nlls or not nlls else mean(nlls)


def _outcome(method: Method, other: Method, gap: Difference) -> str:
    """A bound that lies above an exact value says nothing of which model is better."""
    higher = method if gap.value > 0 else other
    if method.is_diffusion != other.is_diffusion and higher.is_diffusion:
        return "not known"
    return gap.outcome


def gaps_by_budget(comparisons: Sequence[Comparison]) -> Iterator[Table | Plot]:
    """Follow each method's gap to the baseline over the budgets. Each gap lies within one."""
    series: dict[tuple[str, str], list[Comparison]] = {}
    for each in sorted(comparisons, key=lambda each: each.budget):
        run = each.baseline.first
        if run.finished and not (each.unmatched or run.summary.likelihood_problem):
            series.setdefault((repr(run.key | {"budget": None}), run.recipe.name), []).append(each)
    for (_, baseline), alike in series.items():
        gaps = _gaps(alike)
        if all(len(by_budget) == 1 for by_budget in gaps.values()):
            continue
        curves = [
            Curve(method, method, x=list(own), y=[Mean(*gap) for gap in own.values()])
            for method, own in gaps.items()
        ]
        png = line_plot(
            curves,
            comparisons[0].palette,
            levels={baseline: 0.0},
            xscale="log",
            xlabel="training FLOPs",
            ylabel=literal(f"validation NLL minus that of {baseline}"),
        )
        rows: list[Row] = [
            {"method": method, **{f"{budget:.6g} FLOPs": gap.cell for budget, gap in own.items()}}
            for method, own in gaps.items()
        ]
        data = alike[0].baseline.first.corpora
        title = f"The gap to {baseline} against training FLOPs, on {data}"
        note = (
            f"Validation NLL in nats a token, with {CONFIDENCE:.0%} intervals. Below zero, a "
            f"method beats {baseline} at the same budget."
        )
        yield Plot("gaps-by-budget", title, png, [note])
        yield Table("gaps-by-budget", title, rows, [note])


def _gaps(comparisons: Sequence[Comparison]) -> dict[str, dict[float, Difference]]:
    """Return the gaps by method and budget. A bound's distance from an exact NLL is no gap."""
    gaps: dict[str, dict[float, Difference]] = {}
    for each in comparisons:
        for method in each.ranking:
            if method is not each.baseline and method.is_diffusion == each.baseline.is_diffusion:
                gaps.setdefault(method.label, {})[each.budget] = method.minus(each.baseline)
    return gaps


def warnings_table(comparison: Comparison) -> Table:
    found = [*_about_terms(comparison), *_about_methods(comparison)]
    found += [("Learning rate", text) for each in comparison.ranking for text in _about_rates(each)]
    rows: list[Row] = [{"warning": name, "why": text} for name, text in found]
    return Table("warnings", "What undercuts it", rows)


def not_matched(models: Sequence[ImportedModel]) -> str:
    costs = [
        f"{m.label} ({'unknown' if m.flops is None else f'{m.flops:.3g}'} FLOPs)" for m in models
    ]
    return f"Their training is not matched with any run's, so they are not ranked: {listed(costs)}."


def _about_terms(comparison: Comparison) -> Iterator[tuple[str, str]]:
    runs = [run for method in comparison.ranking for run in method.runs]
    unmatched = comparison.unmatched
    spent = [run.summary.flops for run in runs]
    if spent and ("budget" in unmatched or min(spent) < (1 - _FLOPS_TOLERANCE) * max(spent)):
        yield "Unequal budgets", f"The runs spent from {min(spent):.4g} to {max(spent):.4g} FLOPs."
    if unmatched:
        yield "Not matched", f"These runs differ in {', '.join(unmatched)}."
    for caveat in filter(None, {run.summary.val_nll_caveat for run in runs}):
        yield "An incomplete NLL", caveat
    if any(run.record.later_tokens_in_sight for run in runs):
        yield (
            "Later turns are seen",
            "A diffusion model sees the later turns of its row or block as it predicts an answer. "
            "So its NLL is no bound, and is ranked only with models that see as far.",
        )
    for problem in dict.fromkeys(run.summary.likelihood_problem for run in runs):
        if problem:
            yield "A wrong likelihood", f"Its NLL means nothing: {problem}."
    for key, labels_by_value in _preset_differences(comparison.ranking).items():
        sides = (f"{value} for {listed(labels)}" for value, labels in labels_by_value.items())
        yield "Unequal tuning", f"The preset chose {key}: {', but '.join(sides)}."
    if comparison.ranking and not comparison.baseline.runs:
        label = comparison.baseline.label
        yield "No baseline yet", f"{label} is unfinished, so none is compared with it."
    if not all(run.record.flops_are_known for run in runs):
        yield "Unknown compute", "The FLOPs leave out the imported model that a run started from."
    if comparison.imported:
        yield "Imported models", not_matched(comparison.imported)
    if folders := listed([str(path) for path in comparison.repeats]):
        yield (
            "Repeated runs",
            f"They repeat another's settings and seed, and are left out: {folders}.",
        )
    if comparison.unfinished:
        yield "Unfinished runs", f"They are not ranked: {listed(comparison.unfinished)}."


def _about_methods(comparison: Comparison) -> Iterator[tuple[str, str]]:
    ranking = comparison.ranking

    def those(applies: Callable[[Method], bool]) -> str:
        return listed([method.label for method in ranking if applies(method)])

    def has_no_interval(method: Method) -> bool:
        rivals = [rival for rival in ranking if rival is not method]
        return bool(rivals) and all(method.minus(rival).margin is None for rival in rivals)

    if labels := those(lambda method: any(map(_has_collapsed, method.runs))):
        why = "The samples repeat themselves, so a low generative perplexity is no merit"
        yield "Collapse", f"{why}: {labels}."
    if labels := those(lambda method: method.first.has_own_likelihood):
        yield "Its own likelihood", f"A plug-in's own code computed its NLL: {labels}."
    if labels := those(has_no_interval):
        yield (
            "No interval",
            "Its validation gave no blocks of text to compare. Prepare more held-out documents, "
            f"or give `pretrain eval RUN nll` to every run that is compared: {labels}.",
        )
    if labels := those(lambda method: _is_above(method, method.first.summary.unigram_nll)):
        yield "No better than the unigram", f"Its rank means nothing: {labels}."
    if labels := those(lambda method: _is_above(method, method.first.summary.bigram_nll)):
        why = "A table of counts does better, so the ranks say little"
        yield "Worse than the bigram", f"{why}: {labels}."
    if labels := those(_has_idle_loops):
        why = f"Its best loop count is under {_LEAST_LOOP_GAIN} nats better than a single pass"
        yield "Loops that do nothing", f"{why}: {labels}."
    if labels := those(lambda method: method.first.summary.epochs > 1):
        most = max(method.first.summary.epochs for method in ranking)
        why = f"Up to {most:.1f} epochs, which methods may bear differently"
        yield "Repeated data", f"{why}: {labels}."
    if labels := those(lambda method: method.best_epochs is not None):
        why = "Its validation NLL rose again, and its best had no decay of the rate"
        yield "Overfit", f"{why}; {OVERFIT_REMEDY}: {labels}."
    if labels := those(_was_changed):
        why = "Its first steps were a parent's, with another objective, loops, batch or mixture"
        yield "Changed on the way", f"{why}: {labels}."
    if labels := those(_shares_a_parent):
        why = "They go on from the same checkpoint, so they vary less than separate runs would"
        yield "Seeds of one parent", f"{why}: {labels}."
    if labels := those(lambda method: len(method.runs) == 1 and method in comparison.contenders):
        yield "One seed", f"Another seed could change the order: {labels}."


def _is_above(method: Method, control_nll: float | None) -> bool:
    return control_nll is not None and method.val_nll >= control_nll


def _has_collapsed(run: Run) -> bool:
    """Look at the last validation, and at the judged samples of temperature 1."""
    if run.log.entropies and is_collapsed(*run.log.entropies):
        return True
    return any(
        each.figures["collapsed"] and each.settings.temperature == each.settings.top_p == 1
        for each in run.final_evaluations
        if each.task in TASKS and TASKS[each.task].has_frontier
    )


def _has_idle_loops(method: Method) -> bool:
    if method.best_epochs:
        return False
    single_pass = fmean(run.validation.nll_by_loops["1"] for run in method.runs)
    return method.first.recipe.loop.max > 1 and single_pass - method.val_nll < _LEAST_LOOP_GAIN


def _was_changed(method: Method) -> bool:
    parent = method.first.record.parent
    return parent is not None and bool(parent.changed_keys)


def _shares_a_parent(method: Method) -> bool:
    parents = [run.record.parent.weights_sha256 for run in method.runs if run.record.parent]
    return len(set(parents)) < len(parents)


def _about_rates(method: Method) -> Iterator[str]:
    """Judge the method's search for a learning rate, on the seeds that all its rates share."""
    tried = [each for each in (method, *method.trials) if each.runs]
    if len(tried) == 1:
        return
    shared = set.intersection(*({run.recipe.seed for run in each.runs} for each in tried))
    nlls = {}
    for each in tried:
        runs = [run for run in each.runs if not shared or run.recipe.seed in shared]
        nlls[each.first.recipe.optimizer.lr] = fmean(run.ranked.nll for run in runs)
    best = min(nlls, key=nlls.__getitem__)
    if best in (min(nlls), max(nlls)):
        edge = "highest" if best == max(nlls) else "lowest"
        yield f"The {edge} rate that {method.label} tried is its best."
    if best != method.first.recipe.optimizer.lr:
        yield f"{best:g} did better than the chosen rate of {method.label}."
    if not shared:
        yield f"The rates of {method.label} share no seed, so chance is part of their gaps."


def _preset_differences(methods: Sequence[Method]) -> dict[str, dict[str, list[str]]]:
    """Return the labels by key and value, for the keys that a preset chose and not all share."""
    differences = {}
    for key in sorted({key for method in methods for key in _chosen_by_preset(method.first)}):
        labels_by_value: dict[str, list[str]] = {}
        for method in methods:
            # A method without noise has no times to differ in.
            if key != _TIMES or not method.first.recipe.objective.pattern.is_causal:
                value = str(_setting(method.first, key))
                labels_by_value.setdefault(value, []).append(method.label)
        if len(labels_by_value) > 1:
            differences[key] = labels_by_value
    return differences


def _chosen_by_preset(run: Run) -> set[str]:
    recipe = run.recipe
    # A run may name a preset that is no longer shipped.
    with suppress(UserError):
        layer = preset_layer(recipe.preset, size=recipe.size, noise=recipe.objective.noise)
        return {key for key, setting in layer.items() if _setting(run, key) == setting.value}
    return set()


def _setting(run: Run, key: str) -> Any:
    if key != _TIMES:
        return run.settings.get(key, "unset")
    return "its own" if run.summary.ignores_times else run.settings.get(key, "uniform")
