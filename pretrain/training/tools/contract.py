"""What the trainer relies on in every objective, checked by running it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from data_pipeline.builtin import builtin_corpus
from data_pipeline.errors import UserError
from data_pipeline.manifest import read_manifest
from pretrain.data.layouts import FREE
from pretrain.draws import Draws, Ints
from pretrain.formats.run_folder import RunFolder
from pretrain.losses.fused import Loss
from pretrain.losses.plain import require_own_weights
from pretrain.model import load
from pretrain.network.config import CONDITIONING_WIDTH
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Example, Moment
from pretrain.planning.plan import Plan, make_plan
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.precedence import Setting
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group
from pretrain.training.launching.stopping import StopRequest
from pretrain.training.plugin_checks import check_hidden_tokens, check_known_values, explained
from pretrain.training.start import train
from pretrain.training.tools.preflight import Finding

ROWS = 4
STEPS = 6
TOLERANCE = 0.01
# No side of a matmul may be CONDITIONING_WIDTH by chance.
_SMALL = {
    "model.width": 24,
    "model.heads": 2,
    "model.mlp_width": 40,
    "model.length": 29,
    "model.dropout": 0.1,
    "batch.size": ROWS,
    "batch.micro": ROWS // 2,
    "batch.accumulation": 2,
    "budget.steps": STEPS,
    "validation.rows": 8,
    "validation.count": 1,
    "validation.samples": 0,
    "log.every_steps": 1,
    "log.wandb": "off",
    "engine.compile": False,
}
_MOMENTS = [Moment(progress, coin=0.5) for progress in (0.1, 0.5, 0.9)]


def counted_flops(loss: Callable[[], Tensor]) -> int:
    """Let torch count a forward and backward pass, without the free conditioning layers."""

    def matmul(*shapes: tuple[int, int], **_: object) -> int:
        (rows, inner), (_rows, columns) = shapes[-2:]
        return 0 if CONDITIONING_WIDTH in (rows, inner, columns) else 2 * rows * inner * columns

    aten = torch.ops.aten
    rules = dict.fromkeys([aten.mm, aten.addmm, aten.addmm_, torch.ops.dlm.add_product], matmul)
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=rules) as counter,
    ):
        loss().backward()
    return counter.get_total_flops()


def check_recipe(name: str, data: str | None, place: Place) -> Iterator[Finding]:
    if place.world > 1:
        raise UserError("check-recipe runs on one rank; start it without a launcher")
    folder = Path(data) if data else builtin_corpus()
    small = dict(_SMALL)
    if length := read_manifest(folder).settings.get("length"):
        small["model.length"] = length
    settings = {key: Setting(value, "check-recipe") for key, value in small.items()}
    with (
        _quietly(),
        process_group(place, timeout_minutes=5, choice="cpu") as ranks,
        TemporaryDirectory() as scratch,
    ):
        recipe, deepspeed = resolve(RunFlags(name, data=[str(folder)], settings=settings))
        with explained(recipe.objective):
            plan = make_plan(recipe)
        whole = RunFolder(Path(scratch, "whole"))
        checks: dict[str, Callable[[], str]] = {
            "FLOPs": lambda: _flops(plan),
            "weights": lambda: _weights(plan),
            "micro-batches": lambda: _micro_batches(plan),
            "likelihood": lambda: check_known_values(recipe.objective),
            "hidden tokens": lambda: check_hidden_tokens(recipe.objective),
            "resumption": lambda: _resumption(plan, deepspeed, ranks, whole),
            "sampling": lambda: _sampling(plan, whole),
        }
        for subject, check in checks.items():
            try:
                with explained(recipe.objective):
                    finding = Finding(subject, "ok", check())
            except UserError as error:
                finding = Finding(subject, "FAIL", str(error))
            yield finding


@contextmanager
def _quietly() -> Iterator[None]:
    """These runs are too short to learn, and their warnings would say so."""
    logger = logging.getLogger("pretrain")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _random_network(plan: Plan, seed: int) -> LoopedTransformer:
    """A fresh network's zeros would hide most mistakes."""
    network = LoopedTransformer(plan.network).eval()
    generator = torch.Generator().manual_seed(seed)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2, generator=generator)
    return network


def _example(plan: Plan, rows: Ints, moment: Moment) -> Example:
    draws = Draws(seed=0, step=1, rows=rows, batch_size=ROWS)
    objective = plan.recipe.objective
    batch = plan.training_rows().read(rows)
    return objective.example(batch, objective.training_draws(draws), moment)


def _loss_function(
    plan: Plan, network: LoopedTransformer | None = None
) -> Callable[[Example], Loss]:
    loops = plan.recipe.loop.max
    online = Denoiser(network or _random_network(plan, seed=0), loops)
    target = None
    if plan.recipe.objective.uses_target:
        target = Denoiser(_random_network(plan, seed=1).requires_grad_(False), loops)
    return lambda example: example.loss(online, target)


def _flops(plan: Plan) -> str:
    # Another package's MLP is priced by torch's counter already, and may have any widths.
    plan = replace(plan, network=replace(plan.network, mlp=None))
    loss = _loss_function(plan)
    ratios = []
    for moment in _MOMENTS:
        example = _example(plan, np.arange(ROWS), moment)
        passes = plan.recipe.objective.passes(ROWS, moment)
        declared = plan.accountant.executed(
            passes, plan.recipe.loop.max, example.projected.forwards
        )
        ratios.append(counted_flops(lambda: loss(example).total) / declared)  # noqa: B023
    worst = max(ratios, key=lambda ratio: abs(ratio - 1))
    if abs(worst - 1) > TOLERANCE:
        raise UserError(
            f"torch counts {worst:.2f} times what the objective declares; `passes` and the "
            "example's `projected` must cover every pass through a network"
        )
    return f"the ledger is within {TOLERANCE:.0%} of torch's counter"


def _weights(plan: Plan) -> str:
    network = _random_network(plan, seed=0)
    loss = _loss_function(plan, network)
    for moment in _MOMENTS:
        total = loss(_example(plan, np.arange(ROWS), moment)).total
        require_own_weights(total, own=network.parameters())
    return "the loss reaches only weights that the run trains and saves"


@torch.no_grad()
def _micro_batches(plan: Plan) -> str:
    loss = _loss_function(plan)
    for moment in _MOMENTS:
        together = float(loss(_example(plan, np.arange(ROWS), moment)).total)
        apart = sum(
            float(loss(_example(plan, np.array([row]), moment)).total) for row in range(ROWS)
        )
        if not np.isclose(together, apart, rtol=1e-4):
            raise UserError(
                f"the loss is {together:.6g} for a batch, and {apart:.6g} for its rows one by one; "
                "it must be a sum over rows, with all its randomness from `draws`"
            )
    return "a batch's loss is the sum of its rows' losses"


class _StopHalfway(StopRequest):
    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self._run = run

    def pending(self) -> bool:
        return len(self._run.metrics()) >= STEPS // 2


def _resumption(plan: Plan, deepspeed: DeepSpeedFile, ranks: Ranks, whole: RunFolder) -> str:
    resumed = RunFolder(whole.path.with_name("resumed"))
    train(plan, deepspeed, whole, ranks, StopRequest())
    train(plan, deepspeed, resumed, ranks, _StopHalfway(resumed))
    train(plan, deepspeed, resumed, ranks, StopRequest())
    if len({load(run.path, "cpu").config.weights_sha256 for run in (whole, resumed)}) > 1:
        raise UserError(
            "a resumed run ends with other weights; neither the objective nor an MLP may keep "
            "state, and the objective must take all its randomness from `draws`"
        )
    return "a resumed run ends with the weights of an unbroken one"


def _sampling(plan: Plan, whole: RunFolder) -> str:
    if not whole.finished:
        raise UserError("no model could be trained to sample from")
    model = load(whole.path, "cpu")
    batch = plan.training_rows().read(np.arange(2))
    rows = np.where(batch.corruptible & ~batch.frame, FREE, batch.x0)
    samples = model.complete(rows, range(2), model.sampling(steps=4), seed=0)
    if any(plan.network.mask_id in sample.ids for sample in samples):
        raise UserError("a sample still holds a mask")
    return "its model samples, without importing the objective"
