"""The one sampling loop: it calls the network, draws the tokens, and keeps the ledger."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.data.layouts import ABSENT, FREE, attended_positions
from pretrain.draws import Bools, Draws, Floats, Ints, uniform
from pretrain.network.config import Pattern
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.layers import upcast
from pretrain.network.loop import AdaptiveStop
from pretrain.network.transformer import LoopedTransformer
from pretrain.network.vocabulary_head import Head, chunks
from pretrain.noise.schedule import sigma
from pretrain.sampling.forward import Cached, Replay, is_worth_replaying
from pretrain.sampling.tokens import (
    Transition,
    distribution,
    draw_in_float32,
    draw_tokens,
    entropy,
    least_surprise,
)

FINAL_TIME = 1e-5
MAX_LOOPS = 1024
# A sampler that chooses nothing this often in a row would never end.
_MOST_IDLE_CALLS = 256


def require(is_valid: bool, name: str, value: object, *, expected: str) -> None:
    if not is_valid:
        raise UserError(f"{name} must be {expected}, not {value}")


@dataclass(frozen=True)
class Sampling:
    """`top_k` is the number of positions that the top-k sampler commits in a step.

    `sampler_settings` are the sampler's own, with its defaults.
    """

    sampler: str
    steps: int
    loops: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 2
    adaptive: float | None = None
    precision: Literal["float64", "float32"] = "float64"
    start: float = 1.0
    sampler_settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("steps", 1 <= self.steps <= 2**20, "between 1 and 1,048,576"),
            ("loops", 1 <= self.loops <= MAX_LOOPS, f"between 1 and {MAX_LOOPS:,}"),
            (
                "temperature",
                self.temperature == 0 or 1e-6 <= self.temperature <= 1e12,
                "0, or between 1e-6 and 1e12",
            ),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", self.top_k >= 1, "at least 1"),
            ("adaptive", self.adaptive is None or self.adaptive > 0, "above 0"),
            ("precision", self.precision in ("float64", "float32"), "float64 or float32"),
        ):
            require(valid, name, getattr(self, name), expected=expected)

    @property
    def protocol(self) -> dict[str, Any]:
        """The settings as a result stores them. A sampler without its own has no key for them."""
        return {key: value for key, value in asdict(self).items() if value != {}}


@dataclass(frozen=True)
class PartialRows:
    """Rows of ids [B, L] whose `free` positions are to be filled.

    A block model or a causal one ends a row after any of the `stops`, and repeats the first of them
    to its edge.
    """

    ids: Ints
    free: Bools
    attended: Bools | None = None
    stops: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        rows: Ints,
        draws: Draws,
        *,
        row_lengths: Sequence[int],
        eos: int,
        stops: Sequence[int] = (),
    ) -> "PartialRows":
        """A model that was told each row's length gets one of training's, past what is given."""
        rows = rows[:, (rows != ABSENT).any(axis=0)]
        free = rows == FREE
        attended = rows != ABSENT
        if row_lengths:
            attended = attended_positions(rows, row_lengths, u=draws.per_row("length"))
        elif attended.all():
            return cls(rows, free, stops=stops)
        return cls(np.where(attended, rows, eos), free=free & attended, attended=attended)


@dataclass(frozen=True)
class Call:
    """One network call at the time t, which predicts the positions `where` [B, L].

    A sampler yields these. Each position gets a token drawn from f, unless the call says more:
    given the hidden states [N, d], `choose` picks the positions [B, L] that get one now, and
    `draw` gives the tokens [N] in its own way. A `transition` turns f into the law to draw from.
    By default, t is the share of each row's free positions that are still masked.
    """

    where: Bools
    t: Floats | float | None = None
    choose: Callable[[Tensor], Bools] | None = None
    transition: Transition | None = None
    draw: Callable[[Tensor], Tensor] | None = None


class Process:
    """Rows that are being filled. For each, this counts the calls and the work that they took.

    The ids stay on the device, so the host runs ahead of it until something reads `x`.
    `watch` is shown `x` after each change.
    """

    def __init__(
        self,
        network: LoopedTransformer,
        partial_rows: PartialRows,
        draws: Draws,
        settings: Sampling,
        *,
        watch: Callable[[Ints], None] | None = None,
        head: Head | None = None,
    ) -> None:
        self.network = network
        self.head = head or network.output
        self.draws = draws
        self.settings = settings
        self.free = partial_rows.free
        # The free positions that hold no token now.
        self.open = partial_rows.free.copy()
        self._writes = np.zeros(partial_rows.free.shape, np.int64)
        self._watch = watch
        self.device = network.embedding.weight.device
        ids = partial_rows.ids.copy()
        # Without a mask token, a sampler writes each free position before the network reads it.
        if network.config.mask_id is not None:
            ids[partial_rows.free] = network.config.mask_id
        self.ids = self.tensor(ids)
        self.length = ids.shape[1]
        self.calls = np.zeros(len(ids), np.int64)
        self.loops = np.zeros_like(self.calls)
        self.positions = np.zeros_like(self.calls)
        self.position_loops = np.zeros_like(self.calls)
        attended = None if partial_rows.attended is None else self.tensor(partial_rows.attended)
        self._inputs = Inputs(self.ids, attended)
        if network.config.has_state:
            previous = upcast(network.embedding.weight.new_zeros(*ids.shape, network.config.width))
            self._inputs = replace(self._inputs, previous=previous)
        self.stops = partial_rows.stops
        self._pattern = network.config.pattern
        self._cached = None
        if self._pattern.kind != "full":
            self._cached = Cached(network, self.ids, self._pattern, loops=settings.loops)
        self._replay = None
        if settings.adaptive is None and is_worth_replaying(network, self.ids):
            self._replay = Replay(network, self._inputs, loops=settings.loops)

    def write_in_blocks(self) -> None:
        """Let a network that drafts be sampled as a block model is."""
        self._pattern = Pattern("blocks", self._pattern.draft_length)
        self._cached = Cached(self.network, self.ids, self._pattern, loops=self.settings.loops)

    def parts(self) -> Iterator[Fraction]:
        """Narrow `free` to one block after another, and yield that block's share of the row.

        For a network that sees the whole row, that is the one block.
        """
        pattern = self._pattern
        size = self.length if pattern.kind == "full" else pattern.block_length
        blocks = np.arange(self.length) // size
        whole = self.free
        left = whole.copy()
        while left.any():
            self.free = left & (blocks == blocks[left.any(axis=0)][0])
            self.open = self.free
            left &= ~self.free
            yield Fraction(size, self.length)
            if self.stops:
                has_ended = (self.free & np.isin(self.x, self.stops)).any(axis=1, keepdims=True)
                self.end_rows(left & has_ended)
                left &= ~has_ended
        self.free = whole

    def end_rows(self, rest: Bools) -> None:
        """Fill the positions after a stop."""
        if rest.any():
            self.write(rest, self.ids.new_full([int(rest.sum())], self.stops[0]))

    def run(self, calls: Iterable[Call]) -> None:
        idle_calls = 0
        for call in calls:
            where = self._checked(call.where, within=self.free, those="free")
            if not where.any():
                continue
            states = self._states(call)
            if call.choose is not None:
                where = self._checked(call.choose(states), within=call.where, those="predicted")
                states = states[self._places(where[call.where])]
            idle_calls = 0 if where.any() else idle_calls + 1
            if idle_calls > _MOST_IDLE_CALLS:
                raise self._fault(f"chose no position in {_MOST_IDLE_CALLS} calls")
            self.write(where, self._tokens(call, where, states))
        if self.open.any():
            raise self._fault(f"ended with {self.open.sum():,} positions still masked")

    def _checked(self, where: Bools, *, within: Bools, those: str) -> Bools:
        if not isinstance(where, np.ndarray) or where.dtype != bool or where.shape != within.shape:
            raise self._fault(f"must name positions by a numpy array of bools {list(within.shape)}")
        if (where & ~within).any():
            raise self._fault(f"named positions that are not {those}")
        return where

    def _fault(self, what: str) -> UserError:
        return UserError(f"the sampler {self.settings.sampler} {what}")

    def _tokens(self, call: Call, where: Bools, states: Tensor) -> Tensor:
        if call.draw is not None:
            return call.draw(states)
        return draw_tokens(
            self.head,
            states,
            self._uniforms(where),
            temperature=self.settings.temperature,
            top_p=self.settings.top_p,
            transition=call.transition,
        )

    def _uniforms(self, where: Bools) -> Tensor:
        """Draw uniforms [N]. A position gets a new one each time that it is drawn."""
        rows, columns = np.nonzero(where)
        u = uniform(self.draws.seed, "token", self._writes[where], self.draws.rows[rows], columns)
        self._writes[where] += 1
        return self.tensor(u)

    def times(self, steps: int) -> Floats:
        """Step k goes from times[k] to times[k + 1]."""
        return np.linspace(self.settings.start, FINAL_TIME, steps + 1)

    def draw_in_float32(
        self, where: Bools, weights: Callable[[slice], Tensor], step: int
    ) -> Tensor:
        """Draw row by row, as the references do. `weights` is given a slice of the positions."""
        tokens = []
        for row, (start, end) in enumerate(pairwise(np.cumsum([0, *where.sum(1)]))):
            if parts := chunks(end - start, self.head, torch.float64):
                own = (weights(slice(start + part.start, start + part.stop)) for part in parts)
                tokens.append(draw_in_float32(own, self.draws, row=row, step=step))
        return torch.cat(tokens)

    def distribution(self, states: Tensor) -> Tensor:
        """Return f [N, V] in float64, at the sampling's temperature and top-p."""
        return distribution(self.head, states, self.settings.temperature, self.settings.top_p)

    def least_surprise(self, states: Tensor) -> Floats:
        """Return -log max_j f_j [N], at temperature 1."""
        return self._of_logits(least_surprise, states).cpu().numpy()

    def entropy(self, states: Tensor) -> Floats:
        """Return the entropy of f [N], in nats, at temperature 1."""
        return self._of_logits(entropy, states).cpu().numpy()

    def own_head(self, states: Tensor) -> Tensor:
        """Return the outputs [N, k] of the network's `modules.head`."""
        return self.network.own_outputs(states)

    def likeliest(self, states: Tensor) -> Tensor:
        return self._of_logits(lambda logits: logits.argmax(1), states)

    def _of_logits(self, measure: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        parts = chunks(len(states), self.head)
        return torch.cat([measure(self.head.logits(states[part])) for part in parts])

    def write(self, where: Bools, tokens: Tensor) -> None:
        self.ids.view(-1).index_copy_(0, self._places(where), tokens)
        self.open = self.open & ~where
        if self._watch is not None:
            self._watch(self.x)

    def mask(self, where: Bools) -> None:
        """Take the tokens at these free positions back."""
        mask_id = self.network.config.mask_id
        assert mask_id is not None
        self._checked(where, within=self.free, those="free")
        self.ids.view(-1).index_fill_(0, self._places(where), mask_id)
        self.open = self.open | where
        if self._watch is not None:
            self._watch(self.x)

    @property
    def x(self) -> Ints:
        """The ids [B, L] on the host."""
        return self.ids.cpu().numpy()

    def tensor(self, array: Ints | Floats | Bools) -> Tensor:
        return to_device(torch.from_numpy(np.ascontiguousarray(array)), self.device)

    def _places(self, where: Bools) -> Tensor:
        """Return flat indices. Indexing by a mask would wait for the device to count it."""
        return self.tensor(np.flatnonzero(where))

    def ids_at(self, where: Bools) -> Tensor:
        return self.ids.take(self._places(where))

    def _states(self, call: Call) -> Tensor:
        """Return hidden states [N, d]. Only the rows that have a position to predict count."""
        where = call.where
        rows: Bools = where.sum(axis=1) > 0
        t = self.open.sum(1) / np.maximum(self.free.sum(1), 1) if call.t is None else call.t
        levels = sigma(np.broadcast_to(t, rows.shape))
        loops: Ints | int = self.settings.loops
        positions: Ints | int = self.length
        if self._cached is not None:
            hidden, run = self._cached(where, levels)
            positions = run[rows]
        elif self._replay is not None:
            hidden = self._replay(self.tensor(levels)).flatten(0, 1)[self._places(where)]
        else:
            hidden, loops = self._plain_call(where, rows, levels)
        self.count(rows, positions=positions, loops=loops)
        return hidden

    def _plain_call(self, where: Bools, rows: Bools, levels: Floats) -> tuple[Tensor, Ints | int]:
        """Return the hidden states and the loops taken. A row keeps its state for its next call."""
        called = self._places(rows)
        places = self._places(where[rows])
        inputs = replace(self._inputs.select(called), sigma=self.tensor(levels[rows]))
        stop = None if self.settings.adaptive is None else AdaptiveStop(self.settings.adaptive)
        network = partial(self.network, inputs, loops=self.settings.loops, stop=stop)
        if self._inputs.previous is None:
            hidden = network(output_positions=places)
        else:
            states = network()
            self._inputs.previous[called] = states
            hidden = states.flatten(0, 1)[places]
        return hidden, self.settings.loops if stop is None else stop.loops.cpu().numpy()

    def count(self, rows: Bools, positions: Ints | int, loops: Ints | int) -> None:
        """Enter one network call of these rows in the ledger."""
        self.calls[rows] += 1
        self.loops[rows] += loops
        self.positions[rows] += positions
        self.position_loops[rows] += positions * loops
