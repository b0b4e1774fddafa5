"""One file per method. The recipe's `objective.kind` names the file, which sets OBJECTIVE."""

import pkgutil
from importlib import import_module

from data_pipeline.errors import unknown
from pretrain.objectives.interface import Objective


def objective_class(kind: str) -> type[Objective]:
    modules = (
        import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    known = {
        module.__name__.rpartition(".")[2]: module.OBJECTIVE
        for module in modules
        if hasattr(module, "OBJECTIVE")
    }
    if kind not in known:
        raise unknown("objective.kind", kind, known)
    return known[kind]
