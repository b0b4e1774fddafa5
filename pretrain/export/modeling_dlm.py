"""The looped transformer as a transformers model. An export joins it with all that it imports."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PretrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast, MaskedLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pretrain.draws import Draws
from pretrain.export.base_model import IGNORED, DlmModel, given_positions, one_input, random_seed
from pretrain.export.framing import (
    ended_prompts,
    layout_of,
    packed_texts,
    reopened,
    rows_to_learn,
    spare_bos,
)
from pretrain.export.generation import Decoding, sampled
from pretrain.network.inputs import Inputs
from pretrain.network.vocabulary_head import REMOVED_LOGIT
from pretrain.noise.schedule import alpha
from pretrain.noise.uniform import Alphabet

# Trainer's label smoothing shifts the labels only for the classes in this list.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["dlm-pretrain-causal"] = "DlmForCausalLM"


class DlmConfig(PretrainedConfig):
    model_type = "dlm-pretrain"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]

    def __init__(self, network: dict[str, Any] | None = None, loops: int = 1, **more: Any) -> None:
        self.network = network
        self.loops = loops
        super().__init__(**more)


class DlmCausalConfig(DlmConfig):
    """Once it has loaded a model, `AutoModel` takes that class for every config of the same one."""


class DlmForDiffusion(DlmModel, GenerationMixin):
    config_class = DlmConfig

    def __init__(self, config: DlmConfig) -> None:
        super().__init__(config)
        # Trainer then counts every label, where a causal model's first would not count.
        self.loss_type = "ForMaskedLM"

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        sigma: Tensor | None = None,
        loops: int | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`sigma` [B] is -log(alpha). A masked model takes it from the share of masks, if need be.

        For rows that the caller has corrupted, the loss is the mean cross-entropy where `labels`
        is not -100. Clean rows get their frame and their noise here, and the diffusion loss.
        """
        x = one_input(input_ids, inputs_embeds)
        given = given_positions(x, attention_mask)
        texts = packed_texts(position_ids, given, has_table=self.network.positions is not None)
        if texts is not None:
            if sigma is not None:
                raise ValueError("sigma has one value a row, so the rows cannot hold packed texts")
            x = texts.apart(x)
            given = texts.attended
            labels = None if labels is None else texts.apart(labels).masked_fill(~given, IGNORED)
        count = options.get("num_items_in_batch")
        loss: Tensor | None
        if labels is not None and sigma is None and self._is_clean(x, labels, given):
            total, hidden = self._diffusion_loss(x, given, labels, loops=loops)
            loss = total / ((labels != IGNORED).sum() if count is None else count)
            logits = self.logits_of(hidden)
            states = None
        else:
            if sigma is None and input_ids is not None:
                share = ((x == self.config.mask_token_id) & given).sum(1) / given.sum(1)
                t = self.noise.implied_time(share)
                sigma = None if t is None else -alpha(t).log()
            inputs = Inputs(x, attended=None if given.all() else given, sigma=sigma)
            if self.network.config.pattern.kind == "blocks" and not given[:, 0].all():
                if self.network.config.shift_outputs:
                    raise ValueError("this model of blocks needs its padding on the right")
                inputs = replace(inputs, position_ids=(given.cumsum(1) - 1).clamp(min=0))
            hidden, states = self._run(inputs, loops=loops, options=options)
            logits = self.logits_of(hidden)
            loss = None if labels is None else self._loss(logits, labels, count)
        if texts is not None:
            logits = texts.together(logits)
            states = states and tuple(map(texts.together, states))
        output = MaskedLMOutput(loss=loss, logits=logits, hidden_states=states)
        return output.to_tuple() if options.get("return_dict") is False else output

    def _is_clean(self, x: Tensor, labels: Tensor, given: Tensor) -> bool:
        """Every label stands in the input, so a cross-entropy would only teach copying."""
        if x.is_floating_point():
            return False
        self._check_labels(labels)
        return bool(((labels == x) | (labels == IGNORED) | ~given).all())

    def _diffusion_loss(
        self, input_ids: Tensor, given: Tensor, labels: Tensor, *, loops: int | None
    ) -> tuple[Tensor, Tensor]:
        """Return one draw of the summed bound, and the states at the positions of `input_ids`."""
        x0, attended, scored, places = rows_to_learn(
            self.config, input_ids, given, labelled=labels != IGNORED
        )
        noise = self.noise
        alphabet = Alphabet(self.config.vocab_size, self.network.config.mask_id)
        order = torch.randperm(len(x0), device="cpu").numpy()
        draws = Draws(random_seed(), step=0, rows=order, batch_size=len(x0))
        times, weights = noise.bound_times(draws.stratified("time"))
        noisy = noise.corrupt(x0.cpu().numpy(), times[:, None], draws, alphabet)
        xt = torch.where(scored, x0.new_tensor(noisy), x0)
        t, weight = torch.from_numpy(np.stack([times, weights])).to(x0.device)[..., None]
        inputs = Inputs(xt, attended, sigma=-alpha(t[:, 0]).log(), clean=x0)
        hidden, _ = self._run(inputs, loops=loops, options={})
        columns = (each.expand_as(x0)[scored][:, None] for each in (x0, xt, t))
        losses = noise.bound(self.logits_of(hidden[scored]), *columns, alphabet)
        total = (weight.expand_as(x0)[scored] * losses).sum().float()
        return total, hidden.take_along_dim(places[..., None], dim=1)

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **settings: Any
    ) -> Tensor:
        """The samplers are those of `pretrain sample`. `Decoding` has the settings."""
        return sampled(
            self, input_ids, attention_mask, Decoding.of(settings, self.generation_config)
        )


class DlmForWriting(DlmForDiffusion):
    """A block model as `AutoModelForCausalLM` gives it, for pipelines and servers."""

    def forward(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "a block model's logits do not predict the next token, so as a causal model it can "
            "only generate; load it with AutoModel"
        )


class _Past:
    """transformers' cache, with one entry for each layer execution."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._execution = 0

    def advance(self, positions: int) -> int:
        return self._cache.get_seq_length()

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self._execution += 1
        return self._cache.update(k, v, self._execution - 1)


class DlmForCausalLM(DlmModel, GenerationMixin):
    config_class = DlmCausalConfig

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """Loops need more than one entry for each layer, so `forward` makes its own cache."""
        return False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        loops: int | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Padding may lie on either side. Later transformers call `past_key_values` the `cache`.

        Training's rows open with one BOS, and the network does much worse without it. So a spare
        one counts as padding, and a row that a tool has cut to `max_position_embeddings` gets
        its BOS back.
        """
        past_key_values = options.get("cache", past_key_values)
        x = one_input(input_ids, inputs_embeds)
        given = given_positions(x, attention_mask)
        if ((given.long().diff(prepend=given.new_zeros(len(x), 1)) > 0).sum(1) > 1).any():
            raise ValueError("padding must lie before or after a text, and not inside it")
        texts = None
        if past_key_values is None or not past_key_values.get_seq_length():
            texts = packed_texts(position_ids, given, has_table=self.network.positions is not None)
        if texts is not None:
            x = texts.apart(x)
            given = texts.attended
            past_key_values = None
        elif use_cache and past_key_values is None:
            past_key_values = DynamicCache()
        width = x.shape[1]
        is_spare = torch.zeros_like(given)
        if past_key_values is None and input_ids is not None:
            is_spare = spare_bos(self.config, x, given)
            given = given & ~is_spare
            if width == self.config.max_position_embeddings:
                x, given = reopened(self.config, x, given)
        cache = None if past_key_values is None else _Past(past_key_values)
        inputs = Inputs(x)
        # Without padding on the left, attention can use its fastest kernel.
        if not given[:, 0].all():
            inputs = Inputs(x, attended=given, position_ids=(given.cumsum(1) - 1).clamp(min=0))
        hidden, states = self._run(inputs, loops=loops, options=options, cache=cache)
        hidden = hidden[:, -width:]
        states = states and tuple(state[:, -width:] for state in states)
        logits = self.logits_of(hidden)
        if is_spare.any():
            # As in training, the BOS that opens a row is certain.
            certain = torch.full_like(logits[0, 0], REMOVED_LOGIT)
            certain[layout_of(self.config).bos] = 0
            logits = torch.where(is_spare[..., None], certain, logits)
        if texts is not None:
            logits = texts.together(logits)
            hidden = texts.together(hidden)
            states = states and tuple(map(texts.together, states))
        loss = None
        if labels is not None:
            following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
            loss = self._loss(logits, following, options.get("num_items_in_batch"))
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, past_key_values=past_key_values, hidden_states=states
        )
        # This model is its own `base_model`, from which TRL takes the states for its loss.
        output.last_hidden_state = hidden
        return output.to_tuple() if options.get("return_dict") is False else output

    def generate(
        self, inputs: Tensor | None = None, *more: Any, add_newline: bool = True, **settings: Any
    ) -> Any:
        """Prompts get one BOS as in `forward`, and a model of prompts its newline after them.

        A model that drafts uses our samplers, unless a setting needs transformers' own loop.
        """
        input_ids = settings.get("input_ids") if inputs is None else inputs
        if self.network.config.pattern.draft_length and input_ids is not None and not more:
            own = {key: settings[key] for key in settings.keys() - {"input_ids", "attention_mask"}}
            decoding = Decoding.of(own | {"add_newline": add_newline}, self.generation_config)
            if not decoding.lacking or "sampler" in settings:
                return sampled(self, input_ids, settings.get("attention_mask"), decoding)
        has_past = settings.get("cache", settings.get("past_key_values")) is not None
        if input_ids is not None and not has_past:
            prompts = input_ids
            given = given_positions(input_ids, settings.get("attention_mask"))
            marks = given & ~spare_bos(self.config, input_ids, given)
            if add_newline and self.config.newline is not None:
                prompts, marks = ended_prompts(self.config, prompts, marks)
            if settings.get("max_length") == self.config.max_position_embeddings:
                prompts, marks = reopened(self.config, prompts, marks)
            if not (prompts.equal(input_ids) and marks.equal(given)):
                settings["framed_prompts"] = torch.stack([prompts, marks.long()], dim=1)
                settings["prompt_width"] = input_ids.shape[1]
        with self.across_turns(input_ids):
            return super().generate(inputs, *more, **settings)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        loops: int | None = None,
        inputs_embeds: Tensor | None = None,
        framed_prompts: Tensor | None = None,
        prompt_width: int = 0,
        token_type_ids: Tensor | None = None,
        **more: Any,
    ) -> dict[str, Any]:
        """`framed_prompts` [B, 2, L], ids and mask, replace the first `prompt_width` columns.

        So only the network sees a prompt's frame, and no stopping rule takes it for output.
        """
        if framed_prompts is not None:
            prompts, marks = framed_prompts.unbind(1)
            written = input_ids[:, prompt_width:]
            input_ids = torch.cat([prompts, written], dim=1)
            attention_mask = torch.cat([marks, torch.ones_like(written)], dim=1)
        past_key_values = more.get("cache", past_key_values)
        seen = 0 if past_key_values is None else past_key_values.get_seq_length()
        x = {"input_ids": input_ids[:, seen:]}
        if inputs_embeds is not None:
            # `input_ids` then holds only what has been written.
            embedded = torch.cat([inputs_embeds, self.get_input_embeddings()(input_ids)], dim=1)
            x = {"inputs_embeds": embedded[:, seen:]}
        return {
            **x,
            "attention_mask": attention_mask,
            "past_key_values": past_key_values,
            "use_cache": use_cache,
            "loops": loops,
            **{key: more.get(key) for key in ("output_hidden_states", "output_attentions")},
        }
