"""The methods. A recipe's `objective.kind` names one of these, or a class in a user's package."""

from data_pipeline.errors import UserError, unknown
from pretrain import plugins
from pretrain.objectives.autoregressive import Autoregressive
from pretrain.objectives.block_diffusion import BlockDiffusion
from pretrain.objectives.consistency import MaskedConsistency, UniformConsistency
from pretrain.objectives.distillation import Dcd, Sdtt
from pretrain.objectives.drafting import AutoregressiveDrafting
from pretrain.objectives.duo import Duo
from pretrain.objectives.interface import Objective
from pretrain.objectives.masked_diffusion import MaskedDiffusion
from pretrain.objectives.uniform_diffusion import UniformDiffusion

OBJECTIVES: dict[str, type[Objective]] = {
    "autoregressive": Autoregressive,
    "autoregressive_drafting": AutoregressiveDrafting,
    "dcd": Dcd,
    "duo": Duo,
    "masked_consistency": MaskedConsistency,
    "masked_diffusion": MaskedDiffusion,
    "sdtt": Sdtt,
    "uniform_consistency": UniformConsistency,
    "uniform_diffusion": UniformDiffusion,
}


def objective_class(kind: str, *, has_blocks: bool = False) -> type[Objective]:
    """This may import a plug-in. For a kind that a stored file names, see `stand_ins`."""
    if kind == "masked_diffusion" and has_blocks:
        return BlockDiffusion
    if kind in OBJECTIVES:
        return OBJECTIVES[kind]
    if not plugins.names_a_plugin(kind, plugins.OBJECTIVES):
        known = [*OBJECTIVES, *plugins.installed_names(plugins.OBJECTIVES)]
        raise unknown("objective.kind", kind, known)
    found = plugins.import_plugin(kind, plugins.OBJECTIVES)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"{kind} is not an objective; subclass one from pretrain.extend")
    missing = sorted(found.__abstractmethods__) + ([] if hasattr(found, "noise") else ["noise"])
    if missing:
        raise UserError(f"the objective {kind} must define {' and '.join(missing)}")
    return found
