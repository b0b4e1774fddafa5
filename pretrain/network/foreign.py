"""An MLP from another package, in the place of ours.

A stored config names its class, and whoever wrote the file chose that name. So building a network
imports nothing: only `trust` does, on the user's own word.
"""

import json
from collections.abc import Callable
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from data_pipeline.errors import UserError
from pretrain.network.config import ForeignMlp, LayerShape, NetworkConfig

_TRUSTED: dict[str, Callable[..., nn.Module]] = {}


def trust(kind: str) -> Callable[..., nn.Module]:
    """Import "package.module:Class", and let this process build networks with it."""
    if ":" not in kind:
        raise UserError(f'name the MLP as "package.module:Class", and not as {kind!r}')
    try:
        found = resolve_name(kind)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import the MLP {kind} ({error}); install its package on every node, or put "
            "its folder on PYTHONPATH"
        ) from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"{kind} is not a subclass of torch.nn.Module")
    _TRUSTED[kind] = found
    return found


def trusted_class(kind: str) -> Callable[..., nn.Module]:
    if kind not in _TRUSTED:
        raise UserError(
            f"this network's MLP is {kind}; if you trust that package and it is installed, "
            "pass --trust-code to sample, eval or export"
        )
    return _TRUSTED[kind]


def require_same_mlp(network: NetworkConfig, *, trained: NetworkConfig, name: str) -> None:
    now, before = network.mlp, trained.mlp
    fits = now.fits(before) if now and before else now is before
    if not fits:
        raise UserError(
            f"the MLP of {name} is {before or 'the usual one'}, and this run's is "
            f"{now or 'the usual one'}; give both the same model.mlp, with the same code"
        )


def _weights_alone(mlp: ForeignMlp) -> nn.Module:
    """Return a module that has the MLP's weights under their names, and computes nothing."""
    root = nn.Module()
    for name, shape in mlp.shapes:
        *path, leaf = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_parameter(leaf, nn.Parameter(torch.empty(shape)))
    return root


class ForeignFeedForward(nn.Module):
    """It gives the other package's `module` the states [N, d], in the type of its weights."""

    def __init__(self, mlp: ForeignMlp, shape: LayerShape) -> None:
        super().__init__()
        if mlp.without_code:
            self.module = _weights_alone(mlp)
        else:
            settings = json.loads(mlp.settings)
            self.module = trusted_class(mlp.kind)(shape.width, shape.mlp_width, **settings)

    def forward(self, x: Tensor) -> Tensor:
        weights = list(self.module.parameters())
        # ZeRO needs a gradient for every weight, and in one order on all ranks, even for an expert
        # that no token chose. This zero comes first, so the backward pass reaches it last.
        zero = 0 * sum(weight.flatten()[0] for weight in weights) if self.training else 0
        states = x.flatten(0, -2).to(weights[0].dtype)
        transformed = self.module(states) if len(states) else states
        return (transformed + zero).reshape(x.shape)
