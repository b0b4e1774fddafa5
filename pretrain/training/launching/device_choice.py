"""The device of one rank. A job that was given GPUs never falls back to the CPU by itself."""

import logging
import os
import socket
from pathlib import Path

import torch

from data_pipeline.errors import UserError
from pretrain.device import DeviceChoice, keep_freed_memory
from pretrain.training.launching.launch import Place

logger = logging.getLogger(__name__)

TRAIN_ON_CPU = "--set engine.device=cpu"

_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_GPU_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", *_VISIBLE_GPUS)
_EMPTY_LISTS = ("", "-1", "NoDevFiles")


def claim_device(place: Place, choice: DeviceChoice, cpu_flag: str) -> torch.device:
    """Choose the device and set the process up for it. `cpu_flag` is how a user asks for a CPU."""
    if choice != "cpu" and torch.cuda.is_available():
        return _claim_gpu(place)
    require_promised_gpu(choice, cpu_flag)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_world))
    keep_freed_memory()
    return torch.device("cpu")


def require_promised_gpu(choice: DeviceChoice, cpu_flag: str) -> None:
    if choice == "cpu" or torch.cuda.is_available():
        return
    promise = "a GPU was asked for" if choice == "cuda" else _given_gpus()
    if promise:
        raise UserError(
            f"{promise}, but torch sees no GPU on {socket.gethostname()}: {_likely_cause()}. "
            f"To use the CPU on purpose, pass {cpu_flag}"
        )
    if Path("/dev/nvidia0").exists() and not _hiding_variable():
        logger.warning("this machine has a GPU, but the CPU is used: %s", _likely_cause())


def _claim_gpu(place: Place) -> torch.device:
    visible = torch.cuda.device_count()
    # Some sites show each task only its own GPU.
    index = place.local_rank if visible > 1 else 0
    if index >= visible:
        raise UserError(
            f"local rank {index} has no GPU: {visible} are visible; start one rank a GPU"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _given_gpus() -> str | None:
    env = os.environ
    given = [name for name in _GPU_COUNTS if env.get(name, "0") not in ("", "0")]
    given += [name for name in _GPU_LISTS if env.get(name, "") not in _EMPTY_LISTS]
    # The deepspeed launcher sets CROSS_RANK, and lists even its CPU ranks as visible GPUs.
    if "CROSS_RANK" in env:
        given = [name for name in given if name not in _VISIBLE_GPUS]
    return f"the job was given GPUs ({given[0]}={env[given[0]]})" if given else None


def _hiding_variable() -> str | None:
    return next((name for name in _VISIBLE_GPUS if os.environ.get(name) in _EMPTY_LISTS), None)


def _likely_cause() -> str:
    if name := _hiding_variable():
        return f"{name}={os.environ[name]!r} hides them, so unset it"
    if torch.version.hip:
        return f"torch was built for ROCm {torch.version.hip}, which the driver may not support"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU build, so install a CUDA build"
    return (
        f"torch {torch.__version__} was built for CUDA {torch.version.cuda}, and the driver is "
        "probably older or not loaded, so install the build for the version that nvidia-smi shows"
    )
