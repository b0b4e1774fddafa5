"""What the loops of a masked model do, on held-out rows masked at several levels."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.data.batches import Rows
from pretrain.draws import EVALUATION_STEP, Bools, Draws, Floats, Ints
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.statistics import mean, named
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.layers import Attention, upcast
from pretrain.network.loop import AdaptiveStop
from pretrain.network.vocabulary_head import chunk_length
from pretrain.noise import masked
from pretrain.noise.kinds import MASKED
from pretrain.objectives.interface import Denoiser, Scored, TokenPrediction
from pretrain.objectives.masked_diffusion import masked_inputs

ROWS = 128
TIMES = (0.1, 0.3, 0.5, 0.7, 0.9)
MIDDLE = 0.5
TOLERANCE = 0.1
SHOWN_TOKENS = 12


def evaluate(context: Context) -> Result:
    model = context.model
    network = model.config.network
    if model.noise is not MASKED or model.config.loops == 1 or network.pattern.halves > 1:
        raise UserError("the loops task needs a looped masked model of whole rows, as loopmdm")
    if network.has_state or not network.layer_shape.keeps("attention"):
        raise UserError("the loops task reads our own attention, in a network without a state")
    context.check_loops()
    loops = max(context.loops)
    rows, count = context.held_out(ROWS)
    by_time = []
    by_loop = []
    for t in TIMES:
        measured = context.map(
            partial(_measure, context, rows, t=t, loops=loops),
            range(count),
            batch=context.rows_at_once,
            name=["loops", context.corpus.fingerprint, t],
        )
        tokens, nll_once, nll_looped, adaptive_loops, *attention = np.array(measured).T
        if not tokens.any():
            continue
        by_time.append(
            {
                "t": t,
                **named("nll_gain", mean(nll_once - nll_looped, tokens)),
                **named("adaptive_loops", mean(adaptive_loops)),
            }
        )
        for loop, sums in enumerate(attention, 1):
            by_loop.append({"loops": loop, **named("attention", mean(sums, tokens))})
    protocol = {
        **context.data_protocol(),
        "rows": count,
        "loops": loops,
        "adaptive": context.options.adaptive or TOLERANCE,
    }
    values = {"by_time": by_time, "by_loop": by_loop, "one_token": _one_token(context, rows, loops)}
    return context.keep("loops", protocol, values)


def _masked_at(context: Context, rows: Rows, numbers: Ints, t: float) -> tuple[Ints, Bools, Inputs]:
    """Return clean rows, where they are masked, and what the network is shown."""
    batch = rows.read(numbers)
    draws = Draws(context.options.seed, step=EVALUATION_STEP, rows=numbers, batch_size=1)
    times = np.full(len(numbers), t)
    u = draws.per_position("noise", batch.length)
    mask = masked.corrupt(batch.corruptible & ~batch.frame, times, u)
    inputs = to_device(masked_inputs(batch, mask, times), context.model.device)
    return batch.x0, mask, inputs


@torch.no_grad()
def _measure(
    context: Context, rows: Rows, numbers: list[int], *, t: float, loops: int
) -> list[list[float]]:
    """Measure a row's masks, NLL at one loop and at all, adaptive loops, and attention by loop."""
    network = context.model.network
    x0, mask, inputs = _masked_at(context, rows, np.array(numbers), t)
    scored = Scored.of(mask, weights=np.ones(len(numbers)), tokens=x0)
    prediction = TokenPrediction(inputs, to_device(scored, context.model.device))
    columns = [mask.sum(1)]
    for count in (1, loops):
        columns.append(prediction.loss(Denoiser(network, count)).by_row.cpu().numpy())
    stop = AdaptiveStop(context.options.adaptive or TOLERANCE)
    Denoiser(network, loops, stop)(inputs)
    columns.append(stop.loops.cpu().numpy())
    if t == MIDDLE:
        columns.extend(_mask_attention(context, inputs, mask, loops).T)
    return np.stack(columns, axis=1).tolist()


def _mask_attention(context: Context, inputs: Inputs, mask: Bools, loops: int) -> Floats:
    """Sum the attention [B, loops] that masked queries give to other masked keys."""
    network = context.model.network
    where = torch.from_numpy(mask).to(context.model.device)
    positions = torch.arange(where.shape[1], device=where.device)
    shares: list[Tensor] = []

    def record(attention: Any, arguments: tuple[Any, ...]) -> None:
        x, layer_context, _ = arguments
        q, k = (layer_context.rotated(each).transpose(1, 2) for each in attention.project(x)[:2])
        rows, heads, length, head_width = q.shape
        k = k.repeat_interleave(heads // k.shape[1], dim=1)
        total = torch.zeros(rows, device=q.device)
        at_once = chunk_length(q.device.type, bytes_a_position=4 * rows * heads * length)
        for queries in positions.split(at_once):
            scores = upcast(q[:, :, queries]) @ upcast(k).mT / head_width**0.5
            if (visible := layer_context.attention_mask.mask) is not None:
                visible = visible.expand(-1, -1, length, -1)[:, :, queries]
                scores = scores.masked_fill(~visible, -torch.inf)
            pairs = where[:, queries, None] & where[:, None] & (queries[:, None] != positions)
            mean_over_heads = scores.softmax(-1).mean(1)
            total = total + (mean_over_heads * pairs).sum((1, 2))
        shares.append(total)

    layers = [module for module in network.loop.modules() if isinstance(module, Attention)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    try:
        Denoiser(network, loops)(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    by_loop_and_layer = torch.stack(shares, 1).unflatten(1, (loops, len(layers)))
    return by_loop_and_layer.mean(2).double().cpu().numpy()


@torch.no_grad()
def _one_token(context: Context, rows: Rows, loops: int) -> Result:
    """Follow the first row's middle masked token. It is not picked for how well it turns out."""
    network = context.model.network
    decode = context.model.vocabulary.decode
    x0, mask, inputs = _masked_at(context, rows, np.arange(1), MIDDLE)
    places = np.flatnonzero(mask[0])
    if not len(places):
        return {}
    place = int(places[len(places) // 2])
    token = int(x0[0, place])
    by_loop = []
    for count in range(1, loops + 1):
        state = Denoiser(network, count)(inputs)[0, place]
        f = network.output.logits(state).softmax(0)
        best = int(f.argmax())
        by_loop.append(
            {
                "loops": count,
                "true_probability": float(f[token]),
                "best": decode([best]),
                "best_probability": float(f[best]),
            }
        )
    ids = inputs.ids[0].tolist()
    return {
        "before": decode(ids[:place][-SHOWN_TOKENS:]),
        "token": decode([token]),
        "after": decode(ids[place + 1 :][:SHOWN_TOKENS]),
        "by_loop": by_loop,
    }
