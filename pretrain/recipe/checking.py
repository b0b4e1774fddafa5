"""From merged settings to a checked recipe. An error names the key, and where its value is from."""

from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from data_pipeline.errors import UserError, unknown
from pretrain import plugins
from pretrain.network.config import PLACES
from pretrain.network.foreign import trust
from pretrain.objectives import objective_class
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Objective
from pretrain.objectives.stand_ins import is_plugin, stand_in_class
from pretrain.recipe.precedence import STARTS, Layer, Setting, is_stored
from pretrain.recipe.schema import BudgetSettings, Recipe

# The tables that a teacher cannot set for itself.
FROM_STUDENT = ("budget", "data")
NOISE_KEY = "objective.noise"


def known_keys(objective: type[Objective]) -> list[str]:
    keys = []
    for name, entry in Recipe.model_fields.items():
        table = objective if name == "objective" else entry.annotation
        if isinstance(table, type) and issubclass(table, BaseModel):
            keys += [f"{name}.{key}" for key in table.model_fields]
        elif name != "teacher":
            keys.append(name)
    return keys


def split_teacher(settings: Layer) -> tuple[Layer, Layer]:
    """Return the student's settings, and the teacher's without their prefix."""
    student: Layer = {}
    teacher: Layer = {}
    for key, setting in settings.items():
        if key.startswith("teacher."):
            teacher[key.removeprefix("teacher.")] = setting
        else:
            student[key] = setting
    return student, teacher


def validate(settings: Layer, *, trusted: bool = True) -> Recipe:
    """Check the settings, and make a recipe of them. Only `trusted` ones import their plug-in."""
    settings, teacher = split_teacher(settings)
    # A stored recipe says which noise its plug-in has.
    noise = settings.pop(NOISE_KEY, None)
    kind = str(settings["objective.kind"].value)
    if trusted or not is_plugin(kind):
        objective = objective_class(kind, has_blocks="objective.block_length" in settings)
        keys = known_keys(objective)
    elif noise is None:
        origin = settings["objective.kind"].origin
        raise UserError(f"{origin} has the unknown objective {kind!r}, and no {NOISE_KEY}")
    else:
        objective = stand_in_class(str(noise.value), distils=bool(teacher))
        keys = known_keys(objective) + [key for key in settings if key.startswith("objective.")]
    if noise is not None and noise.value != objective.noise:
        raise UserError(
            f"{noise.origin}: the noise of {kind} is {objective.noise}, and is not a setting"
        )
    settings = _with_modules(settings, trusted=trusted)
    _check_keys(settings, keys)
    tables = _tables(settings)
    try:
        tables["objective"] = objective.model_validate(tables["objective"])
    except ValidationError as invalid:
        raise _explained(invalid, settings, prefix="objective.") from None
    try:
        recipe = Recipe.model_validate(tables)
    except ValidationError as invalid:
        raise _explained(invalid, settings, prefix="") from None
    if not teacher:
        return recipe
    return recipe.model_copy(update={"teacher": _teacher_of(recipe, teacher, trusted)})


def _with_modules(settings: Layer, *, trusted: bool) -> Layer:
    """Gather the keys `modules.PLACE.NAME`. A class's defaults are stored, since they may change.

    A run's own settings stay as they are, so it resumes after a class has gained a setting.
    """
    own = {key: setting for key, setting in settings.items() if key.split(".")[0] == "modules"}
    tables: dict[str, dict[str, Any]] = {}
    for key, setting in own.items():
        place, _, name = key.partition(".")[2].partition(".")
        if place not in PLACES:
            raise UserError(f"{setting.origin}: {unknown('place of a module', place, PLACES)}")
        if not name or f"modules.{place}.kind" not in own:
            raise UserError(f"{setting.origin}: name the class in modules.{place}.kind")
        tables.setdefault(place, {})[name] = setting.value
    for place, table in tables.items() if trusted else ():
        kind = str(table.pop("kind"))
        chosen = plugins.chosen_settings(plugins.settings_of(trust(kind)), table, owner=kind)
        storable = {key for key in chosen if isinstance(chosen[key], int | float | str)}
        keys = table.keys() if is_stored(settings) else table.keys() | storable
        tables[place] = {"kind": kind} | {key: chosen[key] for key in sorted(keys)}
    others = {key: setting for key, setting in settings.items() if key not in own}
    return others | {"modules": next(iter(own.values()))._replace(value=tables)} if own else others


def _check_keys(settings: Layer, keys: list[str]) -> None:
    for key, setting in settings.items():
        if key in keys:
            continue
        containing = [known for known in keys if key in known.split(".")]
        if not containing:
            raise UserError(f"{setting.origin}: {unknown('key', key, keys)}")
        guesses = " or ".join(map(repr, containing))
        raise UserError(f"{setting.origin}: unknown key {key!r}; did you mean {guesses}?")


def _tables(settings: Layer) -> dict[str, Any]:
    """Nest the settings as the schema does, and make their paths absolute."""
    tables: dict[str, Any] = {}
    for key, setting in settings.items():
        table, _, name = key.rpartition(".")
        if table:
            tables.setdefault(table, {})[name] = setting.value
        else:
            tables[name] = setting.value
    loop = tables["loop"]
    loop_is_placed = settings["loop.start"].explicit or settings["loop.layers"].explicit
    if loop["max"] == 1 and not (loop_is_placed or loop.get("add_input") or loop.get("norm")):
        # A plain network is the same wherever the loop lies.
        loop.update(start=0, layers=1)
    if "loop" in tables.get("modules", {}):
        tables["loop"] = dict.fromkeys(["add_input", "norm", "gate"], False) | loop
    folders = tables.get("data", {}).get("folders")
    if isinstance(folders, list):
        tables["data"]["folders"] = [_absolute(str(folder)) for folder in folders]
    for key in STARTS:
        if isinstance(tables.get(key), str):
            tables[key] = _absolute(tables[key])
    return tables


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _explained(invalid: ValidationError, settings: Layer, prefix: str) -> UserError:
    problem = invalid.errors()[0]
    key = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if key not in settings:
        return UserError(reason)
    setting = settings[key]
    return UserError(f"{key} cannot be {setting.value!r} ({setting.origin}): {reason}")


def _teacher_of(student: Recipe, settings: Layer, trusted: bool) -> Recipe:
    objective = student.objective
    for key, setting in settings.items():
        if student.init_from or not isinstance(objective, Distillation):
            raise UserError(
                f"{setting.origin}: teacher.{key} is for a distillation without init_from"
            )
        if key.partition(".")[0] in FROM_STUDENT:
            raise UserError(
                f"{setting.origin}: a teacher has the student's data, and "
                "objective.teacher_share of its budget"
            )
    convention = {"budget.convention": Setting(student.budget.convention, "")}
    teacher = validate(settings | convention, trusted=trusted)
    if isinstance(teacher.objective, Distillation):
        raise UserError("objective.teacher is itself a distillation; train it, and use init_from")
    return teacher.model_copy(update={"budget": teacher_budget(student), "data": student.data})


def teacher_budget(student: Recipe) -> BudgetSettings:
    """Return the teacher's share. A budget in epochs or tokens is shared once it is in steps."""
    assert isinstance(student.objective, Distillation)
    share = Fraction(student.objective.teacher_share).limit_denominator(10**6)
    budget = student.budget
    if budget.flops:
        return budget.model_copy(update={"flops": max(1, int(budget.flops * share))})
    if budget.steps:
        steps = round(budget.steps * share / (1 - share))
        return budget.model_copy(update={"steps": max(1, steps)})
    return budget
