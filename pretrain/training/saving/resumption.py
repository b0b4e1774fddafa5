"""Find the checkpoint to resume from, on all ranks together, and the state that a run takes up."""

import logging
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from data_pipeline.errors import UserError
from data_pipeline.stored import NewerFormatError
from pretrain.draws import torch_seed
from pretrain.formats.checkpoint import Checkpoint, verified_index
from pretrain.formats.model_folder import find_model, read_model_config, stored_weights
from pretrain.formats.record import Parent
from pretrain.formats.run_folder import committed
from pretrain.network.config import NetworkConfig
from pretrain.network.foreign import require_same_modules
from pretrain.network.layers import NoiseEmbedding
from pretrain.network.transformer import shapes_only
from pretrain.ranks import Ranks
from pretrain.training.step.engine import MOMENTS
from pretrain.training.step.learner import Stored

logger = logging.getLogger(__name__)


def newest_sound_checkpoint(root: Path, ranks: Ranks, *, has_modules: bool) -> Checkpoint | None:
    """Check every byte, and set damaged checkpoints aside if an older one is sound.

    Only a run with another package's modules needs a checkpoint's config, to compare them.
    """
    damaged: dict[Path, str] = {}
    for folder in ranks.on_main(lambda: committed(root)):
        try:
            verify = partial(verified_index, folder, rank=ranks.rank, world=ranks.world)
            index = ranks.each(verify)[0]
            if has_modules:
                ranks.each(partial(read_model_config, folder))
        except NewerFormatError:
            raise
        except (UserError, FileNotFoundError) as problem:
            damaged[folder] = str(problem)
            continue
        ranks.on_main(partial(_set_aside, damaged, sound=folder))
        return Checkpoint(folder, index)
    if damaged:
        raise UserError(
            f"every checkpoint is damaged ({'; '.join(damaged.values())}); restore one, "
            f"or delete {root} to start the run again"
        )
    return None


class ParentMovedError(UserError):
    """A live parent has saved or pruned a checkpoint since the plan was made."""


def parents_checkpoint(parent: Parent, ranks: Ranks) -> Checkpoint:
    """Open the checkpoint. Check every byte, and that all ranks have found the same one."""
    folder = Path(parent.checkpoint)
    moved = ParentMovedError(
        f"{parent.source} saved or deleted a checkpoint while this job started; name its run, or "
        "one of its checkpoint.branch_points, and repeat the command"
    )
    if len(set(ranks.gather(parent.weights_sha256))) > 1:
        raise moved
    opened = []

    def verify() -> None:
        try:
            opened.append(Checkpoint(folder, verified_index(folder, ranks.rank, ranks.world)))
            opened[0].hold_open()
        except (OSError, RuntimeError):
            if folder.exists():
                raise
            raise moved from None

    ranks.each(verify)
    logger.info("continuing from %s", folder)
    return opened[0]


def _set_aside(damaged: Mapping[Path, str], sound: Path) -> None:
    for folder, problem in damaged.items():
        aside = folder.with_name(f"damaged-{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
        logger.warning(
            "DAMAGED CHECKPOINT: %s. It is now %s, and the run falls back to %s",
            problem,
            aside.name,
            sound.name,
        )


def initial_state(run: str | Path, network: NetworkConfig) -> Stored:
    """Take a trained model as the weights and both averages. The optimizer starts afresh."""
    weights = stored_weights(*find_model(run))
    if network.positions == "absolute":
        # Shorter rows use the first positions.
        weights["positions.weight"] = weights["positions.weight"][: network.length]

    if network.modulated and "final_modulation.weight" not in weights:
        weights |= _idle_modulation(network)
    weights = _new_loop_weights(network) | weights

    def stored(part: str, name: str) -> torch.Tensor:
        return torch.zeros_like(weights[name]) if part in MOMENTS else weights[name]

    return stored


def _idle_modulation(network: NetworkConfig) -> dict[str, torch.Tensor]:
    """Return modulation that keeps a causal DiT's function: no shift, no scale, gates of 1."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch_seed("noise embedding"))
        named = NoiseEmbedding().named_parameters(prefix="noise_embedding")
    weights = {name: weight.detach() for name, weight in named}
    gates = torch.tensor([0.0, 0, 1, 0, 0, 1]).repeat_interleave(network.width)
    for name, weight in shapes_only(network).weights().items():
        if "modulation." in name and ".module." not in name:
            weights[name] = (
                gates if name.endswith(".modulation.bias") else torch.zeros(weight.shape)
            )
    return weights


def _new_loop_weights(network: NetworkConfig) -> dict[str, torch.Tensor]:
    """Return the initial values of the weights that a network without loops lacks."""
    return {"loop_gate": torch.zeros(network.width), "loop_norm.weight": torch.ones(network.width)}


def saved_state(checkpoint: Checkpoint, network: NetworkConfig) -> Stored:
    """Read a checkpoint's state. A new target starts as the weights, and new loops afresh."""
    if network.modules:
        trained = read_model_config(checkpoint.folder).network
        require_same_modules(network, trained=trained, name=str(checkpoint.folder))
    has_target = checkpoint.has("target")
    new = _new_loop_weights(network)

    def stored(part: str, name: str) -> torch.Tensor:
        if name in new and not checkpoint.has(f"weights/{name}"):
            return torch.zeros_like(new[name]) if part in MOMENTS else new[name]
        return checkpoint.tensor("weights" if part == "target" and not has_target else part, name)

    return stored
