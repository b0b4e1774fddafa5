"""From hidden states to tokens, in float64.

A float32 draw starves rare tokens. That acts as a hidden lower temperature, and more than halves
the generative perplexity, so it is kept only as a labelled mode.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pretrain.draws import Draws, torch_seed
from pretrain.network.vocabulary_head import Head, chunks

# From f [n, V], at a slice of the positions, to the law of their next tokens [n, V].
Transition = Callable[[Tensor, slice], Tensor]


def distribution(
    head: Head, states: Tensor, temperature: float = 1.0, top_p: float = 1.0
) -> Tensor:
    """Return f [N, V] for states [N, d]. Temperature 0 puts it all on the likeliest token."""
    logits = head.logits(states).double()
    if temperature == 0:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    if head.mask_id is not None:
        logits[:, head.mask_id] = -torch.inf
    if temperature != 1:
        logits.div_(temperature)
    f = logits.softmax(1)
    if top_p == 1:
        return f
    ordered, order = f.sort(dim=1, descending=True, stable=True)
    mass_before = ordered.cumsum(1) - ordered
    f.scatter_(1, order, torch.where(mass_before < top_p, ordered, 0))
    return f.div_(f.sum(1, keepdim=True))


def invert(weights: Tensor, u: Tensor) -> Tensor:
    """Return the tokens [N] at the quantiles u [N] of weights [N, V], which are overwritten."""
    cumulative = weights.cumsum_(1)
    return torch.searchsorted(cumulative, u[:, None] * cumulative[:, -1:])[:, 0]


def draw_tokens(
    head: Head,
    states: Tensor,
    u: Tensor,
    temperature: float = 1.0,
    top_p: float = 1.0,
    transition: Transition | None = None,
) -> Tensor:
    tokens = torch.empty(len(u), dtype=torch.int64, device=states.device)
    for chunk in chunks(len(u), head, torch.float64):
        f = distribution(head, states[chunk], temperature=temperature, top_p=top_p)
        tokens[chunk] = invert(f if transition is None else transition(f, chunk), u[chunk])
    return tokens


def least_surprise(logits: Tensor) -> Tensor:
    """Return -log max_j f_j [N], from logits [N, V], which are overwritten.

    The likeliest token is left out of the sum, so float32 still tells 1e-9 from 1e-10.
    """
    top, token = logits.max(1, keepdim=True)
    others = logits.sub_(top).exp_().scatter_(1, token, 0.0)
    return others.sum(1).double().log1p()


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of f [N], in nats."""
    log_f = logits.log_softmax(1).clamp_(min=-1e4)
    return -torch.linalg.vecdot(log_f.exp(), log_f).double()


def draw_in_float32(parts: Iterable[Tensor], draws: Draws, row: int, step: int) -> Tensor:
    """Draw one row as the references do: argmax_j w_j / -log u_j, in float32.

    The weights [N, V] come a chunk of positions at a time, and there is at least one chunk.
    """
    seed = torch_seed(draws.seed, "float32", step, int(draws.rows[row]))
    generator = None
    tokens = []
    for weights in parts:
        device = weights.device
        generator = generator or torch.Generator(device).manual_seed(seed)
        u = torch.rand(weights.shape, generator=generator, device=device, dtype=torch.float32)
        tokens.append((weights.float() / (1e-10 - (u + 1e-10).log())).argmax(1))
    return torch.cat(tokens)
