"""Which back end of scaled_dot_product_attention a run trains with."""

import logging
import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from data_pipeline.errors import UserError
from pretrain.device import seconds_of
from pretrain.network.attention import AttentionMask, attention_mask_for
from pretrain.network.doubled_row import DoubledRowMask, doubled_row_mask
from pretrain.planning.plan import Plan
from pretrain.ranks import Ranks

logger = logging.getLogger(__name__)

# torch's own choice for each call.
DEFAULT = "default"
# Only for the doubled rows of block diffusion.
FLEX = "flex"
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# math keeps every L x L matrix for the backward pass, so only a user may choose it.
_FUSED = ("flash", "cudnn", "efficient")
_TRIAL_TOKENS = 8192
_TIMED_TURNS = 10
# Of the output and the gradients, relative to math's. bf16's rounding gives under 0.01.
_TOLERANCE = 0.05


def attention_backend(name: str) -> AbstractContextManager[object]:
    """A call that the named back end cannot take falls to a more general one.

    FlexAttention is no such back end. A network takes it if its `use_flex_attention` is set.
    """
    if name in (DEFAULT, FLEX):
        return nullcontext()
    order = ["math"] if name == "math" else dict.fromkeys([name, "efficient", "math"])
    return sdpa_kernel([BACKENDS[each] for each in order], set_priority=True)


def choose_attention(plan: Plan, dtype: torch.dtype, ranks: Ranks) -> str:
    """Choose alike on all ranks. A CPU has one fused kernel, and a trial is not deterministic."""
    asked = plan.recipe.engine.attention
    if asked == "auto":
        by_trial = ranks.device.type == "cuda" and not plan.recipe.deterministic
        return fastest_attention(plan, dtype, ranks) if by_trial else DEFAULT
    (seconds,) = ranks.sum([AttentionTrial(plan, dtype, ranks.device).seconds(asked)])
    if math.isinf(seconds):
        raise UserError(
            f"engine.attention = {asked} cannot compute this model's attention in {dtype} on "
            f"this {ranks.device.type} device; use auto"
        )
    return asked


def fastest_attention(plan: Plan, dtype: torch.dtype, ranks: Ranks) -> str:
    trial = AttentionTrial(plan, dtype, ranks.device)
    names = (*_FUSED, FLEX)
    totals = ranks.sum([trial.seconds(name) for name in names])
    working = {name: s for name, s in zip(names, totals, strict=True) if math.isfinite(s)}
    if not working:
        return DEFAULT
    times = (f"{name} {1000 * seconds / ranks.world:.2f} ms" for name, seconds in working.items())
    logger.info("attention, forward and backward: %s", ", ".join(times))
    return min(working, key=working.__getitem__)


class AttentionTrial:
    """One layer's attention, with the run's shapes, strides and mask."""

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        network = plan.network
        rows = max(1, _TRIAL_TOKENS // network.length)
        shape = network.layer_shape
        generator = torch.Generator(device).manual_seed(0)

        def drawn(heads: int) -> Tensor:
            sizes = (rows, network.pattern.most_halves * network.length, heads, shape.head_width)
            return torch.randn(sizes, generator=generator, device=device, dtype=dtype)

        qkv = [drawn(heads) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self._qkv = [tensor.transpose(1, 2).requires_grad_() for tensor in qkv]
        self._d_output = drawn(shape.heads).transpose(1, 2)
        self._device = device
        self._network = network
        self._segments = None
        if plan.is_given_lengths or network.document_edge is not None:
            is_text = torch.arange(network.length, device=device) <= network.length // 2
            segments = is_text if plan.is_given_lengths else 1 + is_text
            self._segments = segments.repeat(rows, network.pattern.most_halves)

    def _prepared(self, name: str, rows: slice = slice(None)) -> Callable[[], list[Tensor]]:
        """Return one pass, forward and backward, whose mask is made already."""
        q, k, v = (tensor[rows] for tensor in self._qkv)
        network = self._network
        segments = None if self._segments is None else self._segments[rows]
        mask: AttentionMask | DoubledRowMask
        if network.pattern.most_halves > 1:
            mask = doubled_row_mask(
                network.pattern, segments, network.length, self._device, use_flex=name == FLEX
            )
        else:
            mask = attention_mask_for(
                network.pattern, q.transpose(1, 2), network.length, segments=segments
            )

        def one_pass() -> list[Tensor]:
            with nullcontext() if name == FLEX else sdpa_kernel(BACKENDS[name]):
                output = mask.attend(q, k, v)
            return [output, *torch.autograd.grad(output, (q, k, v), self._d_output[rows])]

        return one_pass

    def seconds(self, name: str) -> float:
        """The time is infinite for a back end that refuses these inputs, or gets them wrong."""
        if name == FLEX and (self._network.pattern.most_halves == 1 or self._segments is not None):
            return math.inf
        try:
            # torch warns of each reason for a refusal.
            with warnings.catch_warnings(action="ignore"):
                one_pass = self._prepared(name)
                found = one_pass()
            expected = self._prepared("math", slice(1))()
        except (RuntimeError, ValueError):
            return math.inf
        for ours, right in zip(found, expected, strict=True):
            error = (ours[:1] - right).float().norm() / right.float().norm()
            if not error < _TOLERANCE:
                logger.warning("the %s attention kernel gives wrong results here", name)
                return math.inf
        return min(seconds_of(one_pass, self._device) for _ in range(_TIMED_TURNS))
