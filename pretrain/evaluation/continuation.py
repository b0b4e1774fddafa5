"""The log-likelihood of an answer after a context, for any model family."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from data_pipeline.manifest import TokenizerInfo, fingerprint
from pretrain.batches import Batch, opening_id
from pretrain.device import tokens_at_once
from pretrain.draws import Draws, Floats, Ints
from pretrain.noise import schedule
from pretrain.objectives.interface import Denoiser, Inputs, Objective, to_device

DRAWS = 128

T = TypeVar("T")


class Request(NamedTuple):
    context: Sequence[int]
    answer: Sequence[int]


class _Row(NamedTuple):
    """A row for request number `owner`, with `size` tokens of its answer from `first` on."""

    owner: int
    ids: list[int]
    first: int
    size: int


class Scorer:
    """Rows of equal length share a batch, so there is no padding.

    A row's draws depend on its own tokens alone. Its score is therefore the same in any batch.
    """

    def __init__(
        self,
        objective: Objective,
        denoiser: Denoiser,
        tokenizer: TokenizerInfo,
        draws: int = DRAWS,
        seed: int = 0,
        rows_at_once: int | None = None,
    ) -> None:
        self._objective = objective
        self._noise = objective.noise_kind
        self._denoiser = denoiser
        self._tokenizer = tokenizer
        self._draws = draws
        self._seed = seed
        self._rows_at_once = rows_at_once
        self._device = denoiser.network.embedding.weight.device
        # A diffusion model has only ever seen EOS at a row's edge, and would expect it there.
        self._closing = [] if self._noise.causal else [tokenizer.eos]
        self._room = denoiser.network.config.length - 1 - len(self._closing)
        self._half_room = (self._room + 1) // 2

    def log_likelihood(self, context: Sequence[int], answer: Sequence[int]) -> float:
        return self.log_likelihoods([Request(context, answer)])[0]

    def is_greedy(self, context: Sequence[int], answer: Sequence[int]) -> bool:
        return self.are_greedy([Request(context, answer)])[0]

    def log_likelihoods(self, requests: Sequence[Request]) -> list[float]:
        rows: list[_Row] = []
        for owner, request in enumerate(requests):
            rows += self._parts(owner, request)
        totals = [0.0] * len(requests)
        for group in groups(rows, key=lambda row: (len(row.ids), self._draws_for(row))):
            for row, nll in zip(group, self._nlls(group).tolist(), strict=True):
                totals[row.owner] -= nll
        return totals

    def are_greedy(self, requests: Sequence[Request]) -> list[bool]:
        """Whether argmax decoding from the left gives each answer, if the model can decode so."""
        decodes_from_the_left = "left-to-right" in self._noise.samplers
        greedy = [decodes_from_the_left for _ in requests]
        longest = max((len(request.answer) for request in requests), default=0)
        for index in range(longest):
            rows = [
                self._asking_for(owner, request, index)
                for owner, request in enumerate(requests)
                if greedy[owner] and index < len(request.answer)
            ]
            for group in groups(rows, key=lambda row: len(row.ids)):
                for row, token in zip(group, self._likeliest(group), strict=True):
                    greedy[row.owner] = token == requests[row.owner].answer[index]
        return greedy

    def _row(self, owner: int, context: Sequence[int], answer: Sequence[int]) -> _Row:
        """BOS, as much of the context's end as fits, the answer and EOS."""
        kept = context[max(0, len(context) + len(answer) - self._room) :]
        ids = [opening_id(self._tokenizer), *kept, *answer, *self._closing]
        return _Row(owner, ids, first=1 + len(kept), size=len(answer))

    def _parts(self, owner: int, request: Request) -> Iterator[_Row]:
        """An answer too long for one row is scored in parts, each given those before it."""
        context, answer = request
        size = len(answer) if len(answer) <= self._room else self._half_room
        for start in range(0, len(answer), max(size, 1)):
            yield self._row(owner, [*context, *answer[:start]], answer[start : start + size])

    def _asking_for(self, owner: int, request: Request, index: int) -> _Row:
        """The answer up to `index` is shown, and a masked model sees masks for the rest."""
        context, answer = request
        masks = []
        if self._noise.has_masks:
            masks = [self._tokenizer.mask] * min(len(answer) - index, self._half_room)
        return self._row(owner, [*context, *answer[:index]], masks)

    def _draws_for(self, row: _Row) -> int:
        timeless = not self._denoiser.network.config.time_conditioning
        is_exact = not self._noise.likelihood_is_bound or (row.size == 1 and timeless)
        return 1 if is_exact else self._draws

    def _batches(self, count: int, length: int) -> Iterator[Ints]:
        size = self._rows_at_once or max(1, tokens_at_once(self._device) // length)
        return (np.arange(start, min(start + size, count)) for start in range(0, count, size))

    @torch.no_grad()
    def _nlls(self, rows: Sequence[_Row]) -> Floats:
        """Each row's mean over its draws. The rows agree in length and in their number of draws."""
        draws = self._draws_for(rows[0])
        x0 = np.array([row.ids for row in rows])
        is_answer = np.zeros(x0.shape, bool)
        for marks, row in zip(is_answer, rows, strict=True):
            marks[row.first : row.first + row.size] = True
        names = np.array([int(fingerprint([row.ids, row.size])[:12], 16) for row in rows])
        losses = []
        for numbers in self._batches(len(rows) * draws, length=x0.shape[1]):
            which, draw = np.divmod(numbers, draws)
            scored = is_answer[which]
            batch = Batch(
                x0=x0[which],
                corruptible=scored,
                frame=np.zeros_like(scored),
                attended=None,
                tokenizer=self._tokenizer,
            ).with_mask_id(self._denoiser.network.config.mask_id)
            noise = Draws(self._seed, step=names[which], rows=draw, batch_size=draws)
            example = to_device(self._objective.likelihood_example(batch, noise), self._device)
            losses.append(example.loss(self._denoiser, target=None).by_row)
        return torch.cat(losses).double().view(len(rows), draws).mean(1).cpu().numpy()

    @torch.no_grad()
    def _likeliest(self, rows: Sequence[_Row]) -> list[int]:
        """The token at each row's first mask, or after its end where it has none."""
        ids = np.array([row.ids for row in rows])
        length = ids.shape[1]
        places = np.array([row.first if row.size else length - 1 for row in rows])
        sigma = schedule.sigma(np.array([row.size / length for row in rows]))
        tokens: list[int] = []
        for which in self._batches(len(rows), length):
            inputs = to_device(
                Inputs.of(ids[which], attended=None, sigma=sigma[which]), self._device
            )
            wanted = torch.from_numpy(length * np.arange(len(which)) + places[which])
            states = self._denoiser(inputs, wanted.to(self._device))
            tokens += self._denoiser.head.logits(states).argmax(-1).tolist()
        return tokens


def groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    by_key = defaultdict(list)
    for item in items:
        by_key[key(item)].append(item)
    return list(by_key.values())
