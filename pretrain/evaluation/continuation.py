"""The log-likelihood of an answer after a context, for any model family."""

from collections.abc import Sequence

import numpy as np
import torch

from data_pipeline.manifest import TokenizerInfo, fingerprint
from pretrain.batches import Batch, opening_id
from pretrain.draws import Draws
from pretrain.noise import schedule
from pretrain.objectives.interface import Denoiser, Inputs, Objective, to_device

DRAWS = 128


class Scorer:
    """A batch holds the draws of one answer, so there is no padding and no other request in it."""

    def __init__(
        self,
        objective: Objective,
        denoiser: Denoiser,
        tokenizer: TokenizerInfo,
        draws: int = DRAWS,
        seed: int = 0,
        rows_at_once: int = DRAWS,
    ) -> None:
        self._objective, self._denoiser, self._tokenizer = objective, denoiser, tokenizer
        self._draws, self._seed, self._rows_at_once = draws, seed, rows_at_once
        self._device = denoiser.network.embedding.weight.device
        # A diffusion model has only ever seen EOS at a row's edge, and would expect it there.
        self._closing = [] if objective.noise == "none" else [tokenizer.eos_id or 0]
        self._room = denoiser.network.config.length - 1 - len(self._closing)

    def _row(self, context: Sequence[int], answer: Sequence[int]) -> tuple[list[int], int]:
        """BOS, as much of the context's end as fits, the answer and EOS; and the answer's start."""
        kept = context[max(0, len(context) + len(answer) - self._room) :]
        return [opening_id(self._tokenizer), *kept, *answer, *self._closing], 1 + len(kept)

    def log_likelihood(self, context: Sequence[int], answer: Sequence[int]) -> float:
        """An answer too long for one row is scored in parts, each given those before it."""
        size = len(answer) if len(answer) <= self._room else (self._room + 1) // 2
        return sum(
            self._part([*context, *answer[:start]], answer[start : start + size])
            for start in range(0, len(answer), max(size, 1))
        )

    @torch.no_grad()
    def _part(self, context: Sequence[int], answer: Sequence[int]) -> float:
        (row, first), noise = self._row(context, answer), self._objective.noise
        timeless = not self._denoiser.network.config.time_conditioning
        count = 1 if noise == "none" or (len(answer) == 1 and timeless) else self._draws
        request, total = int(fingerprint([row, len(answer)])[:12], 16), 0.0
        for start in range(0, count, self._rows_at_once):
            numbers = np.arange(start, min(start + self._rows_at_once, count))
            x0 = np.tile(row, (len(numbers), 1))
            scored = np.zeros(x0.shape, bool)
            scored[:, first : first + len(answer)] = True
            batch = Batch(x0, scored, np.zeros_like(scored), None, self._tokenizer)
            example = self._objective.likelihood_example(
                batch, Draws(self._seed, request, numbers, count)
            )
            total += float(
                to_device(example, self._device).loss(self._denoiser, None).by_row.double().sum()
            )
        return -total / count

    @torch.no_grad()
    def is_greedy(self, context: Sequence[int], answer: Sequence[int]) -> bool:
        """Whether argmax decoding from the left gives the answer. Never, under uniform noise."""
        if self._objective.noise == "uniform":
            return False
        for index, token in enumerate(answer):
            ahead = min(len(answer) - index, (self._room + 1) // 2) * (
                self._objective.noise == "masked"
            )
            row, first = self._row(
                [*context, *answer[:index]], [self._tokenizer.mask_id or 0] * ahead
            )
            inputs = Inputs.of(np.array([row]), None, schedule.sigma(np.array([ahead / len(row)])))
            state = self._denoiser(to_device(inputs, self._device))[0, first if ahead else -1]
            if self._denoiser.head.logits(state).argmax() != token:
                return False
        return True
