"""No size has an imported model's shape, so a run that starts from one takes it from there."""

from pathlib import Path

from pretrain.formats.model_config import is_imported, read_model_config
from pretrain.recipe.precedence import Layer, Setting

# The fields of a network that decide which tensors it has, and what they mean.
SHAPE = (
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
_INITIALISATIONS = ("local_init", "neighbour_init", "unit_init")


def imported_shape(init_from: Path) -> Layer:
    """Nothing for one of our own runs."""
    if not is_imported(init_from):
        return {}
    network = read_model_config(init_from).network
    values = {field: getattr(network, field) for field in SHAPE}
    values |= dict.fromkeys(_INITIALISATIONS, False)
    origin = f"the model {init_from}"
    return {f"model.{key}": Setting(value, origin, explicit=False) for key, value in values.items()}
