"""What the trainer relies on in every objective, checked by running it."""

import logging
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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
from pretrain.formats.model_folder import find_model, stored_weights
from pretrain.formats.run_folder import RunFolder
from pretrain.losses.plain import require_own_weights
from pretrain.model import load
from pretrain.network.config import within_layer
from pretrain.network.foreign import own_losses
from pretrain.network.layers import Linear
from pretrain.network.transformer import LoopedTransformer
from pretrain.noise.interface import Noise
from pretrain.objectives.interface import Denoiser, Example, Moment
from pretrain.planning.plan import Plan, make_plan
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.precedence import layer_of
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group, restored_afterwards
from pretrain.training.launching.stopping import StopRequest
from pretrain.training.plugin_checks import (
    check_hidden_tokens,
    check_known_values,
    check_noise,
    explained,
)
from pretrain.training.start import train
from pretrain.training.step.learner import initial_network
from pretrain.training.tools.preflight import Finding

ROWS = 4
STEPS = 6
TOLERANCE = 0.01
_ROUNDING = 1e-4
_SMALL = {
    "model.width": 24,
    "model.heads": 2,
    "model.mlp_width": 40,
    "model.length": 29,
    "model.dropout": 0.1,
    # So only a gradient moves a weight.
    "optimizer.weight_decay": 0.0,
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
# Dropout draws by rank. Adam's usual epsilon would blow up the rounding in a gradient of zero.
_FOR_RANKS = {
    "model.dropout": 0.0,
    "batch.micro": 1,
    "batch.accumulation": None,
    "optimizer.eps": 1e-5,
}
_MOMENTS = [Moment(progress, coin=0.5) for progress in (0.1, 0.5, 0.9)]


def counted_flops(loss: Callable[[], Tensor], *networks: LoopedTransformer) -> int:
    """Let torch count a forward and backward pass, without the networks' free conditioning."""

    def uncounted(layer: Linear, x: Tensor) -> Tensor:
        return (x[..., None, :] * layer.weight).sum(-1) + layer.bias

    def matmul(_total: object, left: Sequence[int], right: Sequence[int], **_: object) -> int:
        return 2 * left[0] * left[1] * right[1]

    def both_gradients(
        output: Sequence[int], _x: object, kernel: Sequence[int], *_: object, **_more: object
    ) -> int:
        """torch's own rule for a convolution's backward pass ignores its groups."""
        return 2 * 2 * math.prod(output) * math.prod(kernel[1:])

    for network in networks:
        for path, layer in network.named_modules():
            if isinstance(layer, Linear) and re.search("modulation|noise_", path):
                layer.forward = partial(uncounted, layer)  # type: ignore[method-assign]
    rules: dict[Any, Any] = dict.fromkeys(
        [torch.ops.aten.addmm_, torch.ops.dlm.add_product], matmul
    )
    rules[torch.ops.aten.convolution_backward] = both_gradients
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

    def planned(settings: dict[str, Any]) -> tuple[Plan, DeepSpeedFile]:
        layer = layer_of(small | settings, "check-recipe", explicit=True)
        recipe, deepspeed = resolve(RunFlags(name, data=[str(folder)], settings=layer))
        with explained(recipe.objective):
            return make_plan(recipe), deepspeed

    with (
        restored_afterwards(),
        process_group(place, timeout_minutes=5, choice="cpu") as ranks,
        TemporaryDirectory() as scratch,
    ):
        # These runs are too short to learn, and their warnings would say so.
        logging.getLogger("pretrain").setLevel(logging.ERROR)
        plan, deepspeed = planned({})
        objective = plan.recipe.objective
        whole = RunFolder(Path(scratch, "whole"))
        checks: dict[str, Callable[[], str]] = {
            "FLOPs": lambda: _flops(plan),
            "weights": lambda: _weights(plan),
            "micro-batches": lambda: _micro_batches(plan),
            "likelihood": lambda: check_known_values(objective),
            "hidden tokens": lambda: check_hidden_tokens(objective),
            "resumption": lambda: _resumption(plan, deepspeed, ranks, whole),
            "sampling": lambda: _sampling(plan, whole),
        }
        if isinstance(noise := objective.noise_kind, Noise):
            checks["noise"] = lambda: check_noise(noise)
        if plan.network.modules:
            checks["modules"] = lambda: _movement(plan, whole)
        if plan.model_config().needed_code:
            checks["two ranks"] = lambda: _two_ranks(*planned(_FOR_RANKS), ranks, Path(scratch))
        for subject, check in checks.items():
            try:
                with explained(objective):
                    finding = Finding(subject, "ok", check())
            except UserError as error:
                finding = Finding(subject, "FAIL", str(error))
            yield finding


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


def _denoisers(plan: Plan) -> tuple[Denoiser, Denoiser | None]:
    """Return the online network, and the target network of an objective that has one."""
    loops = plan.recipe.loop.max
    online = Denoiser(_random_network(plan, seed=0), loops)
    if not plan.recipe.objective.uses_target:
        return online, None
    return online, Denoiser(_random_network(plan, seed=1).requires_grad_(False), loops)


def _training_loss(example: Example, online: Denoiser, target: Denoiser | None) -> Tensor:
    with own_losses(online.network) as by_row:
        total = example.loss(online, target).total
    return total + sum(loss.sum() for loss in by_row)


def _flops(plan: Plan) -> str:
    online, target = _denoisers(plan)
    networks = [each.network for each in (online, target) if each]
    ratios = []
    for moment in _MOMENTS:
        example = _example(plan, np.arange(ROWS), moment)
        passes = plan.recipe.objective.passes(ROWS, moment)
        declared = plan.accountant.executed(
            passes, plan.recipe.loop.max, example.projected.forwards
        )
        counted = counted_flops(partial(_training_loss, example, online, target), *networks)
        ratios.append(counted / declared)
    worst = max(ratios, key=lambda ratio: abs(ratio - 1))
    if abs(worst - 1) > TOLERANCE:
        raise UserError(
            f"torch counts {worst:.2f} times what the objective declares; `passes` and the "
            "example's `projected` must cover every pass through a network"
        )
    return f"the ledger is within {TOLERANCE:.0%} of torch's counter"


def _weights(plan: Plan) -> str:
    online, target = _denoisers(plan)
    for moment in _MOMENTS:
        total = _training_loss(_example(plan, np.arange(ROWS), moment), online, target)
        require_own_weights(total, own=online.network.parameters())
    return "the loss reaches only weights that the run trains and saves"


@torch.no_grad()
def _micro_batches(plan: Plan) -> str:
    online, target = _denoisers(plan)

    def loss(rows: Ints, moment: Moment) -> float:
        return float(_example(plan, rows, moment).loss(online, target).total)

    for moment in _MOMENTS:
        together = loss(np.arange(ROWS), moment)
        apart = sum(loss(np.array([row]), moment) for row in range(ROWS))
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
    if len({find_model(run.path)[1].weights_sha256 for run in (whole, resumed)}) > 1:
        raise UserError(
            "a resumed run ends with other weights; neither the objective nor a module may keep "
            "state, and the objective must take all its randomness from `draws`"
        )
    return "a resumed run ends with the weights of an unbroken one"


def _sampling(plan: Plan, whole: RunFolder) -> str:
    model = load(whole.finished_model(), "cpu", trust_code=bool(plan.model_config().needed_code))
    batch = plan.training_rows().read(np.arange(2))
    rows = np.where(batch.corruptible & ~batch.frame, FREE, batch.x0)
    samples = model.complete(rows, range(2), model.sampling(steps=4), seed=0)
    if any(plan.network.mask_id in sample.ids for sample in samples):
        raise UserError("a sample still holds a mask")
    return "its model samples" + ("" if model.trust_code else ", without importing the objective")


def _movement(plan: Plan, whole: RunFolder) -> str:
    """One layer is enough, since so short a run may never choose some expert of another."""
    saved = stored_weights(*find_model(whole.path))
    initial = initial_network(plan, torch.device("cpu")).weights()
    own = {name for module in plan.network.modules for name in module.stored_weights}
    moved = {within_layer(name) for name in saved if not torch.equal(saved[name], initial[name])}
    if still := sorted(own - moved):
        raise UserError(
            f"{len(still)} weights were saved as they began, such as {still[0]}; the loss must "
            f"give each a gradient within {STEPS} steps"
        )
    return f"each of their {len(own)} weights moves, and is saved"


def _two_ranks(plan: Plan, deepspeed: DeepSpeedFile, ranks: Ranks, scratch: Path) -> str:
    one = RunFolder(scratch / "one")
    train(plan, deepspeed, one, ranks, StopRequest())
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    training = ["-m", "pretrain", "train", "--recipe", str(one.recipe_file), "--ds_config", "zero3"]
    ended = subprocess.run(
        [sys.executable, *launcher, "--local-addr=127.0.0.1", *training, "--out", scratch / "two"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode:
        errors = re.findall(r"^.*error: .*", ended.stderr, re.IGNORECASE | re.MULTILINE)
        raise UserError(f"two ranks fail under ZeRO-3: {errors[0] if errors else ended.stderr}")
    alone, shared = (stored_weights(*find_model(scratch / name)) for name in ("one", "two"))
    gaps = {name: float((alone[name] - shared[name]).abs().max()) for name in alone}
    worst = max(gaps, key=gaps.__getitem__)
    if gaps[worst] > _ROUNDING:
        raise UserError(
            f"{worst} ends {gaps[worst]:.2g} away from one rank's; a module may draw random "
            "numbers only for the `dropout` that it is given"
        )
    return f"under ZeRO-3 they end within {gaps[worst]:.0e} of one rank's weights"
