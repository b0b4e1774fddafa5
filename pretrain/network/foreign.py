"""Another package's modules, in the place of ours or beside them.

A stored config names their classes, and whoever wrote the file chose those names. So building a
network imports nothing: only `trust` does, on the user's own word.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.errors import UserError
from pretrain.network.config import ForeignModule, NetworkConfig
from pretrain.plugins import import_plugin

_TRUSTED: dict[str, type[nn.Module]] = {}


def trust(kind: str) -> type[nn.Module]:
    """Import "package.module:Class", and let this process build networks with it."""
    if ":" not in kind:
        raise UserError(f'name a module as "package.module:Class", and not as {kind!r}')
    found = import_plugin(kind, group="")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"{kind} is not a subclass of torch.nn.Module")
    _TRUSTED[kind] = found
    return found


def trusted_class(kind: str) -> type[nn.Module]:
    if kind not in _TRUSTED:
        raise UserError(f"this network needs {kind}; name it under [modules] in your recipe")
    return _TRUSTED[kind]


def positional_names(method: Callable[..., Any]) -> list[str]:
    """Return the parameters after `self`, by whose names a module asks for what it needs."""
    _, *parameters = inspect.signature(method).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def sizes_offered(config: NetworkConfig) -> dict[str, float]:
    names = ("width", "mlp_width", "heads", "vocab", "length", "dropout")
    sizes = {name: getattr(config, name) for name in names}
    return sizes | {"head_width": config.layer_shape.head_width}


def require_same_modules(network: NetworkConfig, *, trained: NetworkConfig, name: str) -> None:
    for place in sorted({each.place for each in network.modules + trained.modules}):
        now = network.module(place)
        before = trained.module(place)
        if now is None or before is None or not now.is_named_as(before):
            raise UserError(
                f"modules.{place} of {name} is {before or 'unset'}, and this run's is "
                f"{now or 'unset'}; give both the same"
            )
        if not now.computes_as(before):
            raise UserError(
                f"{now.kind} has other weights, FLOPs or outputs than when {name} was trained; "
                "restore its code, and give the changed module a new name"
            )


def _weights_alone(own: ForeignModule) -> nn.Module:
    """Return a module that has the weights under their names, and computes nothing."""
    root = nn.Module()
    for weight in own.weights:
        *path, leaf = weight.name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_parameter(leaf, nn.Parameter(torch.empty(weight.shape)))
    return root


class Foreign(nn.Module):
    """It gives the other package's `module` what that names, in the type of its weights."""

    def __init__(
        self, own: ForeignModule, config: NetworkConfig, attention: Callable[..., nn.Module]
    ) -> None:
        super().__init__()
        self.own = own
        # Where the module's own losses go, while `own_losses` collects them.
        self.losses: list[Tensor] | None = None
        if own.without_code:
            self.module = _weights_alone(own)
            return
        build = trusted_class(own.kind)
        sizes = sizes_offered(config)
        arguments = {
            name: attention(config) if name == "attention" else sizes[name]
            for name in positional_names(build.__init__)
        }
        self.module = build(**arguments, **json.loads(own.settings))

    def forward(
        self, x: Tensor, context: Any = None, output_positions: None = None, **offered: Any
    ) -> Tensor:
        """A network with such a module computes all positions in every layer."""
        weights = list(self.module.parameters())
        # ZeRO needs a gradient for every weight, and in one order on all ranks, even for an expert
        # that no token chose. This zero comes first, so the backward pass reaches it last.
        zero = 0 * sum(weight.flatten()[0] for weight in weights) if self.training else 0
        given = x.to(weights[0].dtype) if weights else x
        offered |= {"context": context}
        if "attended" in self.own.takes:
            offered["attended"] = _attended(x, context.segments)
        result = self.module(given, *(_as_type(offered[name], given) for name in self.own.takes))
        y, loss = result if isinstance(result, tuple) else (result, None)
        if loss is not None and self.losses is not None and torch.is_grad_enabled():
            self.losses.append(loss.to(x.dtype))
        y = (y + zero).to(x.dtype)
        # The residual stream keeps the digits that half precision has rounded off.
        return y + (x - given).detach() if self.own.place == "layer" else y


def _attended(x: Tensor, segments: Tensor | None) -> Tensor:
    if segments is None:
        return x.new_ones(x.shape[:2], dtype=torch.bool)
    return segments[:, -x.shape[1] :] != 0


def _as_type(value: Any, like: Tensor) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(like.dtype)
    return value


@contextmanager
def own_losses(network: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the losses [B] that modules return in forward passes, but not in recomputed ones."""
    losses: list[Tensor] = []
    modules = [module for module in network.modules() if isinstance(module, Foreign)]
    for module in modules:
        module.losses = losses
    try:
        yield losses
    finally:
        for module in modules:
            module.losses = None
