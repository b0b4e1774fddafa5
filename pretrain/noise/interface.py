"""What a noise provides: its corruption, its bound, and its samplers with their transition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError, unknown
from pretrain.draws import Draws, Floats, Ints
from pretrain.network.config import Pattern
from pretrain.noise.uniform import Alphabet
from pretrain.plugins import chosen_settings, settings_of
from pretrain.sampling.process import Call, Process, Sampling
from pretrain.sampling.refining import refine

# What a model's config says of any noise from another package, which its objective provides.
OWN_NOISE = "own"


@dataclass(frozen=True)
class Sampler:
    # It is given the process, and its keyword-only parameters are its settings.
    calls: Callable[..., Iterable[Call]]
    default_temperature: float = 1.0
    # Whether the tokens are all that it draws, so that only one path leads to a row.
    has_one_path: bool = False

    @property
    def takes_steps(self) -> bool:
        """Whether the sampler takes a number of steps, and does not set its own pace."""
        return "steps" in settings_of(self.calls)

    @property
    def defaults(self) -> dict[str, Any]:
        return {key: value for key, value in settings_of(self.calls).items() if key != "steps"}


class NoiseKind:
    """How a family of models is sampled and scored. One that has no noise needs no more."""

    # For messages, such as "a masked model".
    model_phrase = "a model with a noise of its own"
    # For the card of an exported model: how to call it.
    usage = "`generate` also fills in any mask tokens."
    # The kinds of `Pattern` that its network may have.
    patterns: Sequence[str] = ("full",)
    # Whether a noisy position may hold the mask token.
    has_masks = True
    # Whether the network must be told the noise level.
    needs_time = False
    # Whether `likelihood_example` gives an upper bound on the NLL, and not the NLL itself.
    likelihood_is_bound = True
    # The vocabulary-wide tensors that the likelihood's loss holds at once, for each position.
    logit_copies = 8
    # The network calls that follow a sampler's last step.
    closing_calls = 0
    # The sampler for a question that has one right answer.
    answering_sampler = "ancestral"
    # The settings of `Sampling` under which GSM8K is reported.
    gsm8k_decodings: Sequence[Mapping[str, Any]] = ({"temperature": 0.0},)

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        """By name. The first is the default."""
        raise NotImplementedError

    def marginal(self, x: Tensor, t: Tensor, alphabet: Alphabet) -> Tensor:
        """Return q(x_t | x0) [n, V] for laws x [n, V] of x0, and times [n, 1]."""
        return x

    def implied_time(self, share_masked: Any) -> Any:
        """Return the time of rows with these shares of masks, or None if that does not tell."""
        return None

    def check_network(self, pattern: Pattern, *, time_conditioning: bool, mask_noise: bool) -> None:
        if self.needs_time and not time_conditioning:
            raise ValueError(
                f"{self.model_phrase} needs model.time_conditioning = true: nothing else tells the "
                "network how noisy its input is"
            )
        if pattern.kind not in self.patterns:
            raise ValueError(f"{self.model_phrase} cannot have the pattern {pattern.kind}")
        if mask_noise and not self.has_masks:
            raise ValueError(
                "loop.mask_noise disturbs masked positions, and this objective has none"
            )

    def sampling(
        self, length: int, trained_loops: int, pattern: str | None = None, **given: Any
    ) -> Sampling:
        """Put the given settings over a model's defaults. None counts as not given."""
        given = {key: value for key, value in given.items() if value is not None}
        known = [field.name for field in fields(Sampling)]
        for key in given.keys() - known:
            raise unknown("setting", key, known)
        name = given.setdefault("sampler", next(iter(self.samplers)))
        sampler = self.sampler(name)
        given["sampler_settings"] = chosen_settings(
            sampler.defaults, given.get("sampler_settings", {}), owner=f"the sampler {name}"
        )
        defaults: dict[str, Any] = {
            "steps": length,
            "loops": trained_loops,
            "temperature": sampler.default_temperature,
        }
        settings = Sampling(**defaults | given)
        self._check_loops(
            trained_loops, loops=settings.loops, adaptive=settings.adaptive, pattern=pattern
        )
        if settings.precision == "float32" and name not in ("ancestral", "greedy"):
            raise UserError("the float32 draw is a mode of the ancestral and greedy samplers only")
        if "top_k" in given and name != "top-k":
            raise UserError(
                "--top-k is the positions a step of --sampler top-k; to cut the vocabulary, use "
                "--top-p"
            )
        return settings

    def sampler_for_answers(self, chosen: str | None, steps: object) -> str:
        """Return the user's choice, or the usual one, or one that takes the user's `steps`."""
        if chosen:
            return chosen
        if steps and not self.sampler(self.answering_sampler).takes_steps:
            return next(iter(self.samplers))
        return self.answering_sampler

    def require_steps(self, chosen: str | None) -> None:
        """Refuse a sampler that would ignore the user's number of steps."""
        name = chosen or next(iter(self.samplers))
        if not self.sampler(name).takes_steps:
            raise UserError(
                f"the {name} sampler sets its own pace, and would ignore the steps; leave them out"
            )

    def _check_loops(
        self, trained_loops: int, *, loops: int, adaptive: float | None, pattern: str | None
    ) -> None:
        if trained_loops == 1 and (loops > 1 or adaptive is not None):
            raise UserError(
                "this model was trained without loops; leave --loops and --adaptive out"
            )
        if adaptive is not None and (pattern or self.patterns[0]) != "full":
            raise UserError(
                "adaptive stopping looks at the whole sequence, which an autoregressive or a "
                "block model must not"
            )

    @torch.no_grad()
    def fill(self, process: Process) -> None:
        """Run the process's sampler. Each block of a block model gets its share of the steps."""
        settings = process.settings
        sampler = self.sampler(settings.sampler)
        for share in process.parts():
            steps = {"steps": max(1, int(settings.steps * share))} if sampler.takes_steps else {}
            process.run(sampler.calls(process, **steps, **settings.sampler_settings))

    def sampler(self, name: str) -> Sampler:
        """This may import a plug-in, so the name must be the user's own word."""
        if name in self.samplers:
            return self.samplers[name]
        known = self._sampler_names()
        if nearest := get_close_matches(name, known, n=1):
            raise UserError(f"unknown sampler {name!r}; did you mean {nearest[0]!r}?")
        raise UserError(
            f"the {name} sampler does not fit {self.model_phrase}; use {' or '.join(known)}"
        )

    def _sampler_names(self) -> list[str]:
        return list(self.samplers)


class Noise(NoiseKind, ABC):
    """A forward process that treats each token by itself. x_0 is clean, and x_1 says nothing."""

    @abstractmethod
    def marginal(self, x: Tensor, t: Tensor, alphabet: Alphabet) -> Tensor: ...

    @abstractmethod
    def corrupt(self, x0: Ints, t: Floats, draws: Draws, alphabet: Alphabet) -> Ints:
        """Draw x_t [B, L] from the marginal, for ids [B, L] and times [B, 1]."""

    @abstractmethod
    def bound(
        self, logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor, alphabet: Alphabet
    ) -> Tensor:
        """Return the terms [n] whose mean over x_t and a uniform t bounds a token's NLL.

        The logits are [n, V], and the others [n, 1].
        """

    @abstractmethod
    def transition(self, f: Tensor, xt: Tensor, t: float, s: float, alphabet: Alphabet) -> Tensor:
        """Return the law [n, V] of x_s, given x_t [n, 1] and the prediction f [n, V]."""

    def bound_times(self, u: Floats) -> tuple[Floats, Floats]:
        """Turn uniform draws into the bound's times, with a weight for each.

        They cover all of (0, 1), and favour both ends, where a bound's terms may be unbounded.
        """
        return np.sin(np.pi * u / 2) ** 2, np.pi / 2 * np.sin(np.pi * u)

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        return {"ancestral": Sampler(self._ancestral)}

    def _ancestral(self, process: Process, *, steps: int) -> Iterable[Call]:
        """T steps go from x_1 to x_0 in T calls."""
        alphabet = Alphabet(len(process.head.weight), process.head.mask_id)
        any_tokens = alphabet.draw(np.zeros(process.free.shape))
        x1 = self.corrupt(any_tokens, np.ones((len(any_tokens), 1)), process.draws, alphabet)
        times = np.linspace(1, 0, steps + 1).tolist()
        return refine(process, x1, times, partial(self.transition, alphabet=alphabet))
