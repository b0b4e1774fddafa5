"""The DeepSpeed engine. This is the only file that imports DeepSpeed or knows its insides."""

import contextlib
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from torch import Tensor, nn

from data_pipeline.errors import UserError
from pretrain.network.transformer import LoopedTransformer
from pretrain.ranks import Ranks
from pretrain.recipe.schema import OptimizerSettings
from pretrain.training.step.accumulation import Accumulator
from pretrain.training.step.gradient_check import GradientOrder
from pretrain.training.step.optimizer import Muon, parameter_groups
from pretrain.training.step.partition import Fragment, Partition, Sharded

TESTED_DEEPSPEED = "0.20.3"
MOMENTS = ("exp_avg", "exp_avg_sq")
_ALIGNMENT_BYTES = 16
_PLAIN_LINEAR = F.linear


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # Its log handler keeps the stream that is stdout at this moment.
    with contextlib.redirect_stdout(sys.__stderr__):
        import deepspeed
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    # No native op is used. DeepSpeed would probe for each at every start, and on a CPU it would
    # spend minutes on compiling one.
    deepspeed.ops.__compatible_ops__ = {}
    # ZeRO imports DeepSpeed's own Muon, which is not used, and takes seconds to set up a compiler.
    with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        import deepspeed.runtime.zero.muon.original_muon
    warnings.filterwarnings(
        "ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed"
    )
    return deepspeed


def forget_process_group() -> None:
    """DeepSpeed would otherwise use its copy of a group that has ended for the next engine."""
    if "deepspeed" in sys.modules:
        sys.modules["deepspeed"].utils.groups._WORLD_GROUP = None


class _LossModule(nn.Module):
    """Under ZeRO-3 the weights exist only inside the wrapped module's forward, so the loss is."""

    def __init__(self, network: LoopedTransformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


@dataclass(frozen=True)
class Update:
    """`loss_sum` is this rank's. A spike, or a gradient that is not finite, is not `applied`."""

    loss_sum: float
    grad_norm: float
    applied: bool
    is_spike: bool = False


class Engine:
    """With an `accumulator` for the network, ZeRO gets one gradient a step, and else each one."""

    def __init__(
        self,
        network: LoopedTransformer,
        settings: OptimizerSettings,
        config: dict[str, Any],
        ranks: Ranks,
        accumulator: Accumulator | None,
    ) -> None:
        deepspeed = _import_deepspeed(ranks.device)
        self._ranks = ranks
        self._accumulator = accumulator
        weights = network.weights()
        shapes = {name: weight.shape for name, weight in weights.items()}
        self._adamw = torch.optim.AdamW(
            parameter_groups(weights, settings, network.config),
            lr=settings.lr,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # ZeRO-3 gathers each of these whole. Otherwise a changing S would keep invalidating its
        # prefetch trace, and its hooks would cut up a compiled block.
        for unit in (
            *network.head_blocks.values(),
            network.loop,
            *network.tail_blocks.values(),
            *filter(None, (network.own_input, network.own_head)),
        ):
            deepspeed.utils.set_z3_leaf_module(unit, True)
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
        # DeepSpeed would make this group itself, but without our timeout.
        if deepspeed.utils.groups._WORLD_GROUP is None:
            deepspeed.utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=ranks.timeout)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                module = _LossModule(network)
                self._engine = deepspeed.initialize(
                    model=module, optimizer=self._adamw, config=config
                )[0]
        except (ValueError, AssertionError, NotImplementedError) as error:
            raise UserError(f"DeepSpeed refuses the --ds_config: {_first_problem(error)}") from None
        self.dtype: torch.dtype = self._engine.get_data_types()[0]
        self._masters, fragments = self._locate_masters(weights)
        self.partition = Partition(shapes, fragments, ranks)
        held = ranks.sum([sum(fragment.size for fragment in fragments.values())])[0]
        if held != sum(shape.numel() for shape in shapes.values()):
            raise UserError("the --ds_config does not give each weight to exactly one rank")
        for master in self._masters:
            # Made now, not at the first update, so that a checkpoint has somewhere to go.
            moments = {name: torch.zeros_like(master.detach()) for name in MOMENTS}
            self._adamw.state[master] = {"step": master.new_zeros(()), **moments}
        self._order = None
        if ranks.world > 1 and self._engine.zero_optimization_stage() == 2 and accumulator is None:
            self._order = GradientOrder(weights.values(), ranks)
        self.muon = None
        if settings.kind == "muon":
            self.muon = Muon(
                self._adamw, self._masters, self.partition, network.config, settings.momentum
            )
        self._misaligned = []
        if self._engine.zero_optimization_stage() < 3:
            self._misaligned = [
                (weight, weight.data, weight.data.clone())
                for weight in weights.values()
                if weight.data_ptr() % _ALIGNMENT_BYTES
            ]
        self._align_weights()
        self._norm_limit = math.inf
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._adamw.register_step_pre_hook(self._before_adamw)
        self._adamw.register_step_post_hook(self._after_adamw)

    def _align_weights(self) -> None:
        """ZeRO packs the weights without gaps, and compiled kernels assume that each is aligned.

        So one that is not gets a copy of its own, which must follow every update.
        """
        for weight, packed, aligned in self._misaligned:
            weight.data = aligned.copy_(packed)

    def _before_adamw(self, *_: Any) -> None:
        """ZeRO clips the gradients, and then steps the optimizer once for each flat tensor.

        AdamW leaves alone a tensor whose gradient is hidden: Muon's, and in a spike every one.
        """
        limit = self._norm_limit
        is_spike = limit < math.inf and float(self._engine.optimizer._global_grad_norm) > limit
        for group in self._adamw.param_groups:
            for master in group["params"] if is_spike or group["by_muon"] else ():
                if self.muon is not None and not is_spike:
                    self.muon.step(master, lr=group["lr"], weight_decay=group["weight_decay"])
                self._hidden.append((master, master.grad))
                master.grad = None

    def _after_adamw(self, *_: Any) -> None:
        """With an offloaded optimizer, ZeRO keeps using these buffers."""
        while self._hidden:
            master, gradient = self._hidden.pop()
            master.grad = gradient

    def _locate_masters(
        self, weights: dict[str, nn.Parameter]
    ) -> tuple[Sharded, dict[str, Fragment]]:
        zero = self._engine.optimizer
        fragments = {}
        sharded: dict[str, Any] = weights
        if self._engine.zero_optimization_stage() == 3:
            for name, weight in sharded.items():
                group, offset, size = zero.grad_position[zero.get_param_id(weight)]
                start = self._ranks.rank * size
                if start < weight.ds_numel:
                    fragments[name] = Fragment(
                        group=group,
                        offset=offset,
                        start=start,
                        size=min(size, weight.ds_numel - start),
                    )
            return list(zero.fp32_partitioned_groups_flat), fragments
        for name, weight in sharded.items():
            if (mapping := weight._hp_mapping) is not None:
                flat = mapping.hp_fragment_address
                own = mapping.lp_fragment_address
                fragments[name] = Fragment(
                    group=mapping.param_group_index,
                    offset=flat.start,
                    start=own.start,
                    size=own.numel,
                )
        return [group["params"][0] for group in self._adamw.param_groups], fragments

    def state(self) -> dict[str, Sharded]:
        """Return the float32 weights and Adam's moments, as views that can be overwritten."""
        moments = {
            name: [self._adamw.state[master][name] for master in self._masters] for name in MOMENTS
        }
        return {"weights": [master.detach() for master in self._masters], **moments}

    def set_update_count(self, updates: int) -> None:
        for master in self._masters:
            self._adamw.state[master]["step"].fill_(updates)

    def update(
        self, losses: Sequence[Callable[[], Tensor]], *, tokens: int, lr: float, norm_limit: float
    ) -> Update:
        """Take one optimizer step on this rank's micro-batches, out of `tokens` on all ranks."""
        engine = self._engine
        self._norm_limit = norm_limit
        for group in self._adamw.param_groups:
            group["lr"] = lr * group["lr_ratio"]
        values = []

        def scaled(loss: Callable[[], Tensor]) -> Tensor:
            value = loss()
            values.append(value.detach())
            # DeepSpeed averages over the ranks, and a mean of means is wrong for unequal rows.
            # 0 * loss is NaN for a loss that is not finite, which makes ZeRO skip the update.
            return value * (self._ranks.world / tokens + 0 * value.detach())

        if self._accumulator is None:
            for number, loss in enumerate(losses, 1):
                self._backward(partial(scaled, loss), is_last=number == len(losses))
        else:
            self._accumulator.begin()
            for loss in losses:
                self._accumulator.add(scaled(loss))
            self._backward(self._accumulator.finish, is_last=True)
        self._align_weights()
        applied = bool(engine.was_step_applied())
        norm = float(engine.get_global_grad_norm()) if applied else float("nan")
        if self._order is not None:
            self._order.require_alike()
        loss_sum = torch.stack(values).double().sum().item()
        is_spike = norm > norm_limit
        return Update(loss_sum, grad_norm=norm, applied=applied and not is_spike, is_spike=is_spike)

    def _backward(self, loss: Callable[[], Tensor], *, is_last: bool) -> None:
        """After a step's last backward pass, ZeRO clips the gradients and steps the optimizer."""
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(self._engine(loss), scale_wrt_gas=False)
        self._engine.step()

    def close(self) -> None:
        self._engine.destroy()
        # ZeRO-3 may have replaced it for the whole process.
        F.linear = _PLAIN_LINEAR


def _first_problem(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))} = {problem['input']!r}: {problem['msg']}"
