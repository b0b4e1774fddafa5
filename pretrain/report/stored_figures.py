"""A run's summary, metrics and evaluation results, as a report reads them.

A figure that had another meaning up to version 0.2.0 is brought up to date here, or set apart.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from pretrain.evaluation.blocks import in_parts, validation_rows
from pretrain.evaluation.context import own_corpus
from pretrain.evaluation.lengths import length_nlls
from pretrain.formats.model_config import ModelConfig, read_model_config
from pretrain.formats.run_folder import RunFolder, step_folders
from pretrain.recipe.stored import read_resolved
from pretrain.report.seeds import Result
from pretrain.report.soundness import sound_result, sound_summary


def read_summary(folder: RunFolder) -> dict[str, Any]:
    """A diffusion run on padded rows left out the cost of their lengths.

    It is added here, if the run's data is still there to give them.
    """
    summary = sound_summary(folder)
    if not summary["val_nll_is_given_length"]:
        return summary
    try:
        cost = _length_nll(folder)
    except (UserError, OSError):
        return summary
    given = summary["val_nll"]
    by_loops = summary["val_nll_by_loops"]
    return summary | {
        "val_nll": None if given is None else given + cost,
        "val_nll_by_loops": {s: nll + cost for s, nll in by_loops.items() if nll is not None},
        "val_nll_by_corpus": {},
        "val_nll_given_length": given,
        "val_length_nll": cost,
        "val_nll_is_given_length": False,
    }


def _length_nll(folder: RunFolder) -> float:
    """In nats a token, over the run's validation rows."""
    checkpoints = step_folders(folder.checkpoints)
    config = read_model_config(
        folder.model if folder.finished or not checkpoints else checkpoints[-1]
    )
    most = read_resolved(folder.recipe_file).validation.rows
    rows, numbers = validation_rows(own_corpus(folder, config), most)
    nats = 0.0
    tokens = 0
    for batch in map(rows.read, in_parts(numbers)):
        nats += float(length_nlls(batch, config.row_lengths).sum())
        tokens += int(batch.corruptible.sum())
    return nats / tokens


def read_metrics(folder: RunFolder, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The validations that left the rows' lengths out get the summary's cost of them."""
    cost = summary.get("val_length_nll")
    for line in folder.logged_steps():
        nlls = line.get("val_nll_by_loops")
        if cost and isinstance(nlls, dict) and "val_nll_given_length" not in line:
            line["val_nll_by_loops"] = {
                s: nlls[s] + cost for s in nlls if isinstance(nlls[s], float)
            }
        yield line


def read_evaluation(path: Path, final: ModelConfig | None, steps: int | None) -> Result:
    """Of a run whose `final` model took `steps`.

    An `nll` of another meaning says so in its protocol, and so gets a table of its own.
    """
    result = sound_result(path)
    is_final = final is not None and result["weights_sha256"] == final.weights_sha256
    if not (is_final or result.get("step")):
        raise UserError("it does not say which step it is of; evaluate again")
    if final and steps and "step" not in result:
        result |= {"step": steps, "training_flops": final.flops}
    if result["task"] == "nll":
        blocks = result["details"].setdefault("row_blocks", [])
        if result.get("given_length"):
            result["protocol"]["given_length"] = True
        elif not blocks and final and final.layout == "prompted":
            result["protocol"]["perplexity_includes_filler"] = True
    # Only a task that asks whether greedy decoding gives the answer has both figures.
    asks_for_greedy = result["task"] == "downstream" and {"acc", "perplexity"} <= result.keys()
    if asks_for_greedy and final and final.noise == "uniform":
        result |= {"acc": None, "acc_stderr": None}
    return result
