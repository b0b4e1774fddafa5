"""What a summary and a stored evaluation must hold, for a report to use them."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from data_pipeline.errors import UserError
from pretrain.formats.record import Parent
from pretrain.formats.run_folder import RunFolder, read_result
from pretrain.report.seeds import error_key

_LoopCount = Annotated[str, Field(pattern=r"^\d+$")]


class _Stored(BaseModel):
    """A key with a default may be absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Summary(_Stored):
    status: str
    parameters: PositiveInt
    length: PositiveInt
    score_frame: bool
    steps: int
    planned_steps: PositiveInt
    tokens: int
    flops: int
    own_flops: int
    inherited_flops: int
    initial_weights_sha256: str | None
    budget_flops: PositiveFloat
    convention: str
    data: list[str]
    data_fingerprint: str
    val_nll: float | None
    val_nll_by_loops: dict[_LoopCount, float | None]
    val_nll_is_bound: bool
    val_nll_is_given_length: bool
    inference_flops_by_loops: dict[_LoopCount, float]
    unigram_nll: float | None
    bigram_nll: float | None
    flops_are_known: bool
    epochs: float
    corpus_fingerprints: list[str]
    validation_fingerprint: str
    parent: Parent | None
    val_length_nll: float = 0
    likelihood_problem: str | None = None


class _FinishedSummary(_Summary):
    val_nll: float
    val_nll_by_loops: dict[_LoopCount, float]  # type: ignore[assignment]
    val_nll_by_corpus: dict[str, float]
    val_nll_given_length: float = 0
    val_answer_nll: float = 0
    val_block_nlls: list[float]
    val_block_nlls_by_loops: dict[_LoopCount, list[float]]
    val_block_tokens: list[PositiveInt]
    unigram_nll: float

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.val_nll_by_loops.keys() != self.inference_flops_by_loops.keys():
            raise ValueError("val_nll_by_loops lacks a loop count")
        for nlls in (self.val_block_nlls, *self.val_block_nlls_by_loops.values()):
            if len(nlls) != len(self.val_block_tokens):
                raise ValueError("val_block_nlls and val_block_tokens differ in length")
        return self


class _Protocol(_Stored):
    seed: int = 0
    sampler_settings: dict[str, Any] = {}


class _Result(_Stored):
    task: str
    protocol: _Protocol
    details: dict[str, Any]
    weights_sha256: str
    step: int | None = None
    training_flops: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _figures_are_numbers(cls, stored: dict[str, Any]) -> dict[str, Any]:
        for key in stored:
            if error_key(key) in stored:
                for part in (key, error_key(key)):
                    if not isinstance(stored[part], int | float | None):
                        raise ValueError(f"{part} is not a number")
        if stored.get("step") and stored.get("training_flops") is None:
            raise ValueError("it has a step, but no training_flops")
        return stored


class _LoopsProtocol(_Protocol):
    loops: PositiveInt
    adaptive: float | None


class _NllProtocol(_LoopsProtocol):
    data_fingerprint: str
    rows: PositiveInt
    draws: PositiveInt


class _Rows(_Stored):
    row_nlls: list[float]
    row_tokens: list[float]
    row_blocks: list[int] = []

    @model_validator(mode="after")
    def _one_entry_a_row(self) -> Self:
        count = len(self.row_nlls)
        if not count or len(self.row_tokens) != count or len(self.row_blocks) not in (0, count):
            raise ValueError("its lists of rows differ in length")
        return self


class _NllResult(_Result):
    protocol: _NllProtocol
    details: _Rows  # type: ignore[assignment]
    data: str
    nll: float
    stderr: float | None
    perplexity: float


class _SamplesProtocol(_LoopsProtocol):
    sampler: str
    steps: PositiveInt
    temperature: float
    top_p: float


class _SamplesResult(_Result):
    protocol: _SamplesProtocol


class _FewStepProtocol(_SamplesProtocol, _NllProtocol):
    pass


class _FewStepResult(_NllResult):
    protocol: _FewStepProtocol
    bound: bool
    network_calls: float
    flops: float


class _JudgedResult(_SamplesResult):
    perplexity: PositiveFloat
    perplexity_stderr: float | None
    entropy: float
    entropy_stderr: float | None
    data_entropy: float
    collapsed: bool
    network_calls: float
    mean_loops: float
    flops: float
    seconds: float


class _ReconstructionResult(_JudgedResult):
    data: str
    bleu2: float


class _ChainsResult(_SamplesResult):
    accuracy: float


class _Grids(_Stored):
    puzzle: list[int]
    solution: list[int]
    answer: list[int]


class _SudokuResult(_SamplesResult):
    details: _Grids  # type: ignore[assignment]
    solved: float


class _Points(_Stored):
    points: list[list[float]]


class _MoonsResult(_SamplesResult):
    details: _Points  # type: ignore[assignment]


class _Token(_Stored):
    before: str
    token: str
    after: str
    by_loop: list[dict[str, Any]]


class _LoopsResult(_Result):
    protocol: _LoopsProtocol
    by_time: list[dict[str, Any]]
    by_loop: list[dict[str, Any]]
    one_token: _Token | Annotated[dict[str, Any], Field(max_length=0)]


class _DownstreamResult(_Result):
    data: str


# By task. Any other result is shown with whatever figures it has.
_FORMS: dict[str, type[_Result]] = {
    "nll": _NllResult,
    "few-step": _FewStepResult,
    "generation": _JudgedResult,
    "markov": _JudgedResult,
    "reconstruction": _ReconstructionResult,
    "chains": _ChainsResult,
    "sudoku": _SudokuResult,
    "moons": _MoonsResult,
    "loops": _LoopsResult,
    "downstream": _DownstreamResult,
}


def _require(form: type[_Stored], content: dict[str, Any], path: Path, remedy: str) -> None:
    try:
        form.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        cause = f"{where}: {reason}" if where else reason
        raise UserError(f"{path} is damaged ({cause}); {remedy}") from None


def sound_summary(folder: RunFolder) -> dict[str, Any]:
    summary = folder.summary()
    form = _FinishedSummary if summary.get("status") == "finished" else _Summary
    remedy = "restore it, or delete it and repeat the training command"
    _require(form, summary, folder.summary_file, remedy)
    return summary


def sound_result(path: Path) -> dict[str, Any]:
    result = read_result(path)
    _require(_FORMS.get(str(result["task"]), _Result), result, path, remedy="evaluate again")
    return result
