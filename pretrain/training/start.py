"""From a plan to a finished folder: the checks, the lock and the failures around the loop."""

import gc
import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch

from data_pipeline.errors import UserError
from data_pipeline.locking import job_lock
from data_pipeline.stored import write_json
from pretrain.formats.results import overfit_warning
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.identity import check_folder
from pretrain.planning.plan import Plan, make_plan
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import DeepSpeedFile, split_batch
from pretrain.recipe.resolve import RunFlags, resolve, run_folder
from pretrain.training.autotune import NothingFitsError, advising_on_memory
from pretrain.training.divergence import DivergedError
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group
from pretrain.training.launching.stopping import StopRequest
from pretrain.training.loop import Trainer
from pretrain.training.saving.resumption import ParentMovedError

logger = logging.getLogger(__name__)

# For a run whose parent keeps saving checkpoints while it starts.
_MOST_NEW_PLANS = 5


def train_from_flags(flags: RunFlags, place: Place, stop: StopRequest) -> tuple[RunFolder, bool]:
    """Plan the run, join the other ranks and train. Return its folder, and whether it finished."""
    folder = run_folder(flags, place.world)
    recipe, deepspeed = resolve(replace(flags, out=folder.path), place.world)
    split_batch(recipe, place.world)
    plan = make_plan(recipe, folder)
    with process_group(place, recipe.engine.timeout_minutes, recipe.engine.device) as ranks:
        return folder, train(plan, deepspeed, folder, ranks, stop)


def train(
    plan: Plan, deepspeed: DeepSpeedFile, folder: RunFolder, ranks: Ranks, stop: StopRequest
) -> bool:
    """Start, resume or skip the run. Return whether it is finished. All ranks call this."""
    stop.file = folder.stop_file if ranks.main else None
    if ranks.main:
        folder.out_of_memory_file.unlink(missing_ok=True)
    try:
        # A notebook may call this with gradients turned off.
        with torch.inference_mode(False), torch.enable_grad():
            finished = _train(plan, deepspeed, folder, ranks, stop)
    except NothingFitsError:
        # Under NCCL the other ranks wait until they are killed, so rank 0 may never hear of it.
        folder.out_of_memory_file.touch()
        raise
    if finished and ranks.main:
        _warn_of_bad_ending(folder)
    return finished


def _warn_of_bad_ending(folder: RunFolder) -> None:
    summary = folder.summary()
    if summary.get("overfit"):
        logger.warning("%s: %s", folder.path, overfit_warning(folder, val_nll=summary["val_nll"]))
    elif summary["val_nll"] > summary["unigram_nll"]:
        logger.warning(
            "%s ended WORSE THAN THE UNIGRAM MODEL: its validation NLL is %.3f, and counting "
            "tokens gives %.3f. It has diverged (lower optimizer.lr), or it is too short "
            "(raise --flops)",
            folder.path,
            summary["val_nll"],
            summary["unigram_nll"],
        )


def _train(
    plan: Plan, deepspeed: DeepSpeedFile, folder: RunFolder, ranks: Ranks, stop: StopRequest
) -> bool:
    with ExitStack() as held:

        def claim() -> bool:
            check_folder(folder, plan)
            if not folder.finished:
                held.enter_context(job_lock(folder.lock_file))
                check_folder(folder, plan)
            return folder.finished

        if ranks.on_main(claim):
            logger.info("%s is already finished", folder.path)
            return True
        if plan.teacher is not None:
            logger.info("%s has no init_from, so its teacher is trained first", plan.recipe.name)
            if not _train(plan.teacher, deepspeed, folder.teacher, ranks, stop):
                return False
        _set_determinism(plan.recipe.deterministic)
        try:
            return _run_with_retries(plan, deepspeed, folder, ranks, stop)
        except Exception as error:
            if ranks.main:
                _mark_failed(folder, error)
            raise


def _run_with_retries(
    plan: Plan, deepspeed: DeepSpeedFile, folder: RunFolder, ranks: Ranks, stop: StopRequest
) -> bool:
    new_plans = 0
    while True:
        try:
            with advising_on_memory(plan.recipe), ExitStack() as resources:
                return Trainer(plan, deepspeed, folder, ranks, stop, resources).run()
        except ParentMovedError:
            new_plans += 1
            if new_plans > _MOST_NEW_PLANS:
                raise
            plan = make_plan(plan.recipe, folder)
        finally:
            # The engine holds reference cycles, and the next run needs its memory.
            gc.collect()


def _set_determinism(deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)


def _mark_failed(folder: RunFolder, error: Exception) -> None:
    failure = {"status": "failed", "error": str(error), "needs_user": isinstance(error, UserError)}
    failure["diverged"] = isinstance(error, DivergedError)
    with suppress(OSError, UserError):
        write_json(folder.summary_file, folder.summary() | failure)
