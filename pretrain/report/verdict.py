"""Which method wins: the ranking, and whether each difference is more than chance."""

from collections.abc import Iterator

from pretrain.evaluation.statistics import mean
from pretrain.report.groups import Group, Method
from pretrain.report.intervals import CONFIDENCE, Difference, difference
from pretrain.report.presets import preset_differences
from pretrain.report.tables import Cell, Table

# Parts of the validation NLL that stand beside it, by their keys in a summary.
_BESIDE = {"val_nll_given_length": "given the length", "val_answer_nll": "on the answers"}


def headline(group: Group) -> str:
    if not group.methods:
        return "No run is finished, so there is no verdict yet."
    return " ".join([_among_contenders(group), *_beside_references(group)])


def _beside_references(group: Group) -> Iterator[str]:
    best = group.contenders[0]
    if best.runs[0].summary.get("likelihood_problem"):
        return
    for reference in group.references[:1]:
        gap = difference(best, reference)
        yield f"For reference, {reference.label} has an exact NLL of {reference.val_nll:.3f}."
        if gap.outcome == "better":
            yield f"The bound of {best.label} beats it, at {gap.cell.text} nats."
        else:
            yield f"The bound of {best.label} lies {gap.cell.text} from it, but is only a bound."


def _among_contenders(group: Group) -> str:
    best, *others = group.contenders
    kind = "diffusion " if group.references else ""
    if best.runs[0].summary.get("likelihood_problem"):
        return f"The likelihood of {best.label} fails its check, so there is no verdict."
    if not others:
        return (
            f"{best.label} has a validation NLL of {best.val_nll:.3f}, and no {kind}rival on "
            "equal terms."
        )
    unigram_nll = best.runs[0].summary["unigram_nll"]
    if unigram_nll is not None and best.val_nll >= unigram_nll:
        return f"No {kind}method beats a table of token frequencies, so there is no verdict."
    budget = best.runs[0].summary["budget_flops"]
    terms = "On unequal terms" if group.unmatched else f"At equal compute ({budget:.3g} FLOPs)"
    if not (group.unmatched or best.runs[0].summary["flops_are_known"]):
        terms = "At equal added compute, after imported models"
    if group.unfinished:
        terms += " and among the finished runs"
    if group.references:
        terms += ", of the diffusion methods"
    rivals = [method for method in others if difference(best, method).outcome != "better"]
    rival = (rivals or others)[0]
    gap = difference(best, rival).cell.text
    if rivals:
        more = f", or against {len(rivals) - 1} more" if len(rivals) > 1 else ""
        verdict = (
            f"{terms}, {best.label} has the lowest validation NLL, but its lead is not resolved "
            f"against {rival.label}, at {gap} nats{more}."
        )
    else:
        verdict = (
            f"{terms}, {best.label} wins. Its validation NLL against {rival.label} is {gap} nats."
        )
    return " ".join([verdict, *_reservations(best, rival)])


def _reservations(best: Method, rival: Method) -> Iterator[str]:
    for method in (best, rival):
        if method.runs[0].has_own_likelihood:
            yield f"{method.label} is scored by its own likelihood."
    if keys := preset_differences([best, rival]):
        yield f"The two differ in {', '.join(keys)}, which the preset chose."
    if len(best.runs) == len(rival.runs) == 1:
        yield "Each has one seed, and other seeds could change the order."


def _beside(method: Method) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for key, heading in _BESIDE.items():
        nlls = [run.summary[key] for run in method.runs if key in run.summary]
        cells[heading] = mean(nlls) if len(nlls) == len(method.runs) else None
    return cells


def _loops(method: Method) -> str | None:
    is_looped = method.runs[0].recipe.loop.max > 1
    return " or ".join(map(str, method.ranked_loops)) if is_looped else None


def _outcome(method: Method, other: Method, gap: Difference) -> str:
    """A bound that lies above an exact value says nothing of which model is better."""
    higher = method if gap.value > 0 else other
    if method.is_diffusion != other.is_diffusion and higher.is_diffusion:
        return "not known"
    return gap.outcome


def verdict_table(group: Group) -> Table:
    ranking = group.contenders
    rows: list[dict[str, Cell]] = []
    for rank, method in enumerate([*ranking, *group.references], 1):
        row: dict[str, Cell] = {
            "rank": rank if rank <= len(ranking) else "reference",
            "method": method.label,
            "val NLL": mean([run.ranked.nll for run in method.runs]),
            "S": _loops(method),
            **_beside(method),
            "likelihood": "its own" if method.runs[0].has_own_likelihood else None,
            "seeds": len(method.runs),
            "minus the baseline": None,
            "than the baseline": None,
        }
        if method is group.baseline:
            row["than the baseline"] = "baseline" if len(group.methods) > 1 else None
        elif group.baseline.finished:
            gap = difference(method, group.baseline)
            outcome = _outcome(method, group.baseline, gap)
            row |= {"minus the baseline": gap.cell, "than the baseline": outcome}
        if rank < len(ranking):
            gap = difference(method, ranking[rank])
            row |= {"minus the next": gap.cell, "than the next": gap.outcome}
        rows.append(row)
    note = (
        f"Nats a token; lower is better. Brackets hold {CONFIDENCE:.0%} intervals, which cover the "
        "choice of validation text, and the seeds where a method has several. They are not widened "
        "for the number of comparisons."
    )
    notes = [note] if len(rows) > 1 else []
    if any(row["S"] for row in rows):
        notes.append(
            "S is the loop count. Each half of the validation text is scored at the count that "
            "does best on the other half. Any parts of the NLL beside it are at S_max."
        )
    return Table("verdict", "The methods, ranked by validation NLL", rows, notes)
