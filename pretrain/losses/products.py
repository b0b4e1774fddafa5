"""A matmul that adds its result to a float32 sum, without a tensor in between."""

import logging
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _widens_in_the_matmul(total.device, left.dtype):
        _add_widened(total, left, right)
    else:
        total += left @ right


# As an operator of its own, it stays in place in a compiled graph. `torch.library.custom_op`
# would add tens of microseconds to each of a step's thousands of calls.
torch.library.define("dlm::add_product", "(Tensor(a!) total, Tensor left, Tensor right) -> ()")
torch.library.impl("dlm::add_product", "default", _add_product)
torch.library.register_fake("dlm::add_product", lambda total, left, right: None)
add_product = torch.ops.dlm.add_product.default


def _add_widened(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@cache
def _widens_in_the_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether half-precision factors can be added to a float32 sum. Only some GPUs can do that.

    The trial's numbers are small integers, so its right result is exact.
    """
    numbers = (torch.arange(64 * 64, device=device) % 7 - 3.0).view(64, 64)
    total = numbers.clone()
    try:
        _add_widened(total, numbers.to(dtype).T, numbers.to(dtype))
    except (RuntimeError, TypeError):
        return False
    is_right = torch.equal(total, numbers + numbers.T @ numbers)
    if not is_right:
        logger.warning("matmuls with a float32 result are wrong here, so they are not used")
    return is_right
