"""GELU in its tanh form, which equals x * sigmoid(a x + b x^3)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_A = math.sqrt(8 / math.pi)
_B = 0.044715 * _A


def gelu(x: Tensor) -> Tensor:
    if x.is_cpu and x.element_size() > 2 and not torch.compiler.is_compiling():
        return _SigmoidGelu.apply(x)
    return F.gelu(x, approximate="tanh")


class _SigmoidGelu(torch.autograd.Function):
    """On a CPU, torch's kernel takes a slow tanh in each direction. This takes one sigmoid."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        a = x.new_full((), _A)
        gate = a.addcmul(x, x, value=_B).mul_(x).sigmoid_()
        y = x * gate
        if ctx.needs_input_grad[0]:
            slope = a.addcmul(x, x, value=3 * _B).mul_(y)
            ctx.save_for_backward(slope.addcmul_(slope, gate, value=-1).add_(gate))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy * ctx.saved_tensors[0]
