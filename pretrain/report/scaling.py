"""`sweep fit`: each method's ladder of runs, its scaling law, and the job that the law sizes."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from data_pipeline.console import printable
from data_pipeline.errors import UserError
from data_pipeline.stored import write_bytes, write_json
from pretrain.experiments.big_job import LadderPoint, big_job, larger_networks
from pretrain.experiments.scaling_law import (
    FEWEST_CELLS,
    Estimate,
    Forecast,
    Observation,
    Search,
    best_rate,
    can_fit,
    estimate_of,
    gap_between,
    outliers,
)
from pretrain.experiments.sweep import MAY_VARY_IN_METHOD, Point, Sweep
from pretrain.network.transformer import count_parameters
from pretrain.planning.repetition import borne_epochs
from pretrain.recipe.stored import differences, read_resolved
from pretrain.report.plots import literal, png_of
from pretrain.report.runs import Run, listed, read_run, run_table
from pretrain.report.tables import Row, Table

# No job is offered if the best size is unknown by more than this factor.
_WIDEST_SIZES = 30
# Nor if the nearest shape is off by this factor.
_FURTHEST_SHAPE = 3
_PLOT_COLUMNS = 3

# A part of fit.json.
Facts = dict[str, Any]


class Ladder:
    """A ladder has the finished points of one method, as far as a scaling fit can trust them.

    `table` has all seeds of the best setting at each size and budget, by the points' names.
    `left_out` has the fault of each point with one, and `beaten` names those that lost a search.
    """

    def __init__(self, points: Sequence[Point]) -> None:
        self.left_out: dict[str, str] = {}
        self.beaten: list[str] = []
        self.searches: list[Search] = []
        self._sources = {point.name: point.flags.recipe for point in points}
        self._diverged_rates: dict[tuple[float, float], list[float]] = defaultdict(list)
        runs = {point.name: run for point in points if (run := self._read(point))}
        _require_one_method(runs)
        _require_fresh_data(runs)
        self.left_out |= {name: fault for name, run in runs.items() if (fault := _fault(run))}
        table = run_table(list(runs.values())).set_axis(list(runs))
        # N is what a token uses. The stored parameters say nothing of its cost.
        table["stored"] = table["parameters"]
        summaries = [run.summary for run in runs.values()]
        table["parameters"] = [float(s.active_parameters or s.parameters) for s in summaries]
        cells = table.groupby(["parameters", "budget"], sort=False)
        self.table = table.loc[[name for place, cell in cells for name in self._best(place, cell)]]
        for name, nats in outliers(self.observations).items():
            self.left_out[name] = f"it lies {nats:+.3f} nats off the law that the other runs follow"
            self.table = self.table.drop(name)

    def _read(self, point: Point) -> Run | None:
        try:
            if point.folder.finished:
                return read_run(point.folder, left_out={})
            if point.folder.state == "failed":
                summary = point.folder.summary()
                if summary["diverged"]:
                    rate = read_resolved(point.folder.recipe_file).optimizer.lr
                    active = summary.get("active_parameters", summary["parameters"])
                    place = active, float(summary["budget_flops"])
                    self._diverged_rates[place].append(rate)
                cause = str(summary.get("error")).partition("\n")[0].partition(". ")[0]
                self.left_out[point.name] = f"it failed ({cause})"
        except UserError as error:
            self.left_out[point.name] = str(error)
        return None

    def _best(self, place: tuple[float, float], cell: pd.DataFrame) -> list[str]:
        """Name the points of the best setting at one size and budget, and note its search."""
        sound = cell.drop(list(self.left_out), errors="ignore")
        if sound.empty:
            return []
        by_setting = sound.groupby(["settings", "lr"], sort=False)
        nlls = by_setting["nll"].mean()
        best = by_setting.get_group(nlls.idxmin()).index
        self.beaten += list(sound.drop(best).index)
        # A rate that failed still shows that the best one is no edge.
        by_rate = dict.fromkeys([*self._diverged_rates[place], *cell["lr"]], math.inf)
        by_rate |= nlls.groupby("lr").min().to_dict()
        if len(by_rate) > 1:
            self.searches.append(Search(flops=place[1], losses=by_rate))
        return list(best)

    @property
    def observations(self) -> list[Observation]:
        columns = self.table[["parameters", "tokens", "budget", "nll"]]
        return [Observation(*row) for row in columns.itertuples()]

    @property
    def epochs_a_token(self) -> float:
        longest = self.table.loc[self.table["tokens"].idxmax()]
        return float(longest["epochs"] / longest["tokens"])

    @cached_property
    def points(self) -> list[LadderPoint]:
        points = []
        for name, run in self.table["run"].items():
            if run.recipe.teacher or run.recipe.init_from:
                raise UserError(f"{name} starts from another model")
            if run.model.needed_code:
                raise UserError(f"sizing it would run {run.model.needed_code[0]}; use `plan`")
            parameters = run.summary.parameters
            if count_parameters(run.model.network) != parameters:
                raise UserError(f"the model of {name} is not the one that its summary describes")
            source = self._sources[name]
            source = str(Path(source).absolute()) if Path(source).is_file() else source
            cost = run.record.budget_flops / run.summary.tokens
            points.append(LadderPoint(run.recipe, run.model.network, source, parameters, cost))
        return points

    def curves(self) -> Iterator[Facts]:
        """Yield each budget's runs, with the size whose seeds have the lowest mean."""
        for flops, runs in self.table.sort_values(["parameters", "nll"]).groupby("budget"):
            by_size = runs.groupby("parameters")["nll"].mean()
            yield {
                "flops": flops,
                "parameters": list(runs["parameters"]),
                "losses": list(runs["nll"]),
                "lowest": {"parameters": by_size.idxmin(), "loss": by_size.min()},
            }

    def notes(self) -> Iterator[str]:
        for curve in self.curves():
            sizes = curve["parameters"]
            for edge, direction in ((sizes[0], "smaller"), (sizes[-1], "larger")):
                if curve["lowest"]["parameters"] == edge:
                    yield f"{curve['flops']:.3g} FLOPs: add {direction} sizes than the best"
        yield from (f"{name} is left out: {reason}" for name, reason in self.left_out.items())
        table = self.table
        if (ratios := table["stored"] / table["parameters"]).max() > 1:
            yield (
                f"N counts the parameters that a token uses, and these runs store "
                f"{ratios.min():.2f} to {ratios.max():.2f} times as many"
            )
        if poor := list(table.index[table["nll"] >= table["bigram_nll"]]):
            yield (
                f"{len(poor)} of the {len(table)} fitted runs are worse than the bigram model, so "
                f"they say little of a large run: {listed(poor)}"
            )
        if repeating := list(table.index[table["epochs"] > 1]):
            yield (
                f"{len(repeating)} of the {len(table)} fitted runs repeat their data, up to "
                f"{table['epochs'].max():.1f} times, which moves the best size: {listed(repeating)}"
            )
        if edges := [search for search in self.searches if search.best_rate is None]:
            yield (
                f"in {len(edges)} of {len(self.searches)} searches, the best rate is the lowest or "
                "the highest that was tried; add rates"
            )
        if self.beaten:
            verb = "is" if len(self.beaten) == 1 else "are"
            yield f"{listed(self.beaten)} {verb} left out: other settings did better there"


def curve_key(run: Run) -> dict[str, object]:
    """Return what two runs must share to lie on one curve, or to give a gap, at any budgets.

    A run whose likelihood is wrong is left out for that.
    """
    unused = dict.fromkeys(["budget", "likelihood failed its check"])
    return run.key | unused | {"NLL is a bound": run.summary.val_nll_is_bound}


def _fault(run: Run) -> str | None:
    nll = run.ranked.nll
    if run.summary.likelihood_problem or nll <= 0:
        return "its likelihood is wrong"
    if nll >= (run.summary.unigram_nll or math.inf):
        return f"its NLL of {nll:.4g} is no better than the unigram model's"
    return None


def _require_fresh_data(runs: Mapping[str, Run]) -> None:
    """Leaving such points out would keep only the sizes that happen to bear the repeats."""
    repeating = [
        f"{name} ({run.summary.epochs:.3g} epochs)"
        for name, run in runs.items()
        if run.has_overfit
        or run.summary.epochs > borne_epochs(is_diffusion=run.summary.val_nll_is_bound)
    ]
    if repeating:
        raise UserError(
            f"the law takes all tokens to be new, and these points have overfit or may have: "
            f"{listed(repeating)}. Give the sweep more data or smaller budgets, or compare each "
            "method's best with `sweep report`"
        )


def _require_one_method(runs: Mapping[str, Run]) -> None:
    """A point keeps the settings that it began with, which the sweep may since have changed."""
    first_of_size: dict[str, str] = {}
    for name, run in runs.items():
        first = first_of_size.setdefault(run.recipe.size, name)
        for key, change in differences(runs[first].recipe, run.recipe).items():
            if key.removeprefix("teacher.") not in MAY_VARY_IN_METHOD:
                raise UserError(
                    f"{first} and {name} cannot share a curve: {change}. Move the earlier points "
                    "away, and submit the sweep again"
                )
        for key, value in curve_key(next(iter(runs.values()))).items():
            if value != curve_key(run)[key]:
                raise UserError(
                    f"{name} differs in {key} from other points of its method, so their losses "
                    "cannot share a curve; give all points the same"
                )


def write_fit(sweep: Sweep, target: float, name: str = "fit") -> tuple[Facts, str]:
    """Write NAME.json and NAME.png, and return the fits as data and as text."""
    by_method: dict[str, list[Point]] = defaultdict(list)
    for point in sweep.points:
        by_method[point.method].append(point)
    methods = {}
    forecasts = {}
    keys = {}
    for method, points in by_method.items():
        if any(point.folder.finished for point in points):
            ladder = Ladder(points)
            methods[method], forecast = _fit(sweep, method, ladder, target)
            if forecast:
                forecasts[method] = forecast
                keys[method] = curve_key(ladder.table["run"].iloc[0])
    if not methods:
        raise UserError(f"no point in {sweep.out} is finished; see `pretrain sweep status`")
    named = [
        each for each in forecasts if each.partition(",")[0] == (sweep.file.baseline or "mdlm")
    ]
    baseline = next(iter([*named, *forecasts]), None)
    gaps = {
        method: gap_between(forecast, forecasts[baseline], target)
        for method, forecast in forecasts.items()
        if baseline and method != baseline and keys[method] == keys[baseline]
    }
    content = {
        "unfinished_points": sum(not point.folder.finished for point in sweep.points),
        "extrapolated_to_flops": target,
        "methods": methods,
        "baseline": baseline,
        "gaps": gaps,
    }
    content = json.loads(json.dumps(content, default=asdict))
    picture = sweep.out / f"{name}.png"
    write_json(sweep.out / f"{name}.json", content)
    write_bytes(picture, _plot(content))
    return content, printable("\n\n".join(_paragraphs(content, picture)))


def _fit(sweep: Sweep, method: str, ladder: Ladder, target: float) -> tuple[Facts, Forecast | None]:
    facts: Facts = {"curves": list(ladder.curves()), "left_out": ladder.left_out}
    facts |= dict.fromkeys(["law", "held_out", "target", "job"])
    notes: list[str] = []
    forecast = None
    try:
        forecast = _forecast(ladder, target)
        facts |= _law_facts(forecast, ladder, target)
        notes += _doubts(facts)
        facts["job"] = _job_facts(sweep, method, ladder, forecast, facts["target"])
    except UserError as error:
        notes.append(f"there is no command for the job: {error}")
    return facts | {"notes": [*notes, *ladder.notes()]}, forecast


def _forecast(ladder: Ladder, target: float) -> Forecast:
    if not can_fit(ladder.observations):
        raise UserError(
            f"too few points for L(N, D), which needs {FEWEST_CELLS} pairs of size and budget, "
            "with 3 sizes and 2 budgets"
        )
    larger = []
    # The job will fail in the same way, and say why.
    with suppress(UserError):
        larger = larger_networks(ladder.points)
    forecast = Forecast(ladder.observations, larger)
    if not forecast.law.has_best_size(target):
        raise UserError(
            "L(N, D) has no best size at the target, because one of its two terms does not fall "
            "over these runs; add sizes on both sides of each budget's best one"
        )
    return forecast


def _law_facts(forecast: Forecast, ladder: Ladder, target: float) -> Facts:
    def estimates(draws: Mapping[str, Any]) -> dict[str, Estimate]:
        return {name: estimate_of(values) for name, values in draws.items()}

    law = forecast.law
    terms = {"E": law.floor, "A": law.size_scale, "B": law.data_scale}
    terms |= {"alpha": law.alpha, "beta": law.beta, "relative_noise": law.noise}
    budgets = sorted({*(cell.flops for cell in law.cells), target})
    line = [{"flops": flops, **estimates(forecast.best(flops)._asdict())} for flops in budgets]
    best = forecast.best(target)
    return {
        "law": estimates(terms) | {"line": line, "largest_flops": forecast.largest},
        "held_out": forecast.held_out._asdict() if forecast.held_out else None,
        "target": {
            "flops": target,
            **estimates(best._asdict()),
            "epochs": estimate_of(best.tokens * ladder.epochs_a_token),
            "lr": best_rate(ladder.searches, target),
        },
    }


def _doubts(facts: Facts) -> Iterator[str]:
    if facts["held_out"] is None:
        yield "too few budgets to hold the largest out, so nothing tests the law's reach"
    if facts["target"]["epochs"].value > 1:
        yield "the job would repeat its data, which the law takes to be all new"
    if facts["target"]["lr"] is None:
        yield (
            "no rate is predicted, so the job keeps the ladder's; that needs three searches with "
            "a minimum, at two budgets"
        )


def _job_facts(
    sweep: Sweep, method: str, ladder: Ladder, forecast: Forecast, target: Facts
) -> Facts:
    size = target["parameters"]
    if size.high > _WIDEST_SIZES * size.low:
        raise UserError(
            "the runs cannot tell its size; add larger budgets, or lower --target-flops"
        )
    flops = target["flops"]
    job = big_job(
        ladder.points,
        parameters=size.value,
        flops=flops,
        lr=target["lr"].value if target["lr"] else None,
        out=sweep.out.absolute() / f"job-{method},flops={flops:g}".replace("e+", "e"),
        slurm=sweep.file.slurm,
    )
    plan = job.plan
    if not size.value / _FURTHEST_SHAPE < plan.parameters < size.value * _FURTHEST_SHAPE:
        raise UserError(f"no network of the ladder's kind has about {size.value:.3g} parameters")
    tokens = plan.tokens(plan.last.number)
    loss = forecast.loss_of_run(parameters=plan.parameters, tokens=float(tokens), flops=flops)
    return {
        "layers": plan.network.layers,
        "width": plan.network.width,
        "parameters": plan.parameters,
        "tokens": tokens,
        "epochs": tokens * ladder.epochs_a_token,
        "lr": plan.recipe.optimizer.lr,
        "loss": estimate_of(loss),
        "is_bound": plan.recipe.objective.noise_kind.likelihood_is_bound,
        "flags": job.flags,
        "sbatch": job.sbatch,
    }


def _paragraphs(content: Facts, picture: Path) -> Iterator[str]:
    """The text ends with the jobs, and of those with the best diffusion method's."""
    target = content["extrapolated_to_flops"]
    methods = content["methods"]
    for name, facts in methods.items():
        yield "\n".join(_method_lines(name, facts))
    for name, gap in content["gaps"].items():
        crossing = f" at {_interval(gap['crossing'])} FLOPs" if gap["crossing"] else ""
        yield (
            f"{name} minus {content['baseline']}, each at its best size: "
            f"{_interval(gap['at_target'], '+.3f')} nats at {target:.3g} FLOPs; "
            f"{gap['finding']}{crossing}."
        )
    if unfinished := content["unfinished_points"]:
        yield f"{unfinished} unfinished points are left out."
    yield f"Brackets hold 95% intervals. The plots are in {picture}"
    jobs = {name: facts["job"] for name, facts in methods.items() if facts["job"]}
    for name in sorted(jobs, key=lambda n: (jobs[n]["is_bound"], -jobs[n]["loss"]["value"])):
        job = jobs[name]
        yield (
            f"{name} at {target:.3g} FLOPs: {job['layers']} layers x {job['width']}, "
            f"{job['parameters']:,} parameters, {job['tokens']:.3g} tokens, {job['epochs']:.2f} "
            f"epochs, the rate {job['lr']:.2g}, and an NLL of {_interval(job['loss'], '.3f')}\n"
            f"{job['sbatch']}"
        )


def _interval(estimate: Facts, form: str = ".3g") -> str:
    return "{value:{form}} ({low:{form}} to {high:{form}})".format(**estimate, form=form)


def _method_lines(name: str, facts: Facts) -> Iterator[str]:
    rows: list[Row] = [
        {
            "FLOPs": curve["flops"],
            "runs": len(curve["losses"]),
            "best size tried": int(curve["lowest"]["parameters"]),
            "its NLL": curve["lowest"]["loss"],
        }
        for curve in facts["curves"]
    ]
    yield Table("", name, rows).text() if rows else name
    if law := facts["law"]:
        terms = ", ".join(f"{term} = {_interval(law[term])}" for term in ("E", "alpha", "beta"))
        yield f"L(N, D) = E + A / N^alpha + B / D^beta: {terms}"
        if held_out := facts["held_out"]:
            yield (
                "  held out, the runs at {flops:.3g} FLOPs lie {mean_error:+.3f} nats from the "
                "others' law on average, and at most {largest_error:+.3f}".format(**held_out)
            )
        target = facts["target"]
        beyond = target["flops"] / law["largest_flops"]
        kind = "EXTRAPOLATION" if beyond > 1 else "interpolation"
        yield f"  {kind} to {target['flops']:.3g} FLOPs, {beyond:.3g} times the largest budget:"
        words = {"parameters": "best size", "tokens": "tokens", "epochs": "epochs", "lr": "rate"}
        yield from (f"    {words[key]:<10}{_interval(target[key])}" for key in words if target[key])
        yield f"    {'NLL':<10}{_interval(target['loss'], '.3f')}"
    yield from (f"note: {note}" for note in facts["notes"])


def _plot(content: Facts) -> bytes:
    """Draw all methods' laws together, and then each one's IsoFLOP curves."""
    methods = content["methods"]
    rows = 1 + math.ceil(len(methods) / _PLOT_COLUMNS)
    figure = Figure(figsize=(13, 3.8 * rows), layout="constrained")
    size, loss, gap = (figure.add_subplot(rows, _PLOT_COLUMNS, place) for place in (1, 2, 3))
    budgets = sorted({curve["flops"] for facts in methods.values() for curve in facts["curves"]})
    for number, (name, facts) in enumerate(methods.items()):
        colour = f"C{number}"
        own_axes = figure.add_subplot(rows, _PLOT_COLUMNS, _PLOT_COLUMNS + 1 + number)
        _draw_isoflops(own_axes, name, facts["curves"], budgets)
        flops = [curve["flops"] for curve in facts["curves"]]
        line = facts["law"]["line"] if facts["law"] else []
        for axes, key in ((size, "parameters"), (loss, "loss")):
            lowest = [curve["lowest"][key] for curve in facts["curves"]]
            axes.plot(flops, lowest, "o", color=colour, label=literal(name))
            _draw_band(axes, [each["flops"] for each in line], [each[key] for each in line], colour)
        if name in content["gaps"]:
            _draw_band(gap, content["gaps"][name]["flops"], content["gaps"][name]["gaps"], colour)
    size.set(ylabel="best parameters", yscale="log")
    size.legend(title="dots: best runs; bands: L(N, D)", fontsize="small")
    loss.set(ylabel="best validation NLL")
    gap.set(ylabel=literal(f"best NLL minus that of {content['baseline']}"))
    gap.axhline(0, color="0.3", linewidth=1)
    for axes, is_filled in ((size, budgets), (loss, budgets), (gap, content["gaps"])):
        axes.set(xscale="log", xlabel="training FLOPs")
        axes.grid(alpha=0.25)
        if content["baseline"]:
            axes.axvline(content["extrapolated_to_flops"], color="0.5", linestyle=":")
        if not is_filled:
            axes.remove()
    return png_of(figure)


def _draw_band(axes: Axes, flops: Sequence[float], estimates: Sequence[Facts], colour: str) -> None:
    value, low, high = ([each[key] for each in estimates] for key in ("value", "low", "high"))
    axes.plot(flops, value, color=colour, linewidth=1.2)
    axes.fill_between(flops, low, high, color=colour, alpha=0.15, linewidth=0)


def _draw_isoflops(axes: Axes, name: str, curves: Sequence[Facts], budgets: list[float]) -> None:
    """A parabola in log N guides the eye through each budget's runs. No figure rests on it."""
    if not curves:
        axes.set(title=literal(f"{name}: no run can be fitted"), xticks=[], yticks=[])
        return
    for curve in curves:
        colour = f"C{budgets.index(curve['flops'])}"
        sizes = curve["parameters"]
        axes.plot(sizes, curve["losses"], "o", color=colour, label=f"{curve['flops']:.3g}")
        if len(set(sizes)) >= 3:
            parabola = np.polynomial.Polynomial.fit(np.log(sizes), curve["losses"], 2)
            x = np.geomspace(sizes[0], sizes[-1])
            axes.plot(x, parabola(np.log(x)), color=colour)
    axes.set(xscale="log", xlabel="parameters", ylabel="validation NLL", title=literal(name))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
    axes.minorticks_off()
    axes.legend(title="FLOPs", fontsize="small")
