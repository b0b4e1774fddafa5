"""One file for each kind of noise, which sets NOISE. An objective names its kind in `noise`."""

import pkgutil
from functools import cache
from importlib import import_module

from data_pipeline.errors import unknown
from pretrain.noise_kinds.kind import NoiseKind

__all__ = ["NoiseKind", "noise_kind", "noise_kinds", "noise_modules"]


@cache
def noise_modules() -> dict[str, NoiseKind]:
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    modules = [import_module(f"{__name__}.{name}") for name in names]
    return {module.__name__: module.NOISE for module in modules if "NOISE" in vars(module)}


@cache
def noise_kinds() -> dict[str, NoiseKind]:
    return {kind.name: kind for kind in noise_modules().values()}


def noise_kind(name: str) -> NoiseKind:
    if name not in noise_kinds():
        raise unknown("noise", name, noise_kinds())
    return noise_kinds()[name]
