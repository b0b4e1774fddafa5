"""The looped transformer as a transformers model. Export copies the files that it needs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, MaskedLMOutput

from pretrain.export.denoising import alpha, distribution, refine, unmask
from pretrain.network.blocks import Block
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

    def _loops(self, asked: int | None) -> int:
        """0 leaves the looped block out."""
        if asked is not None and asked < 0:
            raise ValueError("loops must be at least 0")
        return self.config.loops if asked is None else asked

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        mask_id = self.network.config.mask_id
        if mask_id is not None and (labels == mask_id).any():
            raise ValueError(
                "labels holds the mask token, which the model never predicts; "
                "put the true token there, or -100"
            )
        return F.cross_entropy(logits.transpose(1, 2), labels)

    def _run(
        self,
        input_ids: Tensor,
        *,
        loops: int | None,
        output_hidden_states: bool | None,
        output_attentions: bool | None,
        **inputs: Any,
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """The logits. The hidden states are each block execution's input, and the final state."""
        if output_attentions or self.config.output_attentions:
            raise ValueError("this model's fused attention has no weights to return")
        states: list[Tensor] = []
        hooks = []
        if output_hidden_states or self.config.output_hidden_states:
            for block in (each for each in self.modules() if isinstance(each, Block)):
                hooks.append(
                    block.register_forward_pre_hook(lambda _, given: states.append(given[0]))
                )
        try:
            hidden = self.network(input_ids, loops=self._loops(loops), **inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return self.network.output.logits(hidden), (*states, hidden) if hooks else None


class DlmForDiffusion(DlmModel):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        sigma: Tensor | None = None,
        loops: int | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Any:
        """`sigma` [B] is -log(alpha), for a model that is conditioned on time.

        The loss is the mean cross-entropy where `labels` is not -100, with no weight for the time.
        """
        logits, states = self._run(
            input_ids,
            loops=loops,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            attended=None if attention_mask is None else attention_mask.bool(),
            sigma=sigma,
        )
        loss = None if labels is None else self._loss(logits, labels)
        output = MaskedLMOutput(loss=loss, logits=logits, hidden_states=states)
        return output.to_tuple() if return_dict is False else output

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        steps: int = 64,
        max_new_tokens: int | None = None,
        loops: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        do_sample: bool = True,
        num_return_sequences: int = 1,
        pad_token_id: int | None = None,
    ) -> Tensor:
        """`input_ids` with each mask token filled in, and then `max_new_tokens` more.

        By default those fill the model's row. `do_sample=False` takes the likeliest tokens, though
        still in a random order. No row ends early, so `pad_token_id` is never needed.
        """
        if steps < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise ValueError(
                "steps must be at least 1, temperature at least 0, and top_p in (0, 1]"
            )
        given = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        given = given.bool().repeat_interleave(num_return_sequences, dim=0)
        input_ids = input_ids.repeat_interleave(num_return_sequences, dim=0)
        x, attended, places = self._rows(input_ids, given, max_new_tokens)
        free = (x == self.config.mask_token_id) & attended

        def predict(x: Tensor, t: float, where: Tensor) -> Tensor:
            hidden = self.network(
                x,
                loops=self._loops(loops),
                attended=attended,
                sigma=torch.full((len(x),), -math.log(alpha(t)), device=x.device),
                wanted=where.flatten().nonzero()[:, 0],
            )
            logits = self.network.output.logits(hidden)
            return distribution(logits, temperature if do_sample else 0, top_p)

        if self.config.noise == "masked":
            x = unmask(x, free, predict, steps=steps)
        elif free.any():
            in_noise = torch.ones(self.config.vocab_size, dtype=torch.bool, device=x.device)
            if self.network.config.mask_id is not None:
                in_noise[self.network.config.mask_id] = False
            posterior = self.config.predicts_posterior
            x = refine(
                x, free, predict, steps=steps, in_noise=in_noise, predicts_posterior=posterior
            )
        output = x.gather(1, places)
        prompts = output[:, : input_ids.shape[1]]
        prompts[~given] = input_ids[~given]
        return output

    def _rows(
        self, input_ids: Tensor, given: Tensor, new: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rows as in training, their attended positions, and where the output's tokens lie."""
        config = self.config
        length = self.network.config.length
        is_framed = config.layout in ("packed", "padded")
        prompts = [ids[own] for ids, own in zip(input_ids, given, strict=True)]
        needs_bos = [is_framed and ids[:1].tolist() != [config.bos_token_id] for ids in prompts]
        starts = torch.tensor(needs_bos, device=input_ids.device).long()
        ends = starts + given.sum(1)
        room = length - int(ends.max()) - is_framed
        new = room if new is None else new
        if not 0 <= new <= room:
            raise ValueError(f"the model's {length} positions leave room for {room} new tokens")

        x = input_ids.new_full((len(prompts), length), config.mask_token_id)
        attended = torch.ones_like(x, dtype=torch.bool)
        if is_framed:
            x[:, 0] = config.bos_token_id
        for row, ids in enumerate(prompts):
            x[row, starts[row] : ends[row]] = ids
            if is_framed:
                # A packed row is always full, and a padded one ends with its text.
                last = length - 1 if config.layout == "packed" else ends[row] + new
                x[row, last:] = config.eos_token_id
                attended[row, last + 1 :] = False
        of_prompt = starts[:, None] + (given.cumsum(1) - 1).clamp(min=0)
        of_new = ends[:, None] + torch.arange(new, device=x.device)
        return x, attended, torch.cat([of_prompt, of_new], dim=1)


class _Past:
    """transformers' cache, with one entry for each block execution."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._execution = 0

    def advance(self, positions: int) -> int:
        return self._cache.get_seq_length()

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self._execution += 1
        return self._cache.update(k, v, self._execution - 1)


class DlmForCausalLM(DlmModel, GenerationMixin):
    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """That one has an entry for each layer, and loops need more. `forward` makes its own."""
        return False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        loops: int | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        token_type_ids: Tensor | None = None,
        sigma: Tensor | None = None,
    ) -> Any:
        """Padding may lie on either side. `sigma` has no effect, since this model has no time."""
        if use_cache and past_key_values is None:
            past_key_values = DynamicCache()
        left_padding = input_ids.new_zeros(len(input_ids))
        if attention_mask is not None:
            if ((attention_mask.long().diff(prepend=left_padding[:, None]) > 0).sum(1) > 1).any():
                raise ValueError("padding must lie before or after a text, and not inside it")
            left_padding = attention_mask.long().argmax(1)
        logits, states = self._run(
            input_ids,
            loops=loops,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            cache=None if past_key_values is None else _Past(past_key_values),
            left_padding=left_padding,
        )
        loss = None
        if labels is not None:
            loss = self._loss(logits[:, :-1], labels[:, 1:])
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, past_key_values=past_key_values, hidden_states=states
        )
        return output.to_tuple() if return_dict is False else output

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        **more: Any,
    ) -> dict[str, Any]:
        seen = 0 if past_key_values is None else past_key_values.get_seq_length()
        return {
            "input_ids": input_ids[:, seen:],
            "attention_mask": attention_mask,
            "past_key_values": past_key_values,
            "use_cache": use_cache,
            **{
                key: more.get(key) for key in ("loops", "output_hidden_states", "output_attentions")
            },
        }
