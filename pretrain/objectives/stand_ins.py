"""A plug-in's objective as its run stored it, without the plug-in's code.

Whoever wrote a model's files chose the module that they name, so reading them imports nothing.
"""

from typing import Any

from data_pipeline.errors import UserError, unknown
from pretrain.data.batches import Batch
from pretrain.draws import Draws
from pretrain.formats.model_folder import ModelConfig, PluginFacts
from pretrain.noise.interface import OWN_NOISE
from pretrain.objectives import OBJECTIVES, objective_class
from pretrain.objectives.autoregressive import Autoregressive
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Example, Moment, Objective
from pretrain.objectives.masked_diffusion import MaskedLikelihood
from pretrain.objectives.uniform_diffusion import UniformLikelihood

# By noise: the objectives whose likelihood a stand-in can compute.
_USUAL: dict[str, Any] = {
    "masked": MaskedLikelihood,
    "uniform": UniformLikelihood,
    "none": Autoregressive,
}


class StandIn(Objective):
    """A stand-in keeps any settings as they are, and has the usual likelihood of its noise."""

    _facts: PluginFacts = PluginFacts()

    def knowing(self, facts: PluginFacts) -> "StandIn":
        self._facts = facts
        return self

    @property
    def predicts_posterior(self) -> bool:
        return self._facts.predicts_posterior

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        raise UserError(f"to train with {self.kind}, name it in the recipe that you pass")

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        if self._facts.has_own_likelihood:
            raise UserError(
                f"{self.kind} computes its own likelihood; if you trust that package and it is "
                "installed, pass --trust-code"
            )
        return super().likelihood_example(batch, draws)  # type: ignore[safe-super]


class _Masked(StandIn, MaskedLikelihood, extra="allow"): ...


class _Uniform(StandIn, UniformLikelihood, extra="allow"): ...


class _Causal(StandIn, Autoregressive, extra="allow"): ...


class _Own(StandIn, extra="allow"):
    noise = OWN_NOISE


class _MaskedStudent(Distillation, _Masked): ...


class _UniformStudent(Distillation, _Uniform): ...


class _CausalStudent(Distillation, _Causal): ...


def is_plugin(kind: str) -> bool:
    return kind not in OBJECTIVES


def plugin_facts(objective: Objective) -> PluginFacts | None:
    if not is_plugin(objective.kind):
        return None
    if objective.noise == OWN_NOISE:
        return PluginFacts(has_own_likelihood=True)
    usual = _USUAL[objective.noise]
    overridden = [
        getattr(type(objective), name, None) is not getattr(usual, name)
        for name in ("likelihood_example", "bound_at")
        if hasattr(usual, name)
    ]
    return PluginFacts(
        predicts_posterior=objective.predicts_posterior,
        has_own_likelihood=any(overridden),
    )


def stand_in_class(noise: str, *, distils: bool = False) -> type[StandIn]:
    classes: dict[str, type[StandIn]] = {
        "masked": _MaskedStudent if distils else _Masked,
        "uniform": _UniformStudent if distils else _Uniform,
        "none": _CausalStudent if distils else _Causal,
        OWN_NOISE: _Own,
    }
    if noise not in classes:
        raise unknown("noise", noise, classes)
    return classes[noise]


def objective_of_model(config: ModelConfig, *, trust_code: bool = False) -> Objective:
    settings = config.objective
    kind = settings["kind"]
    has_blocks = config.network.pattern.kind == "blocks"
    if trust_code or not is_plugin(kind):
        return objective_class(kind, has_blocks=has_blocks).model_validate(settings)
    # Without the facts, nothing says that the usual likelihood is this method's.
    facts = config.plugin or PluginFacts(has_own_likelihood=True)
    if has_blocks:
        # The plug-in may have set its pattern in code.
        settings = settings | {"block_length": config.network.pattern.block_length}
    return stand_in_class(config.noise).model_validate(settings).knowing(facts)
