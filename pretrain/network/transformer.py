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

from .adaptive_stop import AdaptiveStop
from .block_context import BlockContext
from .blocks import Block, Stack
from .cache import Cache
from .compile_once import enough_to_compile
from .config import CONDITIONING_WIDTH, NetworkConfig
from .doubled_row import doubled_documents, doubled_sight
from .loop import Loop
from .positions import AbsolutePositions
from .rotary import rotation
from .sight import Pattern, Placement, attention_for_any_shape, sight_of
from .sublayers import Linear, NoiseEmbedding, Norm, at, widen, zeroed
from .vocabulary_head import VocabularyHead


class LoopedTransformer(nn.Module):
    """Maps tokens to hidden states. `output` turns chosen states into logits.

    Without the loop's addition and norm, `loops=1` is the plain network, wherever the loop lies.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.embedding = nn.Embedding(config.vocab, width)
        nn.init.uniform_(self.embedding.weight, -(width**-0.5), width**-0.5)
        self.positions = None if config.positions == "rotary" else AbsolutePositions(config)
        conditioned = config.modulated or config.time_conditioning
        self.noise_embedding = NoiseEmbedding() if conditioned else None
        # Blocks without modulation learn the noise level from a shift of their input.
        self.noise_shift = None
        if conditioned and not config.modulated:
            self.noise_shift = zeroed(Linear(CONDITIONING_WIDTH, width))
        self.head_blocks = Stack(config, range(config.loop_start))
        self.loop = Loop(config)
        self.tail_blocks = Stack(config, range(config.loop_end, config.layers))
        self.final_norm = Norm(width, config.block_shape.kind)
        self.final_modulation = None
        if config.modulated:
            self.final_modulation = zeroed(Linear(CONDITIONING_WIDTH, 2 * width))
        self.output = VocabularyHead(config, self.embedding.weight)
        if config.unit_init:
            self._start_at_unit_variance()

    def forward(
        self,
        x: Tensor,
        *,
        loops: int = 1,
        placement: Placement | None = None,
        sigma: Tensor | None = None,
        cache: Cache | None = None,
        stop: AdaptiveStop | None = None,
        wanted: Tensor | None = None,
        clean: Tensor | None = None,
        shown: Tensor | None = None,
    ) -> Tensor:
        """Hidden states [B, L, d] of ids [B, L] or embeddings [B, L, d].

        `sigma` [B] or [B, L] is the noise level, which counts only with time conditioning on.
        With `stop`, `loops` is the most that a sequence may take.

        With `wanted`, positions [N] of the flattened batch, the result is their states [N, d]
        alone, which saves most of the last block.

        A network of blocks that is given the `clean` ids shows each block of `x` those of the
        earlier blocks. Any other network ignores them. `shown` are the ids that embeddings stand
        for. With a cache the states are not shifted, since the one before them is the caller's.
        """
        if stop is not None and self.config.pattern.kind != "full":
            raise ValueError("adaptive stopping reads the whole row, and so would see ahead")
        embedded, context = self._embed(
            x,
            placement=placement or Placement(),
            sigma=sigma,
            cache=cache,
            clean=clean,
            shown=shown,
        )
        with self._attention_kernels():
            h0 = self.head_blocks(embedded, context)
            hs = self.loop(h0, context, loops=loops, stop=stop)
            return self._tail(hs, context, length=x.shape[1], wanted=wanted)

    def _attention_kernels(self) -> AbstractContextManager[None]:
        """A training step, with its compiled target network, has chosen its own."""
        is_chosen = self.training or self.output.compiled or torch.compiler.is_compiling()
        return nullcontext() if is_chosen else attention_for_any_shape()

    def _embed(
        self,
        x: Tensor,
        *,
        placement: Placement,
        sigma: Tensor | None,
        cache: Cache | None,
        clean: Tensor | None,
        shown: Tensor | None,
    ) -> tuple[Tensor, BlockContext]:
        """The first block's input, and what all blocks are given besides."""
        config = self.config
        length = x.shape[1]
        is_doubled = clean is not None and config.pattern.kind == "blocks"
        if clean is not None and is_doubled:
            x = torch.cat([x, clean], dim=1)
        h = widen(x if x.is_floating_point() else self.embedding(x))
        mask_noise = self._mask_noise_spread(x, h)
        cached = 0 if cache is None else cache.advance(length)
        if is_doubled:
            placement = placement.doubled(length, h.device)
            sigma = None if sigma is None else _with_clean_half(sigma, length)
        ids = shown if x.is_floating_point() else x
        if config.document_edge is not None and ids is not None:
            edges = _with_cached(ids.eq(config.document_edge), cache, like=self.embedding.weight)
            placement = placement.divided(_documents(edges, config.pattern, is_doubled=is_doubled))
        positions = placement.numbered(cached + length, h.device)[:, cached:]
        if self.positions is not None:
            h = self.positions(h, positions)
        g = self._conditioning(h, sigma)
        if self.noise_shift is not None:
            h = h + self.noise_shift(g)
        rotary = None
        if config.positions != "absolute":
            rotary = rotation(positions, config.block_shape, like=h)
        sight = (
            doubled_sight(config.pattern, placement.segments, length, h.device)
            if is_doubled
            else sight_of(config.pattern, placement, h, keys=cached + length)
        )
        return h, BlockContext(g, rotary, sight, cache, placement.segments, mask_noise)

    def _tail(
        self, h: Tensor, context: BlockContext, *, length: int, wanted: Tensor | None
    ) -> Tensor:
        """The last blocks and the final norm, for the states that predict a row of `length`."""
        config = self.config
        is_doubled = h.shape[1] > length
        is_shifted = config.shift_outputs and context.cache is None
        count = None if wanted is None else len(wanted)
        if wanted is not None and self.output.compiled:
            wanted = enough_to_compile(wanted)
        # For each position, the place in the row of the state that predicts it.
        sources = torch.arange(length, device=h.device)
        if is_shifted:
            sources = _shifted(sources, config.pattern, is_doubled=is_doubled)
        if wanted is not None and (is_shifted or is_doubled):
            wanted = wanted // length * h.shape[1] + sources[wanted % length]

        last_context = context if is_shifted else context.for_last_block()
        if config.skips_unwanted:
            h = self.tail_blocks(h, context, wanted=wanted, last_context=last_context)
            h = self._normalise(h, context.g)
        else:
            h = self.tail_blocks(h, context, last_context=last_context)
            h = at(self._normalise(h, context.g), wanted)
        if wanted is not None:
            return h.squeeze(0)[:count]
        return h[:, sources] if is_shifted or is_doubled else h

    def _normalise(self, h: Tensor, g: Tensor | None) -> Tensor:
        if self.final_modulation is None:
            return self.final_norm(h)
        shift, scale = widen(self.final_modulation(g)).chunk(2, dim=-1)
        return self.final_norm(h, (shift, scale))

    def _mask_noise_spread(self, ids: Tensor, embedded: Tensor) -> Tensor | None:
        """The noise's deviation [B, L, 1]: the mask embedding's own size, and 0 elsewhere."""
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
        """For the first block's input, and for the logits.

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
        """Keep only each block's input for the backward pass."""
        for stack in (self.head_blocks, self.loop.mid_blocks, self.tail_blocks):
            stack.recompute = True

    def compile_passes(self) -> None:
        """Compile a block and the loss. All blocks, and so all loop counts, share one graph."""
        for module in self.modules():
            if isinstance(module, Block | VocabularyHead):
                module.compiled = True

    def weights(self) -> dict[str, nn.Parameter]:
        """Parameters by their stored names."""
        return {stored_name(path): parameter for path, parameter in self.named_parameters()}

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """They must be exactly those of `weights()`; anything else is a ValueError."""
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
    """A parameter's name in files, which does not depend on where the loop lies."""
    return re.sub(r"^(head|mid|tail)_blocks", "blocks", path.removeprefix("loop."))


def _shifted(positions: Tensor, pattern: Pattern, *, is_doubled: bool) -> Tensor:
    """The place of the state before each of a row's positions.

    A block's first token reads the clean half, as it does when sampling. The row's first token
    takes the last state of its own block, which predicts no other, and has seen nothing later.
    """
    length = len(positions)
    size = min(pattern.block_length, length) if pattern.kind == "blocks" else length
    before = positions - 1 + (length * (positions % size == 0) if is_doubled else 0)
    return torch.where(positions == 0, size - 1, before)


def _with_cached(edges: Tensor, cache: Cache | None, like: Tensor) -> Tensor:
    """The cache keeps where the earlier documents began, as one more entry of keys."""
    if cache is None:
        return edges
    as_keys = edges[:, None, :, None].to(like.dtype)
    return cache.extend(as_keys, as_keys)[0][:, 0, :, 0] > 0


def _documents(edges: Tensor, pattern: Pattern, *, is_doubled: bool) -> Tensor:
    """Only an edge that is shown divides a row. A hidden one would give its own token away."""
    return doubled_documents(edges, pattern.block_length) if is_doubled else edges.cumsum(1)


def _with_clean_half(sigma: Tensor, length: int) -> Tensor:
    noisy = sigma.view(len(sigma), -1).expand(-1, length)
    return torch.cat([noisy, torch.zeros_like(noisy)], dim=1)


class _NoInitialValues(TorchFunctionMode):
    """On the meta device, drawing them would import the compiler, which takes seconds."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return None
        return function(*arguments, **keywords or {})


def shapes_only(config: NetworkConfig) -> LoopedTransformer:
    """A network whose weights take no memory."""
    with torch.device("meta"), _NoInitialValues():
        network = LoopedTransformer(replace(config, neighbour_init=False))
    network.config = config
    return network


def count_parameters(config: NetworkConfig) -> int:
    return sum(parameter.numel() for parameter in shapes_only(config).parameters())


def frozen_network(
    config: NetworkConfig, device: torch.device, dtype: torch.dtype
) -> LoopedTransformer:
    """A network for inference, all zeros until weights are copied in. Draws no random number."""
    network = shapes_only(config).to(dtype)
    network.to_empty(device=device)
    if config.tie_embeddings:
        network.output.weight = network.embedding.weight
    for parameter in network.requires_grad_(False).parameters():
        parameter.zero_()
    return network.eval()
