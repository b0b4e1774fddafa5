"""The schedule of both discrete processes: a token survives to time t with probability alpha_t."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pretrain.draws import Floats

EPSILON = 1e-3
MIN_TRAINING_TIME = 1e-3

Array = TypeVar("Array", Floats, Tensor, float)


def at_positions(values: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    """View values for each row [B], or for each position, in the shape [B, L]."""
    return np.broadcast_to(values[:, None] if values.ndim == 1 else values, like.shape)


def training_time(u: Array) -> Array:
    return MIN_TRAINING_TIME + (1 - MIN_TRAINING_TIME) * u


def alpha(t: Array) -> Array:
    return 1 - (1 - EPSILON) * t


def sigma(t: Floats) -> Floats:
    """Return the network's time input, -log alpha_t."""
    return -np.log1p(-(1 - EPSILON) * t)
