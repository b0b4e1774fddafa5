"""What we add to AdamW: its parameter groups, the skipping of gradient spikes, and Muon.

Muon works on ZeRO's sharded float32 weights. With the clipped gradient G of a matrix W:

    M <- beta M + (1 - beta) G
    U  = orthogonalise(beta M + (1 - beta) G)
    W <- W - lr (0.2 sqrt(max(rows, columns)) U + weight_decay W)

Only the middle line needs the whole matrix. Each matrix therefore has an owner, to which the ranks
send their parts of it, and from which they get their parts of U. M is kept as Adam's first moment.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrain.flops import NEWTON_SCHULZ_STEPS
from pretrain.network.config import NetworkConfig
from pretrain.recipe.schema import OptimizerSettings
from pretrain.training.step.partition import Fragment, Partition, Sharded

# A step is a spike if its gradient norm lies far above those of the last steps, as in OLMo-core.
_WINDOW = 128
_DEVIATIONS = 6
_FEWEST_STEPS = 32
_MOST_IN_A_ROW = 4
# With a large batch the norm can be so steady that six deviations would be a harmless change.
_LEAST_RISE = 0.25

# The loop count and the gradient norm of some steps, oldest first.
Norms = Sequence[tuple[int, float]]

# This gives U the size of a typical Adam update, so that both take the same learning rate.
UPDATE_RMS = 0.2
# Keller Jordan's polynomial. It drives every singular value to between about 0.7 and 1.2.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ELEMENTS_AT_ONCE = 2**26


class GroupSettings(NamedTuple):
    """Which optimizer trains a weight, at what multiple of the rate, and with what decay."""

    by_muon: bool
    lr_ratio: float
    weight_decay: float


def _group_settings(
    name: str, weight: nn.Parameter, settings: OptimizerSettings, network: NetworkConfig
) -> GroupSettings:
    if weight.ndim == 1:
        return GroupSettings(by_muon=False, lr_ratio=1.0, weight_decay=0.0)
    ratios = settings.lr_ratios(network.width)
    by_muon = False
    weight_decay = settings.weight_decay
    if network.matrix_of(name):
        by_muon = settings.kind == "muon"
        lr_ratio = ratios["blocks"]
    elif name == ("embedding.weight" if network.tie_embeddings else "output.weight"):
        lr_ratio = ratios["output"]
    elif network.is_table(name):
        lr_ratio = ratios["embeddings"]
        if settings.embedding_weight_decay is not None:
            weight_decay = settings.embedding_weight_decay
    else:
        # The conditioning layers, whose inputs have one width in all networks, and convolutions.
        lr_ratio = 1.0
    return GroupSettings(by_muon=by_muon, lr_ratio=lr_ratio, weight_decay=weight_decay)


def parameter_groups(
    weights: Mapping[str, nn.Parameter], settings: OptimizerSettings, network: NetworkConfig
) -> list[dict[str, Any]]:
    """Weights that are treated alike share a group, since ZeRO flattens and sends each apart."""
    matrices_first = sorted(weights, key=lambda name: weights[name].ndim == 1)
    groups: dict[tuple[GroupSettings, int], list[nn.Parameter]] = {}
    for name in matrices_first:
        weight = weights[name]
        key = (_group_settings(name, weight, settings, network), weight.ndim)
        groups.setdefault(key, []).append(weight)
    return [{"params": members, **own._asdict()} for (own, _), members in groups.items()]


def spike_limit(recent: Norms, loops: int) -> float:
    """The norm varies with S, so each is measured against a power of S that fits them all."""
    if len(recent) < _FEWEST_STEPS:
        return math.inf
    counts, norms = np.array(recent).T
    centred = np.log(counts) - np.log(counts).mean()
    power = centred @ np.log(norms) / (centred @ centred) if np.ptp(counts) else 0.0
    at_these_loops = norms * (loops / counts) ** power
    usual = at_these_loops.mean()
    return float(usual + max(_DEVIATIONS * at_these_loops.std(), _LEAST_RISE * usual))


def remembered(
    recent: Norms, loops: int, norm: float, limit: float, *, spikes_in_a_row: int
) -> list[tuple[int, float]]:
    """A spike counts as the limit, so it does not hide the next. A lasting rise starts anew."""
    if spikes_in_a_row >= _MOST_IN_A_ROW:
        return []
    return [*recent, (loops, min(norm, limit))][-_WINDOW:] if norm > 0 else list(recent)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Approximate U V^T for each U S V^T of matrices [N, rows, columns], by Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # The floor only keeps zero at zero. Under a large loss denominator, real norms can be tiny.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = _COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x


@dataclass
class Muon:
    """Muon trains the flat tensors of the groups that are marked `by_muon`, on all ranks."""

    adamw: torch.optim.Optimizer
    masters: Sharded
    partition: Partition
    network: NetworkConfig
    momentum: float

    def __post_init__(self) -> None:
        self._fragments_by_rank = self.partition.ranks.each(lambda: dict(self.partition.fragments))
        self._exchanges: dict[int, _Exchange] = {}
        self._matrices = {name: self.network.matrix_of(name) for name in self.partition.shapes}

    def rehearse(self) -> None:
        """Send and orthogonalise as in one step, for timing. No weight changes."""
        for index in self._exchanges:
            self._updates(index, self.adamw.state[self.masters[index]]["exp_avg"])

    @torch.no_grad()
    def step(self, master: Tensor, *, lr: float, weight_decay: float) -> None:
        assert master.grad is not None
        index = next(index for index, each in enumerate(self.masters) if each is master)
        momentum = self.adamw.state[master]["exp_avg"]
        momentum.lerp_(master.grad, 1 - self.momentum)
        nesterov = master.grad.lerp(momentum, self.momentum)
        master.mul_(1 - lr * weight_decay)
        for fragment, update in self._updates(index, nesterov):
            fragment.of(self.masters).add_(update.to(master.device), alpha=-lr)

    def _updates(self, index: int, directions: Tensor) -> list[tuple[Fragment, Tensor]]:
        """Return each of this rank's fragments of flat tensor `index`, with its scaled U."""
        if index not in self._exchanges:
            self._exchanges[index] = _Exchange(index, self.partition, self._fragments_by_rank)
        exchange = self._exchanges[index]
        matrices = exchange.to_owners(directions)
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for name, matrix in matrices.items():
            fused = self._matrices[name]
            assert fused is not None
            for piece in matrix.flatten(0, -2).split(fused.outputs):
                by_shape.setdefault(piece.shape, []).append(piece)
        for shape, pieces in by_shape.items():
            scale = UPDATE_RMS * math.sqrt(max(shape))
            at_once = max(1, _ELEMENTS_AT_ONCE // shape.numel())
            for start in range(0, len(pieces), at_once):
                batch = pieces[start : start + at_once]
                for piece, result in zip(batch, orthogonalise(torch.stack(batch)), strict=True):
                    piece.copy_(result).mul_(scale)
        return exchange.from_owners(matrices)


class _Exchange:
    """It brings the matrices of one flat tensor to their owners, and the results back."""

    def __init__(
        self, index: int, partition: Partition, by_rank: Sequence[Mapping[str, Fragment]]
    ) -> None:
        self._shapes = partition.shapes
        self._ranks = partition.ranks
        held = [
            {name: fragment for name, fragment in theirs.items() if fragment.group == index}
            for theirs in by_rank
        ]
        owners = _owners(held, partition.shapes)
        me = self._ranks.rank
        self._owned = [name for name in owners if owners[name] == me]
        # By the other rank: our fragments of its matrices, and its fragments of ours.
        outgoing = [
            [held[me][name] for name in owners if owners[name] == rank and name in held[me]]
            for rank in range(len(held))
        ]
        self._incoming = [
            {name: theirs[name] for name in self._owned if name in theirs} for theirs in held
        ]
        self._outgoing = [fragment for group in outgoing for fragment in group]
        self._sent_sizes = [sum(each.size for each in group) for group in outgoing]
        self._received_sizes = [
            sum(each.size for each in group.values()) for group in self._incoming
        ]

    def to_owners(self, flat: Tensor) -> dict[str, Tensor]:
        """Return the whole matrices that this rank owns, as copies."""
        parts = [flat.narrow(0, fragment.offset, fragment.size) for fragment in self._outgoing]
        received = self._swap(parts, sent=self._sent_sizes, received=self._received_sizes)
        matrices = {name: received.new_empty(self._shapes[name]) for name in self._owned}
        places = self._places(matrices)
        for place, part in zip(places, received.split([len(p) for p in places]), strict=True):
            place.copy_(part)
        return matrices

    def from_owners(self, matrices: Mapping[str, Tensor]) -> list[tuple[Fragment, Tensor]]:
        parts = self._places(matrices)
        returned = self._swap(parts, sent=self._received_sizes, received=self._sent_sizes)
        sizes = [fragment.size for fragment in self._outgoing]
        return list(zip(self._outgoing, returned.split(sizes), strict=True))

    def _places(self, matrices: Mapping[str, Tensor]) -> list[Tensor]:
        """Return each rank's fragments of the owned matrices, in the order that they travel."""
        return [
            fragment.within(matrices[name])
            for group in self._incoming
            for name, fragment in group.items()
        ]

    def _swap(self, parts: list[Tensor], *, sent: list[int], received: list[int]) -> Tensor:
        device = self._ranks.device
        outgoing = torch.cat(parts).to(device) if parts else torch.empty(0, device=device)
        if self._ranks.world == 1:
            return outgoing
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(
            incoming, outgoing, output_split_sizes=received, input_split_sizes=sent
        )
        return incoming


def _owners(
    held: Sequence[Mapping[str, Fragment]], shapes: Mapping[str, torch.Size]
) -> dict[str, int]:
    """Of the ranks that hold part of a matrix, the one with the least work so far owns it."""
    holders = {name: [rank for rank, own in enumerate(held) if name in own] for name in shapes}
    names = [name for name in shapes if holders[name]]
    work = [0] * len(held)
    owners = {}
    # A matrix that lies on one rank has no choice, so those are counted first.
    for name in sorted(names, key=lambda name: (len(holders[name]), -shapes[name].numel())):
        owners[name] = min(holders[name], key=work.__getitem__)
        work[owners[name]] += shapes[name].numel()
    return owners
