"""Merge the layers of settings into one checked recipe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from data_pipeline.errors import UserError
from pretrain.formats.model_folder import find_model
from pretrain.formats.record import RunRecord, read_record
from pretrain.formats.run_folder import RunFolder, default_name, default_out
from pretrain.network.config import LAYER_KINDS
from pretrain.objectives import objective_class
from pretrain.objectives.distillation import Distillation
from pretrain.recipe.checking import FROM_STUDENT, known_keys, split_teacher, validate
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.precedence import (
    STARTS,
    Layer,
    Setting,
    assignment_layer,
    data_layer,
    is_stored,
    layer_of,
    preset_layer,
    recipe_layers,
    size_layer,
)
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import recipe_of

BUDGETS = ("budget.flops", "budget.steps", "budget.epochs", "budget.tokens")
# Setting one key of a group replaces whichever of them an earlier layer set.
_ALTERNATIVES = (BUDGETS, ("optimizer.warmup", "optimizer.warmup_steps"), STARTS)
RIVALS = {key: set(group) - {key} for group in _ALTERNATIVES for key in group}
_DEFAULTS = {"size": "tiny", "preset": "paper", "budget.convention": "dense"}
_NO_LOOP = {
    "loop.start": 0,
    "loop.layers": 1,
    "loop.max": 1,
    "loop.add_input": False,
    "loop.norm": False,
}
# The fields of a network that decide which tensors it has, and what they mean.
SHAPE = (
    "layers",
    "width",
    "heads",
    "kv_heads",
    "head_width",
    "mlp_width",
    "block",
    "tie_embeddings",
    "attention_bias",
    "qk_norm",
    "norm_eps",
    "positions",
    "rope_base",
    "rope_scaling",
)
# These change nothing once weights are loaded, but the size's own may not go with the shape.
_INITIALISATIONS = ("local_init", "neighbour_init", "unit_init")
FOR_IMPORTS = "finetune"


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
    preset: str | None = None
    out: Path | None = None

    def layer(self) -> Layer:
        layer = self.settings | assignment_layer(self.assignments)
        named = data_layer(self.data)
        if self.size is not None:
            named["size"] = Setting(self.size, f"--size {self.size}")
        if self.preset is not None:
            named["preset"] = Setting(self.preset, f"--preset {self.preset}")
        if self.flops is not None:
            named["budget.flops"] = Setting(self.flops, f"--flops {self.flops}")
        for key in named.keys() & layer.keys():
            _require_agreement(key, named[key], layer[key])
        return layer | named


class Inherited(NamedTuple):
    """What a run takes from the model that `init_from` names, unless the user sets it."""

    settings: Layer
    was_pretrained_elsewhere: bool = False


def resolve(
    flags: RunFlags, ranks: int | None = 1, flops: int | None = None
) -> tuple[Recipe, DeepSpeedFile]:
    """Merge the size, preset, shape of `init_from`, recipe, user's file and flags. Later wins.

    Concrete values in the DeepSpeed file replace presets, and must agree with the user's own.
    `ranks=None` stands for the recipe's `engine.gpus`. `flops` replaces any other budget.
    """
    merged = _over_size([*recipe_layers(flags.recipe), flags.layer()], flags.out)
    deepspeed = DeepSpeedFile.read(flags.ds_config)
    from_deepspeed = deepspeed.layer(ranks or validate(_with_teacher(merged)).engine.gpus)
    chosen = {key: setting for key, setting in merged.items() if setting.explicit}
    for key, setting in from_deepspeed.items():
        if key in chosen:
            _require_agreement(key, chosen[key], setting)
        for rival in chosen.keys() & RIVALS.get(key, ()):
            raise _contradiction(chosen[rival], setting)
    layers = [merged, from_deepspeed]
    if flops is not None:
        layers.append({"budget.flops": Setting(flops, "the comparison")})
    return validate(_with_teacher(_merge(layers))), deepspeed


def run_folder(flags: RunFlags, ranks: int | None) -> RunFolder:
    """Return the folder that --out names, or else the one that is named after the recipe."""
    if flags.out:
        return RunFolder(flags.out)
    recipe, _ = resolve(flags, ranks)
    return RunFolder(default_out(default_name(recipe.name, recipe.size, recipe.preset)))


def recipe_name(flags: RunFlags) -> str:
    """Return the name that the run will have, for which no other setting need be resolved."""
    return str(_merge([*recipe_layers(flags.recipe), flags.layer()])["name"].value)


def _over_size(layers: Sequence[Layer], out: Path | None = None) -> Layer:
    """Merge the layers over the size and preset that they name. `scale.KEY` multiplies those.

    A run's own settings take nothing from either, so a later change to one cannot alter the run.
    """
    defaults = layer_of(_DEFAULTS, "the default", explicit=False)
    named = _merge(layers)
    start = Inherited({})
    if "init_from" in named:
        start = _inherited_from(Path(str(named["init_from"].value)).expanduser(), out)
    from_model = dict(start.settings)
    if "size" in named:
        from_model.pop("model.length", None)
    layers = [defaults | {key: from_model[key] for key in from_model.keys() & defaults}, *layers]
    chosen = _merge(layers)
    base = size_layer(str(chosen["size"].value), convention=str(chosen["budget.convention"].value))
    base = _merge([base, _preset_for(chosen, start), from_model])
    if "data.folders" in chosen:
        base.pop("model.vocab", None)  # A size's vocabulary is only for planning without data.
    scaled = {key.removeprefix("scale."): chosen[key] for key in chosen if key.startswith("scale.")}
    for key, factor in scaled.items():
        if factor.explicit and key in chosen and "continue_from" in chosen:
            raise UserError(f"scale.{key} has no effect, since {chosen[key].origin} sets {key}")
        value = base[key].value if key in base else None
        if not (isinstance(value, int | float) and isinstance(factor.value, int | float)):
            raise UserError(
                f"scale.{key} ({factor.origin}) must be a number, for a number of the size"
            )
        base[key] = Setting(type(value)(value * factor.value), factor.origin, explicit=False)
    if stored := next(filter(is_stored, layers), None):
        base = {key: base[key] for key in base if _is_open(key, stored, chosen)}
        chosen = {key: chosen[key] for key in chosen if not _is_open(key, stored, chosen)}
    return _with_aligned_mlp(_without_table(_merge([base, chosen]), "scale"))


def _with_aligned_mlp(settings: Layer) -> Layer:
    """Round the usual MLP width up to the size's `mlp_multiple`. Only the result is stored."""
    multiple = settings.pop("mlp_multiple", None)
    if multiple is None or "model.mlp_width" in settings:
        return settings
    block = settings["model.block"].value if "model.block" in settings else "dit"
    width = _normal("model.width", settings["model.width"].value)
    # The schema will say what is wrong with any other value.
    if block not in list(LAYER_KINDS) or not isinstance(width, int):
        return settings
    usual = LAYER_KINDS[block].usual_mlp_width(width)
    if padding := -usual % multiple.value:
        settings["model.mlp_width"] = multiple._replace(value=usual + padding)
    return settings


def _is_open(key: str, stored: Layer, chosen: Layer) -> bool:
    """Say whether a key belongs to a part of the method that is added to a run's own settings."""
    if key.startswith("objective."):
        return (
            key not in chosen and chosen["objective.kind"].value != stored["objective.kind"].value
        )
    if key in _NO_LOOP:
        # A plain network is stored with this loop, which nobody chose.
        had_none = all(stored[each].value == value for each, value in _NO_LOOP.items())
        has_one = chosen["loop.max"].value != 1
        return had_none and has_one and key != "loop.max" and chosen[key] is stored[key]
    return False


def _preset_for(chosen: Layer, start: Inherited) -> Layer:
    """Return the preset, without the `objective.*` keys that the chosen method does not have."""
    objective = objective_class(str(chosen["objective.kind"].value))
    keys = known_keys(objective)
    size = str(chosen["size"].value)
    name = str(chosen["preset"].value)
    layer = preset_layer(name, size=size, noise=objective.noise)
    if name == "tuned" and start.was_pretrained_elsewhere:
        # Its rates would wreck weights that were pretrained at another scale.
        gentle = preset_layer(FOR_IMPORTS, size=size, noise=objective.noise)
        layer = _without_table(layer, "optimizer") | gentle
    return {key: setting for key, setting in layer.items() if key in keys}


def _with_teacher(settings: Layer) -> Layer:
    """Add the `teacher.*` keys: the teacher's recipe, under what the user chose for the student."""
    objective = objective_class(str(settings["objective.kind"].value))
    if not settings.keys().isdisjoint(STARTS) or not issubclass(objective, Distillation):
        return settings
    own, given = split_teacher(settings)
    shared = {
        key: setting
        for key, setting in own.items()
        if key in ("size", "preset")
        or (setting.explicit and key.partition(".")[0] not in ("name", "objective"))
    }
    named = own.get("objective.teacher", Setting(objective.model_fields["teacher"].default, ""))
    # A resolved recipe spells its teacher out, and no longer needs the file that it came from.
    name = "mdlm" if "objective.kind" in given else str(named.value)
    teacher = _over_size([*recipe_layers(name), shared, given])
    return settings | {
        f"teacher.{key}": setting
        for key, setting in teacher.items()
        if key.partition(".")[0] not in FROM_STUDENT
    }


def _require_agreement(key: str, first: Setting, second: Setting) -> None:
    if _normal(key, first.value) != _normal(key, second.value):
        raise _contradiction(first, second)


def _contradiction(first: Setting, second: Setting) -> UserError:
    is_flag = first.origin.startswith("--")
    own = first.origin if is_flag else f"{first.value!r} in {first.origin}"
    advice = 'drop one, or write "auto" in the JSON' if '"' in second.origin else "drop one"
    return UserError(f"{own} contradicts {second.origin}; {advice}")


def _normal(key: str, value: Any) -> Any:
    """Return the value as the schema reads it, so that "1e-3" and 0.001 agree."""
    table, _, name = key.rpartition(".")
    owner: Any = Recipe.model_fields[table].annotation if table else Recipe
    try:
        return TypeAdapter(owner.model_fields[name].rebuild_annotation()).validate_python(value)
    except ValidationError:
        return value


def _merge(layers: Iterable[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for group in _ALTERNATIVES:
            given = [f"{key} ({layer[key].origin})" for key in group if key in layer]
            if len(given) > 1:
                raise UserError(f"{' and '.join(given)} exclude each other; give one")
            if given:
                merged = {key: value for key, value in merged.items() if key not in group}
        kind = "objective.kind"
        if kind in merged and kind in layer and merged[kind].value != layer[kind].value:
            merged = _without_table(merged, "objective")
        merged = merged | layer
    return merged


def _without_table(layer: Layer, table: str) -> Layer:
    return {key: setting for key, setting in layer.items() if not key.startswith(f"{table}.")}


def _inherited_from(init_from: Path, out: Path | None) -> Inherited:
    """Return the model's shape, and its run's size and preset. `out` is the new run's folder."""
    try:
        folder, config = find_model(init_from)
    except (UserError, OSError):
        # A run with weights of its own does not need the model. For any other, the plan says so.
        record = read_record(out) if out else None
        return _as_recorded(record) if record else Inherited({})
    network = config.network
    values = {f"model.{field}": getattr(network, field) for field in SHAPE + _INITIALISATIONS}
    if not config.imported_from:
        values |= {"model.length": network.length} | _names_in_run(folder)
        if network.mlp_width == network.layer_shape.kind.usual_mlp_width(network.width):
            values["model.mlp_width"] = None
    if config.was_pretrained_elsewhere:
        values["preset"] = FOR_IMPORTS
    layer = layer_of(values, f"the model {init_from}", explicit=False)
    return Inherited(layer, config.was_pretrained_elsewhere)


def _as_recorded(record: RunRecord) -> Inherited:
    recipe = recipe_of(record)
    keys = (*SHAPE, *_INITIALISATIONS, "length")
    values = {f"model.{key}": getattr(recipe.model, key) for key in keys}
    values |= {"size": recipe.size, "preset": recipe.preset}
    was_imported = record.began_as_import or not record.flops_are_known
    return Inherited(layer_of(values, "the run's record", explicit=False), was_imported)


def _names_in_run(model: Path) -> dict[str, Any]:
    run = RunFolder.holding(model)
    summary = run.readable_summary() if run else {}
    return {key: summary[key] for key in ("size", "preset") if key in summary}
