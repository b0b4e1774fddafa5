"""What the causal and the diffusion model share, as transformers expects it of any model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from pretrain.network.config import NetworkConfig
from pretrain.network.foreign import trust
from pretrain.network.inputs import Inputs
from pretrain.network.layers import Stack
from pretrain.network.transformer import LoopedTransformer
from pretrain.network.vocabulary_head import clean_logits
from pretrain.noise.interface import OWN_NOISE
from pretrain.noise.kinds import Drafting, noise_kind
from pretrain.plugins import OBJECTIVES, import_plugin

IGNORED = -100


class DlmModel(PreTrainedModel):
    supports_gradient_checkpointing = True
    _no_split_modules = ["LoopedTransformer"]
    _tied_weights_keys = {"network.output.weight": "network.embedding.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gradient_checkpointing = False
        # `resize_token_embeddings` changes only `vocab_size`.
        network = NetworkConfig.of(config.network | {"vocab": config.vocab_size})
        for module in network.modules:
            # This file runs only with `trust_remote_code`.
            trust(module.kind)
        self.network = LoopedTransformer(network)
        # A plain Linear is the only head that transformers can resize, and that PEFT knows.
        own = self.network.output
        head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta")
        for name, parameter in own.named_parameters():
            setattr(head, name, parameter)
        self.set_output_embeddings(head)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The network initialises itself."""

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def set_input_embeddings(self, embedding: nn.Embedding) -> None:
        self.network.embedding = embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.network.output

    def set_output_embeddings(self, linear: nn.Module) -> None:
        # The network asks its head whether it is compiled.
        setattr(linear, "compiled", False)  # noqa: B010
        self.network.add_module("output", linear)

    @property
    def noise(self) -> Any:
        if self.network.config.pattern.draft_length:
            return Drafting()
        if self.config.noise != OWN_NOISE:
            return noise_kind(self.config.noise, predicts_posterior=self.config.predicts_posterior)
        settings = self.config.training["objective"]
        return import_plugin(settings["kind"], OBJECTIVES).model_validate(settings).noise_kind

    def loop_count(self, asked: int | None) -> int:
        """Return the loop count. 0 leaves the looped layers out."""
        if asked is not None and asked < 0:
            raise ValueError("loops must be at least 0")
        return self.config.loops if asked is None else asked

    def is_chat(self, x: Tensor | None) -> bool:
        """Tell whether any row of ids holds the template's request for an answer."""
        header = self.config.answer_header
        if x is None or x.is_floating_point() or not 0 < len(header) <= x.shape[1]:
            return False
        return bool((x.unfold(1, len(header), 1) == x.new_tensor(header)).all(2).any())

    @contextmanager
    def across_turns(self, x: Tensor | None) -> Iterator[None]:
        """In a chat, an EOS that closes a turn must not hide the question from its answer."""
        usual = self.network.config
        if usual.document_edge is not None and self.is_chat(x):
            self.network.config = replace(usual, document_edge=None)
        try:
            yield
        finally:
            self.network.config = usual

    def _check_labels(self, labels: Tensor) -> None:
        mask_id = self.network.config.mask_id
        if mask_id is not None and (labels == mask_id).any():
            raise ValueError(
                "labels holds the mask token, which the model never predicts; "
                "put the true token there, or -100"
            )

    def _loss(self, logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
        """`count` is Trainer's number of labels in the whole batch, over all its parts."""
        self._check_labels(labels)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / ((labels != IGNORED).sum() if count is None else count)

    def _run(
        self, inputs: Inputs, *, loops: int | None, options: dict[str, Any], cache: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """Return the final state, and if asked each layer execution's input before it."""
        if options.get("output_attentions") or self.config.output_attentions:
            raise ValueError("this model's fused attention has no weights to return")
        length = self.network.config.length
        width = inputs.ids.shape[1]
        if self.network.positions is not None and width > length:
            raise ValueError(f"this model has {length} positions, and the row {width} tokens")
        states: list[Tensor] = []
        hooks = []
        wants_states = options.get("output_hidden_states") or self.config.output_hidden_states
        for stack in (each for each in self.network.modules() if isinstance(each, Stack)):
            stack.recompute = self.gradient_checkpointing and cache is None
            for layer in stack.values() if wants_states else ():
                hooks.append(
                    layer.register_forward_pre_hook(lambda _, given: states.append(given[0]))
                )
        try:
            with self.across_turns(inputs.ids):
                hidden = self.network(inputs, loops=self.loop_count(loops), cache=cache)
        finally:
            for hook in hooks:
                hook.remove()
        return hidden, (*states, hidden) if hooks else None

    def logits_of(self, hidden: Tensor) -> Tensor:
        head = self.network.output
        raw = head(hidden.to(head.weight.dtype))
        return clean_logits(raw, vocab=raw.shape[-1], mask_id=self.network.config.mask_id)


def random_seed() -> int:
    return int(torch.randint(2**62, ()))


def one_input(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    if input_ids is not None and inputs_embeds is None:
        return input_ids
    if input_ids is None and inputs_embeds is not None:
        return inputs_embeds
    raise ValueError("give either input_ids or inputs_embeds")


def given_positions(x: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    if attention_mask.ndim != 2:
        raise ValueError("attention_mask must be [batch, length]; position_ids can pack texts")
    return attention_mask.bool()
