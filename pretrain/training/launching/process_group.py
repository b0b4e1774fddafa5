"""Starting and ending the process group."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from data_pipeline.errors import UserError
from pretrain.device import DeviceChoice
from pretrain.ranks import Ranks, is_lost_rank
from pretrain.training.launching.device_choice import TRAIN_ON_CPU, claim_device
from pretrain.training.launching.launch import Place, export_place
from pretrain.training.launching.meeting import agree_on_devices, meet
from pretrain.training.step.engine import forget_process_group


@contextmanager
def process_group(
    place: Place,
    timeout_minutes: float,
    choice: DeviceChoice = "auto",
    cpu_flag: str = TRAIN_ON_CPU,
    *,
    sends_tensors: bool = True,
) -> Iterator[Ranks]:
    """A rank that stops answering fails the others after the timeout, instead of hanging them.

    A group that never `sends_tensors` does without NCCL, so its processes may share a GPU.
    """
    timeout = timedelta(minutes=timeout_minutes)
    if dist.is_initialized() and dist.get_world_size() != place.world:
        raise UserError(
            f"this process is in a group of {dist.get_world_size()} ranks, and its launcher has "
            f"named {place.world}; set RANK and WORLD_SIZE, or destroy that group first"
        )
    export_place(place)
    with _naming_lost_ranks():
        store = meet(place, timeout)
        claim = partial(claim_device, place, choice, cpu_flag)
        device = agree_on_devices(store, place, claim, may_share=not sends_tensors)
        if device.type == "cuda":
            os.environ["LOCAL_RANK"] = str(device.index)
        if device.type == "cpu" and place.world > 1:
            _let_threads_finish()
        ranks = Ranks(place.rank, place.world, device, timeout)
        if dist.is_initialized():
            # The caller's own group, which it will also end.
            yield ranks
            return
        dist.init_process_group(
            "nccl" if device.type == "cuda" and sends_tensors else "gloo",
            store=PrefixStore("group", store),
            rank=place.rank,
            world_size=place.world,
            timeout=timeout,
        )
        try:
            yield ranks
        except BaseException:
            # With several ranks, a tidy shutdown could wait for one that is gone.
            if place.world == 1:
                _end_group()
            raise
    _end_group()


def _end_group() -> None:
    dist.destroy_process_group()
    forget_process_group()


def _let_threads_finish() -> None:
    """Under the batch policy, a thread that wakes does not take the core from a running one.

    gloo's socket thread otherwise does, and then spins on a lock that the other still holds.
    Some sandboxes forbid the call, which costs only speed.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_lost_rank(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        reason = re.sub(r"^\[.*?\] ", "", first_line).partition(". ")[0]
        raise ConnectionError(
            f"another rank has died or stopped answering ({reason}); look for its own message, "
            "then repeat the command to resume"
        ) from None
