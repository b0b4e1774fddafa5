"""The log-likelihood of an answer after a context, for any model family."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from data_pipeline.manifest import TokenizerInfo
from data_pipeline.stored import fingerprint
from pretrain.data.batches import Batch, in_parts
from pretrain.data.layouts import FILLER, FRAME, TEXT, Row, RowLayout
from pretrain.device import tokens_at_once
from pretrain.draws import Draws, Floats, Ints
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.vocabulary_head import chunks
from pretrain.noise import schedule
from pretrain.noise.interface import NoiseKind
from pretrain.objectives.interface import Denoiser, Objective

DRAWS = 128

T = TypeVar("T")


class Request(NamedTuple):
    """The ids of a context and of its answer, without the row's frame."""

    context: Sequence[int]
    answer: Sequence[int]


class Score(NamedTuple):
    """`is_greedy` is whether argmax decoding from the left gives the answer."""

    log_likelihood: float
    is_greedy: bool


def can_be_greedy(noise: NoiseKind) -> bool:
    """Say whether `is_greedy` is defined for this noise. If not, it is always false."""
    return "left-to-right" in noise.samplers


def _parts(requests: Sequence[Request], room: int) -> Iterator[tuple[int, Request]]:
    """Cut answers that are too long for a row, and yield each part with its request's number.

    A part has only as much of the text before it as could lie in its row.
    """
    for owner, (context, answer) in enumerate(requests):
        size = len(answer) if len(answer) <= room else (room + 1) // 2
        for start in range(0, len(answer), max(size, 1)):
            before = [*context[-room:], *answer[max(0, start - room) : start]]
            yield owner, Request(before[-room:], answer[start : start + size])


@dataclass(frozen=True)
class CausalScorer:
    """One pass gives the exact score. A long context is cut as in lm-eval, but keeps its BOS."""

    denoiser: Denoiser
    layout: RowLayout
    rows_at_once: int | None = None

    def scores(self, requests: Sequence[Request]) -> list[Score]:
        room = self.layout.context_window
        owned = list(_parts(requests, room))
        totals = [0.0] * len(requests)
        greedy = [True] * len(requests)
        size = self.rows_at_once or max(1, tokens_at_once(self.denoiser.device) // room)
        for numbers in in_parts(np.arange(len(owned)), size):
            owners, parts = zip(*(owned[number] for number in numbers), strict=True)
            for owner, score in zip(owners, self._scores(parts), strict=True):
                totals[owner] += score.log_likelihood
                greedy[owner] &= score.is_greedy
        return list(map(Score, totals, greedy))

    def log_likelihoods(self, requests: Sequence[Request]) -> list[float]:
        return [score.log_likelihood for score in self.scores(requests)]

    @torch.no_grad()
    def _scores(self, parts: Sequence[Request]) -> list[Score]:
        layout = self.layout
        device = self.denoiser.device
        uncut = ([*layout.opening, *context, *answer[:-1]] for context, answer in parts)
        rows = [layout.opened(ids[-layout.context_window :]) for ids in uncut]
        # Padding lies on the right, where causal attention never looks.
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        predicts = np.zeros(ids.shape, bool)
        for number, (row, part) in enumerate(zip(rows, parts, strict=True)):
            ids[number, : len(row)] = row
            predicts[number, len(row) - len(part.answer) : len(row)] = True
        inputs = to_device(Inputs.of(ids, attended=None), device)
        states = self.denoiser(inputs, torch.from_numpy(np.flatnonzero(predicts)).to(device))
        tokens = torch.tensor([token for part in parts for token in part.answer]).to(device)
        log_f = torch.empty(len(tokens), dtype=torch.float64, device=device)
        is_likeliest = torch.empty_like(tokens, dtype=torch.bool)
        for chunk in chunks(len(tokens), self.denoiser.head):
            logits = self.denoiser.head.logits(states[chunk])
            log_f[chunk] = logits.log_softmax(1).gather(1, tokens[chunk, None])[:, 0]
            is_likeliest[chunk] = logits.argmax(1) == tokens[chunk]
        sizes = [len(part.answer) for part in parts]
        by_part = zip(log_f.cpu().split(sizes), is_likeliest.cpu().split(sizes), strict=True)
        return [Score(float(own.sum()), bool(likeliest.all())) for own, likeliest in by_part]


@dataclass(frozen=True)
class DiffusionScorer:
    """A score is the objective's bound. Rows of equal length share a batch, without padding.

    A row's draws depend on its own tokens alone. Its score is therefore the same in any batch.
    """

    objective: Objective
    denoiser: Denoiser
    layout: RowLayout
    tokenizer: TokenizerInfo
    draws: int = DRAWS
    seed: int = 0
    rows_at_once: int | None = None
    has_any_length: bool = False

    def scores(self, requests: Sequence[Request]) -> list[Score]:
        return list(map(Score, self.log_likelihoods(requests), self._are_greedy(requests)))

    def log_likelihoods(self, requests: Sequence[Request]) -> list[float]:
        parts = _parts(requests, self.layout.closed_room)
        owned = [(owner, self._row(*part)) for owner, part in parts]
        totals = [0.0] * len(requests)
        for group in groups(owned, key=lambda pair: (len(pair[1].ids), self._draws_for(pair[1]))):
            owners, rows = zip(*group, strict=True)
            for owner, nll in zip(owners, self._nlls(rows).tolist(), strict=True):
                totals[owner] -= nll
        return totals

    def _are_greedy(self, requests: Sequence[Request]) -> list[bool]:
        greedy = [can_be_greedy(self.objective.noise_kind) for _ in requests]
        longest = max((len(request.answer) for request in requests), default=0)
        for index in range(longest):
            owned = [
                (owner, self._asking_for(request, index))
                for owner, request in enumerate(requests)
                if greedy[owner] and index < len(request.answer)
            ]
            for group in groups(owned, key=lambda pair: len(pair[1].ids)):
                owners, rows = zip(*group, strict=True)
                for owner, token in zip(owners, self._likeliest(rows), strict=True):
                    greedy[owner] = token == requests[owner].answer[index]
        return greedy

    def _row(self, context: Sequence[int], answer: Sequence[int]) -> Row:
        """Frame the answer with as much of the context's end as fits."""
        kept = context[max(0, len(context) + len(answer) - self.layout.closed_room) :]
        row = self.layout.closed_row(given=[*self.layout.lead(kept), *kept], text=answer)
        pattern = self.objective.pattern
        if not (self.has_any_length or (pattern.kind == "blocks" and row.roles[-1] == FRAME)):
            return row
        # Such a model needs no end. The rest of the answer's last block stays masked.
        length = np.flatnonzero(row.roles == TEXT)[-1] + 1
        rest = min(-length % pattern.block_length, self.layout.length - length)
        roles = np.append(row.roles[:length], np.full(rest, FRAME, row.roles.dtype))
        return Row(np.append(row.ids[:length], np.full(rest, self.tokenizer.mask)), roles)

    def _asking_for(self, request: Request, index: int) -> Row:
        """The answer up to `index` is shown, and all that is still to predict is masked."""
        context, answer = request
        masks = [self.tokenizer.mask] * min(len(answer) - index, (self.layout.closed_room + 1) // 2)
        room = self.layout.closed_room
        row = self._row([*context[-room:], *answer[max(0, index - room) : index]], masks)
        row.ids[_to_predict(row)] = self.tokenizer.mask
        return row

    def _draws_for(self, row: Row) -> int:
        timeless = not self.denoiser.network.config.time_conditioning
        return 1 if timeless and len(_to_predict(row)) == 1 else self.draws

    def _batches(self, count: int, length: int) -> list[Ints]:
        size = self.rows_at_once or max(1, tokens_at_once(self.denoiser.device) // length)
        return in_parts(np.arange(count), size)

    @torch.no_grad()
    def _nlls(self, rows: Sequence[Row]) -> Floats:
        """Return each row's mean NLL. The rows agree in length and in their number of draws."""
        draws = self._draws_for(rows[0])
        contents = ([row.ids.tolist(), len(_to_predict(row))] for row in rows)
        names = np.array([int(fingerprint(content)[:12], 16) for content in contents])
        losses = []
        for numbers in self._batches(len(rows) * draws, length=len(rows[0].ids)):
            which, draw = np.divmod(numbers, draws)
            chosen = [rows[number] for number in which]
            batch = Batch.of(chosen, self.layout, self.tokenizer, score_frame=False)
            batch = batch.with_mask_id(self.denoiser.network.config.mask_id)
            noise = Draws(self.seed, step=names[which], rows=draw, batch_size=draws)
            example = to_device(
                self.objective.likelihood_example(batch, noise), self.denoiser.device
            )
            losses.append(example.loss(self.denoiser, target=None).by_row)
        return torch.cat(losses).double().view(len(rows), draws).mean(1).cpu().numpy()

    @torch.no_grad()
    def _likeliest(self, rows: Sequence[Row]) -> list[int]:
        """Return the likeliest token at each row's first mask."""
        ids = np.array([row.ids for row in rows])
        length = ids.shape[1]
        places = np.array([_to_predict(row)[0] for row in rows])
        sigma = schedule.sigma(np.array([len(_to_predict(row)) / length for row in rows]))
        if self.objective.pattern.kind == "blocks":
            # Only the first mask's block has noise that counts.
            blocks = np.arange(length) // self.objective.pattern.block_length
            is_own = blocks == blocks[places, None]
            shares = (is_own & (ids == self.tokenizer.mask)).sum(1) / is_own.sum(1)
            sigma = schedule.sigma(shares[:, None] * is_own)
        device = self.denoiser.device
        tokens: list[int] = []
        for which in self._batches(len(rows), length):
            inputs = to_device(Inputs.of(ids[which], attended=None, sigma=sigma[which]), device)
            positions = torch.from_numpy(length * np.arange(len(which)) + places[which])
            states = self.denoiser(inputs, positions.to(device))
            tokens += self.denoiser.head.logits(states).argmax(-1).tolist()
        return tokens


def _to_predict(row: Row) -> Ints:
    return np.flatnonzero((row.roles == TEXT) | (row.roles == FILLER))


def groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    by_key = defaultdict(list)
    for item in items:
        by_key[key(item)].append(item)
    return list(by_key.values())
