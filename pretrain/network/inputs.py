"""What the network is called with, in training, validation, sampling and an export alike."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data_pipeline.errors import UserError


@dataclass(frozen=True)
class Inputs:
    """A batch of B rows of L tokens, as the network is shown it."""

    # [B, L]. Embeddings [B, L, d] may stand in their place.
    ids: Tensor
    # The padding mask [B, K], where K counts the cached tokens too. It may instead number the texts
    # that are packed in a row, from 1. A token then sees only its own text.
    attended: Tensor | None = None
    # The noise level [B] or [B, L]. Only a network with time conditioning reads it.
    sigma: Tensor | None = None
    # With these weights [B, L, k], the ids are [B, L, k] too, and their embeddings are mixed.
    mixture: Tensor | None = None
    # [B, L]. In block diffusion each block sees the earlier ones of these. Others ignore them.
    # A network that drafts then gives the states of both halves, [B, 2L, d].
    clean: Tensor | None = None
    # [B, K]. They are 0, 1, 2... unless given.
    position_ids: Tensor | None = None
    # Who sees whom [B, L, K], in place of the network's pattern, its documents and any padding.
    sees: Tensor | None = None
    # The hidden states [B, L, d] of the call before, for a network with a state. None gives zeros.
    previous: Tensor | None = None

    @classmethod
    def of(
        cls,
        ids: NDArray[np.int64],
        attended: NDArray[np.bool_] | None,
        sigma: NDArray[np.float64] | None = None,
        clean: NDArray[np.int64] | None = None,
    ) -> "Inputs":
        if sigma is not None:
            require_shape("the times", sigma, ids.shape[: max(1, min(sigma.ndim, 2))])
        return cls(
            ids=torch.from_numpy(ids),
            attended=None if attended is None else torch.from_numpy(attended),
            sigma=None if sigma is None else torch.from_numpy(sigma).float(),
            clean=None if clean is None else torch.from_numpy(clean),
        )

    def select(self, rows: Tensor) -> "Inputs":
        given = {name: part[rows] for name, part in vars(self).items() if part is not None}
        return replace(self, **given)

    @property
    def tokens(self) -> Tensor | None:
        """The ids [B, L]. A mixture counts as its heaviest token, and embeddings have none."""
        if self.mixture is not None:
            return self.ids.gather(2, self.mixture.argmax(2, keepdim=True))[..., 0]
        return None if self.ids.is_floating_point() else self.ids


def require_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    """numpy would broadcast or index many a wrong shape without complaint."""
    if np.shape(array) != shape:
        unit = "row" if len(shape) == 1 else "position"
        raise UserError(
            f"the objective gave {name} the shape {list(np.shape(array))}; give one value for "
            f"each {unit}, which is {list(shape)}"
        )


def to_device(value: Any, device: torch.device) -> Any:
    """Return a tensor, or an example of tensors, on the device, without waiting for the copies."""
    if isinstance(value, Tensor):
        pinned = value.pin_memory() if device.type == "cuda" else value
        return pinned.to(device, non_blocking=True)
    if is_dataclass(value) and not isinstance(value, type):
        moved = {part.name: to_device(getattr(value, part.name), device) for part in fields(value)}
        return replace(value, **moved)
    if isinstance(value, dict):
        return {key: to_device(part, device) for key, part in value.items()}
    if isinstance(value, list | tuple):
        # A named tuple is built from its parts by `_make`.
        rebuild = getattr(value, "_make", type(value))
        return rebuild([to_device(part, device) for part in value])
    return value
