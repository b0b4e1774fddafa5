"""Checks that a run's gradients are right. It trains only in a way that gives plain autograd's."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError, first_line
from pretrain.device import is_out_of_memory
from pretrain.draws import uniform
from pretrain.network.config import NetworkConfig
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Scored, TokenPrediction
from pretrain.ranks import Ranks
from pretrain.training.step.accumulation import Accumulator
from pretrain.training.step.attention import FLEX, attention_backend

logger = logging.getLogger(__name__)

_ROWS = 2
# A GPU chooses its kernels by the shapes, so it gets a row of the usual length.
_LONGEST_ROW = {"cuda": 1024, "cpu": 64}
_LOOPS = 2
_MICRO_BATCHES = 2
# Of the loss and of each weight's gradient, relative to the plain one. bf16 gives about 0.01.
_TOLERANCE = 0.05

# A prime, and small enough for float64 to hold the sum over the ranks exactly.
_MODULUS = 2**31 - 1


class Setup(NamedTuple):
    """How a step is computed. `shortcuts` are those of an `Accumulator`."""

    shortcuts: bool
    compiled: bool
    attention: str

    def apply_to(self, network: LoopedTransformer) -> None:
        network.use_flex_attention = self.attention == FLEX
        if self.compiled:
            network.compile_passes()

    def __str__(self) -> str:
        shortcuts = "with" if self.shortcuts else "without"
        compiled = "compiled" if self.compiled else "uncompiled"
        return f"{shortcuts} shortcuts, {compiled}, and with {self.attention} attention"


def checked_setup(fastest: Setup, config: NetworkConfig, dtype: torch.dtype, ranks: Ranks) -> Setup:
    """Return the first setup that is right on all ranks, from `fastest` down to the plainest.

    One that raises counts as wrong. Compute nodes often lack what torch.compile needs.
    """
    fallbacks = [
        fastest._replace(shortcuts=False),
        fastest._replace(compiled=False),
        fastest._replace(shortcuts=False, compiled=False),
        Setup(shortcuts=False, compiled=False, attention="math"),
    ]
    failures = []
    for setup in dict.fromkeys([fastest, *fallbacks]):
        problems = ranks.each(partial(gradient_problem, setup, config, dtype, ranks.device))
        if problem := next(filter(None, problems), None):
            failures.append(f"{setup}: {problem}")
            continue
        if failures:
            listing = "\n  ".join(failures)
            logger.warning("the run is slower, and trains %s. These fail:\n  %s", setup, listing)
        return setup
    raise UserError(
        f"no way to compute a step in {dtype} gives the gradients of plain float32, so the run "
        "would learn wrongly; try another node or another build of torch:\n  "
        + "\n  ".join(failures)
    )


def gradient_problem(
    setup: Setup, config: NetworkConfig, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Try two layers of the run's own kind and width, the first of them looped."""
    config = replace(config, layers=2, loop_start=0, loop_layers=1, dropout=0.0, mask_noise=False)
    # Another package's module takes no shortcut, and rounding could change its choice of experts.
    config = replace(config, modules=())
    # The verdict must not depend on what was drawn before. A run seeds its own weights afterwards.
    torch.manual_seed(0)
    with device:
        network = LoopedTransformer(config)
    for weight in network.parameters():
        # Gates that start at zero would hide a wrong branch.
        if not weight.any():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    network.to(dtype)
    example = to_device(_example(config, longest=_LONGEST_ROW[device.type]), device)

    plain = copy.deepcopy(network).float()
    with attention_backend("math"):
        plain_loss = _MICRO_BATCHES * example.loss(Denoiser(plain, _LOOPS)).total
        plain_loss.backward()
    if setup.compiled:
        # An earlier run's graphs hold its attention back end.
        torch.compiler.reset()
    setup.apply_to(network)
    try:
        with attention_backend(setup.attention):
            loss = _summed_loss(network, example, shortcuts=setup.shortcuts)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error) or type(error).__name__

    pairs = {"the loss": (loss, plain_loss)}
    for (name, ours), theirs in zip(network.weights().items(), plain.parameters(), strict=True):
        assert theirs.grad is not None
        if ours.grad is None:
            return f"{name} gets no gradient"
        pairs[f"the gradient of {name}"] = (ours.grad, theirs.grad)
    for subject, (found, right) in pairs.items():
        if not (found - right).norm() <= _TOLERANCE * right.norm():
            return f"{subject} is wrong"
    return None


def _example(config: NetworkConfig, longest: int) -> TokenPrediction:
    positions = np.arange(min(config.length, longest))
    u = uniform("trial", np.arange(_ROWS)[:, None], positions)
    ids = (u * config.vocab).astype(np.int64)
    is_scored = (ids != config.mask_id) & (positions % 2 == 1)
    halves = (1, 2 if config.pattern.draft_length else 1)
    return TokenPrediction(
        Inputs.of(ids, attended=None, sigma=u[:, 0].copy(), clean=ids),
        Scored.of(np.tile(is_scored, halves), weights=1 + u[:, 0], tokens=np.tile(ids, halves)),
    )


def _summed_loss(
    network: LoopedTransformer, example: TokenPrediction, *, shortcuts: bool
) -> Tensor:
    """Return the loss of some micro-batches, and leave its gradients on the network."""
    accumulator = Accumulator(network, shortcuts=shortcuts)
    accumulator.begin()
    losses = []
    for _ in range(_MICRO_BATCHES):
        loss = example.loss(Denoiser(accumulator.working_copy, _LOOPS)).total
        accumulator.add(loss)
        losses.append(loss.detach())
    accumulator.finish().backward()
    return torch.stack(losses).sum()


class GradientOrder:
    """A check that gradients arrive in one order on all ranks.

    ZeRO-2 fills its buckets in that order. Ranks that differed in it would add up the gradients of
    different weights, with no error.
    """

    def __init__(self, weights: Iterable[Tensor], ranks: Ranks) -> None:
        self._ranks = ranks
        self._digest = 0
        for number, weight in enumerate(weights):
            weight.register_post_accumulate_grad_hook(partial(self._note_arrival, number))

    def _note_arrival(self, number: int, _weight: Tensor) -> None:
        self._digest = hash((self._digest, number)) % _MODULUS

    def require_alike(self) -> None:
        """All ranks call this after each step, before its weights can be saved."""
        (total,) = self._ranks.sum([self._digest])
        if total != self._ranks.world * self._digest:
            raise UserError(
                "the ranks computed their gradients in different orders, and ZeRO-2 sums those "
                "wrongly. Let the loss take the same path through the network on every rank, or "
                "pass --ds_config zero1. The checkpoints so far are sound"
            )
