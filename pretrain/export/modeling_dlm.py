"""The looped transformer as a transformers model. Export copies the network's files beside it."""

from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import LoopedTransformer


class DlmConfig(PretrainedConfig):
    model_type = "dlm-pretrain"

    def __init__(self, network: dict[str, Any] | None = None, loops: int = 1, **more: Any) -> None:
        self.network = network
        self.loops = loops
        super().__init__(**more)


class DlmModel(PreTrainedModel):
    config_class = DlmConfig
    _tied_weights_keys = {"network.output.weight": "network.embedding.weight"}

    def __init__(self, config: DlmConfig) -> None:
        super().__init__(config)
        self.network = LoopedTransformer(NetworkConfig(**config.network or {}))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The network initialises itself."""

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        sigma: Tensor | None = None,
        loops: int | None = None,
        **unused: Any,
    ) -> CausalLMOutput:
        """`sigma` [B] is -log(alpha), for a model that is conditioned on time."""
        attended = None if attention_mask is None else attention_mask.bool()
        if self.network.config.causal and attended is not None and not attended[:, 0].all():
            raise ValueError("this causal model takes padding on the right only")
        hidden = self.network(
            input_ids, loops=loops or self.config.loops, attended=attended, sigma=sigma
        )
        return CausalLMOutput(logits=self.network.output.logits(hidden))


class DlmForCausalLM(DlmModel, GenerationMixin):
    """`generate` works, without a cache."""

    def prepare_inputs_for_generation(self, input_ids: Tensor, **more: Any) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": more.get("attention_mask")}
