"""The samplers and the losses of an exported diffusion model. They need only torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

# From ids [B, L], a time and the positions [B, L] in question, the prediction f [N, V] there.
Predict = Callable[[Tensor, float, Tensor], Tensor]

EPSILON = 1e-3
FINAL_TIME = 1e-5
MIN_TRAINING_TIME = 1e-3
# Settings of transformers' `generate` that change nothing here, and some that must be 1.
_IDLE = ("use_cache", "bos_token_id", "token_type_ids", "transformers_version", "synced_gpus")
_AT_ONE = ("num_beams", "repetition_penalty")

Time = TypeVar("Time", float, Tensor)


def alpha(t: Time) -> Time:
    """The chance that a token is clean at the time t."""
    return 1 - (1 - EPSILON) * t


@dataclass(frozen=True)
class Decoding:
    """The settings of transformers' `generate` that a diffusion model has.

    Without a length, the new tokens fill the model's row. `do_sample=False` takes the likeliest
    tokens, though still in a random order. Tokens are drawn in float64.
    """

    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool = True
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    num_return_sequences: int = 1
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Decoding":
        """Keywords, over those of any `generation_config` among them."""
        settings = {key: value for key, value in settings.items() if value is not None}
        if "generation_config" in settings:
            settings = settings.pop("generation_config").to_diff_dict() | settings
        known = {field.name for field in fields(cls)}
        for key, value in settings.items():
            is_idle = key in _IDLE or key.startswith("_") or (key in _AT_ONE and value == 1)
            if key not in known and value and not is_idle:
                raise ValueError(f"a diffusion model's generate has no {key}")
        return cls(**{key: settings[key] for key in known & settings.keys()})

    def __post_init__(self) -> None:
        if self.temperature < 0 or self.top_k < 0 or not 0 < self.top_p <= 1:
            raise ValueError("temperature and top_k must be at least 0, and top_p in (0, 1]")

    def new_tokens(self, prompt_width: int) -> int | None:
        if self.max_new_tokens is not None or self.max_length is None:
            return self.max_new_tokens
        if self.max_length < prompt_width:
            raise ValueError(f"max_length is under the {prompt_width} tokens of the input")
        return self.max_length - prompt_width

    def distribution(self, logits: Tensor) -> Tensor:
        if self.temperature == 0 or not self.do_sample:
            return torch.nn.functional.one_hot(logits.argmax(1), logits.shape[1]).double()
        if 0 < self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        f = (logits.double() / self.temperature).softmax(1)
        if self.top_p == 1:
            return f
        falling, order = f.sort(1, descending=True)
        beyond = falling.cumsum(1) - falling >= self.top_p
        f = f.scatter(1, order, falling.masked_fill(beyond, 0))
        return f / f.sum(1, keepdim=True)

    def ended(self, new: Tensor, usual_pad: int) -> Tensor:
        """With `eos_token_id`, each row ends at its first one, and is padded to the longest."""
        if self.eos_token_id is None:
            return new
        is_end = torch.isin(new, torch.as_tensor(self.eos_token_id, device=new.device))
        is_after = is_end.cumsum(1) - is_end.long() > 0
        pad = usual_pad if self.pad_token_id is None else self.pad_token_id
        return new.masked_fill(is_after, pad)[:, ~is_after.all(0)]


def _draw(weights: Tensor) -> Tensor:
    return torch.multinomial(weights, 1)[:, 0]


def _times(steps: int) -> list[float]:
    return torch.linspace(1, FINAL_TIME, steps + 1, dtype=torch.float64).tolist()


def unmask(x: Tensor, free: Tensor, predict: Predict, *, steps: int) -> Tensor:
    """Each free position holds the mask, and is revealed in a step that is drawn uniformly."""
    x = x.clone()
    reveal_step = torch.randint(steps, x.shape, device=x.device)
    for step, t in enumerate(_times(steps)[:-1]):
        revealed = free & (reveal_step == step)
        if revealed.any():
            x[revealed] = _draw(predict(x, t, revealed))
    return x


def refine(
    x: Tensor,
    free: Tensor,
    predict: Predict,
    *,
    steps: int,
    in_noise: Tensor,
    predicts_posterior: bool,
) -> Tensor:
    """For uniform noise over the tokens `in_noise` [V]: x_s ~ q(. | x_t, f), down to s = 0."""
    x = x.clone()
    uniform = in_noise.double() / in_noise.sum()
    size = int(in_noise.sum())
    x[free] = torch.multinomial(uniform, int(free.sum()), replacement=True)
    times = _times(steps)
    for t, s in pairwise([*times, 0.0]):
        f = predict(x, t, free)
        is_own = torch.nn.functional.one_hot(x[free], len(uniform))
        if predicts_posterior:
            f = _without_own_token(f, x[free], alpha(t), size)
        kept = alpha(t) / alpha(s)
        prior = alpha(s) * f + (1 - alpha(s)) * uniform
        likelihood = kept * is_own.double() + (1 - kept) / size
        x[free] = _draw(prior * likelihood)
    return x


def training_times(rows: int, device: torch.device) -> Tensor:
    """Uniform, and spread evenly over the batch."""
    u = (torch.randperm(rows, device=device) + torch.rand(rows, device=device)) / rows
    return MIN_TRAINING_TIME + (1 - MIN_TRAINING_TIME) * u


def masked_bound(logits: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    """MDLM's loss [N] at masked positions: -log f[x0] / t."""
    return torch.nn.functional.cross_entropy(logits, x0, reduction="none") / t


def uniform_bound(
    logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor, *, in_noise: Tensor, predicts_posterior: bool
) -> Tensor:
    """UDLM's loss [N]: -alpha' / (K alpha) sum_j [H_j - R_j + R_j log(R_j / H_j)]."""
    size = int(in_noise.sum())
    alpha_t = alpha(t.double())[:, None]
    f = logits.double().softmax(1)
    if predicts_posterior:
        f = _without_own_token(f, xt, alpha_t, size)
    a = size * alpha_t * torch.nn.functional.one_hot(x0, len(in_noise)) + 1 - alpha_t
    b = size * alpha_t * f + 1 - alpha_t
    r = a / a.gather(1, xt[:, None])
    h = b / b.gather(1, xt[:, None])
    terms = (h - r + r * (r / h).log()) * in_noise
    return (terms * (1 - EPSILON) / (size * alpha_t)).sum(1).float()


def _without_own_token(f: Tensor, xt: Tensor, alpha_t: Tensor | float, size: int) -> Tensor:
    """The process weighs a position's own token in again, and it must not count twice."""
    is_own = torch.nn.functional.one_hot(xt, f.shape[1])
    f = f / (1 + is_own * (size * alpha_t / (1 - alpha_t)))
    return f / f.sum(1, keepdim=True)
