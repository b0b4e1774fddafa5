"""What a run takes from the trained weights that it starts with, and whether they fit it."""

import logging
from pathlib import Path
from typing import Any, TypeVar

from data_pipeline.errors import UserError
from data_pipeline.manifest import TokenizerInfo
from pretrain.data.batches import Corpus
from pretrain.data.row_order import DataPosition
from pretrain.formats.model_folder import ModelConfig
from pretrain.formats.record import Lineage, read_record
from pretrain.formats.run_folder import RunFolder
from pretrain.formats.settings import Settings
from pretrain.network.config import NetworkConfig
from pretrain.network.foreign import require_same_modules
from pretrain.noise.kinds import noise_kind
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.stand_ins import objective_of_model
from pretrain.planning.training_data import training_data_of_model
from pretrain.recipe.resolve import SHAPE
from pretrain.recipe.schema import LoopSettings, Recipe
from pretrain.recipe.stored import recipe_of

logger = logging.getLogger(__name__)

Table = TypeVar("Table", bound=Settings)

# The recipe's key for each field of a network that describes its loop.
_LOOP = {
    "loop_start": "loop.start",
    "loop_layers": "loop.layers",
    "mask_noise": "loop.mask_noise",
    "injection": "loop.injection",
    "loop_add_input": "loop.add_input",
    "loop_norm": "loop.norm",
}
# The keys that say what one loop computes.
_LOOP_RULE = ("add_input", "norm", "injection")


def lineage_after_model(folder: Path, model: ModelConfig, corpus: Corpus | None) -> Lineage:
    """Return the lineage of a run whose `init_from` is this model."""
    position = None
    if corpus is not None and not model.imported_from:
        position = _position_after_model(folder, corpus)
    return Lineage(
        initial_weights_sha256=model.weights_sha256,
        inherited_flops=model.flops,
        flops_are_known=model.flops_are_known,
        began_as_import=model.was_pretrained_elsewhere,
        base=model.base,
        training_data=training_data_of_model(folder).folders,
        position=position,
    )


def _position_after_model(model: Path, corpus: Corpus) -> DataPosition | None:
    """Return the place past the rows that the model saw, if those are rows of this corpus."""
    run = RunFolder.holding(model)
    record = read_record(run.path) if run else None
    if run is None or record is None:
        logger.info("%s lies in no run's folder, so any rows that it saw may come again", model)
        return None
    earlier = recipe_of(record)
    if record.data_fingerprint != corpus.fingerprint or earlier.model.length != corpus.length:
        return None
    if earlier.data.unique_tokens != corpus.unique_tokens:
        return None
    return position_after(earlier, record.position, steps=run.steps_behind(model))


def position_after(recipe: Recipe, start: DataPosition | None, steps: int) -> DataPosition:
    start = start or DataPosition(seed=recipe.seed)
    return start.model_copy(update={"row": start.row + steps * recipe.batch.size})


def adapted_to_model(recipe: Recipe, model: ModelConfig) -> Recipe:
    """Return the recipe with the model's loop. Diffusion reads a causal model's states shifted."""
    shift = model.network.causal or model.network.shift_outputs
    return adapted_to_loop(_with_shift(recipe, shift), _loop_of(model))


def adapted_to_loop(recipe: Recipe, trained: LoopSettings) -> Recipe:
    """Keep the rule of looped weights, and gate loops that are added, so the loss does not jump."""
    loop = recipe.loop
    if not trained.is_plain:
        loop = with_unset(loop, {key: getattr(trained, key) for key in _LOOP_RULE})
    needs_gate = trained.is_gated or (trained.is_plain and loop.max > 1)
    if loop.is_gated != needs_gate and not loop.is_plain:
        loop = with_unset(loop, {"gate": needs_gate})
    return _with_loop(recipe, loop, placed_as=trained)


def adapted_as_recorded(recipe: Recipe, recorded: Recipe) -> Recipe:
    """Return the recipe with what the run took from its initial weights when it began."""
    if recipe.init_from:
        recipe = _with_shift(recipe, recorded.model.shift_outputs)
    taken = {key: getattr(recorded.loop, key) for key in (*_LOOP_RULE, "gate")}
    return _with_loop(recipe, with_unset(recipe.loop, taken), placed_as=recorded.loop)


def _with_shift(recipe: Recipe, shift: bool) -> Recipe:
    if recipe.objective.pattern.is_causal:
        return recipe
    return recipe.model_copy(update={"model": with_unset(recipe.model, {"shift_outputs": shift})})


def _with_loop(recipe: Recipe, loop: LoopSettings, placed_as: LoopSettings) -> Recipe:
    if recipe.loop.is_plain and not loop.is_plain:
        # A recipe without loops has chosen no place for the addition and the norm.
        loop = loop.model_copy(update={"start": placed_as.start, "layers": placed_as.layers})
    return recipe.model_copy(update={"loop": loop})


def with_unset(table: Table, values: dict[str, Any]) -> Table:
    """Fill in the values, except where the user has set their own."""
    unset = {key: value for key, value in values.items() if key not in table.model_fields_set}
    return table.model_copy(update=unset)


def _loop_of(model: ModelConfig) -> LoopSettings:
    network = model.network
    keys = {key.removeprefix("loop."): getattr(network, field) for field, key in _LOOP.items()}
    return LoopSettings(**keys, max=model.loops, gate=network.loop_gate)


def check_initial_model(
    recipe: Recipe, network: NetworkConfig, tokenizer: TokenizerInfo | None, model: ModelConfig
) -> None:
    """Refuse a model with other tensors, or for a distillation with another function."""
    theirs = model.network
    name = recipe.init_from or "the teacher"
    distils = isinstance(recipe.objective, Distillation)
    if tokenizer is not None and tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"{name} has another tokenizer than the data; prepare the data with that one"
        )
    if distils and model.noise != recipe.objective.noise:
        kind = noise_kind(model.noise).model_phrase
        raise UserError(
            f"{recipe.name} distils {recipe.objective.noise} diffusion, and {name} is {kind}"
        )
    if distils and theirs.pattern != network.pattern:
        raise UserError(f"{recipe.name} distils whole rows, and {name} is a block model")
    if distils and objective_of_model(model).predicts_posterior:
        raise UserError(
            f"{name} predicts p(x0 | x_t), and {recipe.name} expects DUO's or UDLM's prediction"
        )

    require_same_modules(network, trained=theirs, name=name)

    keys = {field: f"model.{field}" for field in SHAPE}
    lacks_positions = theirs.positions == "absolute" and network.length > theirs.length
    if theirs.positions == "learned" or lacks_positions:
        keys["length"] = "model.length"
    if distils or theirs.block != "dit":
        keys["time_conditioning"] = "model.time_conditioning"
    if not (theirs.causal or network.causal):
        keys["shift_outputs"] = "model.shift_outputs"
    if distils and not (_loop_of(model).is_plain and recipe.loop.is_plain):
        keys |= _LOOP
    needed = {
        key: getattr(theirs, field)
        for field, key in keys.items()
        if getattr(theirs, field) != getattr(network, field)
    }
    for key, value in recipe.loop.lacking_for(_loop_of(model)).items():
        needed[f"loop.{key}"] = value
    if distils and theirs.document_edge != network.document_edge:
        needed["data.within_documents"] = theirs.document_edge is not None
    if distils and model.loops != recipe.loop.max:
        needed["loop.max"] = model.loops
    if model.flops and model.convention != recipe.budget.convention:
        needed["budget.convention"] = model.convention
    if needed:
        flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in needed.items())
        raise UserError(
            f"{name} does not fit this recipe; choose its --size and --preset, or pass {flags}"
        )
    if theirs.modulated and not network.modulated:
        raise UserError(
            f"{name} and {recipe.name} have different tensors: DiT blocks have modulation layers "
            'for diffusion only. With model.block = "swiglu", the two kinds can start each other'
        )
    if theirs.causal and not (network.causal or network.shift_outputs):
        logger.warning(
            "%s predicts each token from the position before it, and this run would have to "
            "unlearn that; --set model.shift_outputs=true keeps it",
            name,
        )
