"""One file per method. The recipe's `objective.kind` names the file, which sets OBJECTIVE."""

import pkgutil
from functools import cache
from importlib import import_module

from data_pipeline.errors import unknown
from pretrain.objectives.interface import Objective


@cache
def objective_classes() -> dict[str, type[Objective]]:
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    return {
        name: module.OBJECTIVE for name, module in modules.items() if "OBJECTIVE" in vars(module)
    }


def objective_class(kind: str) -> type[Objective]:
    if kind not in objective_classes():
        raise unknown("objective.kind", kind, objective_classes())
    return objective_classes()[kind]
