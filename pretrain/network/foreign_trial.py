"""Run another package's MLP on random states, to learn its cost and whether its NLL is sound."""

import json
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from data_pipeline.errors import UserError, first_line
from pretrain.network.config import ForeignMlp
from pretrain.network.foreign import trusted_class
from pretrain.network.transformer import NoInitialValues

_FEW = 64
_MANY = 192
# Equal states, like a row of masks, all choose the same experts, and so exceed any capacity.
_EQUAL = 1024
# A table that is looked up uses a few weights without a matmul.
_LEAST_FLOPS_A_WEIGHT = 1.8


class _Cost(NamedTuple):
    """Of a forward and a backward pass. `kept` counts the bytes that lie between the two."""

    flops: int
    kept: int


@cache
def measured_mlp(kind: str, settings: str, *, width: int, mlp_width: int) -> ForeignMlp:
    """Return the MLP's description, or refuse it. This leaves torch's random numbers alone."""
    build = trusted_class(kind)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            module = build(width, mlp_width, **json.loads(settings))
            with torch.device("meta"), NoInitialValues():
                blank = build(width, mlp_width, **json.loads(settings))
            _randomise(module)
            states = torch.randn(_MANY, width)
            _check_shape(module, states)
            _check_positions(module, torch.cat([states, states[:1].repeat(_EQUAL, 1)]))
            _check_restoring(module, blank.to_empty(device="cpu"), states)
            few = _cost(module, torch.randn(_FEW, width))
            many = _cost(module, torch.randn(_MANY, width))
            _check_flops(module, few=few, many=many, one_state=torch.randn(1, width))
            _check_shape(module.bfloat16(), states[:2].bfloat16())
    except UserError as error:
        raise UserError(f"the MLP {kind} {error}") from None
    except Exception as error:
        cause = first_line(error)
        raise UserError(f"the MLP {kind} fails with {type(error).__name__}: {cause}") from error
    return ForeignMlp(
        kind=kind,
        settings=settings,
        shapes=tuple((name, tuple(weight.shape)) for name, weight in module.named_parameters()),
        flops=round(many.flops / (3 * _MANY)),
        # The difference leaves out the weights, which are kept once for all tokens.
        kept_bytes=max(0, many.kept - few.kept) // (_MANY - _FEW),
    )


def _randomise(module: nn.Module) -> None:
    """Draw the weights anew, since zeros would hide most faults."""
    weights = list(module.parameters())
    if not weights or not all(weight.ndim and weight.requires_grad for weight in weights):
        raise UserError("must have weights, each of them trainable and with at least one dimension")
    if len(module.state_dict()) > len(weights) or list(module.buffers()):
        raise UserError("has a buffer or a shared weight, which a run would not restore")
    for weight in weights:
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)


def _check_shape(module: nn.Module, states: Tensor) -> None:
    output = module(states)
    if not isinstance(output, Tensor) or output.shape != states.shape:
        raise UserError("must return one tensor, of the shape of its input")


def _check_positions(module: nn.Module, states: Tensor) -> None:
    """Dropout hides a dependence from a comparison of outputs, but not from the gradient."""
    module.train()
    (gradient,) = torch.autograd.grad(module(states.requires_grad_())[::2].square().sum(), states)
    with torch.no_grad():
        is_random = not torch.equal(module(states), module(states))
        mixes_in_training = gradient[1::2].any() or (not is_random and _mixes(module, states))
        if mixes_in_training or _mixes(module.eval(), states):
            raise UserError(
                "gives a position another output beside other positions, so it could pass on "
                "tokens that must stay hidden; it must treat each position by itself, and in "
                "evaluation draw no random number"
            )


def _mixes(module: nn.Module, states: Tensor) -> bool:
    first, middle, last = states.split([_FEW, len(states) - _FEW - 1, 1])
    apart = torch.cat([module(first), module(middle), module(last)])
    return not torch.allclose(module(states), apart, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def _check_restoring(module: nn.Module, blank: nn.Module, states: Tensor) -> None:
    """`blank` is built as a loaded model's MLP is: without values, until it gets the weights."""
    blank.load_state_dict(module.state_dict())
    has_lost_values = any(
        isinstance(value, Tensor) for part in blank.modules() for value in vars(part).values()
    )
    if has_lost_values or not torch.allclose(blank.eval()(states), module.eval()(states)):
        raise UserError("holds a value that is not among its weights, which a run would not save")


def _cost(module: nn.Module, states: Tensor) -> _Cost:
    sizes = {}

    def note_size(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    module.train().zero_grad()
    with FlopCounterMode(display=False) as counter:
        with saved_tensors_hooks(note_size, lambda tensor: tensor):
            output = module(states.requires_grad_())
        output.backward(torch.randn_like(output))
    return _Cost(flops=counter.get_total_flops(), kept=sum(sizes.values()))


def _check_flops(module: nn.Module, *, few: _Cost, many: _Cost, one_state: Tensor) -> None:
    """A budget is planned ahead, so it needs one price a token, and one that leaves nothing out."""
    one = _cost(module, one_state)
    if (few.flops, many.flops) != (_FEW * one.flops, _MANY * one.flops):
        raise UserError("must cost the same FLOPs for every token, or no budget could be planned")
    gradients = [weight.grad for weight in module.parameters() if weight.ndim > 1]
    used = sum(int(gradient.count_nonzero()) for gradient in gradients if gradient is not None)
    if one.flops < 3 * _LEAST_FLOPS_A_WEIGHT * used:
        raise UserError(
            f"uses {used:,} weights for a token, and torch counts only {one.flops // 3:,} FLOPs; "
            "write its products as matmuls, so that the budget pays for them"
        )
