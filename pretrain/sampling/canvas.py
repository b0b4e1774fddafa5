"""What every sampler takes and gives, and the float64 draw of a token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain.draws import Bools, Floats, Ints
from pretrain.network.vocabulary_head import VocabularyHead, chunks


@dataclass(frozen=True)
class Canvas:
    """Rows of ids [B, L] whose `free` positions are to be filled."""

    ids: Ints
    free: Bools


@dataclass(frozen=True)
class Filled:
    """The finished rows, and for each the network calls and the positions that they covered."""

    ids: Ints
    calls: Ints
    positions: Ints


def draw_tokens(head: VocabularyHead, states: Tensor, u: Floats, temperature: float) -> Ints:
    """A token for each hidden state [N, d], by inverting its distribution at u [N].

    All in float64: a float32 draw starves rare tokens, which acts as a hidden lower temperature
    and more than halves the generative perplexity. Temperature 0 takes the likeliest token.
    """
    quantiles = torch.from_numpy(u).to(states.device)[:, None]
    tokens = torch.empty(len(u), dtype=torch.int64, device=states.device)
    for chunk in chunks(len(u), states.device):
        logits = head.logits(states[chunk])
        if temperature == 0:
            tokens[chunk] = logits.argmax(1)
            continue
        logits = logits.double()
        if head.mask_id is not None:
            logits[:, head.mask_id] = -torch.inf
        cumulative = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature).exp_().cumsum_(1)
        tokens[chunk] = torch.searchsorted(cumulative, quantiles[chunk] * cumulative[:, -1:])[:, 0]
    return tokens.cpu().numpy()
