"""The loop of a run that starts from trained weights, and whose loss must not jump."""

from typing import Any

from pretrain.formats.model_config import ModelConfig
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.parent import recipe_of_parent
from pretrain.recipe.schema import LoopSettings, Recipe
from pretrain.recipe.stored import read_resolved

# The keys that say what one loop computes.
_RULE = ("add_input", "norm", "injection")


def with_inherited_loop(
    recipe: Recipe, initial: ModelConfig | None, run: RunFolder | None
) -> Recipe:
    """Looped weights keep their own rule, and loops that are added to others get the gate.

    The user's own settings win, and a run that has begun keeps those that it began with.
    """
    if initial is None and recipe.continue_from is None:
        return recipe
    loop = recipe.loop
    if run is not None and run.has_begun and run.recipe_file.is_file():
        earlier = read_resolved(run.recipe_file).loop
        loop = _with_unset(loop, {key: getattr(earlier, key) for key in (*_RULE, "gate")})
    else:
        earlier = loop_of_model(initial) if initial else recipe_of_parent(recipe).loop
        if not earlier.is_plain:
            loop = _with_unset(loop, {key: getattr(earlier, key) for key in _RULE})
        needs_gate = earlier.is_gated or (earlier.is_plain and loop.max > 1)
        if loop.is_gated != needs_gate and not loop.is_plain:
            loop = _with_unset(loop, {"gate": needs_gate})
    if recipe.loop.is_plain and not loop.is_plain:
        # A recipe without loops has chosen no place for the addition and the norm.
        loop = loop.model_copy(update={"start": earlier.start, "layers": earlier.layers})
    return recipe.model_copy(update={"loop": loop})


def loop_of_model(model: ModelConfig) -> LoopSettings:
    network = model.network
    return LoopSettings(
        start=network.loop_start,
        layers=network.loop_layers,
        max=model.loops,
        gate=network.loop_gate,
        mask_noise=network.mask_noise,
        injection=network.injection,
        add_input=network.loop_add_input,
        norm=network.loop_norm,
    )


def _with_unset(loop: LoopSettings, values: dict[str, Any]) -> LoopSettings:
    unset = {key: value for key, value in values.items() if key not in loop.model_fields_set}
    return loop.model_copy(update=unset)
