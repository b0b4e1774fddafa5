"""`sweep fit`: each method's fits, and what they say of the target budget, as fit.json has them."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.stored import write_bytes, write_json
from pretrain.experiments.big_job import big_job, larger_networks
from pretrain.experiments.scaling import Estimate, Run, ScalingFit, fit_scaling
from pretrain.experiments.scaling_law import (
    FEWEST_CELLS,
    Forecast,
    Gap,
    best_rate,
    can_fit,
    estimate_of,
    gap_between,
)
from pretrain.experiments.sweep import Point, Sweep
from pretrain.report.ladder import Ladder, read_ladder
from pretrain.report.scaling_plot import fit_plot
from pretrain.report.scaling_text import fit_text

# No job is offered if the best size is unknown by more than this factor.
WIDEST_SIZES = 30
# Nor if the nearest shape is off by this factor.
FURTHEST_SHAPE = 3


@dataclass(frozen=True)
class _Fitted:
    ladder: Ladder
    parabolas: ScalingFit
    forecast: Forecast | None
    # Why there is no forecast.
    problem: str = ""


def write_fit(sweep: Sweep, target: float, name: str = "fit") -> tuple[dict[str, Any], str]:
    """The fits as data and as text. `name` is for their files."""
    by_method: dict[str, list[Point]] = defaultdict(list)
    for point in sweep.points:
        by_method[point.method].append(point)
    fits = {
        method: _fit(read_ladder(points), target)
        for method, points in by_method.items()
        if any(point.folder.finished for point in points)
    }
    if not fits:
        raise UserError(f"no point in {sweep.out} is finished; see `pretrain sweep status`")
    baseline, gaps = _gaps(fits, sweep.file.baseline or "mdlm", target)
    content = {
        "unfinished_points": sum(not point.folder.finished for point in sweep.points),
        "extrapolated_to_flops": target,
        "methods": {method: _facts(sweep, method, fit, target) for method, fit in fits.items()},
        "baseline": baseline,
        "gaps": {method: asdict(gap) for method, gap in gaps.items()},
    }
    content = _as_json(content)
    picture = sweep.out / f"{name}.png"
    write_json(sweep.out / f"{name}.json", content)
    write_bytes(picture, fit_plot(content))
    return content, fit_text(content, picture)


def _fit(ladder: Ladder, target: float) -> _Fitted:
    runs = ladder.observations
    parabolas = fit_scaling([Run(run.parameters, run.flops, run.loss) for run in runs], target)
    if not can_fit(runs):
        problem = (
            f"too few points for L(N, D): it needs {FEWEST_CELLS} pairs of size and budget, with "
            "3 sizes and 2 budgets"
        )
        return _Fitted(ladder, parabolas, forecast=None, problem=problem)
    larger = []
    # The notes will say why there is no job.
    with suppress(UserError):
        larger = larger_networks(ladder.rungs)
    forecast = Forecast(runs, larger)
    if not forecast.law.has_best_size(target):
        problem = (
            "L(N, D) has no best size at the target, because one of its two terms does not fall "
            "over these runs; add sizes on both sides of each budget's best one"
        )
        return _Fitted(ladder, parabolas, forecast=None, problem=problem)
    return _Fitted(ladder, parabolas, forecast)


def _gaps(
    fits: Mapping[str, _Fitted], name: str, target: float
) -> tuple[str | None, dict[str, Gap]]:
    """Of the methods whose NLL means the same as the baseline's."""
    forecasts = {method: fit.forecast for method, fit in fits.items() if fit.forecast}
    named = [method for method in forecasts if method.partition(",")[0] == name]
    baseline = next(iter([*named, *forecasts]), None)
    if baseline is None:
        return None, {}
    return baseline, {
        method: gap_between(forecast, forecasts[baseline], target)
        for method, forecast in forecasts.items()
        if method != baseline
        and fits[method].ladder.used[0].terms == fits[baseline].ladder.used[0].terms
    }


def _facts(sweep: Sweep, method: str, fit: _Fitted, target: float) -> dict[str, Any]:
    facts: dict[str, Any] = asdict(fit.parabolas) | {"left_out": fit.ladder.left_out}
    facts |= dict.fromkeys(["law", "held_out", "target", "job"])
    notes = facts["notes"]
    if fit.forecast is None:
        notes.append(fit.problem)
    else:
        facts |= _law_facts(fit.forecast, fit.ladder, target)
        notes += _doubts(facts, fit.forecast)
        try:
            facts["job"] = _job_facts(sweep, method, fit.ladder, fit.forecast, facts["target"])
        except UserError as error:
            notes.append(f"there is no command for the job: {error}")
    notes += fit.ladder.notes
    return facts


def _epochs_a_token(ladder: Ladder) -> float:
    summary = max((each.summary for each in ladder.used), key=lambda summary: summary["tokens"])
    return summary["epochs"] / summary["tokens"]


def _law_facts(forecast: Forecast, ladder: Ladder, target: float) -> dict[str, Any]:
    law = forecast.law
    terms = {"E": law.floor, "A": law.size_scale, "B": law.data_scale}
    terms |= {"alpha": law.alpha, "beta": law.beta, "relative_noise": law.noise}
    line = []
    for flops in sorted({*(cell.flops for cell in law.cells), target}):
        line.append({"flops": flops, **_estimates(forecast.best(flops)._asdict())})
    best = forecast.best(target)
    return {
        "law": _estimates(terms) | {"line": line, "largest_flops": forecast.largest},
        "held_out": forecast.held_out._asdict() if forecast.held_out else None,
        "target": {
            "flops": target,
            **_estimates(best._asdict()),
            "epochs": estimate_of(best.tokens * _epochs_a_token(ladder)),
            "lr": best_rate(ladder.searches, target),
        },
    }


def _estimates(draws: Mapping[str, Any]) -> dict[str, Estimate]:
    return {name: estimate_of(values) for name, values in draws.items()}


def _doubts(facts: dict[str, Any], forecast: Forecast) -> list[str]:
    doubts = []
    target = facts["target"]
    if forecast.held_out is None:
        doubts.append("too few budgets to hold the largest out, so nothing tests the law's reach")
    ours = target["parameters"]
    theirs = facts["estimates"].get("predicted_parameters")
    if theirs and (theirs.low > ours.high or theirs.high < ours.low):
        doubts.append("the law and the parabolas disagree on the best size; add a larger budget")
    if target["epochs"].value > 1:
        doubts.append("the job would repeat its data, which the law takes to be all new")
    if target["lr"] is None:
        doubts.append(
            "no rate is predicted, so the job keeps the ladder's; that needs three searches with "
            "a minimum, at two budgets"
        )
    return doubts


def _job_facts(
    sweep: Sweep, method: str, ladder: Ladder, forecast: Forecast, target: dict[str, Any]
) -> dict[str, Any]:
    size = target["parameters"]
    if size.high > WIDEST_SIZES * size.low:
        raise UserError(
            "the runs cannot tell its size; add larger budgets, or lower --target-flops"
        )
    flops = target["flops"]
    job = big_job(
        ladder.rungs,
        parameters=size.value,
        flops=flops,
        lr=target["lr"].value if target["lr"] else None,
        out=sweep.out.absolute() / f"job-{method},flops={flops:g}".replace("e+", "e"),
        slurm=sweep.file.slurm,
    )
    plan = job.plan
    if not size.value / FURTHEST_SHAPE < plan.parameters < size.value * FURTHEST_SHAPE:
        raise UserError(f"no network of the ladder's kind has about {size.value:.3g} parameters")
    tokens = plan.tokens(plan.last.number)
    loss = forecast.loss_of_run(parameters=plan.parameters, tokens=float(tokens), flops=flops)
    return {
        "layers": plan.network.layers,
        "width": plan.network.width,
        "parameters": plan.parameters,
        "tokens": tokens,
        "epochs": tokens * _epochs_a_token(ladder),
        "lr": plan.recipe.optimizer.lr,
        "loss": estimate_of(loss),
        "is_bound": plan.recipe.objective.noise_kind.likelihood_is_bound,
        "flags": job.flags,
        "sbatch": job.sbatch,
    }


def _as_json(value: Any) -> Any:
    """An estimate becomes an object with its value, low and high."""
    if isinstance(value, Estimate):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    return [_as_json(part) for part in value] if isinstance(value, list | tuple) else value
