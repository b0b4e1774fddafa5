"""The looped transformer.

H0 = head(x)
Hk = LayerNorm(mid(Hk-1) + H0)      for k = 1..S, with the same weights; see loop.py
output = tail(HS)
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from data_pipeline.errors import UserError
from pretrain.network.attention import (
    AttentionMask,
    Cache,
    attention_for_any_shape,
    attention_mask_for,
    rotation,
)
from pretrain.network.config import CONDITIONING_WIDTH, NetworkConfig, Pattern
from pretrain.network.doubled_row import (
    DoubledRowMask,
    doubled,
    doubled_documents,
    doubled_row_mask,
)
from pretrain.network.inputs import Inputs
from pretrain.network.layers import (
    LayerContext,
    Linear,
    NoiseEmbedding,
    Norm,
    Stack,
    TransformerLayer,
    enough_to_compile,
    foreign_at,
    select_positions,
    upcast,
    zeroed,
)
from pretrain.network.loop import AdaptiveStop, Loop
from pretrain.network.vocabulary_head import VocabularyHead


class AbsolutePositions(nn.Module):
    """One vector for each position, or the sum of a Sudoku cell's row, column and box vectors."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.sudoku = config.positions == "sudoku"
        self.weight = nn.Parameter(torch.empty(27 if self.sudoku else config.length, config.width))
        nn.init.uniform_(self.weight, -(config.width**-0.5), config.width**-0.5)

    def forward(self, h: Tensor, index: Tensor) -> Tensor:
        """Add the vectors of the positions `index` [B or 1, L] to h."""
        if not self.sudoku:
            return h + self.weight[index]
        row = index // 9
        column = index % 9
        box = row // 3 * 3 + column // 3
        return h + self.weight[row] + self.weight[9 + column] + self.weight[18 + box]


class LoopedTransformer(nn.Module):
    """Maps tokens to hidden states. `output` turns chosen states into logits.

    Without the loop's addition and norm, `loops=1` is the plain network, wherever the loop lies.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        # Whether block diffusion's doubled rows take FlexAttention, as a training run may choose.
        self.use_flex_attention = False
        width = config.width
        self.embedding = nn.Embedding(config.vocab, width)
        nn.init.uniform_(self.embedding.weight, -(width**-0.5), width**-0.5)
        self.positions = None if config.positions == "rotary" else AbsolutePositions(config)
        conditioned = config.modulated or config.time_conditioning
        self.noise_embedding = NoiseEmbedding() if conditioned else None
        # Layers without modulation learn the noise level from a shift of their input.
        self.noise_shift = None
        if config.time_conditioning and (not config.modulated or config.module("layer")):
            self.noise_shift = zeroed(Linear(CONDITIONING_WIDTH, width))
        self.head_blocks = Stack(config, range(config.loop_start))
        self.loop = Loop(config)
        self.tail_blocks = Stack(config, range(config.loop_end, config.layers))
        self.final_norm = Norm(width, config.layer_shape.kind)
        self.final_modulation = None
        if config.modulated:
            self.final_modulation = zeroed(Linear(CONDITIONING_WIDTH, 2 * width))
        self.output = VocabularyHead(config, self.embedding.weight)
        if config.unit_init:
            self._start_at_unit_variance()
        # These come last, so that all other weights start as they would without them.
        self.own_input = foreign_at("input", config)
        self.own_head = foreign_at("head", config)

    def forward(
        self,
        inputs: Inputs,
        *,
        loops: int = 1,
        stop: AdaptiveStop | None = None,
        cache: Cache | None = None,
        output_positions: Tensor | None = None,
    ) -> Tensor:
        """Return the hidden states [B, L, d], or [N, d] at `output_positions` [N].

        Those index the flattened batch, and save most of the last layer. With `stop`, `loops` is
        the most that a sequence may take. With a cache, `shift_outputs` is left to the caller, who
        has the state before these.
        """
        if stop is not None and self.config.pattern.kind != "full":
            raise ValueError("adaptive stopping reads the whole row, and so would see ahead")
        embedded, context = self._embed(inputs, cache)
        with self._attention_kernels():
            h0 = self.head_blocks(embedded, context)
            hs = self.loop(h0, context, loops=loops, stop=stop)
            return self._tail(hs, context, self.output_length(inputs), output_positions)

    def output_length(self, inputs: Inputs) -> int:
        has_both_halves = self.config.pattern.draft_length and inputs.clean is not None
        return inputs.ids.shape[1] * (2 if has_both_halves else 1)

    def _attention_kernels(self) -> AbstractContextManager[None]:
        """A training step, with its compiled target network, has chosen its own kernels."""
        is_chosen = self.training or self.output.compiled or torch.compiler.is_compiling()
        return nullcontext() if is_chosen else attention_for_any_shape()

    def _embed(self, inputs: Inputs, cache: Cache | None) -> tuple[Tensor, LayerContext]:
        """Return the first layer's input, and what all layers are given besides."""
        config = self.config
        length = inputs.ids.shape[1]
        if inputs.clean is not None and config.pattern.most_halves > 1:
            inputs = doubled(inputs, inputs.clean)
        is_doubled = inputs.ids.shape[1] > length
        h = upcast(inputs.ids if inputs.ids.is_floating_point() else self.embedding(inputs.ids))
        if inputs.mixture is not None:
            h = (h * inputs.mixture[..., None]).sum(2)
        mask_noise = self._mask_noise_spread(inputs.ids, h)

        cached = 0 if cache is None else cache.advance(length)
        positions = inputs.position_ids
        if positions is None:
            positions = torch.arange(cached + length, device=h.device)[None]
        positions = positions[:, cached:]
        if self.positions is not None:
            h = self.positions(h, positions)
        rotary = None
        if config.positions != "absolute":
            rotary = rotation(positions, config.layer_shape, like=h)

        g = self._conditioning(h, inputs.sigma)
        if self.noise_shift is not None:
            h = h + self.noise_shift(g)

        segments = self._segments(inputs, cache, is_doubled=is_doubled)
        mask: AttentionMask | DoubledRowMask
        if inputs.sees is not None:
            mask = AttentionMask(inputs.sees[:, None])
        elif is_doubled:
            mask = doubled_row_mask(
                config.pattern, segments, length, h.device, use_flex=self.use_flex_attention
            )
        else:
            keys = cached + length
            mask = attention_mask_for(
                config.pattern, h, keys, segments=segments, position_ids=inputs.position_ids
            )
        context = LayerContext(g, rotary, mask, cache, segments, mask_noise)
        if self.own_input is not None:
            h = self.own_input(
                h,
                context,
                ids=inputs.tokens,
                positions=positions.expand(len(h), -1),
                previous=torch.zeros_like(h) if inputs.previous is None else inputs.previous,
            )
        return h, context

    def own_outputs(self, states: Tensor) -> Tensor:
        """Return what another package's head makes of hidden states [N, d]."""
        if self.own_head is None:
            raise UserError("this network has no head of its own; name one in modules.head")
        return self.own_head(states[None])[0]

    def _segments(self, inputs: Inputs, cache: Cache | None, *, is_doubled: bool) -> Tensor | None:
        """Number the texts and documents [B, K] that attention keeps apart, with 0 at padding.

        Only a visible edge divides a row. A masked one would give its own token away.
        """
        config = self.config
        if inputs.sees is not None:
            return None
        if config.document_edge is None or (tokens := inputs.tokens) is None:
            return inputs.attended
        edges = tokens == config.document_edge
        if cache is not None:
            # The cache keeps where the earlier documents began, as one more entry of keys.
            as_keys = edges[:, None, :, None].to(self.embedding.weight.dtype)
            edges = cache.extend(as_keys, as_keys)[0][:, 0, :, 0] > 0
        size = config.pattern.noisy_length
        documents = doubled_documents(edges, size) if is_doubled else edges.cumsum(1)
        texts = 1 if inputs.attended is None else inputs.attended.long()
        return (texts * (1 + documents.shape[1]) + documents) * (texts != 0)

    def _tail(
        self, h: Tensor, context: LayerContext, length: int, positions: Tensor | None
    ) -> Tensor:
        """Run the last layers and the final norm, for the states that predict rows of `length`."""
        config = self.config
        is_doubled = h.shape[1] > length
        is_shifted = config.shift_outputs and context.cache is None
        count = None if positions is None else len(positions)
        if positions is not None and self.output.compiled:
            positions = enough_to_compile(positions)
        # For each position, the column of the state that predicts it.
        sources = torch.arange(length, device=h.device)
        if is_shifted:
            sources = _shifted(sources, config.pattern, is_doubled=is_doubled)
        if positions is not None and (is_shifted or is_doubled):
            positions = positions // length * h.shape[1] + sources[positions % length]

        last_context = context.for_last_layer() if config.skips_last_clean_half else context
        if config.prunes_last_layer:
            h = self.tail_blocks(h, context, output_positions=positions, last_context=last_context)
            h = self._normalise(h, context.g)
        else:
            h = self.tail_blocks(h, context, last_context=last_context)
            h = select_positions(self._normalise(h, context.g), positions)
        if positions is not None:
            return h.squeeze(0)[:count]
        return h[:, sources] if is_shifted or is_doubled else h

    def _normalise(self, h: Tensor, g: Tensor | None) -> Tensor:
        if self.final_modulation is None:
            return self.final_norm(h)
        shift, scale = upcast(self.final_modulation(g)).chunk(2, dim=-1)
        return self.final_norm(h, (shift, scale))

    def _mask_noise_spread(self, ids: Tensor, embedded: Tensor) -> Tensor | None:
        """Return the noise's deviation [B, L, 1]: the mask embedding's size, and 0 elsewhere."""
        if not self.config.mask_noise:
            return None
        if self.config.mask_id is None:
            raise ValueError("mask noise needs a mask token")
        size = embedded.detach().square().mean(-1, keepdim=True).sqrt()
        return torch.where(ids[..., None] == self.config.mask_id, size, 0)

    def _conditioning(self, h: Tensor, sigma: Tensor | None) -> Tensor | None:
        if self.noise_embedding is None:
            return None
        if not self.config.time_conditioning:
            return self.noise_embedding(h.new_zeros(1))
        if sigma is None:
            raise ValueError("this network is conditioned on time, so it needs sigma")
        return self.noise_embedding(sigma.to(h.dtype))

    def _start_at_unit_variance(self) -> None:
        """Give the first layer's input and the logits a variance of 1.

        Adam's first steps grow a vector that all positions share, and each loop adds it again.
        It drowns small embeddings, and a small looped model then stays at the unigram loss.
        """
        # The input is the sum of a token's vector and this many position vectors.
        summed = 1 + {"rotary": 0, "learned": 1, "absolute": 1, "sudoku": 3}[self.config.positions]
        nn.init.normal_(self.embedding.weight, std=summed**-0.5)
        if self.positions is not None:
            nn.init.normal_(self.positions.weight, std=summed**-0.5)
        nn.init.normal_(self.output.weight, std=self.config.width**-0.5)

    def recompute_activations(self) -> None:
        """Keep only each layer's input for the backward pass."""
        for stack in (self.head_blocks, self.loop.mid_blocks, self.tail_blocks):
            stack.recompute = True

    def compile_passes(self) -> None:
        """Compile a layer and the loss. All layers, and so all loop counts, share one graph."""
        self.output.compiled = True
        for module in self.modules():
            if isinstance(module, TransformerLayer):
                # Another package's module may have shapes that depend on the tokens.
                module.compiled = not self.config.layer_shape.modules

    def weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their stored names."""
        return {stored_name(path): parameter for path, parameter in self.named_parameters()}

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise a ValueError unless the shapes are exactly those of `weights()`."""
        own = self.weights()
        for name in sorted(own.keys() | shapes.keys()):
            if name not in shapes:
                raise ValueError(f"the tensor {name} is missing")
            if name not in own:
                raise ValueError(f"the network has no tensor {name}")
            found = tuple(shapes[name])
            if found != own[name].shape:
                expected = tuple(own[name].shape)
                raise ValueError(f"the tensor {name} has the shape {found}, not {expected}")

    @torch.no_grad()
    def load_weights(self, stored: Mapping[str, Tensor]) -> None:
        self.check_shapes({name: tensor.shape for name, tensor in stored.items()})
        for name, weight in self.weights().items():
            weight.copy_(stored[name])


def stored_name(path: str) -> str:
    """Return a parameter's name in files, which does not depend on where the loop lies."""
    return re.sub(r"^(head|mid|tail)_blocks", "blocks", path.removeprefix("loop."))


def _shifted(positions: Tensor, pattern: Pattern, *, is_doubled: bool) -> Tensor:
    """Return the column of the state before each of a row's positions.

    A block's first token reads the clean half, as it does when sampling. The row's first token
    takes the last state of its own block, which predicts no other, and has seen nothing later.
    """
    length = len(positions)
    size = min(pattern.block_length, length) if pattern.kind == "blocks" else length
    before = positions - 1 + (length * (positions % size == 0) if is_doubled else 0)
    return torch.where(positions == 0, size - 1, before)


class NoInitialValues(TorchFunctionMode):
    """On the meta device, drawing initial values would import the compiler, which takes seconds."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return arguments[0] if arguments else keywords["tensor"]
        return function(*arguments, **keywords or {})


def shapes_only(config: NetworkConfig) -> LoopedTransformer:
    """Build a network whose weights take no memory, without any other package's code."""
    modules = tuple(replace(each, without_code=True) for each in config.modules)
    return _without_values(replace(config, modules=modules))


def _without_values(config: NetworkConfig) -> LoopedTransformer:
    with torch.device("meta"), NoInitialValues():
        network = LoopedTransformer(replace(config, neighbour_init=False))
    network.config = config
    return network


def count_parameters(config: NetworkConfig) -> int:
    return sum(parameter.numel() for parameter in shapes_only(config).parameters())


def frozen_network(
    config: NetworkConfig, device: torch.device, dtype: torch.dtype
) -> LoopedTransformer:
    """Build a network for inference, with weights of zero. This draws no random number."""
    network = _without_values(config).to(dtype)
    network.to_empty(device=device)
    if config.tie_embeddings:
        network.output.weight = network.embedding.weight
    for parameter in network.requires_grad_(False).parameters():
        parameter.zero_()
    return network.eval()
