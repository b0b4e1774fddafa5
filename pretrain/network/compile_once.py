"""Compiling a function once, whatever the number of positions that it is given."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# One graph for each kind of call, such as online or target, first or last block, and the rows.
_MOST_GRAPHS = 128
# torch would make graphs of their own for the sizes 0 and 1.
_SMALLEST_SIZE = 2


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    # That cache's key leaves out the attention back end, so it could give another run's kernel.
    torch._functorch.config.enable_autograd_cache = False
    # This optimisation makes one graph for fewer than 4,096 positions, and another for more.
    options: dict[str, Any] = {"triton.mix_order_reduction": False}
    known = torch._inductor.list_options()
    supported = {name: value for name, value in options.items() if name in known}
    return torch.compile(function, dynamic=False, options=supported)


def call_compiled(function: Callable[..., Any], *arguments: Any, varying: Iterable[Tensor]) -> Any:
    """The first dimension of the `varying` arguments may change from call to call."""
    for tensor in varying:
        if len(tensor) < _SMALLEST_SIZE:
            return function(*arguments)
        torch._dynamo.mark_dynamic(tensor, 0)
    return _compiled(function)(*arguments)


def enough_to_compile(positions: Tensor) -> Tensor:
    """With position 0 appended until a block runs compiled.

    An uncompiled block gives its gradients in another order, and all ranks must keep to one.
    """
    return F.pad(positions, (0, max(0, _SMALLEST_SIZE - len(positions))))
