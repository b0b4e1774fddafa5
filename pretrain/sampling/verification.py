"""The sampler `verify`: diffusion drafts, and the causal half checks, in the same call.

A call holds the last written token, n - 1 drafts, and n blocks of K masks, where n is at most K.
Block j follows the first j drafts, so one of them follows whichever are accepted. It drafts the
next round, but for its first position, which the check has just drawn.

A draft x from q is accepted with the probability min(1, p(x) / q(x)), and the first that fails is
replaced by a draw from max(p - q, 0). So every token has the causal law p (arXiv 2211.17192).
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.draws import Bools, Ints, uniform
from pretrain.network.attention import RaggedCache
from pretrain.network.inputs import Inputs
from pretrain.sampling.process import Call, Process, require
from pretrain.sampling.scoring import Scoring
from pretrain.sampling.tokens import invert


def verify(process: Process, *, drafts: int = 7) -> Iterator[Call]:
    """It makes its own network calls, since each row advances at its own pace."""
    require(drafts >= 1, "drafts", drafts, expected="at least 1")
    verifier = _Verifier(process, most_drafts=drafts)
    while process.open.any():
        verifier.advance()
    return iter(())


def _layout(size: int, block: int) -> tuple[Ints, Ints, Bools]:
    """Return each token's offset in a call, the checked token that it follows, and its view."""
    columns = np.arange(size + size * block)
    is_mask = columns >= size
    blocks, within = np.divmod(columns - size, block)
    follows = np.where(is_mask, blocks, columns)
    offsets = follows + is_mask * (1 + within)
    in_own_block = is_mask & (blocks[:, None] == blocks)
    return offsets, follows, (columns <= follows[:, None]) | in_own_block


class _Verifier:
    def __init__(self, process: Process, most_drafts: int) -> None:
        self._process = process
        self._config = process.network.config
        self._block = self._config.pattern.draft_length
        self._size = min(self._block, most_drafts + 1)
        offsets, follows, sees = _layout(self._size, self._block)
        self._offsets = process.tensor(offsets)
        self._follows = process.tensor(follows)
        self._sees = process.tensor(sees)
        self._cache = RaggedCache(capacity=process.length + len(offsets))
        self._rows = np.arange(len(process.free))
        # The next position that each row writes. The cache has all but the last token before it.
        self._next = np.maximum(process.free.argmax(1), 1)
        self._q: Tensor | None = None
        self._drafts = process.ids.new_zeros(len(self._rows), self._size - 1)
        self._read_prompts()

    def _read_prompts(self) -> None:
        process = self._process
        width = int(self._next.max()) - 1
        if not width:
            return
        ids = process.ids[:, :width]
        documents = self._edges(ids).cumsum(1)
        self._cache.starts = torch.zeros_like(ids[:, 0])
        inputs = Inputs(ids, sees=(documents[..., None] == documents[:, None]).tril())
        process.network(inputs, loops=process.settings.loops, cache=self._cache)
        rows = self._next > 1
        process.count(rows, positions=self._next[rows] - 1, loops=process.settings.loops)

    def _edges(self, ids: Tensor) -> Tensor:
        edge = self._config.document_edge
        return ids == (-1 if edge is None else edge)

    def advance(self) -> None:
        process = self._process
        size = self._size
        rows = process.open.sum(axis=1) > 0
        places = self._next[:, None] + np.arange(size)
        states = self._call()
        process.count(rows, positions=states.shape[1], loops=process.settings.loops)

        p = self._laws(states[:, :size], places)
        settle = self._settle_truth if isinstance(process, Scoring) else self._settle
        accepted, tokens = settle(p, places)
        written = self._write(tokens, places, is_written=np.arange(size) <= accepted[:, None])
        if isinstance(process, Scoring):
            chances = p.gather(2, tokens[..., None])[..., 0][process.tensor(written)]
            process.charge(self._spread(written, places), -chances.log())

        self._next = np.minimum(self._next + accepted + 1, process.length)
        block = process.tensor(size + self._block * accepted[:, None] + np.arange(1, size))
        places = self._next[:, None] + np.arange(size - 1)
        self._q = self._laws(states.take_along_dim(block[..., None], dim=1), places)
        if isinstance(process, Scoring):
            self._drafts = self._at(process.x0, places)
        else:
            self._drafts = self._drawn(self._q.clone(), "draft")

    def _call(self) -> Tensor:
        """Return the states [B, n + n K, d]. Each row's new keys follow its own cached ones."""
        process = self._process
        starts = process.tensor(self._next[:, None] - 1)
        checked = torch.cat([process.ids.gather(1, starts), self._drafts], dim=1)
        ids = F.pad(checked, (0, self._size * self._block), value=self._config.mask_id)
        keys = torch.arange(int(self._next.max()) - 1 + ids.shape[1], device=ids.device)

        is_cached = keys < starts
        cached_ids = self._at(process.ids, np.arange(len(keys))[None])
        documents = (self._edges(cached_ids) & is_cached).cumsum(1)
        own = documents[:, -1:] + self._edges(checked).cumsum(1)[:, self._follows]
        sees = is_cached[:, None] & (own[..., None] == documents[:, None])
        columns = starts[..., None] + torch.arange(ids.shape[1], device=ids.device)
        among_new = self._sees & (own[..., None] == own[:, None])
        sees.scatter_(2, columns.expand_as(among_new), among_new)

        self._cache.starts = starts[:, 0]
        # Only drafts that will never be written lie past the row.
        positions = (starts + self._offsets).clamp(max=process.length - 1)
        inputs = Inputs(ids, position_ids=positions, sees=sees)
        return process.network(inputs, loops=process.settings.loops, cache=self._cache)

    def _at(self, ids: Tensor, places: Ints) -> Tensor:
        within = places.clip(max=self._process.length - 1)
        return ids.take_along_dim(self._process.tensor(within), dim=1)

    def _is_open(self, places: Ints) -> Bools:
        return np.take_along_axis(np.pad(self._process.open, [(0, 0), (0, self._size)]), places, 1)

    def _laws(self, states: Tensor, places: Ints) -> Tensor:
        """Return the laws [B, n, V] of these places. A token that is given is certain."""
        process = self._process
        laws = process.distribution(states.flatten(0, 1)).unflatten(0, states.shape[:2])
        is_given = ~self._is_open(places)
        if is_given.any():
            given = process.tensor(is_given)
            laws[given] = F.one_hot(self._at(process.ids, places)[given], laws.shape[2]).to(laws)
        return laws

    def _uniforms(self, purpose: str, count: int) -> Tensor:
        """A row's draws depend on its own calls, and not on the other rows."""
        draws = self._process.draws
        calls = self._process.calls[:, None]
        u = uniform(draws.seed, purpose, calls, draws.rows[:, None], np.arange(count))
        return self._process.tensor(u)

    def _drawn(self, weights: Tensor, purpose: str) -> Tensor:
        u = self._uniforms(purpose, count=weights.shape[1])
        return invert(weights.flatten(0, 1), u.flatten()).view_as(u)

    def _passing(self, numerator: Tensor, denominator: Tensor) -> Ints:
        """Count each row's drafts before the first that fails, at min(1, the ratio of two laws)."""
        above, below = (
            law.gather(2, self._drafts[..., None])[..., 0] for law in (numerator, denominator)
        )
        passes = self._uniforms("acceptance", count=self._size - 1) * below < above
        return passes.cumprod(1).sum(1).cpu().numpy()

    def _settle(self, p: Tensor, places: Ints) -> tuple[Ints, Tensor]:
        """Return how many drafts each row accepts, and those with the token after them [B, n]."""
        q = self._q
        accepted = np.zeros_like(self._rows) if q is None else self._passing(p[:, :-1], q)
        last = self._process.tensor(accepted)[:, None]
        remainder = p.take_along_dim(last[..., None], dim=1)
        if q is not None:
            # After the last draft nothing has been refused.
            refused = q.take_along_dim(last[..., None].clamp(max=self._size - 2), dim=1)
            remainder = (remainder - refused * (last[..., None] < self._size - 1)).clamp(min=0)
        tokens = F.pad(self._drafts, (0, 1)).scatter(1, last, self._drawn(remainder, "token"))
        return accepted, tokens

    def _settle_truth(self, p: Tensor, places: Ints) -> tuple[Ints, Tensor]:
        """A written x was an accepted draft with the probability min(1, q(x) / p(x))."""
        assert isinstance(self._process, Scoring)
        q = self._q
        accepted = np.zeros_like(self._rows) if q is None else self._passing(q, p[:, :-1])
        return accepted, self._at(self._process.x0, places)

    def _write(self, tokens: Tensor, places: Ints, *, is_written: Bools) -> Bools:
        """Write the tokens up to any stop, and return which those were."""
        process = self._process
        is_written = is_written & self._is_open(places)
        is_stop = is_written & np.isin(tokens.cpu().numpy(), process.stops)
        is_written &= is_stop.cumsum(1) - is_stop == 0
        process.write(self._spread(is_written, places), tokens[process.tensor(is_written)])
        process.end_rows(process.open & is_stop.any(axis=1, keepdims=True))
        return is_written

    def _spread(self, chosen: Bools, places: Ints) -> Bools:
        where = np.zeros_like(self._process.free)
        where[np.nonzero(chosen)[0], places[chosen]] = True
        return where
