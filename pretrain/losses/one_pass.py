"""Cross-entropy and its gradient in one pass over the logits z, once compiled.

A softmax reads them twice, because it first needs the largest. The true token's own logit z_y is
known beforehand, and serves as well:

    e_j  = exp(z_j - z_y - OFFSET)
    loss = OFFSET + log sum_j e_j
    d loss / d z = (e - onehot(y) sum_j e_j) / sum_j e_j

e needs the range of float32 or bf16. A token that is over 100 nats above the true one counts in
the gradient as if it were just that far above, and the loss is then right to within log V.
"""

import math

import torch
from torch import Tensor

from pretrain.losses.divergences import Gradient

# Together these are the 100 nats. Each leaves room in float32 for the matmuls that follow.
_OFFSET = 40.0
_LARGEST_EXPONENT = 60.0


def cross_entropy_in_one_pass(
    raw: Tensor, tokens: Tensor, vocab: int, mask_id: int | None
) -> tuple[Tensor, Gradient]:
    """For a head's raw logits [n, V + padding] and the true tokens [n, 1]."""
    columns = torch.arange(raw.shape[1], device=raw.device)
    is_rival = (columns < vocab) & (columns != tokens)
    if mask_id is not None:
        is_rival &= columns != mask_id
    leads = torch.where(is_rival, raw.float() - raw.gather(1, tokens).float(), -math.inf)
    e = (leads - _OFFSET).clamp(max=_LARGEST_EXPONENT).exp()
    rivals = e.sum(1)
    total = rivals + math.exp(-_OFFSET)
    values = torch.maximum((total.double().log() + _OFFSET).float(), leads.amax(1))
    direction = e.to(raw.dtype).scatter_(1, tokens, -rivals[:, None].to(raw.dtype))
    return values, Gradient(direction, scale=1 / total)
