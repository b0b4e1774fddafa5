"""On a GPU, a step's shortcuts must give plain autograd's gradients before a run takes them."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pretrain.draws import uniform
from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Inputs, Scored, TokenPrediction, to_device
from pretrain.ranks import Ranks
from pretrain.training.step.accumulation import Accumulator

logger = logging.getLogger(__name__)

_ROWS = 2
_LONGEST_ROW = 1024
_LOOPS = 2
_MICRO_BATCHES = 2
# Of the loss and of each weight's gradient, relative to the plain one. bf16 gives about 0.01.
_TOLERANCE = 0.05


def shortcuts_work(
    config: NetworkConfig, dtype: torch.dtype, ranks: Ranks, *, compiled: bool
) -> bool:
    """The same on all ranks. On a CPU, the tests have made this comparison."""
    if ranks.device.type == "cpu":
        return True
    problems = ranks.each(lambda: shortcut_problem(config, dtype, ranks.device, compiled=compiled))
    if problem := next(filter(None, problems), None):
        logger.warning("the step's shortcuts fail on a rank (%s), so the run is slower", problem)
    return not problem


def shortcut_problem(
    config: NetworkConfig, dtype: torch.dtype, device: torch.device, *, compiled: bool
) -> str | None:
    """Tries two blocks of the run's own kind and width, the first of them looped."""
    config = replace(config, layers=2, loop_start=0, loop_layers=1, dropout=0.0, mask_noise=False)
    with device:
        network = LoopedTransformer(config)
    for weight in network.parameters():
        # Gates that start at zero would hide a wrong branch.
        if not weight.any():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    network.to(dtype)
    example = to_device(_example(config), device)

    plain = copy.deepcopy(network).float()
    plain_loss = _MICRO_BATCHES * example.loss(Denoiser(plain, _LOOPS)).total
    plain_loss.backward()
    if compiled:
        network.compile_passes()
    try:
        loss = _with_shortcuts(network, example)
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__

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


def _example(config: NetworkConfig) -> TokenPrediction:
    positions = np.arange(min(config.length, _LONGEST_ROW))
    u = uniform("trial", np.arange(_ROWS)[:, None], positions)
    ids = (u * config.vocab).astype(np.int64)
    is_scored = (ids != config.mask_id) & (positions % 2 == 1)
    return TokenPrediction(
        Inputs.of(ids, attended=None, sigma=u[:, 0].copy(), clean=ids),
        Scored.of(is_scored, weights=1 + u[:, 0], tokens=ids),
    )


def _with_shortcuts(network: LoopedTransformer, example: TokenPrediction) -> Tensor:
    """The summed loss. Its gradients are left on the network."""
    accumulator = Accumulator(network, shortcuts=True)
    accumulator.begin()
    losses = []
    for _ in range(_MICRO_BATCHES):
        loss = example.loss(Denoiser(accumulator.stand_in, _LOOPS)).total
        accumulator.add(loss)
        losses.append(loss.detach())
    accumulator.finish().backward()
    return torch.stack(losses).sum()
