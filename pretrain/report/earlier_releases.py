"""The figures that had another meaning up to version 0.2.0, brought up to date or set apart."""

from typing import Any

from data_pipeline.errors import UserError
from pretrain.evaluation.blocks import in_parts, validation_rows
from pretrain.evaluation.context import own_corpus
from pretrain.evaluation.lengths import length_nlls
from pretrain.formats.model_config import ModelConfig, read_model_config
from pretrain.formats.run_folder import RunFolder, step_folders
from pretrain.recipe.stored import read_resolved
from pretrain.report.seeds import Result


def with_cost_of_lengths(folder: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    """A diffusion run on padded rows left out the cost of their lengths.

    It is added here, if the run's data is still there to give them.
    """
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


def up_to_date(result: Result, model: ModelConfig | None) -> Result:
    """An `nll` of another meaning says so in its protocol, and so gets a table of its own."""
    if result["task"] == "nll" and result.get("given_length"):
        return result | {"protocol": result["protocol"] | {"given_length": True}}
    if model is None:
        return result
    is_earlier_nll = result["task"] == "nll" and "row_blocks" not in result["details"]
    if is_earlier_nll and model.layout == "prompted":
        return result | {"protocol": result["protocol"] | {"perplexity_includes_filler": True}}
    # Only a task that asks whether greedy decoding gives the answer has both figures.
    asks_for_greedy = result["task"] == "downstream" and {"acc", "perplexity"} <= result.keys()
    if asks_for_greedy and model.noise == "uniform":
        return result | {"acc": None, "acc_stderr": None}
    return result
