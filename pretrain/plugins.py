"""Finding a user's code by its name: "package.module:Name", or that of an entry point."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from data_pipeline.errors import UserError

OBJECTIVES = "dlm_pretrain.objectives"
TASKS = "dlm_pretrain.tasks"


def installed_names(group: str) -> set[str]:
    return set(entry_points(group=group).names)


def names_a_plugin(name: str, group: str) -> bool:
    return ":" in name or name in installed_names(group)


def import_plugin(name: str, group: str) -> Any:
    """This runs the plug-in's module, so the name must be the user's own word."""
    try:
        return resolve_name(name) if ":" in name else entry_points(group=group)[name].load()
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import {name} ({error}); install its package on every node, or put its "
            "folder on PYTHONPATH"
        ) from None
