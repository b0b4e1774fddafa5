"""A run that runs out of memory in spite of its trial rules that layout out, and takes the next."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from data_pipeline.errors import UserError
from data_pipeline.stored import append_text
from pretrain.device import is_out_of_memory
from pretrain.formats.checkpoint import Choices
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.schema import Recipe
from pretrain.training.tuning.choices import Tuning


class TooLargeError(OSError):
    """A leaner layout is left, so the same command may succeed."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; repeat the command, as the Slurm templates do by themselves")
        self.problem = problem


class NothingFitsError(UserError):
    pass


def too_large(folder: RunFolder) -> list[Choices]:
    """The choices that have run out of memory in this run."""
    file = folder.too_large_file
    found = []
    for line in dict.fromkeys(file.read_text().splitlines() if file.exists() else []):
        # Every rank that ran out of memory adds its line, and a kill can cut one short.
        with suppress(ValidationError):
            found.append(Choices.model_validate_json(line))
    return found


@contextmanager
def ruling_out_if_too_large(tuning: Tuning, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) and tuning.has_leaner):
            raise
        choices = tuning.choices
        append_text(folder.too_large_file, f"\n{choices.model_dump_json()}\n")
        rows = max(choices.micro_batch_by_loops, default=choices.micro_batch)
        raise TooLargeError(
            f"out of memory under ZeRO-{choices.zero_stage} with up to {rows} rows at once, so "
            "the run goes on from its last checkpoint with a leaner layout"
        ) from None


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
