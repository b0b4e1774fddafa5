"""Rotary positions: channel k of a head turns together with channel k + head_width / 2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """The cosine and the sine [L, 1, head_width / 2] of each position's angles."""

    cos: Tensor
    sin: Tensor


def frequencies(count: int, like: Tensor) -> Tensor:
    return 10000.0 ** (-torch.arange(count, device=like.device, dtype=like.dtype) / count)


def rotation(h: Tensor, head_width: int, start: int) -> Rotation:
    """For the positions of h [B, L, d], which are numbered from `start`."""
    positions = torch.arange(start, start + h.shape[1], device=h.device, dtype=h.dtype)
    phases = positions[:, None, None] * frequencies(head_width // 2, h)
    return Rotation(cos=phases.cos(), sin=phases.sin())


def split_heads(qkv: Tensor, rotary: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """Turned queries, turned keys, and values [B, H, L, D], from qkv [B, L, 3, H, D]."""
    if qkv.dtype == rotary.cos.dtype and not torch.compiler.is_compiling():
        q, k, v = _Split.apply(qkv, *rotary)
    else:
        q, k, v = qkv.unbind(2)
        q = _turned(q, *rotary)
        k = _turned(k, *rotary)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def _turn_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    out_first, out_second = out.chunk(2, dim=-1)
    torch.mul(x, torch.cat([cos, cos], dim=-1), out=out)
    out_first.addcmul_(second, sin, value=-1)
    out_second.addcmul_(first, sin)
    return out


class _Split(torch.autograd.Function):
    """The same without temporaries, where no compiler fuses them. Its gradient turns back."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        q, k, v = qkv.unbind(2)
        q, k = (_turn_into(x.new_empty(x.shape), x, cos, sin) for x in (q, k))
        # A view of the values would keep the unturned queries and keys alive.
        return q, k, v.clone()

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        gradient = dq.new_empty(*dq.shape[:2], 3, *dq.shape[2:])
        _turn_into(gradient[:, :, 0], dq, cos, -sin)
        _turn_into(gradient[:, :, 1], dk, cos, -sin)
        gradient[:, :, 2] = dv
        return gradient, None, None
