"""What can be checked before a job waits in the queue. Nothing here changes a run's folder."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch

from data_pipeline.errors import UserError
from pretrain.batches import Rows
from pretrain.checkpoint import committed
from pretrain.recipe.deepspeed_config import DeepSpeedFile, split_batch
from pretrain.recipe.identity import check_folder
from pretrain.recipe.memory import checkpoint_bytes, estimate_memory
from pretrain.recipe.plan import Plan, make_plan
from pretrain.recipe.schema import Recipe
from pretrain.run_folder import RunFolder
from pretrain.training.engine import TESTED_DEEPSPEED
from pretrain.training.metrics import wandb_has_login

MANY_EPOCHS = 20
_USUAL_GPU_BYTES = 80e9


class Finding(NamedTuple):
    subject: str
    level: Literal["ok", "note", "FAIL"]
    text: str


def preflight(
    recipe: Recipe, deepspeed: DeepSpeedFile, folder: RunFolder, gpus: int
) -> Iterator[Finding]:
    yield from _environment(recipe)
    yield _attempt("batch", lambda: _batch(recipe, gpus))
    try:
        plan = make_plan(recipe)
    except UserError as error:
        yield Finding("plan", "FAIL", str(error))
        return
    yield _attempt("data", lambda: _data(plan))
    yield _attempt("memory", lambda: _memory(plan, deepspeed, gpus))
    yield _attempt("output", lambda: _output(plan, folder))


def _attempt(subject: str, check: Callable[[], tuple[bool, str]]) -> Finding:
    """A check says whether all is well and what it saw, or raises the error that training would."""
    try:
        well, text = check()
    except (UserError, OSError) as error:
        return Finding(subject, "FAIL", str(error))
    return Finding(subject, "ok" if well else "note", text)


def _environment(recipe: Recipe) -> Iterator[Finding]:
    yield Finding("python", "ok", f"{platform.python_version()} at {sys.executable}")
    yield _attempt("torch", _torch)
    yield _attempt("deepspeed", _deepspeed)
    sbatch = shutil.which("sbatch")
    yield Finding("slurm", "ok" if sbatch else "note", sbatch or "no sbatch on PATH")
    if recipe.log.wandb == "online" and not wandb_has_login():
        yield Finding("wandb", "note", "no login, so the run will log offline; run `wandb login`")


def _torch() -> tuple[bool, str]:
    if torch.cuda.is_available():
        return (
            True,
            f"{torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        )
    if torch.version.cuda is None:
        return False, f"{torch.__version__} is a CPU build; a GPU job needs a CUDA build"
    return False, f"{torch.__version__} sees no GPU here, which is usual on a login node"


def _deepspeed() -> tuple[bool, str]:
    # In a process of its own, so that a crash in its import is a finding.
    result = subprocess.run(
        [sys.executable, "-c", "import deepspeed"], capture_output=True, text=True
    )
    if result.returncode:
        raise UserError(f"it does not import: {result.stderr.strip().rpartition(os.linesep)[2]}")
    version = importlib.metadata.version("deepspeed")
    if version != TESTED_DEEPSPEED:
        raise UserError(f"version {version} is installed; install deepspeed=={TESTED_DEEPSPEED}")
    return True, version


def _batch(recipe: Recipe, gpus: int) -> tuple[bool, str]:
    split = split_batch(recipe, gpus)
    return True, f"{gpus} GPUs x {split.accumulation} micro-batches x {split.micro} rows"


def _data(plan: Plan) -> tuple[bool, str]:
    assert plan.corpus is not None
    train, validation = (len(Rows(plan.corpus, split, 0)) for split in ("train", "validation"))
    epochs = max(plan.epochs)
    return epochs < MANY_EPOCHS, (
        f"{train:,} training and {validation:,} validation rows, with every shard in place; "
        f"{plan.last.number:,} steps make {epochs:.2f} epochs"
    )


def _memory(plan: Plan, deepspeed: DeepSpeedFile, gpus: int) -> tuple[bool, str]:
    needed = sum(estimate_memory(plan, deepspeed, split_batch(plan.recipe, gpus)).values())
    known = torch.cuda.is_available()
    room = torch.cuda.get_device_properties().total_memory if known else _USUAL_GPU_BYTES
    text = f"about {needed / 1e9:.1f} GB a GPU, of {'' if known else 'an assumed '}{room / 1e9:.0f}"
    if needed < room:
        return True, text
    return False, f"{text}; lower batch.micro, or set engine.activation_checkpointing"


def _output(plan: Plan, folder: RunFolder) -> tuple[bool, str]:
    check_folder(folder, plan)
    if folder.in_use:
        raise UserError(f"{folder.path} is in use by {folder.lock_file.read_text()}")
    if folder.finished:
        return False, f"{folder.path} holds this run, which is finished"
    path = folder.path.absolute()
    existing = next(parent for parent in (path, *path.parents) if parent.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UserError(f"{existing} is not a folder that you can write; choose another --out")
    saved = committed(folder.checkpoints)
    # A new checkpoint is complete before an old one goes.
    needed = max(1, plan.recipe.checkpoint.keep + 1 - len(saved)) * checkpoint_bytes(plan)
    free = shutil.disk_usage(existing).free
    space = f"checkpoints need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
    if needed > free:
        raise UserError(f"{space} in {existing}; free some, or lower checkpoint.keep")
    return (
        True,
        f"{folder.path} {f'resumes from {saved[0].name}' if saved else 'starts anew'}; {space}",
    )
