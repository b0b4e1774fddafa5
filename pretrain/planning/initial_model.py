"""Whether a trained model can start a run, or teach it."""

import logging

from data_pipeline.errors import UserError
from data_pipeline.manifest import TokenizerInfo
from pretrain.formats.model_config import ModelConfig
from pretrain.formats.run_folder import RunFolder
from pretrain.network.config import NetworkConfig
from pretrain.noise.kinds import noise_kind
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.stand_ins import objective_of_model
from pretrain.planning.inherited_loop import loop_of_model
from pretrain.recipe.inherited import SHAPE, own_model_config
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved

logger = logging.getLogger(__name__)

_LOOP = {
    "loop_start": "loop.start",
    "loop_layers": "loop.layers",
    "mask_noise": "loop.mask_noise",
    "injection": "loop.injection",
    "loop_add_input": "loop.add_input",
    "loop_norm": "loop.norm",
}


def with_shift_of(model: ModelConfig, recipe: Recipe, run: RunFolder | None) -> Recipe:
    """A causal network's state predicts the next token, so a diffusion run reads it shifted.

    The user's own setting wins, and a run that has begun keeps the one that it began with.
    """
    if "shift_outputs" in recipe.model.model_fields_set or recipe.objective.pattern.is_causal:
        return recipe
    if run is not None and run.has_begun and run.recipe_file.is_file():
        shift = read_resolved(run.recipe_file).model.shift_outputs
    else:
        shift = model.network.causal or model.network.shift_outputs
    settings = recipe.model.model_copy(update={"shift_outputs": shift})
    return recipe.model_copy(update={"model": settings})


def check_initial_model(
    recipe: Recipe, network: NetworkConfig, tokenizer: TokenizerInfo | None, model: ModelConfig
) -> None:
    """Any recipe needs the same tensors. A distillation needs the same function, too."""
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

    keys = {field: f"model.{field}" for field in SHAPE}
    if theirs.positions == "learned":
        keys["length"] = "model.length"
    if theirs.positions == "absolute" and network.length > theirs.length:
        keys["length"] = "model.length"
    if distils or theirs.block != "dit":
        keys["time_conditioning"] = "model.time_conditioning"
    if not (theirs.causal or network.causal):
        keys["shift_outputs"] = "model.shift_outputs"
    if distils and not (loop_of_model(model).is_plain and recipe.loop.is_plain):
        keys |= _LOOP
    needed = {
        key: getattr(theirs, field)
        for field, key in keys.items()
        if getattr(theirs, field) != getattr(network, field)
    }
    for key, value in recipe.loop.lacking_for(loop_of_model(model)).items():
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


def initial_model_as_recorded(run: RunFolder | None) -> ModelConfig | None:
    """A stand-in for the model that a run began with, once the run has weights of its own."""
    summary = run.readable_summary() if run else {}
    if run is None or not summary.get("initial_weights_sha256"):
        return None
    began_with = {
        "flops": summary["inherited_flops"],
        "weights_sha256": summary["initial_weights_sha256"],
    }
    own = own_model_config(run)
    return own and own.model_copy(update=began_with)
