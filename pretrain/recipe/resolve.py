"""Merge the layers of settings into one checked recipe, and write or compare recipes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from data_pipeline.errors import UserError, unknown
from pretrain.objectives import objective_class
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Objective
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.layers import (
    Layer,
    Setting,
    assignment_layer,
    data_layer,
    flatten,
    recipe_layers,
    size_layer,
)
from pretrain.recipe.schema import Recipe

# Setting one of a pair replaces whichever of the two an earlier layer set.
_ALTERNATIVES = (("budget.flops", "budget.steps"), ("optimizer.warmup", "optimizer.warmup_steps"))

_FROM_STUDENT = ("budget", "data")

# These change how a run is carried out or watched, so a resumed run may change them. The data and
# the initial model are compared by their fingerprints, wherever they lie.
_OPERATIONAL = (
    *("name", "size", "deterministic", "validation.count", "data.folders", "data.weights"),
    *("batch.micro", "batch.accumulation", "batch.micro_tokens", "model.vocab"),
    *("validation.samples", "init_from", "objective.teacher"),
    *("checkpoint", "log", "engine"),
)


@dataclass(frozen=True)
class RunFlags:
    """The run flags as they were typed, and any `settings` that a program adds to them."""

    recipe: str = "loopmdm"
    size: str | None = None
    data: Sequence[str] = ()
    flops: str | None = None
    ds_config: str = "zero2"
    assignments: Sequence[str] = ()
    settings: Layer = field(default_factory=dict)

    def layer(self) -> Layer:
        layer = self.settings | assignment_layer(self.assignments)
        named = data_layer(self.data)
        if self.size is not None:
            named["size"] = Setting(self.size, f"--size {self.size}")
        if self.flops is not None:
            named["budget.flops"] = Setting(self.flops, f"--flops {self.flops}")
        for key in named.keys() & layer.keys():
            _require_agreement(key, named[key], layer[key])
        return layer | named


def resolve(
    flags: RunFlags, ranks: int | None = 1, flops: int | None = None
) -> tuple[Recipe, DeepSpeedFile]:
    """Later wins: size, recipe, the user's file, flags.

    Concrete values in the DeepSpeed file replace presets, and must agree with the user's own.
    `ranks=None` stands for the recipe's `engine.gpus`. `flops` replaces any other budget.
    """
    merged = _over_size([*recipe_layers(flags.recipe), flags.layer()])
    deepspeed = DeepSpeedFile.read(flags.ds_config)
    from_deepspeed = deepspeed.layer(ranks or _validate(_with_teacher(merged)).engine.gpus)
    for key, setting in from_deepspeed.items():
        for rival in next((pair for pair in _ALTERNATIVES if key in pair), (key,)):
            if rival in merged and merged[rival].explicit:
                _require_agreement(key if rival == key else None, merged[rival], setting)
    budget = {} if flops is None else {"budget.flops": Setting(flops, "the comparison")}
    return _validate(_with_teacher(_merge([merged, from_deepspeed, budget]))), deepspeed


def _over_size(layers: Sequence[Layer]) -> Layer:
    """Merge the layers over the size that they name. `scale.KEY` multiplies the size's value."""
    defaults = {"size": "tiny", "budget.convention": "dense"}
    layers = [
        {key: Setting(value, "the default", False) for key, value in defaults.items()},
        *layers,
    ]
    chosen = _merge(layers)
    base = size_layer(*(str(chosen[key].value) for key in defaults))
    if "data.folders" in chosen:
        base.pop("model.vocab", None)  # A size's vocabulary is only for planning without data.
    scaled = {key.removeprefix("scale."): chosen[key] for key in chosen if key.startswith("scale.")}
    for key, factor in scaled.items():
        value = base[key].value if key in base else None
        if not (isinstance(value, int | float) and isinstance(factor.value, int | float)):
            raise UserError(
                f"scale.{key} ({factor.origin}) must be a number, for a number of the size"
            )
        base[key] = Setting(type(value)(value * factor.value), factor.origin, False)
    return {
        key: value for key, value in _merge([base, *layers]).items() if not key.startswith("scale.")
    }


def _with_teacher(settings: Layer) -> Layer:
    """Add the `teacher.*` keys: the teacher's recipe, under what the user chose for the student."""
    objective = objective_class(str(settings["objective.kind"].value))
    if "init_from" in settings or not issubclass(objective, Distillation):
        return settings
    own, given = _split_teacher(settings)
    shared = {
        key: setting
        for key, setting in own.items()
        if key == "size"
        or (setting.explicit and key.partition(".")[0] not in ("name", "objective"))
    }
    named = own.get("objective.teacher", Setting(objective.model_fields["teacher"].default, ""))
    # A resolved recipe spells its teacher out, and no longer needs the file that it came from.
    layers = recipe_layers("mdlm" if "objective.kind" in given else str(named.value))
    teacher = _over_size([*layers, shared, given])
    return settings | {
        f"teacher.{key}": setting
        for key, setting in teacher.items()
        if key.partition(".")[0] not in _FROM_STUDENT
    }


def _split_teacher(settings: Layer) -> tuple[Layer, Layer]:
    own = {key: setting for key, setting in settings.items() if not key.startswith("teacher.")}
    return own, {key.removeprefix("teacher."): settings[key] for key in settings if key not in own}


def _teacher_of(student: Recipe, settings: Layer) -> Recipe:
    objective, budget = student.objective, student.budget
    for key, setting in settings.items():
        if student.init_from or not isinstance(objective, Distillation):
            raise UserError(
                f"{setting.origin}: teacher.{key} is for a distillation without init_from"
            )
        if key.partition(".")[0] in _FROM_STUDENT:
            raise UserError(
                f"{setting.origin}: a teacher has the student's data, and "
                "objective.teacher_share of its budget"
            )
    assert isinstance(objective, Distillation)
    share = Fraction(objective.teacher_share).limit_denominator(10**6)
    if budget.flops:
        part = {"flops": max(1, int(budget.flops * share))}
    else:
        part = {"steps": max(1, round((budget.steps or 1) * share / (1 - share)))}
    teacher = _validate(settings | {"budget.convention": Setting(budget.convention, "")})
    if isinstance(teacher.objective, Distillation):
        raise UserError("objective.teacher is itself a distillation; train it, and use init_from")
    return teacher.model_copy(
        update={"budget": teacher.budget.model_copy(update=part), "data": student.data}
    )


def _require_agreement(key: str | None, first: Setting, second: Setting) -> None:
    if key is None or _normal(key, first.value) != _normal(key, second.value):
        own = (
            first.origin if first.origin.startswith("--") else f"{first.value!r} in {first.origin}"
        )
        advice = 'drop one, or write "auto" in the JSON' if '"' in second.origin else "drop one"
        raise UserError(f"{own} contradicts {second.origin}; {advice}")


def _normal(key: str, value: Any) -> Any:
    """The value as the schema reads it, so that "1e-3" and 0.001 agree."""
    table, _, name = key.rpartition(".")
    owner: Any = Recipe.model_fields[table].annotation if table else Recipe
    try:
        return TypeAdapter(owner.model_fields[name].rebuild_annotation()).validate_python(value)
    except ValidationError:
        return value


def _merge(layers: Iterable[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for first, second in _ALTERNATIVES:
            if first in layer and second in layer:
                raise UserError(
                    f"{first} ({layer[first].origin}) and {second} ({layer[second].origin}) "
                    "exclude each other; give one"
                )
            if first in layer or second in layer:
                merged = {key: value for key, value in merged.items() if key not in (first, second)}
        kinds = [
            each["objective.kind"].value for each in (merged, layer) if "objective.kind" in each
        ]
        if len(kinds) == 2 and kinds[0] != kinds[1]:
            merged = {
                key: value for key, value in merged.items() if not key.startswith("objective.")
            }
        merged = merged | layer
    return merged


def known_keys(objective: type[Objective]) -> list[str]:
    keys = []
    for name, entry in Recipe.model_fields.items():
        table = objective if name == "objective" else entry.annotation
        is_table = isinstance(table, type) and issubclass(table, BaseModel)
        keys += [f"{name}.{key}" for key in table.model_fields] if is_table else [name]  # type: ignore[union-attr]
    return [key for key in keys if key != "teacher"]


def _validate(settings: Layer) -> Recipe:
    settings, teacher = _split_teacher(settings)
    objective = objective_class(str(settings["objective.kind"].value))
    keys = known_keys(objective)
    tables: dict[str, Any] = {}
    for key, setting in settings.items():
        if key not in keys:
            inside = [known for known in keys if key in known.split(".")]
            error = f"unknown key {key!r}; did you mean {' or '.join(map(repr, inside))}?"
            raise UserError(f"{setting.origin}: {error if inside else unknown('key', key, keys)}")
        table, _, name = key.rpartition(".")
        (tables.setdefault(table, {}) if table else tables)[name] = setting.value
    loop = tables["loop"]
    if loop["max"] == 1 and not (
        settings["loop.start"].explicit or settings["loop.layers"].explicit
    ):
        loop.update(start=0, layers=1)  # A plain network is the same wherever the loop lies.
    if isinstance(folders := tables.get("data", {}).get("folders"), list):
        tables["data"]["folders"] = [str(Path(str(f)).expanduser().absolute()) for f in folders]
    if isinstance(tables.get("init_from"), str):
        tables["init_from"] = str(Path(tables["init_from"]).expanduser().absolute())
    prefix = "objective."
    try:
        tables["objective"], prefix = objective.model_validate(tables["objective"]), ""
        recipe = Recipe.model_validate(tables)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        key = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if key not in settings:
            raise UserError(reason) from None
        value, origin, _ = settings[key]
        raise UserError(f"{key} cannot be {value!r} ({origin}): {reason}") from None
    return (
        recipe.model_copy(update={"teacher": _teacher_of(recipe, teacher)}) if teacher else recipe
    )


def _values(recipe: Recipe) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_none=True)
    if recipe.optimizer.warmup_steps is not None:
        del values["optimizer"]["warmup"]
    if recipe.teacher is not None:
        values["teacher"] = {
            k: v for k, v in _values(recipe.teacher).items() if k not in _FROM_STUDENT
        }
    return values


def to_toml(recipe: Recipe) -> str:
    import tomli_w

    return tomli_w.dumps(_values(recipe))


def read_resolved(path: Path) -> Recipe:
    """A run's recipe.toml. No preset is consulted, so a later change to one cannot alter it."""
    return _validate(recipe_layers(str(path.absolute()))[-1])


def result_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that decide the result, by dotted key."""
    return {
        key: value
        for key, value in flatten(_values(recipe)).items()
        if {own := key.removeprefix("teacher."), own.partition(".")[0]}.isdisjoint(_OPERATIONAL)
    }


def differences(before: Recipe, now: Recipe) -> list[str]:
    old, new = result_settings(before), result_settings(now)
    return [
        f"{key} was {old.get(key, 'unset')}, and is now {new.get(key, 'unset')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
