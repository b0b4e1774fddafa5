"""What the loops of a masked model do, on held-out rows masked at several levels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.statistics import mean, named
from pretrain.network.blocks import AdaptiveStop
from pretrain.network.layers import Attention, widen
from pretrain.noise import masked
from pretrain.objectives.interface import Denoiser, Inputs, Scored, TokenPrediction, to_device
from pretrain.objectives.masked_diffusion import masked_inputs
from pretrain.sampling.choice import check_loops

ROWS = 128
TIMES = (0.1, 0.3, 0.5, 0.7, 0.9)
MIDDLE = 0.5
TOLERANCE = 0.1


def _masked_at(context: Context, batch: Batch, numbers: Ints, t: float) -> tuple[Inputs, Bools]:
    u = Draws(context.options.seed, -1, numbers, 1).per_position("noise", batch.length)
    mask = masked.corrupt(batch.corruptible & ~batch.frame, times := np.full(len(numbers), t), u)
    return to_device(masked_inputs(batch, mask, times), context.model.device), mask


def _mask_attention(context: Context, inputs: Inputs, mask: Bools, loops: int) -> Floats:
    """[B, loops]: what masked queries give to other masked keys, summed over the queries."""
    network, shares = context.model.network, list[Tensor]()
    where = torch.from_numpy(mask).to(context.model.device)
    pairs = (
        where[:, :, None]
        & where[:, None]
        & ~torch.eye(where.shape[1], dtype=torch.bool, device=where.device)
    )

    def record(attention: Any, arguments: tuple[Any, ...]) -> None:
        q, k, _ = attention.project(*arguments[:2])
        scores = widen(q) @ widen(k).mT / q.shape[-1] ** 0.5
        if inputs.attended is not None:
            scores = scores.masked_fill(~inputs.attended[:, None, None], -torch.inf)
        shares.append((scores.softmax(-1).mean(1) * pairs).sum((1, 2)))

    layers = [module for module in network.mid_blocks.modules() if isinstance(module, Attention)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    try:
        Denoiser(network, loops)(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(shares, 1).unflatten(1, (loops, -1)).mean(2).double().cpu().numpy()


@torch.no_grad()
def _measure(
    context: Context, batch: Batch, numbers: Ints, t: float, loops: int
) -> list[list[float]]:
    """By row: masked tokens, NLL at one loop and at all, adaptive loops, attention by loop."""
    network, (inputs, mask) = context.model.network, _masked_at(context, batch, numbers, t)
    scored = to_device(Scored.of(mask, np.ones(len(numbers)), batch.x0), context.model.device)
    nlls = [
        TokenPrediction(inputs, scored).loss(Denoiser(network, s)).by_row.cpu().numpy()
        for s in (1, loops)
    ]
    Denoiser(network, loops, stop := AdaptiveStop(context.options.adaptive or TOLERANCE))(inputs)
    attention: Floats | list[Floats] = (
        _mask_attention(context, inputs, mask, loops).T if t == MIDDLE else []
    )
    return list(
        np.stack([mask.sum(1), *nlls, stop.loops.cpu().numpy(), *attention], axis=1).tolist()
    )


@torch.no_grad()
def _one_token(context: Context, batch: Batch, loops: int) -> Result:
    """The first row's middle masked token. It is not picked for how well it turns out."""
    model, (inputs, mask) = context.model, _masked_at(context, batch, np.arange(1), MIDDLE)
    places = np.flatnonzero(mask[0])
    if not len(places):
        return {}
    place, decode, by_loop = int(places[len(places) // 2]), model.vocabulary.decode, []
    token, ids = int(batch.x0[0, place]), inputs.ids[0].tolist()
    for count in range(1, loops + 1):
        f = model.network.output.logits(Denoiser(model.network, count)(inputs)[0, place]).softmax(0)
        best = int(f.argmax())
        by_loop.append(
            {
                "loops": count,
                "true_probability": float(f[token]),
                "best": decode([best]),
                "best_probability": float(f[best]),
            }
        )
    around = decode(ids[max(0, place - 12) : place]), decode(ids[place + 1 : place + 13])
    return {"before": around[0], "token": decode([token]), "after": around[1], "by_loop": by_loop}


def evaluate(context: Context) -> Result:
    config, loops = context.model.config, max(context.loops)
    if config.noise != "masked" or config.loops == 1:
        raise UserError("the loops task needs a looped masked model, such as loopmdm or loopcdlm")
    check_loops(config.noise, config.loops, loops, context.options.adaptive)
    (rows, count), by_time, by_loop = context.held_out(ROWS), [], []
    for t in TIMES:
        measured = context.map(
            lambda part: _measure(context, rows.read(np.array(part)), np.array(part), t, loops),  # noqa: B023
            range(count),
            context.rows_at_once,
            name=["loops", context.corpus.fingerprint, t],
        )
        tokens, once, looped, used, *attention = np.array(measured).T
        if tokens.any():
            by_time.append(
                {
                    "t": t,
                    **named("nll_gain", mean(once - looped, tokens)),
                    **named("adaptive_loops", mean(used)),
                }
            )
            by_loop += [
                {"loops": k, **named("attention", mean(sums, tokens))}
                for k, sums in enumerate(attention, 1)
            ]
    protocol = {
        "data_fingerprint": context.corpus.fingerprint,
        "rows": count,
        "loops": loops,
        "adaptive": context.options.adaptive or TOLERANCE,
    }
    token = _one_token(context, rows.read(np.arange(1)), loops)
    return context.keep(
        "loops", protocol, {"by_time": by_time, "by_loop": by_loop, "one_token": token}
    )
