"""Which optimizer trains each weight, at what multiple of the rate, and with what decay."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from pretrain.network.config import NetworkConfig
from pretrain.recipe.schema import OptimizerSettings


class Treatment(NamedTuple):
    by_muon: bool
    lr_ratio: float
    weight_decay: float


def treatment(
    name: str, weight: nn.Parameter, settings: OptimizerSettings, network: NetworkConfig
) -> Treatment:
    if weight.ndim == 1:
        return Treatment(by_muon=False, lr_ratio=1.0, weight_decay=0.0)
    ratios = settings.lr_ratios(network.width)
    by_muon = False
    weight_decay = settings.weight_decay
    if network.layer_shape.matrix_of(name):
        by_muon = settings.kind == "muon"
        lr_ratio = ratios["blocks"]
    elif name == ("embedding.weight" if network.tie_embeddings else "output.weight"):
        lr_ratio = ratios["output"]
    elif name in ("embedding.weight", "positions.weight"):
        lr_ratio = ratios["embeddings"]
        if settings.embedding_weight_decay is not None:
            weight_decay = settings.embedding_weight_decay
    else:
        # The conditioning layers, whose inputs have one width in all networks.
        lr_ratio = 1.0
    return Treatment(by_muon=by_muon, lr_ratio=lr_ratio, weight_decay=weight_decay)


def parameter_groups(
    weights: Mapping[str, nn.Parameter], settings: OptimizerSettings, network: NetworkConfig
) -> list[dict[str, Any]]:
    """Weights that are treated alike share a group, since ZeRO flattens and sends each apart."""
    matrices_first = sorted(weights, key=lambda name: weights[name].ndim == 1)
    groups: dict[tuple[Treatment, int], list[nn.Parameter]] = {}
    for name in matrices_first:
        weight = weights[name]
        key = (treatment(name, weight, settings, network), weight.ndim)
        groups.setdefault(key, []).append(weight)
    return [{"params": members, **own._asdict()} for (own, _), members in groups.items()]
