"""Merge the layers of settings into one checked recipe, and write or compare recipes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from data_pipeline.errors import UserError, unknown
from pretrain.objectives import objective_class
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

# These change how a run is carried out or watched, so a resumed run may change them. The data is
# compared by its fingerprint, wherever it lies.
_OPERATIONAL = (
    *("name", "size", "deterministic", "validation.count", "data.folders", "data.weights"),
    *("batch.micro", "batch.accumulation", "batch.micro_tokens", "model.vocab"),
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


def resolve(flags: RunFlags, ranks: int | None = 1) -> tuple[Recipe, DeepSpeedFile]:
    """Later wins: size, recipe, the user's file, flags.

    Concrete values in the DeepSpeed file replace presets, and must agree with the user's own.
    `ranks=None` stands for the recipe's `engine.gpus`.
    """
    layers = [*recipe_layers(flags.recipe), flags.layer()]
    defaults = {"size": "tiny", "budget.convention": "dense"}
    layers.insert(0, {key: Setting(value, "the default", False) for key, value in defaults.items()})
    size, convention = (str(_merge(layers)[key].value) for key in defaults)
    merged = _merge([size_layer(size, convention), *layers])
    deepspeed = DeepSpeedFile.read(flags.ds_config)
    from_deepspeed = deepspeed.layer(ranks or _validate(merged).engine.gpus)
    for key, setting in from_deepspeed.items():
        for rival in next((pair for pair in _ALTERNATIVES if key in pair), (key,)):
            if rival in merged and merged[rival].explicit:
                _require_agreement(key if rival == key else None, merged[rival], setting)
    return _validate(_merge([merged, from_deepspeed])), deepspeed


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
    return keys


def _validate(settings: Layer) -> Recipe:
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
    return recipe


def _values(recipe: Recipe) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_none=True)
    if recipe.optimizer.warmup_steps is not None:
        del values["optimizer"]["warmup"]
    return values


def to_toml(recipe: Recipe) -> str:
    import tomli_w

    return tomli_w.dumps(_values(recipe))


def read_resolved(path: Path) -> Recipe:
    """A run's recipe.toml. No preset is consulted, so a later change to one cannot alter it."""
    return _validate(recipe_layers(str(path.absolute()))[-1])


def differences(before: Recipe, now: Recipe) -> list[str]:
    """The changed settings that would change the result."""
    old, new = flatten(_values(before)), flatten(_values(now))
    return [
        f"{key} was {old.get(key, 'unset')}, and is now {new.get(key, 'unset')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and {key, key.partition(".")[0]}.isdisjoint(_OPERATIONAL)
    ]
