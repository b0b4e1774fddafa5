"""One file per method. The recipe's `objective.kind` names the file, which sets OBJECTIVE.

It may also name a plug-in: a class in the user's own package.
"""

import pkgutil
from functools import cache
from importlib import import_module

from data_pipeline.errors import UserError, unknown
from pretrain import plugins
from pretrain.objectives.interface import Objective


@cache
def objective_classes() -> dict[str, type[Objective]]:
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    return {
        name: module.OBJECTIVE for name, module in modules.items() if "OBJECTIVE" in vars(module)
    }


def objective_class(kind: str) -> type[Objective]:
    """Imports a plug-in. For a kind that a stored file names, see `stand_ins`."""
    if kind in objective_classes():
        return objective_classes()[kind]
    if not plugins.names_a_plugin(kind, plugins.OBJECTIVES):
        known = [*objective_classes(), *plugins.installed_names(plugins.OBJECTIVES)]
        raise unknown("objective.kind", kind, known)
    found = plugins.import_plugin(kind, plugins.OBJECTIVES)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"{kind} is not an objective; subclass one from pretrain.extend")
    missing = sorted(found.__abstractmethods__) + ([] if hasattr(found, "noise") else ["noise"])
    if missing:
        raise UserError(f"the objective {kind} must define {' and '.join(missing)}")
    return found
