"""What a method provides, and what it is given. The trainer chooses the ranks and the loops."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.flops import Passes
from pretrain.losses.divergences import CrossEntropy, PositionLoss
from pretrain.losses.fused import Loss, Term, fused_loss, log_probabilities
from pretrain.network.config import CAUSAL, FULL, Pattern
from pretrain.network.inputs import Inputs, require_shape
from pretrain.network.loop import AdaptiveStop
from pretrain.network.transformer import LoopedTransformer
from pretrain.network.vocabulary_head import VocabularyHead
from pretrain.noise.kinds import NoiseKind, noise_kind
from pretrain.noise.schedule import at_positions
from pretrain.settings import Settings


class Moment(NamedTuple):
    """Where a step stands: the fraction of the budget spent before it, and its own uniform draw."""

    progress: float
    coin: float


def stage(progress: float, stages: int) -> int:
    """Which of some equal stages, from 0, a run is in. The slack absorbs rounding in `progress`."""
    return min(int(progress * stages + 1e-12), stages - 1)


@dataclass(frozen=True)
class Scored:
    """Positions [N] of the flattened batch, with the weight and the true token of each."""

    positions: Tensor
    weights: Tensor
    tokens: Tensor

    @classmethod
    def of(cls, where: Bools, weights: Floats, tokens: Ints) -> "Scored":
        """`weights` has one for each row [B], or one for each position [B, L]."""
        require_shape("the scored positions", where, tokens.shape)
        require_shape("the weights", weights, tokens.shape[: max(1, weights.ndim)])
        positions = np.flatnonzero(where)
        by_position = at_positions(weights, like=where)
        return cls(
            positions=torch.from_numpy(positions),
            weights=torch.from_numpy(by_position[where.astype(bool)]),
            tokens=torch.from_numpy(tokens.ravel()[positions]),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def term(self, loss: PositionLoss) -> Term:
        return Term(self.positions, self.weights, loss)


@dataclass(frozen=True)
class Denoiser:
    """A network at a fixed loop count. `watch` is shown the loss at each position [B, L]."""

    network: LoopedTransformer
    loops: int
    stop: AdaptiveStop | None = None
    watch: Callable[[Tensor], None] | None = None

    def __call__(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Hidden states [B, L, d], or [N, d] at positions of the flattened batch."""
        return self.network(inputs, loops=self.loops, stop=self.stop, output_positions=positions)

    def score(self, inputs: Inputs, terms: Sequence[Term]) -> Loss:
        """The sum of the terms, with no more of the network run than their positions need."""
        positions = torch.cat([term.positions for term in terms])
        return self.compare(inputs, self(inputs, positions), terms)

    def compare(self, inputs: Inputs, states: Tensor, terms: Sequence[Term]) -> Loss:
        """The second half of `score`: `states` [N, d] are at the terms' positions, in order."""
        positions = torch.cat([term.positions for term in terms])
        # The head sees each state as a row of its own, so the terms point into `states`.
        places = torch.arange(len(positions), device=positions.device)
        parts = places.split([len(term.positions) for term in terms])
        moved = [term._replace(positions=part) for term, part in zip(terms, parts, strict=True)]
        total, each = fused_loss(self.head, states[:, None], moved)
        rows, length = inputs.ids.shape[:2]
        by_position = each.new_zeros(rows * length).index_add_(0, positions, each)
        by_position = by_position.view(rows, length)
        if self.watch is not None:
            self.watch(by_position)
        return Loss(total, by_position.sum(1))

    @torch.no_grad()
    def states(self, inputs: Inputs, positions: Tensor) -> Tensor:
        """Hidden states [N, d] without a gradient."""
        return self(inputs, positions)

    def log_probabilities(self, states: Tensor) -> Callable[[slice], Tensor]:
        """As a loss's target: the states are projected a chunk at a time, when it asks."""
        return lambda chunk: log_probabilities(self.head, states[chunk])

    @property
    def device(self) -> torch.device:
        return self.network.embedding.weight.device

    @property
    def head(self) -> VocabularyHead:
        return self.network.output


class Example(Protocol):
    """A corrupted micro-batch: a dataclass of tensors, made on the host ahead of its step."""

    @property
    def projected(self) -> Passes:
        """The positions that go through a vocabulary projection."""

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        """A sum, not a mean. Must call `online.score`, or `online.compare`, exactly once."""


@dataclass(frozen=True)
class TokenPrediction:
    """The example of every method whose loss is a weighted cross-entropy."""

    inputs: Inputs
    scored: Scored

    @property
    def projected(self) -> Passes:
        return Passes(len(self.scored))

    def loss(self, online: Denoiser, target: Denoiser | None = None) -> Loss:
        return online.score(self.inputs, [self.scored.term(CrossEntropy(self.scored.tokens))])


class Objective(Settings):
    """A method's settings (the recipe's [objective] table) and its maths."""

    kind: str

    # The name of one of the kinds in `pretrain.noise.kinds`.
    noise: ClassVar[str]
    uses_target: ClassVar[bool] = False

    @property
    def noise_kind(self) -> NoiseKind:
        return noise_kind(self.noise)

    @property
    def pattern(self) -> Pattern:
        """Who sees whom. Without noise, nothing else would hide the token that is predicted."""
        return CAUSAL if self.noise == "none" else FULL

    def in_blocks(self, batch: Batch) -> Batch:
        """Under blocks, padding becomes EOS that is scored up to the end of the text's last block.

        The model then ends a row by itself, and need not be told its length.
        """
        if self.pattern.kind != "blocks" or batch.attended is None:
            return batch
        size = self.pattern.block_length
        ends = -(-batch.attended.sum(1) // size) * size
        filler = ~batch.attended & (np.arange(batch.length) < ends[:, None])
        return replace(
            batch,
            x0=np.where(batch.attended, batch.x0, batch.tokenizer.eos),
            corruptible=batch.corruptible | filler,
            attended=None,
        )

    def passes(self, rows: int, moment: Moment) -> Passes:
        """The rows of a global batch that go through a network. The budget is charged for them."""
        return Passes(rows)

    @property
    def predicts_posterior(self) -> bool:
        """Whether f has already weighed a position's own noisy token, under uniform noise."""
        return False

    @property
    def has_schedule(self) -> bool:
        """Whether the loss may change with a run's progress. Then budgets cannot share a trunk."""
        return True

    def training_draws(self, draws: Draws) -> Draws:
        """The draws that a training step gives to `example` and `denominator`."""
        return draws

    def denominator(self, tokens: int, whole: Callable[[], Batch], draws: Draws) -> int:
        """What the summed loss is divided by: usually the global batch's corruptible `tokens`."""
        return tokens

    def target_decay(self, before: float, after: float, rate: float) -> float:
        """The share of the target that a step from one progress to the next keeps: 0 is a copy."""
        return rate

    @abstractmethod
    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        """Corrupt rows for training."""

    @abstractmethod
    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        """An example whose loss estimates each row's negative log-likelihood, or its bound."""
