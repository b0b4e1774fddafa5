"""Finding a user's code by its name: "package.module:Name", or that of an entry point."""

import ast
import inspect
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from data_pipeline.errors import UserError, unknown

OBJECTIVES = "dlm_pretrain.objectives"
SAMPLERS = "dlm_pretrain.samplers"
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


def settings_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A sampler's or a task's settings are its keyword-only parameters. These are the defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def chosen_settings(
    defaults: Mapping[str, Any], given: Mapping[str, Any], *, owner: str
) -> dict[str, Any]:
    """Return the given values over the defaults. Each must be of its default's type."""
    chosen = dict(defaults)
    for key, value in given.items():
        if not defaults:
            raise UserError(f"{owner} has no settings, so it cannot take {key}")
        if key not in defaults:
            raise unknown(f"setting of {owner}", key, defaults)
        kind = type(defaults[key])
        if kind is float and type(value) is int:
            value = float(value)
        if kind in (bool, int, float, str) and type(value) is not kind:
            raise UserError(
                f"{key} of {owner} takes a value like {defaults[key]!r}, and not {value!r}"
            )
        chosen[key] = value
    for key, value in chosen.items():
        if value is inspect.Parameter.empty:
            raise UserError(f"{owner} needs a value for its setting {key}")
    return chosen


def source_files(name: str, group: str) -> list[Path]:
    """Return the files of a plug-in's package, and of the user's other modules that it imports.

    Nothing is run to find them. Installed libraries and this package are left out.
    """
    target = name if ":" in name else entry_points(group=group)[name].value
    own = target.partition(":")[0].partition(".")[0]
    installed = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]
    files: list[Path] = []
    waiting = [own]
    seen = {own, "pretrain", "data_pipeline"}
    while waiting:
        package = waiting.pop()
        for place in _places_of(package):
            if package != own and any(map(place.is_relative_to, installed)):
                continue
            for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
                files.append(file)
                new = set(_imported_by(file)) - seen
                waiting += sorted(new)
                seen |= new
    return files


def _places_of(package: str) -> list[Path]:
    with suppress(ImportError, ValueError):
        spec = find_spec(package)
        if spec is not None and spec.submodule_search_locations:
            return list(map(Path, spec.submodule_search_locations))
        if spec is not None and spec.has_location and spec.origin:
            return [Path(spec.origin)]
    return []


def _imported_by(file: Path) -> Iterator[str]:
    """Top-level names. A file that does not parse gets its error when it is imported."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
