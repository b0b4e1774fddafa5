"""From a ladder's recipes to the command of a larger run: a real shape, trained in the same way."""

import json
import math
import re
import shlex
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from pretrain.experiments.sweep import SlurmSettings
from pretrain.flops import Accountant, Passes
from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import count_parameters
from pretrain.planning.plan import Plan
from pretrain.planning.schedule import loop_counts
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import result_settings

_MOST_WIDTH = 2**16
_MOST_LAYERS = 256
# A network whose depth grows like its width has this exponent.
_MOST_DEPTH_EXPONENT = 1 / 3
_TEMPLATES = {"loopmdm": "loopmdm", "mcdlm": "cdlm", "bd3lm": "bd3lm", "ar-draft": "ar-draft"}
_GPU_OPTION = re.compile(
    r"--(gres[= ]gpu:?|gpus-per-node[= ])(?P<kind>[a-zA-Z][\w.-]*)?:?\d*(?= |$)"
)
# An MLP that is at least eight times as wide as this is a multiple of it.
_MLP_MULTIPLE = 64


@dataclass(frozen=True)
class LadderPoint:
    """A job is extrapolated from these facts of a finished run. `source` is its --recipe."""

    recipe: Recipe
    network: NetworkConfig
    source: str
    parameters: int
    flops_per_token: float


@dataclass(frozen=True)
class Job:
    plan: Plan
    flags: list[str]
    sbatch: str


def _largest(points: Sequence[LadderPoint]) -> LadderPoint:
    return max(points, key=lambda point: (point.parameters, point.recipe.budget.flops or 0))


def larger_networks(points: Sequence[LadderPoint]) -> list[tuple[float, float]]:
    """Return the parameters and a token's FLOPs of some shapes that go on from the ladder."""
    largest = _largest(points)
    loop = largest.recipe.loop

    def forward(network: NetworkConfig) -> float:
        accountant = Accountant(network, largest.recipe.budget.convention)
        none, one = (accountant.charged(Passes(1), loops=count) for count in (0, 1))
        loops = loop_counts(loop, accountant, largest.recipe.seed, np.arange(1, 4097)).mean()
        looped = none + loops * (one - none)
        # `begin` is a share of the FLOPs, so it weighs the tokens that a FLOP buys.
        return float(1 / (loop.begin / one + (1 - loop.begin) / looped))

    networks = [_network(largest, _shape(points, largest.parameters * 2**n)) for n in range(1, 9)]
    return [
        (
            count_parameters(network),
            largest.flops_per_token * forward(network) / forward(largest.network),
        )
        for network in networks
    ]


def _network(largest: LadderPoint, shape: dict[str, Any]) -> NetworkConfig:
    tables = {}
    for table in ("model", "loop"):
        own = {key.partition(".")[2]: shape[key] for key in shape if key.startswith(table)}
        tables[table] = getattr(largest.recipe, table).model_copy(update=own)
    return largest.recipe.model_copy(update=tables).network(
        largest.network.vocab, largest.network.mask_id
    )


def big_job(
    points: Sequence[LadderPoint],
    *,
    parameters: float,
    flops: float,
    lr: float | None,
    out: Path,
    slurm: SlurmSettings,
) -> Job:
    """Plan a job like the ladder's largest point. A rate or a batch may still follow the size."""
    largest = _largest(points)
    size = _nearest_size(largest.recipe.size, parameters)
    named = RunFlags(largest.source, size=size, preset=largest.recipe.preset)
    usual = result_settings(resolve(named, ranks=None)[0])
    # Unless it is stated, it follows the job's own width.
    usual.pop("model.mlp_width", None)
    own_usual = result_settings(resolve(replace(named, size=largest.recipe.size))[0])
    settings = result_settings(largest.recipe)
    for key in ("optimizer.lr", "batch.size"):
        if settings[key] == own_usual[key]:
            del settings[key]
    settings |= _shape(points, parameters)
    if lr is not None:
        settings["optimizer.lr"] = float(f"{lr:.2g}")
    if largest.recipe.data.overlong:
        settings["data.overlong"] = largest.recipe.data.overlong
    if largest.recipe.engine.device != "auto":
        settings["engine.device"] = largest.recipe.engine.device
    assignments = [
        f"{key}={json.dumps(value)}"
        for key, value in settings.items()
        if key not in ("budget.flops", "budget.steps", "objective.noise")
        and value != usual.get(key)
    ]
    budget = f"{flops:.6g}".replace("e+", "e")
    recipe, _ = resolve(replace(named, assignments=assignments, flops=budget), ranks=None)
    flags = ["--recipe", largest.source, "--size", size, "--preset", recipe.preset]
    flags += ["--flops", budget, *largest.recipe.data.as_flags()]
    for assignment in assignments:
        flags += ["--set", assignment]
    flags += ["--out", str(out)]
    plan = Plan(recipe, recipe.network(largest.network.vocab, largest.network.mask_id), corpus=None)
    return Job(plan, flags, _sbatch(recipe, flags, slurm))


def _nearest_size(size: str, parameters: float) -> str:
    """Return the nearest size that is named for its parameters. It gives the batch and GPUs."""
    named = {
        name: float(found[1]) * {"m": 1e6, "b": 1e9}[found[2]]
        for name in shipped_names("size")
        if (found := re.fullmatch(r"(\d+)([mb])", name))
    }
    if size not in named:
        return size
    return min(named, key=lambda name: abs(math.log(named[name] / parameters)))


def _shape(points: Sequence[LadderPoint], parameters: float) -> dict[str, Any]:
    """Return a shape whose depth follows the ladder's trend, and whose heads keep their width."""
    largest = _largest(points)
    model = largest.recipe.model
    shape = _depth(points, parameters)
    # The heads come in groups that share their keys.
    groups = model.kv_heads or model.heads

    def with_groups(count: int) -> dict[str, Any]:
        keys = ("width", "heads", "kv_heads", "mlp_width")
        stated = {key: own for key in keys if (own := getattr(model, key)) is not None}
        widths = {f"model.{key}": max(1, own * count // groups) for key, own in stated.items()}
        if widths.get("model.mlp_width", 0) >= 8 * _MLP_MULTIPLE:
            widths["model.mlp_width"] += -widths["model.mlp_width"] % _MLP_MULTIPLE
        return shape | widths

    @cache
    def parameters_with(count: int) -> int:
        return count_parameters(_network(largest, with_groups(count)))

    counts = range(1, _MOST_WIDTH * groups // model.width + 1)
    above = bisect_left(counts, parameters, key=parameters_with)
    near = counts[max(above - 1, 0) : above + 1]
    return with_groups(min(near, key=lambda n: abs(math.log(parameters_with(n) / parameters))))


def _depth(points: Sequence[LadderPoint], parameters: float) -> dict[str, Any]:
    """Return the layers. If every point loops the same share of them, so does the job."""
    largest = _largest(points)
    log_sizes, log_layers = np.log([*{(p.parameters, p.recipe.model.layers) for p in points}]).T
    exponent = np.clip(np.polyfit(log_sizes, log_layers, 1)[0], 0, _MOST_DEPTH_EXPONENT)
    layers = min(
        largest.recipe.model.layers * (parameters / largest.parameters) ** exponent, _MOST_LAYERS
    )
    loop = largest.recipe.loop
    ratios = {point.recipe.model.layers / point.recipe.loop.layers for point in points}
    ratio = ratios.pop()
    if loop.max == 1 or ratios or not ratio.is_integer():
        return {"model.layers": max(round(layers), loop.start + loop.layers)}
    looped = max(1, round(layers / ratio))
    return {
        "model.layers": looped * int(ratio),
        "loop.layers": looped,
        "loop.start": max(min(loop.start, 1), loop.start * looped // loop.layers),
    }


def _sbatch(recipe: Recipe, flags: Sequence[str], slurm: SlurmSettings) -> str:
    nodes, tasks = _nodes_and_tasks(recipe, slurm.gpus_per_node)
    template = f"slurm/{_TEMPLATES.get(recipe.name, 'mdlm')}_{'1b' if nodes > 1 else '170m'}.sh"
    options = shlex.join([*slurm.options, *slurm.by_size.get(recipe.size, [])])
    # The template has --gpus-per-node, beside which Slurm may refuse --gres.
    named = _GPU_OPTION.search(options)
    kind = f"{named['kind']}:" if named and named["kind"] else ""
    resources = [f"--nodes={nodes}", f"--ntasks-per-node={tasks}", f"--gpus-per-node={kind}{tasks}"]
    others = shlex.split(_GPU_OPTION.sub("", options))
    return shlex.join(["sbatch", *others, *resources, template, *flags])


def _nodes_and_tasks(recipe: Recipe, gpus_per_node: int) -> tuple[int, int]:
    """Put the most ranks, up to `engine.gpus`, that divide the batch on the fewest equal nodes."""
    for ranks in range(recipe.engine.gpus, 1, -1):
        with suppress(UserError):
            split_batch(recipe, ranks)
            tasks = max(count for count in range(1, gpus_per_node + 1) if ranks % count == 0)
            return ranks // tasks, tasks
    return 1, 1
