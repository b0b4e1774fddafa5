"""What a run has measured, as typed rows: its summary, its validations and its evaluations."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from data_pipeline.errors import UserError
from data_pipeline.stored import naming_damage
from pretrain.formats import upgrade
from pretrain.formats.checkpoint import PastValidation
from pretrain.formats.model_folder import best_so_far
from pretrain.formats.run_folder import RunFolder, read_result

_LoopCount = Annotated[str, Field(pattern=r"^\d+$")]
_RECENT_LINES = 20
OVERFIT_REMEDY = (
    "more data, a smaller budget, or more model.dropout and optimizer.weight_decay would help"
)


class _Row(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class Summary(_Row):
    """These are the figures of summary.json. What holds for the run's whole life is its record."""

    status: str
    parameters: PositiveInt
    active_parameters: PositiveInt | None = None
    steps: int
    tokens: int
    flops: int
    own_flops: int
    epochs: float
    data: list[str]
    corpus_fingerprints: list[str]
    validation_fingerprint: str
    inference_flops_by_loops: dict[_LoopCount, float]
    unigram_nll: float | None
    bigram_nll: float | None
    val_nll_is_bound: bool
    # A sentence that says why the NLL does not mean what it usually does.
    val_nll_caveat: str | None = None
    likelihood_problem: str | None = None
    ignores_times: bool = False
    # An earlier release did not know.
    overfit: bool | None = None
    past_validations: list[PastValidation] = []


class Validation(_Row):
    """This is a finished run's last validation. `block_*` are sums over blocks of held-out rows."""

    model_config = ConfigDict(alias_generator=lambda name: f"val_{name}")

    nll: float
    nll_by_loops: dict[_LoopCount, float]
    nll_by_corpus: dict[str, float]
    nll_given_length: float | None = None
    answer_nll: float | None = None
    block_tokens: list[PositiveInt]
    block_nlls: list[float]
    block_nlls_by_loops: dict[_LoopCount, list[float]]

    @model_validator(mode="after")
    def _one_entry_a_block(self) -> Self:
        for nlls in (self.block_nlls, *self.block_nlls_by_loops.values()):
            if len(nlls) != len(self.block_tokens):
                raise ValueError("val_block_nlls and val_block_tokens differ in length")
        return self


def read_summary(folder: RunFolder) -> tuple[Summary, Validation | None]:
    """Return the summary, and its validation once the run is finished."""
    stored = folder.summary()
    with naming_damage(
        folder.summary_file, "restore it, or delete it and repeat the training command"
    ):
        summary = Summary.model_validate(stored)
        return summary, Validation.model_validate(stored) if summary.status == "finished" else None


def overfit_warning(folder: RunFolder, *, val_nll: float) -> str:
    """Describe a run that has overfit, and now has this validation NLL."""
    best = best_so_far(folder)
    since = "" if best is None else f" from {best.val_nll:.3f} at {best.epochs:.3g} epochs"
    kept = "its best weights are gone" if best is None else f"{folder.best} has its best weights"
    return (
        f"it has overfit: its validation NLL rose{since} to {val_nll:.3f}, while that of its "
        f"training rows fell; {kept}, and {OVERFIT_REMEDY}"
    )


class LoggedValidation(NamedTuple):
    flops: float
    nll_by_loops: dict[str, float]


@dataclass
class TrainingLog:
    """This is the little that is kept of metrics.jsonl, which may have millions of lines.

    `val_nll` is the last validation's, and `entropies` are its samples' and the data's.
    """

    validations: list[LoggedValidation] = field(default_factory=list)
    recent: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_RECENT_LINES))
    val_nll: float | None = None
    has_overfit: bool = False
    entropies: tuple[float, float] | None = None

    @property
    def last(self) -> dict[str, Any]:
        return self.recent[-1] if self.recent else {}


def read_log(folder: RunFolder) -> TrainingLog:
    summary = folder.readable_summary()
    log = TrainingLog(val_nll=summary.get("val_nll"), has_overfit=bool(summary.get("overfit")))
    for stored in folder.logged_steps():
        line = upgrade.metrics_line(stored, summary)
        log.recent.append(line)
        log.val_nll = line.get("val_nll", log.val_nll)
        log.has_overfit = line.get("overfit", log.has_overfit)
        if _is_number(line.get("sample_entropy")) and _is_number(line.get("data_entropy")):
            log.entropies = line["sample_entropy"], line["data_entropy"]
        if _is_number(line.get("flops")) and isinstance(line.get("val_nll_by_loops"), dict):
            nlls = {s: nll for s, nll in line["val_nll_by_loops"].items() if _is_number(nll)}
            log.validations.append(LoggedValidation(float(line["flops"]), nlls))
    return log


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


class EvaluationSettings(_Row):
    """These are the parts of a protocol that one table may compare."""

    sampler: str | None = None
    sampler_settings: dict[str, Any] = {}
    steps: int | None = None
    loops: int | None = None
    adaptive: float | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    draws: int | None = None


class _ScoredRows(_Row):
    row_nlls: list[float]
    row_tokens: list[float]
    row_blocks: list[NonNegativeInt] = []

    @model_validator(mode="after")
    def _one_entry_a_row(self) -> Self:
        count = len(self.row_nlls)
        if not count or len(self.row_tokens) != count or len(self.row_blocks) not in (0, count):
            raise ValueError("its lists of rows differ in length")
        return self


_NAMED = ("task", "weights_sha256", "data", "takes_steps")
_NLL = ("loops", "draws", "data", "data_fingerprint", "rows", "nll")
_SAMPLED = ("loops", "sampler", "steps", "temperature", "top_p")
_JUDGED = (*_SAMPLED, "perplexity", "entropy", "data_entropy", "collapsed", "network_calls")
# What a report reads of each task. Any other result is shown with whatever figures it has.
_REQUIRED = {
    "nll": (*_NLL, "perplexity"),
    "few-step": (*_NLL, *_SAMPLED, "bound", "network_calls", "flops"),
    "generation": (*_JUDGED, "samples"),
    "markov": _JUDGED,
    "reconstruction": (*_JUDGED, "data", "bleu2"),
    "chains": (*_SAMPLED, "accuracy"),
    "sudoku": (*_SAMPLED, "solved"),
    "loops": ("loops", "by_time", "by_loop", "one_token"),
    "downstream": ("data",),
}


class Evaluation(_Row):
    """This is one result of `pretrain eval`. Two are comparable if their `protocol` is equal.

    `errors` has the standard errors of some `figures`, and `details` has all lists and tables.
    """

    task: str
    weights_sha256: str
    data: str | None = None
    seed: int = 0
    takes_steps: bool | None = None
    settings: EvaluationSettings
    protocol: dict[str, Any]
    figures: dict[str, Any]
    errors: dict[str, Annotated[float, Field(allow_inf_nan=True)] | None]
    details: dict[str, Any]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """Sort the keys of a result, as a task returns it or as its file has it."""
        protocol = dict(stored["protocol"])
        settings = EvaluationSettings()
        # A plug-in may give these keys other types, and then they stay in its protocol.
        with suppress(ValidationError):
            settings = EvaluationSettings.model_validate(protocol)
            protocol = {key: protocol[key] for key in protocol.keys() - settings.model_fields_set}
        row = {key: stored[key] for key in stored if key in _NAMED}
        row |= {"seed": protocol.pop("seed", 0), "settings": settings, "protocol": protocol}
        row |= {"figures": {}, "errors": {}, "details": dict(stored.get("details", {}))}
        for key, value in stored.items():
            if key in (*_NAMED, "protocol", "details", "format_version") or "stderr" in key:
                continue
            row["details" if isinstance(value, dict | list) else "figures"][key] = value
            if _error_key(key) in stored:
                row["errors"][key] = stored[_error_key(key)]
        return cls.model_validate(row)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        found = {"data": self.data, **self.details, **self.protocol, **self.figures}
        found |= self.settings.model_dump()
        if missing := [key for key in _REQUIRED.get(self.task, ()) if found.get(key) is None]:
            raise ValueError(f"it has no {missing[0]}")
        for key in self.errors:
            if not isinstance(self.figures.get(key), int | float | None):
                raise ValueError(f"{key} is not a number")
        return self

    def by_block(self, key: str) -> list[float]:
        """Sum `row_nlls` or `row_tokens` over each block of held-out rows, if it has blocks."""
        blocks = self.details.get("row_blocks")
        return np.bincount(blocks, self.details[key]).tolist() if blocks else []


def _error_key(key: str) -> str:
    """Return the key of a figure's standard error. lm-eval's keys end in ",FILTER"."""
    name, comma, rest = key.partition(",")
    return "stderr" if key == "nll" else f"{name}_stderr{comma}{rest}"


def read_evaluation(path: Path, final: Mapping[str, Any], steps: int | None) -> Evaluation:
    """Read a result of a run. `final` is the config of any model that it made in `steps`."""
    with naming_damage(path, "evaluate again"):
        stored = upgrade.evaluation(read_result(path), final, steps)
        evaluation = Evaluation.of(stored)
        if evaluation.task in ("nll", "few-step"):
            _ScoredRows.model_validate(evaluation.details)
    for key in evaluation.figures.keys() & _REQUIRED.get(evaluation.task, ()):
        if not _is_number(evaluation.figures[key]):
            raise UserError(f"{path} is damaged ({key} is not a finite number); evaluate again")
    is_final = evaluation.weights_sha256 == final.get("weights_sha256")
    if not (is_final or all(_is_number(stored.get(key)) for key in ("step", "training_flops"))):
        raise UserError("it does not say which step it is of; evaluate again")
    return evaluation
