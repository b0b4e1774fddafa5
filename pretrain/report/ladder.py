"""The finished points of one method of a sweep, as far as a scaling fit can trust them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.experiments.big_job import LadderPoint
from pretrain.experiments.scaling_law import Observation, Search, outliers
from pretrain.experiments.sweep import MAY_VARY_IN_METHOD, Point
from pretrain.formats.model_folder import read_model_config
from pretrain.network.transformer import count_parameters
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences_by_key, read_resolved, without_seeds
from pretrain.report.caveats import listed
from pretrain.report.loop_choice import at_chosen_loops
from pretrain.report.runs import terms_of
from pretrain.report.stored_figures import read_summary


@dataclass(frozen=True)
class Finished:
    point: Point
    recipe: Recipe
    summary: dict[str, Any]

    @property
    def nll(self) -> float:
        """The validation NLL as the verdict takes it."""
        return at_chosen_loops(self.summary).nll

    @property
    def observation(self) -> Observation:
        sizes = (float(self.summary[key]) for key in ("parameters", "tokens", "budget_flops"))
        parameters, tokens, flops = sizes
        return Observation(self.point.name, parameters, tokens, flops, self.nll)

    @property
    def terms(self) -> dict[str, Any]:
        """Those of the verdict, for two losses to share a curve or a gap at any budgets.

        A run whose likelihood is wrong is left out for that.
        """
        terms = terms_of(self.recipe, self.summary)
        del terms["budget"], terms["likelihood failed its check"]
        return terms | {"NLL is a bound": self.summary["val_nll_is_bound"]}

    @property
    def rung(self) -> LadderPoint:
        if self.recipe.teacher or self.recipe.init_from:
            raise UserError(f"{self.point.name} starts from another model")
        run = self.observation
        network = read_model_config(self.point.folder.model).network
        if count_parameters(network) != run.parameters:
            raise UserError(f"the model of {run.name} is not the one that its summary describes")
        source = self.point.flags.recipe
        source = str(Path(source).absolute()) if Path(source).is_file() else source
        return LadderPoint(
            self.recipe, network, source, int(run.parameters), run.flops / run.tokens
        )

    @property
    def fault(self) -> str | None:
        loss = self.nll
        if self.summary.get("likelihood_problem") or loss <= 0:
            return "its likelihood is wrong"
        if loss >= self.summary["unigram_nll"]:
            return f"its NLL of {loss:.4g} is no better than the unigram model's"
        return None


@dataclass
class Ladder:
    """`used` has the best setting of each size and budget, with all its seeds.

    `left_out` has the fault of each point with one, and `beaten` names those that lost a search.
    """

    used: list[Finished] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    beaten: list[str] = field(default_factory=list)

    @property
    def observations(self) -> list[Observation]:
        return [each.observation for each in self.used]

    @cached_property
    def rungs(self) -> list[LadderPoint]:
        return [each.rung for each in self.used]

    @property
    def notes(self) -> list[str]:
        notes = [f"{name} is left out: {reason}" for name, reason in self.left_out.items()]
        summaries = {each.point.name: each.summary for each in self.used}
        if poor := [
            each.point.name
            for each in self.used
            if each.nll >= (each.summary["bigram_nll"] or math.inf)
        ]:
            notes.append(
                f"{len(poor)} of the {len(summaries)} fitted runs are worse than the bigram model, "
                f"so they say little of a large run: {listed(poor)}"
            )
        if repeating := [name for name, summary in summaries.items() if summary["epochs"] > 1]:
            most = max(summary["epochs"] for summary in summaries.values())
            notes.append(
                f"{len(repeating)} of the {len(summaries)} fitted runs repeat their data, up to "
                f"{most:.1f} times, which moves the best size: {listed(repeating)}"
            )
        if edges := [search for search in self.searches if search.best_rate is None]:
            notes.append(
                f"in {len(edges)} of {len(self.searches)} searches, the best rate is the lowest or "
                "the highest that was tried; add rates"
            )
        if self.beaten:
            verb = "is" if len(self.beaten) == 1 else "are"
            notes.append(f"{listed(self.beaten)} {verb} left out: other settings did better there")
        return notes


def read_ladder(points: Sequence[Point]) -> Ladder:
    ladder = Ladder()
    finished = []
    diverged_rates: dict[tuple[float, float], list[float]] = defaultdict(list)
    for point in points:
        try:
            if point.folder.finished:
                recipe = read_resolved(point.folder.recipe_file)
                finished.append(Finished(point, recipe, read_summary(point.folder)))
            elif point.folder.state == "failed":
                summary = point.folder.summary()
                cause = str(summary.get("error")).partition("\n")[0]
                if summary["diverged"]:
                    rate = read_resolved(point.folder.recipe_file).optimizer.lr
                    diverged_rates[summary["parameters"], float(summary["budget_flops"])].append(
                        rate
                    )
                ladder.left_out[point.name] = f"it failed ({cause.partition('. ')[0]})"
        except UserError as error:
            ladder.left_out[point.name] = str(error)
    _require_one_method(finished)
    cells: dict[tuple[float, float], list[Finished]] = defaultdict(list)
    for each in finished:
        cells[each.observation.parameters, each.observation.flops].append(each)
        if each.fault:
            ladder.left_out[each.point.name] = each.fault
    for place, cell in cells.items():
        _choose_in(cell, diverged_rates[place], ladder)
    for name, nats in outliers(ladder.observations).items():
        ladder.left_out[name] = f"it lies {nats:+.3f} nats off the law that the other runs follow"
    ladder.used = [each for each in ladder.used if each.point.name not in ladder.left_out]
    return ladder


def _choose_in(cell: Sequence[Finished], diverged_rates: Sequence[float], ladder: Ladder) -> None:
    """Enter the best of the settings that were tried at one size and budget."""
    by_settings: dict[str, list[Finished]] = defaultdict(list)
    for each in cell:
        by_settings[fingerprint(without_seeds(each.recipe))].append(each)
    sound = [[each for each in own if not each.fault] for own in by_settings.values()]

    def mean_loss(seeds: Sequence[Finished]) -> float:
        return fmean(each.nll for each in seeds)

    ranked = sorted(filter(None, sound), key=mean_loss)
    if not ranked:
        return
    ladder.used += ranked[0]
    ladder.beaten += [each.point.name for others in ranked[1:] for each in others]
    # A rate that failed still shows that the best one is no edge.
    losses = dict.fromkeys(
        [*diverged_rates, *(each.recipe.optimizer.lr for each in cell)], math.inf
    )
    losses |= {seeds[0].recipe.optimizer.lr: mean_loss(seeds) for seeds in reversed(ranked)}
    if len(losses) > 1:
        ladder.searches.append(Search(cell[0].observation.flops, losses))


def _require_one_method(finished: Sequence[Finished]) -> None:
    """A point keeps the settings that it began with, which the sweep may since have changed."""
    first_of_size: dict[str, Finished] = {}
    for each in finished:
        first = first_of_size.setdefault(each.recipe.size, each)
        for key, change in differences_by_key(first.recipe, each.recipe).items():
            if key.removeprefix("teacher.") not in MAY_VARY_IN_METHOD:
                raise UserError(
                    f"{first.point.name} and {each.point.name} cannot share a curve: {change}. "
                    "Move the earlier points away, and submit the sweep again"
                )
        for key, value in each.terms.items():
            if value != finished[0].terms[key]:
                raise UserError(
                    f"{each.point.name} differs in {key} from other points of {each.point.method}, "
                    "so their losses cannot share a curve; give all points the same"
                )
