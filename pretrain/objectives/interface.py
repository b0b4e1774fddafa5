"""What a method provides, and what it is given. The trainer chooses the ranks and the loops."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pretrain.data.batches import Batch
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.flops import Passes
from pretrain.formats.settings import Settings
from pretrain.losses.divergences import CrossEntropy, PositionLoss
from pretrain.losses.fused import Loss, Term, fused_loss, log_probabilities
from pretrain.losses.plain import PlainLoss
from pretrain.network.config import CAUSAL, FULL, Pattern
from pretrain.network.inputs import Inputs, require_shape
from pretrain.network.loop import AdaptiveStop
from pretrain.network.transformer import LoopedTransformer
from pretrain.network.vocabulary_head import VocabularyHead
from pretrain.noise import schedule
from pretrain.noise.interface import NoiseKind
from pretrain.noise.kinds import noise_kind
from pretrain.noise.schedule import at_positions

Shape = Annotated[float, Field(ge=0.5, le=100)]
# Nearly clean rows have few masks to learn from, and nearly masked rows have no context.
BELL = (3.0, 3.0)


class Moment(NamedTuple):
    """Where a step stands: the fraction of the budget spent before it, and its own uniform draw."""

    progress: float
    coin: float


def stage(progress: float, stages: int) -> int:
    """Say which of some equal stages a run is in, from 0. The slack absorbs rounding."""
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

    def term(self, loss: PositionLoss | PlainLoss) -> Term:
        if isinstance(loss, PlainLoss):
            loss.require_positions(len(self))
        return Term(self.positions, self.weights, loss)


@dataclass(frozen=True)
class Denoiser:
    """A network at a fixed loop count. `watch` is shown the loss at each position [B, L]."""

    network: LoopedTransformer
    loops: int
    stop: AdaptiveStop | None = None
    watch: Callable[[Tensor], None] | None = None

    def __call__(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return hidden states [B, L, d], or [N, d] at positions of the flattened batch."""
        return self.network(inputs, loops=self.loops, stop=self.stop, output_positions=positions)

    def score(self, inputs: Inputs, terms: Sequence[Term]) -> Loss:
        """Sum the terms, and run no more of the network than their positions need."""
        positions = torch.cat([term.positions for term in terms])
        return self.compare(inputs, self(inputs, positions), terms)

    def compare(self, inputs: Inputs, states: Tensor, terms: Sequence[Term]) -> Loss:
        """Do the second half of `score`, for `states` [N, d] at the terms' positions in order."""
        positions = torch.cat([term.positions for term in terms])
        # The head sees each state as a row of its own, so the terms point into `states`.
        places = torch.arange(len(positions), device=positions.device)
        parts = places.split([len(term.positions) for term in terms])
        moved = [term._replace(positions=part) for term, part in zip(terms, parts, strict=True)]
        total, each = fused_loss(self.head, states[:, None], moved)
        rows = len(inputs.ids)
        length = self.network.output_length(inputs)
        by_position = each.new_zeros(rows * length).index_add_(0, positions, each)
        by_position = by_position.view(rows, length)
        if self.watch is not None:
            self.watch(by_position)
        return Loss(total, by_position.sum(1))

    @torch.no_grad()
    def states(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return hidden states without a gradient."""
        return self(inputs, positions)

    def own_head(self, states: Tensor) -> Tensor:
        """Return the outputs [N, k] of the network's `modules.head`."""
        return self.network.own_outputs(states)

    def log_probabilities(self, states: Tensor) -> Callable[[slice], Tensor]:
        """Return a loss's target, which projects the states a chunk at a time when asked."""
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
        """Return a sum, not a mean. Call `online.score`, or `online.compare`, exactly once."""


@dataclass(frozen=True)
class TokenPrediction:
    """A weighted sum over the scored positions, of their cross-entropy or of the `criterion`."""

    inputs: Inputs
    scored: Scored
    criterion: PlainLoss | None = field(default=None, kw_only=True)

    @property
    def projected(self) -> Passes:
        return Passes(len(self.scored))

    def loss(self, online: Denoiser, target: Denoiser | None = None) -> Loss:
        criterion = self.criterion or CrossEntropy(self.scored.tokens)
        return online.score(self.inputs, [self.scored.term(criterion)])


class Objective(Settings):
    """A method's settings (the recipe's [objective] table) and its maths."""

    kind: str

    # The name of one of the kinds in `pretrain.noise.kinds`.
    noise: ClassVar[str]
    uses_target: ClassVar[bool] = False
    # Whether its examples give the network the `previous` states, as a sampler will.
    uses_state: ClassVar[bool] = False

    @property
    def noise_kind(self) -> NoiseKind:
        return noise_kind(self.noise, predicts_posterior=self.predicts_posterior)

    @property
    def pattern(self) -> Pattern:
        """The attention pattern. Without noise, only a causal one hides the predicted token."""
        return FULL if "full" in self.noise_kind.patterns else CAUSAL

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
        """Count the rows of a global batch that go through a network. The budget pays for them."""
        return Passes(rows)

    @property
    def predicts_posterior(self) -> bool:
        """Whether f has already weighed a position's own noisy token, under uniform noise."""
        return False

    @property
    def has_schedule(self) -> bool:
        """Whether the loss may change with a run's progress. Then budgets cannot share a trunk."""
        return True

    @property
    def changes_at(self) -> float | None:
        """The share of the budget at which the plain autoregressive loss gains a term."""
        return None

    def training_draws(self, draws: Draws) -> Draws:
        """Return the draws that a training step gives to `example` and `denominator`."""
        return draws

    def denominator(self, tokens: int, whole: Callable[[], Batch], draws: Draws) -> int:
        """Return the summed loss's divisor: usually the global batch's corruptible `tokens`."""
        return tokens

    def target_decay(self, before: float, after: float, rate: float) -> float:
        """Return the share of the target that a step keeps. 0 copies the weights."""
        return rate

    @abstractmethod
    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        """Corrupt rows for training."""

    @abstractmethod
    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        """Return an example whose loss estimates each row's NLL, or its bound."""


@dataclass(frozen=True)
class TimedDraws(Draws):
    """A training step's draws, which carry the law of its times to code that has no objective."""

    time_quantile: Callable[[Floats], Floats]


def random_times(draws: Draws) -> Floats:
    """Draw times by `objective.times` in a training step, and uniformly in a likelihood."""
    u = draws.stratified("time")
    return schedule.training_time(draws.time_quantile(u) if isinstance(draws, TimedDraws) else u)


class TrainingTimes(Objective):
    """How a method draws its training times. A row's weight stays that of the bound.

    With any but uniform times, training therefore stresses some noise levels over others, and its
    loss is no longer the bound. `likelihood_example` always draws uniform times.
    """

    # "bell" is Beta(3, 3), and a pair [a, b] is Beta(a, b).
    times: Literal["uniform", "bell"] | tuple[Shape, Shape] = "uniform"

    def training_draws(self, draws: Draws) -> Draws:
        return TimedDraws(**vars(draws), time_quantile=self.time_quantile)

    def draw_times(self, draws: Draws, rows: range | None = None) -> Floats:
        """Draw times that are stratified over the global batch, or over some of its rows."""
        return schedule.training_time(self.time_quantile(draws.stratified("time", rows)))

    def time_quantile(self, u: Floats) -> Floats:
        if self.times == "uniform":
            return u
        from scipy.special import betaincinv

        return betaincinv(*self._beta, u)

    def time_cdf(self, t: Floats) -> Floats:
        from scipy.special import betainc

        return betainc(*self._beta, t)

    @property
    def _beta(self) -> tuple[float, float]:
        if isinstance(self.times, tuple):
            return self.times
        return BELL if self.times == "bell" else (1.0, 1.0)
