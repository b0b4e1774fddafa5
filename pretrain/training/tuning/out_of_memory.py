"""Advice for a run that runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from data_pipeline.errors import UserError
from pretrain.device import is_out_of_memory
from pretrain.recipe.schema import Recipe


class NothingFitsError(UserError):
    """A step has run out of memory, and would do so again."""


@contextmanager
def advising_on_memory(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise NothingFitsError(
            f"out of memory, with up to {recipe.loop.deepest} loops. Try in turn: a smaller "
            "--set batch.micro=N, --set engine.activation_checkpointing=true, --ds_config zero3, "
            "more GPUs. None of these changes what is learned, so the run can resume with them"
        ) from None
