"""What can be checked before a job waits in the queue. Nothing here changes a run's folder."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch

from data_pipeline.errors import UserError
from pretrain.data.batches import Rows, Shard
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.planning.assumptions import Assumptions
from pretrain.planning.identity import check_folder
from pretrain.planning.memory import disk_bytes, estimate_memory
from pretrain.planning.plan import Plan, make_plan
from pretrain.planning.repetition import too_much_repetition
from pretrain.planning.step_layout import expected_layout, usable_memory
from pretrain.planning.training_data import row_use
from pretrain.recipe.deepspeed_config import DeepSpeedFile, split_batch
from pretrain.recipe.schema import Recipe
from pretrain.training.launching.process_group import TRAIN_ON_CPU, require_promised_gpu
from pretrain.training.saving.wandb_mirror import wandb_has_login
from pretrain.training.step.engine import TESTED_DEEPSPEED

CHECKING_SECONDS = 30
MANY_COPIES = 0.1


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
        plan = make_plan(recipe, folder)
    except UserError as error:
        yield Finding("plan", "FAIL", str(error))
        return
    yield _attempt("data", lambda: _data(plan))
    yield _attempt("held out", lambda: _held_out(plan))
    yield _attempt("rows", lambda: _rows(plan))
    yield _attempt("shards", lambda: _shards(plan))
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
    yield _attempt("torch", lambda: _torch(recipe))
    yield _attempt("deepspeed", _deepspeed)
    sbatch = shutil.which("sbatch")
    yield Finding("slurm", "ok" if sbatch else "note", sbatch or "no sbatch on PATH")
    if recipe.log.wandb == "online" and not wandb_has_login():
        yield Finding("wandb", "note", "no login, so the run will log offline; run `wandb login`")


def _torch(recipe: Recipe) -> tuple[bool, str]:
    if "SLURM_JOB_ID" in os.environ or recipe.engine.device == "auto":
        # On a login node, engine.device = "cuda" speaks of the job's nodes.
        require_promised_gpu(recipe.engine.device, TRAIN_ON_CPU)
    if torch.cuda.is_available():
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        return True, f"{torch.__version__}, {gpus}"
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
    split_batch(recipe, gpus)
    return True, f"{gpus} GPUs x {recipe.batch.size // gpus} rows"


def _data(plan: Plan) -> tuple[bool, str]:
    # Opening the rows checks that each shard is there.
    train = len(Rows(plan.data, "train", seed=0))
    validation = len(Rows(plan.data, "validation", seed=0))
    repetition = too_much_repetition(plan)
    if repetition and repetition.is_hopeless:
        raise UserError(repetition.warning)
    facts = f"{train:,} training and {validation:,} validation rows, with every shard in place"
    if repetition:
        return False, f"{facts}; {repetition.warning}"
    facts += f"; {plan.last.number:,} steps make {max(plan.epochs):.2f} epochs"
    copied = max(manifest.copied_share or 0 for manifest in plan.data.manifests)
    if copied > MANY_COPIES:
        return False, f"{facts}; {copied:.0%} of the tokens are copies, which --deduplicate removes"
    return True, facts


def _held_out(plan: Plan) -> tuple[bool, str]:
    """The search is remembered, so the job will not have to wait for it."""
    if count := plan.validation_corpus.trained_on_documents:
        return False, f"{count:,} validation documents are trained on, and will be left out"
    return True, "no validation document is known to be another folder's training text"


def _rows(plan: Plan) -> tuple[bool, str]:
    use = row_use(plan.data)
    return not use.warnings, "; ".join([use.summary, *use.warnings])


def _shards(plan: Plan) -> tuple[bool, str]:
    """Check as many shards as a short time allows."""
    plan.data.require_sound_tokenizer()
    splits = [*plan.data.splits("validation"), *plan.data.splits("train")]
    shards = [Shard(split, n) for split in splits for n in range(len(split.info.shards))]
    deadline = time.monotonic() + CHECKING_SECONDS
    for done, shard in enumerate(shards):
        if time.monotonic() > deadline:
            return False, (
                f"{done:,} of {len(shards):,} match their checksums, and the rest are unread. A "
                "run checks each before its use, and `data-pipeline verify` checks all now"
            )
        shard.split.check(shard.number)
    return True, f"all {len(shards):,} match their checksums"


def _memory(plan: Plan, deepspeed: DeepSpeedFile, gpus: int) -> tuple[bool, str]:
    device_type = "cpu" if plan.recipe.engine.device == "cpu" else "cuda"
    if device_type == "cpu":
        total = usable_memory("cpu")
        whose = f"a rank, of this machine's {total / 1e9:.0f}"
    elif torch.cuda.is_available():
        total = torch.cuda.get_device_properties().total_memory
        whose = f"a GPU, of {total / 1e9:.0f}"
    else:
        total = Assumptions.gpu_bytes
        whose = f"a GPU, of an assumed {total / 1e9:.0f}"
    room = usable_memory(device_type, gpu_bytes=total)
    deepspeed, split = expected_layout(
        plan, deepspeed, ranks=gpus, device_type=device_type, room=room
    )
    needed = sum(estimate_memory(plan, deepspeed, split, device_type).values())
    text = (
        f"about {needed / 1e9:.1f} GB {whose}, under ZeRO-{deepspeed.stage} with micro-batches "
        f"of {split.micro} rows"
    )
    if needed < total:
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
    needed = disk_bytes(plan, saved=len(saved))
    free = shutil.disk_usage(existing).free
    space = f"checkpoints need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
    if needed > free:
        raise UserError(f"{space} in {existing}; free some, or lower checkpoint.keep")
    if saved:
        start = f"resumes from {saved[0].name}"
    else:
        start = f"continues {plan.parent.checkpoint}" if plan.parent else "starts anew"
    return True, f"{folder.path} {start}; {space}"
