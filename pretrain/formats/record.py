"""record.json: what a run is. It is written when the run starts, and each checkpoint has it too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from data_pipeline.errors import UserError
from data_pipeline.stored import NewerFormatError, naming_damage
from pretrain.data.row_order import DataPosition
from pretrain.formats import upgrade
from pretrain.formats.run_folder import (
    FORMAT_VERSION,
    INDEX,
    RunFolder,
    committed,
    read_checksummed,
    write_checksummed,
)


class Parent(BaseModel, frozen=True):
    """The checkpoint that a run goes on from. `source` is the recipe's `continue_from`."""

    source: str
    checkpoint: str
    weights_sha256: str
    step: int
    flops: int
    # Parents that differ in their seed alone have the same history.
    history: str
    # The keys of the method, the batch or the mixture that were different for earlier steps.
    changed_keys: list[str] = []
    # The rows that its steps read, in this run's length. Unset, all had this run's batch size.
    rows: int | None = None
    # Whether it was past the `loop.begin` that this run has too. A larger budget keeps them on.
    loops_have_begun: bool = False


class Base(BaseModel, frozen=True):
    """The imported model behind some weights. Only a model from the hub has a `name`."""

    name: str | None = None
    licence: str | None = None
    family: str | None = None


class Lineage(BaseModel, frozen=True):
    """What a run takes over from its parent, its initial model or its teacher."""

    parent: Parent | None = None
    initial_weights_sha256: str | None = None
    # The cost of the initial model or the teacher, which counts against the budget.
    inherited_flops: int = 0
    # An imported model of unknown cost counts as 0 FLOPs.
    flops_are_known: bool = True
    began_as_import: bool = False
    base: Base = Base()
    # The path of each prepared folder behind the weights, by its fingerprint.
    training_data: dict[str, str] = {}
    # Where step 1 would read at the run's batch size. Unset, that is row 0 under its own seed.
    position: DataPosition | None = None

    def rows_read(self, step: int, *, batch_size: int) -> int:
        """Return the rows that the run has read by the end of a step, with its parent's."""
        if self.parent is None or self.parent.rows is None:
            return step * batch_size
        return self.parent.rows + (step - self.parent.step) * batch_size


class RunRecord(Lineage, frozen=True):
    """The facts that hold for a run's whole life. The summary repeats most under the same keys."""

    format_version: int = FORMAT_VERSION
    # The tables of recipe.toml. `recipe.stored.recipe_of` makes a `Recipe` of them.
    recipe: dict[str, Any]
    data_fingerprint: str
    # Whether the order of rows includes those whose prompt leaves nothing to score.
    keeps_unscored_rows: bool
    later_tokens_in_sight: int
    planned_steps: int
    budget_flops: int

    def comparison_key(self, summary: Mapping[str, Any] | None = None) -> dict[str, object]:
        """Return all that must be equal before two runs' NLLs are set against each other.

        The `summary` says what the last validation could measure. Without one, nothing hindered it.
        """
        summary = summary or {}
        data = self.recipe.get("data", {})
        validation = summary.get("validation_fingerprint", self.data_fingerprint)
        is_finished = summary.get("status") == "finished"
        return {
            "budget": self.budget_flops,
            "all FLOPs known": self.flops_are_known,
            "convention": self.recipe["budget"]["convention"],
            "data": self.data_fingerprint,
            "data.unique_tokens": data.get("unique_tokens"),
            "model.length": self.recipe["model"]["length"],
            "data.score_frame": data.get("score_frame", True),
            "long documents left out": data.get("overlong") == "skip",
            "validation.rows": self.recipe["validation"]["rows"],
            "later tokens in sight": self.later_tokens_in_sight,
            "validation text": "all" if validation == self.data_fingerprint else validation,
            "training data is gone": summary.get("training_data_is_gone", False),
            "NLL is given the length": is_finished and summary["val_nll_is_given_length"],
            "likelihood failed its check": bool(summary.get("likelihood_problem")),
        }


def read_record(folder: Path) -> RunRecord | None:
    """Return the record of a run or of a checkpoint, or None if no run has begun there."""
    run = RunFolder(folder)
    content = _if_sound(run.record_file)
    if not content:
        indices = (_if_sound(each / INDEX) for each in (folder, *committed(run.checkpoints)))
        index: dict[str, Any] = next(filter(None, indices), {})
        content = index.get("record") or upgrade.run_record(folder, index)
    with naming_damage(run.summary_file, "restore it"):
        return RunRecord.model_validate(content) if content else None


def write_record(run: RunFolder, record: RunRecord, *, is_resumed: bool) -> None:
    """Write the record. A run that is resumed keeps its own, unless that is damaged or lost."""
    if not (is_resumed and _if_sound(run.record_file)):
        write_checksummed(run.record_file, record.model_dump())


def _if_sound(path: Path) -> dict[str, Any]:
    try:
        return read_checksummed(path, path.stem)
    except NewerFormatError:
        raise
    except (UserError, FileNotFoundError, NotADirectoryError):
        return {}
