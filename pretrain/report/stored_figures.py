"""A run's summary, metrics and evaluation results, as a report reads them.

A figure that had another meaning up to version 0.2.0 is brought up to date here, or set apart.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from pretrain.batches import in_parts
from pretrain.evaluation.context import own_corpus
from pretrain.evaluation.held_out import length_nlls, validation_rows
from pretrain.formats.model_folder import ModelConfig, read_model_config
from pretrain.formats.run_folder import RunFolder, step_folders
from pretrain.recipe.stored import read_resolved
from pretrain.report.seeds import Result
from pretrain.report.soundness import sound_result, sound_summary
from pretrain.sampling.prompts import is_collapsed

_MOST_STRETCHES = 256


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
    if "sampler" in result["protocol"]:
        result.setdefault("takes_steps", result["protocol"]["sampler"] in ("ancestral", "greedy"))
    if result["task"] == "nll":
        blocks = result["details"].setdefault("row_blocks", [])
        if result.get("given_length"):
            result["protocol"]["given_length"] = True
        elif not blocks and final and final.layout == "prompted":
            result["protocol"]["perplexity_includes_filler"] = True
    has_answers = final is not None and final.row_layout.has_answers
    if result["task"] == "few-step" and has_answers and "answer_nll" not in result:
        result |= {"perplexity": None, "perplexity_stderr": None}
    # Only a task that asks whether greedy decoding gives the answer has both figures.
    asks_for_greedy = result["task"] == "downstream" and {"acc", "perplexity"} <= result.keys()
    if asks_for_greedy and final and final.noise == "uniform":
        result |= {"acc": None, "acc_stderr": None}
    return result


class Validation(NamedTuple):
    flops: float
    nll_by_loops: dict[str, float]


class Stretch(NamedTuple):
    """Some lines of metrics that end at `flops`: their summed loss, and their largest norm."""

    flops: float
    lines: int
    loss_sum: float
    grad_norm: float

    def joined(self, later: "Stretch") -> "Stretch":
        return Stretch(
            later.flops,
            lines=self.lines + later.lines,
            loss_sum=self.loss_sum + later.loss_sum,
            grad_norm=max(self.grad_norm, later.grad_norm),
        )


@dataclass
class TrainingLog:
    """The little that a report keeps of a run's metrics, which may have millions of lines.

    `step` and `flops` are the last line's. `collapsed` is the last collapse alarm's word.
    """

    validations: list[Validation] = field(default_factory=list)
    step: int = 0
    flops: int = 0
    collapsed: bool = False
    stretches: list[Stretch] = field(default_factory=list)

    def add(self, line: Stretch) -> None:
        """Stretches are equally long, and are joined in pairs whenever there are too many."""
        stretches = self.stretches
        if stretches and stretches[-1].lines < stretches[0].lines:
            stretches[-1] = stretches[-1].joined(line)
            return
        if len(stretches) == _MOST_STRETCHES:
            stretches[:] = map(Stretch.joined, stretches[::2], stretches[1::2])
        stretches.append(line)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_log(folder: RunFolder, length_nll: float) -> TrainingLog:
    """The validations that left the rows' lengths out get the summary's `length_nll`."""
    log = TrainingLog()
    for line in folder.logged_steps():
        if is_number(line.get("sample_entropy")) and is_number(line.get("data_entropy")):
            log.collapsed = is_collapsed(line["sample_entropy"], line["data_entropy"])
        if not is_number(line.get("flops")):
            continue
        log.flops = line["flops"]
        if is_number(line.get("step")):
            log.step = line["step"]
        # A line of version 0.2.0 or before has only its own step's figures.
        loss: Any = line.get("loss_mean", line.get("loss"))
        norm: Any = line.get("grad_norm_max", line.get("grad_norm"))
        if is_number(loss) and is_number(norm):
            log.add(Stretch(float(line["flops"]), lines=1, loss_sum=loss, grad_norm=norm))
        if isinstance(table := line.get("val_nll_by_loops"), dict):
            missing = 0 if "val_nll_given_length" in line else length_nll
            nlls = {loops: nll + missing for loops, nll in table.items() if is_number(nll)}
            log.validations.append(Validation(float(line["flops"]), nlls))
    return log
