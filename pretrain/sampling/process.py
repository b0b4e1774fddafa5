"""What every sampler works on: its settings, the rows being filled, and their ledger."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.device import sent_to
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.network.blocks import AdaptiveStop
from pretrain.network.cache import KeyValueCache
from pretrain.network.transformer import LoopedTransformer
from pretrain.noise import schedule
from pretrain.sampling.replay import Replay, is_worth_replaying
from pretrain.sampling.tokens import draw_tokens

FINAL_TIME = 1e-5
MAX_LOOPS = 1024


@dataclass(frozen=True)
class Sampling:
    """`top_k` is the number of positions that the top-k sampler commits in a step."""

    sampler: str
    steps: int
    loops: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 2
    adaptive: float | None = None
    precision: Literal["float64", "float32"] = "float64"
    start: float = 1.0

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
            if not valid:
                raise UserError(f"{name} must be {expected}, not {getattr(self, name)}")

    @property
    def times(self) -> Floats:
        """Step k goes from times[k] to times[k + 1]."""
        return np.linspace(self.start, FINAL_TIME, self.steps + 1)


@dataclass(frozen=True)
class Canvas:
    """Rows of ids [B, L] whose `free` positions are to be filled."""

    ids: Ints
    free: Bools
    attended: Bools | None = None


class Process:
    """A sampler fills `x`. For each row, this counts the calls and the work that they took.

    The ids stay on the device, so the host runs ahead of it until something reads `x`.
    `predicts_posterior` is the objective's, and `watch` is shown `x` after each change.
    """

    def __init__(
        self,
        network: LoopedTransformer,
        canvas: Canvas,
        draws: Draws,
        settings: Sampling,
        *,
        predicts_posterior: bool = False,
        watch: Callable[[Ints], None] | None = None,
    ) -> None:
        self.network = network
        self.draws = draws
        self.settings = settings
        self.free = canvas.free
        self._watch = watch
        self.predicts_posterior = predicts_posterior
        self.device = network.embedding.weight.device
        ids = canvas.ids.copy()
        # Without a mask token, a sampler writes each free position before the network reads it.
        if network.config.mask_id is not None:
            ids[canvas.free] = network.config.mask_id
        self.ids = self.tensor(ids)
        self.length = ids.shape[1]
        self.calls = np.zeros(len(ids), np.int64)
        self.loops = np.zeros_like(self.calls)
        self.positions = np.zeros_like(self.calls)
        self.position_layers = np.zeros_like(self.calls)
        self._attended = None if canvas.attended is None else self.tensor(canvas.attended)
        self._replay = None
        if settings.adaptive is None and is_worth_replaying(network, self.ids):
            self._replay = Replay(network, self.ids, self._attended, loops=settings.loops)

    @property
    def x(self) -> Ints:
        """The ids [B, L] on the host."""
        return self.ids.cpu().numpy()

    def tensor(self, array: Ints | Floats | Bools) -> Tensor:
        return sent_to(self.device, torch.from_numpy(np.ascontiguousarray(array)))

    def _places(self, where: Bools) -> Tensor:
        """In the flattened batch. Indexing by a mask would wait for the device to count it."""
        return self.tensor(np.flatnonzero(where))

    def ids_at(self, where: Bools) -> Tensor:
        return self.ids.take(self._places(where))

    def states(self, where: Bools, t: Floats | float) -> Tensor:
        """Hidden states [N, d] at `where`. Only the rows that have such a position count."""
        rows: Bools = where.sum(axis=1) > 0
        sigma = schedule.sigma(np.broadcast_to(t, rows.shape))
        loops: Ints | int = self.settings.loops
        if self._replay is not None:
            hidden = self._replay(self.tensor(sigma)).flatten(0, 1)[self._places(where)]
        else:
            chosen = self._places(rows)
            stop = None if self.settings.adaptive is None else AdaptiveStop(self.settings.adaptive)
            hidden = self.network(
                self.ids[chosen],
                loops=self.settings.loops,
                attended=None if self._attended is None else self._attended[chosen],
                sigma=self.tensor(sigma[rows]),
                stop=stop,
                wanted=self._places(where[rows]),
            )
            if stop is not None:
                loops = stop.loops.cpu().numpy()
        self._count(rows, positions=self.length, loops=loops)
        return hidden

    def next_states(self, columns: slice, cache: KeyValueCache) -> Tensor:
        """The hidden state [B, d] after these new columns, in left-to-right decoding."""
        hidden = self.network(self.ids[:, columns], loops=self.settings.loops, cache=cache)
        self._count(
            np.ones(len(self.ids), bool), positions=hidden.shape[1], loops=self.settings.loops
        )
        return hidden[:, -1]

    def _count(self, rows: Bools, positions: int, loops: Ints | int) -> None:
        config = self.network.config
        self.calls[rows] += 1
        self.loops[rows] += loops
        self.positions[rows] += positions
        self.position_layers[rows] += positions * (config.layers + (loops - 1) * config.loop_layers)

    def draw(self, states: Tensor, u: Floats, *, greedy: bool = False) -> Tensor:
        temperature = 0.0 if greedy else self.settings.temperature
        return draw_tokens(
            self.network.output, states, self.tensor(u), temperature, self.settings.top_p
        )

    def likeliest(self, states: Tensor) -> Tensor:
        return self.draw(states, u=np.full(len(states), 0.5), greedy=True)

    def commit(self, where: Bools, tokens: Tensor) -> None:
        self.ids.view(-1).index_copy_(0, self._places(where), tokens)
        if self._watch is not None:
            self._watch(self.x)
