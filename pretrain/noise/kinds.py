"""The kinds of noise, with their samplers. An objective names its kind in `noise`.

The forward processes are in the files beside this one, and all share one schedule.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

import torch

from data_pipeline.errors import UserError, unknown
from pretrain.plugins import (
    SAMPLERS,
    chosen_settings,
    import_plugin,
    installed_names,
    names_a_plugin,
    settings_of,
)
from pretrain.sampling.masked import (
    above_threshold,
    leftmost_first,
    most_confident_first,
    random_order,
    remask,
    spread,
    within_entropy,
)
from pretrain.sampling.process import Call, Process, Sampling
from pretrain.sampling.uniform import refine, refine_greedily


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


@dataclass(frozen=True, kw_only=True)
class NoiseKind:
    # Model configs store it.
    name: str
    # For messages, such as "a masked model".
    model_phrase: str
    # For the card of an exported model: how to call it.
    usage: str

    # The kinds of `Pattern` that its network may have.
    patterns: Sequence[str] = ("full",)
    # Whether a noisy position holds the mask token.
    has_masks: bool = False
    # Whether the network must be told the noise level.
    needs_time: bool = False
    # Whether `likelihood_example` gives an upper bound on the NLL, and not the NLL itself.
    likelihood_is_bound: bool = True
    # The vocabulary-wide tensors that the likelihood's loss holds at once, for each position.
    logit_copies: int = 3

    # By name. The first is the default.
    samplers: Mapping[str, Sampler]
    # The sampler for a question that has one right answer.
    answering_sampler: str
    # The settings of `Sampling` under which GSM8K is reported.
    gsm8k_decodings: Sequence[Mapping[str, Any]]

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
        known = [*self.samplers, *(installed_names(SAMPLERS) if self.has_masks else ())]
        if self.has_masks and names_a_plugin(name, SAMPLERS):
            calls = import_plugin(name, SAMPLERS)
            if not callable(calls):
                raise UserError(f"{name} is not a sampler; name a function that yields calls")
            return Sampler(calls)
        if nearest := get_close_matches(name, known, n=1):
            raise UserError(f"unknown sampler {name!r}; did you mean {nearest[0]!r}?")
        raise UserError(
            f"the {name} sampler does not fit {self.model_phrase}; use {' or '.join(known)}"
        )


MASKED = NoiseKind(
    name="masked",
    model_phrase="a masked model",
    usage="`generate` also fills in any mask tokens, and a plain call predicts the tokens there.",
    has_masks=True,
    patterns=("full", "blocks"),
    samplers={
        "ancestral": Sampler(random_order),
        "spread": Sampler(spread, has_one_path=True),
        "remask": Sampler(remask),
        "threshold": Sampler(above_threshold, has_one_path=True),
        "entropy-bound": Sampler(within_entropy, has_one_path=True),
        "top-k": Sampler(most_confident_first, default_temperature=0.0, has_one_path=True),
        "left-to-right": Sampler(leftmost_first, default_temperature=0.0, has_one_path=True),
    },
    answering_sampler="left-to-right",
    gsm8k_decodings=[{"sampler": "top-k", "top_k": 2}, {"sampler": "top-k", "top_k": 3}],
)


UNIFORM = NoiseKind(
    name="uniform",
    model_phrase="a uniform-noise model",
    usage=(
        "`generate` also fills in any mask tokens. A plain call needs `sigma`, the noise level "
        "-log(alpha), as a tensor with one value a row."
    ),
    needs_time=True,
    logit_copies=6,
    samplers={"ancestral": Sampler(refine), "greedy": Sampler(refine_greedily)},
    answering_sampler="greedy",
    gsm8k_decodings=[{"sampler": "greedy"}],
)


NO_NOISE = NoiseKind(
    name="none",
    model_phrase="an autoregressive model",
    usage="The logits at each position predict the next token, and `generate` works.",
    patterns=("causal",),
    likelihood_is_bound=False,
    samplers={"left-to-right": Sampler(leftmost_first, has_one_path=True)},
    answering_sampler="left-to-right",
    gsm8k_decodings=[{"temperature": 0.0}],
)

NOISE_KINDS = {kind.name: kind for kind in (MASKED, NO_NOISE, UNIFORM)}


def noise_kind(name: str) -> NoiseKind:
    if name not in NOISE_KINDS:
        raise unknown("noise", name, NOISE_KINDS)
    return NOISE_KINDS[name]
