"""The shipped kinds of noise, which share one schedule. An objective names its kind in `noise`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.errors import UserError, unknown
from pretrain.draws import Draws, Floats, Ints
from pretrain.losses.divergences import UniformBound
from pretrain.noise.interface import OWN_NOISE, Noise, NoiseKind, Sampler
from pretrain.noise.schedule import alpha, training_time
from pretrain.noise.uniform import D_ALPHA, Alphabet, leave_own_token_out, posterior
from pretrain.plugins import SAMPLERS, import_plugin, installed_names, names_a_plugin
from pretrain.sampling.masked import (
    above_threshold,
    leftmost_first,
    most_confident_first,
    random_order,
    remask,
    spread,
    within_entropy,
)
from pretrain.sampling.process import Call, Process
from pretrain.sampling.refining import refine
from pretrain.sampling.verification import verify


class _OnOurSchedule(Noise):
    def bound_times(self, u: Floats) -> tuple[Floats, Floats]:
        return training_time(u), np.ones_like(u)


class Masked(_OnOurSchedule):
    model_phrase = "a masked model"
    usage = "`generate` also fills in any mask tokens, and a plain call predicts the tokens there."
    patterns = ("full", "blocks")
    logit_copies = 3
    answering_sampler = "left-to-right"
    gsm8k_decodings = ({"sampler": "top-k", "top_k": 2}, {"sampler": "top-k", "top_k": 3})

    def marginal(self, x: Tensor, t: Tensor, alphabet: Alphabet) -> Tensor:
        is_mask = torch.arange(alphabet.vocab, device=x.device) == alphabet.mask_id
        return alpha(t) * x + (1 - alpha(t)) * is_mask

    def corrupt(self, x0: Ints, t: Floats, draws: Draws, alphabet: Alphabet) -> Ints:
        assert alphabet.mask_id is not None
        return np.where(
            draws.per_position("noise", x0.shape[1]) < 1 - alpha(t), alphabet.mask_id, x0
        )

    def bound(
        self, logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor, alphabet: Alphabet
    ) -> Tensor:
        weights = (xt == alphabet.mask_id) / t
        return weights[:, 0] * F.cross_entropy(logits, x0[:, 0], reduction="none")

    def transition(self, f: Tensor, xt: Tensor, t: float, s: float, alphabet: Alphabet) -> Tensor:
        """A token stays as it is, and a mask with probability s / t."""
        assert alphabet.mask_id is not None
        stays = f.new_ones(xt.shape).masked_fill(xt == alphabet.mask_id, s / t)
        return ((1 - stays) * f).scatter_add(1, xt, stays)

    def implied_time(self, share_masked: Any) -> Any:
        return share_masked

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        """`ancestral` has the transition's law, and projects only the positions that it reveals."""
        return {
            "ancestral": Sampler(random_order),
            "spread": Sampler(spread, has_one_path=True),
            "remask": Sampler(remask),
            "threshold": Sampler(above_threshold, has_one_path=True),
            "entropy-bound": Sampler(within_entropy, has_one_path=True),
            "top-k": Sampler(most_confident_first, default_temperature=0.0, has_one_path=True),
            "left-to-right": Sampler(leftmost_first, default_temperature=0.0, has_one_path=True),
        }

    def sampler(self, name: str) -> Sampler:
        if name in self.samplers or not names_a_plugin(name, SAMPLERS):
            return super().sampler(name)
        calls = import_plugin(name, SAMPLERS)
        if not callable(calls):
            raise UserError(f"{name} is not a sampler; name a function that yields calls")
        return Sampler(calls)

    def _sampler_names(self) -> list[str]:
        return [*self.samplers, *installed_names(SAMPLERS)]


@dataclass(frozen=True)
class Uniform(_OnOurSchedule):
    # Whether f has already weighed a position's own noisy token.
    predicts_posterior: bool = False

    model_phrase = "a uniform-noise model"
    usage = (
        "`generate` also fills in any mask tokens. A plain call needs `sigma`, the noise level "
        "-log(alpha), as a tensor with one value a row."
    )
    has_masks = False
    needs_time = True
    logit_copies = 6
    closing_calls = 1
    answering_sampler = "greedy"
    gsm8k_decodings = ({"sampler": "greedy"},)

    def marginal(self, x: Tensor, t: Tensor, alphabet: Alphabet) -> Tensor:
        is_mask = torch.arange(alphabet.vocab, device=x.device) == alphabet.mask_id
        return alpha(t) * x + (1 - alpha(t)) / alphabet.size * (1 - 1 * is_mask)

    def corrupt(self, x0: Ints, t: Floats, draws: Draws, alphabet: Alphabet) -> Ints:
        """A random replacement may equal the token that it replaces."""
        random = alphabet.draw(draws.per_position("replacement", x0.shape[1]))
        return np.where(draws.per_position("noise", x0.shape[1]) >= alpha(t), random, x0)

    def bound(
        self, logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor, alphabet: Alphabet
    ) -> Tensor:
        """This is training's formula, which computes its own gradient in place."""
        log_q = logits.detach().double().log_softmax(1)
        values, gradient = UniformBound.formula(
            log_q, x0, xt, alpha(t), size=alphabet.size, leave_one_out=self.predicts_posterior
        )
        direction, scale = gradient()
        zero_with_gradient = scale * (direction * (logits - logits.detach())).sum(1)
        return (values + zero_with_gradient) * -D_ALPHA / (alphabet.size * alpha(t[:, 0]))

    def transition(self, f: Tensor, xt: Tensor, t: float, s: float, alphabet: Alphabet) -> Tensor:
        if self.predicts_posterior:
            f = leave_own_token_out(f, xt[:, 0], alpha=alpha(t), size=alphabet.size)
        return posterior(f, xt[:, 0], alpha_t=alpha(t), alpha_s=alpha(s), alphabet=alphabet)

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        return {
            "ancestral": Sampler(partial(self._refined, False)),
            "greedy": Sampler(partial(self._refined, True)),
        }

    def _refined(self, is_greedy: bool, process: Process, *, steps: int) -> Iterable[Call]:
        """T steps and a last call, which takes the argmax of f if it `is_greedy`.

        A network that predicts p(x0 | x_t) only copies its input near t = 0, so for it the argmax
        replaces the last real step.
        """
        alphabet = Alphabet(len(process.head.weight), process.head.mask_id)
        x1 = alphabet.draw(process.draws.per_position("start", process.length))
        times = process.times(steps).tolist()
        if not (is_greedy and self.predicts_posterior):
            times.append(0.0)
        transition = partial(self.transition, alphabet=alphabet)
        return refine(process, x1, times, transition, ends_greedily=is_greedy)


class NoNoise(NoiseKind):
    model_phrase = "an autoregressive model"
    usage = "The logits at each position predict the next token, and `generate` works."
    patterns = ("causal",)
    has_masks = False
    likelihood_is_bound = False
    logit_copies = 3
    answering_sampler = "left-to-right"

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        return {"left-to-right": Sampler(leftmost_first, has_one_path=True)}


MASKED = Masked()


class Drafting(NoNoise):
    """An autoregressive model that also predicts blocks of masks."""

    model_phrase = "an autoregressive model that drafts"
    has_masks = True
    answering_sampler = "verify"

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        exact = {"verify": Sampler(verify, has_one_path=True), **super().samplers}
        return exact | {name: own for name, own in MASKED.samplers.items() if name not in exact}

    @torch.no_grad()
    def fill(self, process: Process) -> None:
        sampler = process.settings.sampler
        if sampler == "verify":
            process.run(verify(process, **process.settings.sampler_settings))
            return
        if sampler != "left-to-right":
            process.write_in_blocks()
        super().fill(process)


def noise_kind(name: str, *, predicts_posterior: bool = False) -> NoiseKind:
    """Of another package's noise, the name gives only what a stored recipe and a report need."""
    kinds = {
        "masked": MASKED,
        "none": NoNoise(),
        "uniform": Uniform(predicts_posterior),
        OWN_NOISE: NoiseKind(),
    }
    if name not in kinds:
        raise unknown("noise", name, kinds)
    return kinds[name]
