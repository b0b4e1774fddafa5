"""Whether a trained model can start a run, or teach it."""

from data_pipeline.errors import UserError
from data_pipeline.manifest import TokenizerInfo
from pretrain.formats.model_config import ModelConfig
from pretrain.network.config import NetworkConfig
from pretrain.noise_kinds import noise_kind
from pretrain.objectives import objective_class
from pretrain.objectives.distillation import Distillation
from pretrain.recipe.schema import Recipe

_SHAPE = (
    "layers",
    "width",
    "heads",
    "mlp_width",
    "block",
    "tie_embeddings",
    "attention_bias",
    "qk_norm",
    "positions",
)
_LOOP = {
    "loop_start": "loop.start",
    "loop_layers": "loop.layers",
    "mask_noise": "loop.mask_noise",
    "injection": "loop.injection",
}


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
    if distils and _predicts_posterior(model):
        raise UserError(
            f"{name} predicts p(x0 | x_t), and {recipe.name} expects DUO's or UDLM's prediction"
        )

    keys = {field: f"model.{field}" for field in _SHAPE}
    if theirs.positions == "learned":
        keys["length"] = "model.length"
    if distils or theirs.block == "swiglu":
        keys["time_conditioning"] = "model.time_conditioning"
    if distils and model.loops > 1:
        keys |= _LOOP
    needed = {
        key: getattr(theirs, field)
        for field, key in keys.items()
        if getattr(theirs, field) != getattr(network, field)
    }
    if distils and model.loops != recipe.loop.max:
        needed["loop.max"] = model.loops
    if model.convention != recipe.budget.convention:
        needed["budget.convention"] = model.convention
    if needed:
        flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in needed.items())
        raise UserError(
            f"{name} does not fit this recipe; choose its --size and --preset, or pass {flags}"
        )
    if theirs.modulated != network.modulated:
        raise UserError(
            f"{name} and {recipe.name} have different tensors: DiT blocks have modulation layers "
            'for diffusion only. With model.block = "swiglu", the two kinds can start each other'
        )


def _predicts_posterior(model: ModelConfig) -> bool:
    objective = objective_class(model.objective["kind"]).model_validate(model.objective)
    return objective.predicts_posterior
