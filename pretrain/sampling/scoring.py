"""The likelihood of true rows under a sampler itself.

The sampler runs as usual, but each call writes the true tokens, and is charged for what its
prediction gave them. If the sampler has no randomness besides the tokens, there is one path to a
row, and the sum is exact. Otherwise its mean is a bound, by Jensen's inequality.
"""

from typing import Any

import torch
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.draws import Bools, Draws, Floats
from pretrain.network.transformer import LoopedTransformer
from pretrain.network.vocabulary_head import chunks
from pretrain.sampling.process import Call, PartialRows, Process, Sampling
from pretrain.sampling.tokens import invert


class Scoring(Process):
    """A process whose rows hold the true ids, at their free positions too."""

    def __init__(
        self,
        network: LoopedTransformer,
        partial_rows: PartialRows,
        draws: Draws,
        settings: Sampling,
        **options: Any,
    ) -> None:
        super().__init__(network, partial_rows, draws, settings, **options)
        self.x0 = self.tensor(partial_rows.ids.copy())
        self._nlls = torch.zeros(self.x0.shape, dtype=torch.float64, device=self.device)

    @property
    def nlls(self) -> Floats:
        """The cost [B, L] of each position."""
        return self._nlls.cpu().numpy()

    def charge(self, where: Bools, costs: Tensor) -> None:
        self._nlls.view(-1).index_add_(0, self._places(where), costs)

    def mask(self, where: Bools) -> None:
        raise self._refusal("masks written tokens again")

    def _tokens(self, call: Call, where: Bools, states: Tensor) -> Tensor:
        if call.draw is not None:
            raise self._refusal("does not draw every token from the prediction")
        places = self._places(where)
        x0 = self.x0.take(places)
        tokens = x0.clone()
        u = self._uniforms(where)
        for part in chunks(len(x0), self.head, torch.float64):
            if call.transition is None:
                logits = self.head.logits(states[part])
                cost = torch.nn.functional.cross_entropy(logits, x0[part], reduction="none")
            else:
                # A noisy step costs KL(q(x_s | x_t, x0) || p(x_s | x_t)), and the path follows q.
                f = self.distribution(states[part])
                truth = torch.zeros_like(f).scatter_(1, x0[part, None], 1.0)
                p = call.transition(f, part)
                q = call.transition(truth, part)
                cost = (q.xlogy(q) - q.xlogy(p)).sum(1)
                tokens[part] = invert(q, u[part])
            self._nlls.view(-1).index_add_(0, places[part], cost.double())
        return tokens

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"the sampler {self.settings.sampler} {reason}, so its likelihood cannot be summed "
            "along one path; judge it with the task generation"
        )
