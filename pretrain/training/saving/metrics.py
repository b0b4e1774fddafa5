"""What a run writes about itself: metrics.jsonl with its pace, and summary.json."""

import json
import logging
import time
from itertools import takewhile
from threading import Lock
from typing import Any

import torch

from data_pipeline.console import duration
from data_pipeline.stored import flush_to_disk, naming, replacing, write_json
from pretrain.device import peak_flops
from pretrain.formats.checkpoint import Ledger
from pretrain.formats.run_folder import FORMAT_VERSION, RunFolder
from pretrain.planning.plan import Plan
from pretrain.ranks import Ranks
from pretrain.recipe.schema import Recipe
from pretrain.training.plugin_checks import plugin_findings
from pretrain.training.saving.wandb_mirror import WandbMirror

logger = logging.getLogger(__name__)


class Metrics:
    """The log opens after step `resumed_at`, and drops later lines, whose steps come again.

    A run that starts from a `parent`'s checkpoint takes over that run's lines.
    """

    def __init__(
        self, folder: RunFolder, recipe: Recipe, resumed_at: int, parent: RunFolder | None = None
    ) -> None:
        self._path = folder.metrics_file
        self._unwritten: list[str] = []
        self._lock = Lock()
        rewinds = parent is not None and folder.metrics_file.exists()
        with replacing(self._path) as temporary, temporary.open("w") as file:
            for record in (parent or folder).logged_steps():
                if record["step"] <= resumed_at:
                    file.write(_line(record))
                elif parent is None:
                    rewinds = True
        self._size = self._path.stat().st_size
        self._wandb = None
        if recipe.log.wandb != "off":
            history = takewhile(lambda line: line["step"] <= resumed_at, folder.logged_steps())
            self._wandb = WandbMirror(folder, recipe, history, rewinds=rewinds)

    def write(self, record: dict[str, Any]) -> None:
        """A line that a full disk refuses waits in memory, so that the run can reach its save."""
        self._unwritten.append(_line(record))
        try:
            self._append()
        except OSError as error:
            if len(self._unwritten) == 1:
                logger.warning("%s: %s; its lines wait in memory", self._path, error.strerror)
        if self._wandb is not None:
            self._wandb.write(finite_or_null(record))

    def flush(self) -> None:
        """A save calls this from its thread, and fails if the lines cannot be stored."""
        self._append()
        flush_to_disk(self._path)

    def _append(self) -> None:
        with self._lock, naming(self._path), self._path.open("r+b") as file:
            count = len(self._unwritten)
            # This writes over whatever a failed attempt has left.
            file.seek(self._size)
            written = file.write("".join(self._unwritten[:count]).encode())
            file.flush()
            self._size += written
            del self._unwritten[:count]

    def close(self) -> None:
        if self._wandb is not None:
            self._wandb.close()


def finite_or_null(value: Any) -> Any:
    """Replace numbers that are not finite, which JSON lacks."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _line(record: dict[str, Any]) -> str:
    return json.dumps(finite_or_null(record)) + "\n"


class Pace:
    """Rates are those of the steps alone. The time left allows for validations and saves too."""

    def __init__(self, plan: Plan, ledger: Ledger, ranks: Ranks, precision: str) -> None:
        self._plan = plan
        self._logged = ledger.model_copy()
        self._peak = None
        if ranks.device.type == "cuda" and precision != "float32":
            peak = peak_flops(torch.cuda.get_device_name())
            self._peak = None if peak is None else peak * ranks.world
        # The clock and the FLOPs after this job's first step, which also compiles.
        self._start: tuple[float, int] | None = None
        self._figures: dict[str, Any] = {}

    def after_step(self, ledger: Ledger) -> None:
        self._start = self._start or (time.monotonic(), ledger.flops)

    def figures(self, now: Ledger) -> dict[str, Any]:
        """Return the rates since the last call, for a line of metrics."""
        then = self._logged
        seconds = now.seconds - then.seconds
        tokens = self._plan.tokens(now.step) - self._plan.tokens(then.step)
        figures = {"tokens_per_second": tokens / seconds, "time": time.time()}
        if self._peak is not None:
            figures["mfu"] = (now.executed_flops - then.executed_flops) / seconds / self._peak
        if self._start is not None and now.flops > self._start[1]:
            clock, flops = self._start
            rate = (now.flops - flops) / (time.monotonic() - clock)
            figures["seconds_left"] = (self._plan.last.flops - now.flops) / rate
        self._logged = now.model_copy()
        self._figures = figures
        return figures

    def note(self, record: dict[str, Any]) -> str:
        """Return the text of the progress line."""
        parts = ["loss {loss:.3f}  lr {lr:.1e}  grad norm {grad_norm:.3g}".format(**record)]
        if "tokens_per_second" in self._figures:
            parts.append(f"{self._figures['tokens_per_second']:,.0f} tokens/s")
        if "mfu" in self._figures:
            parts.append(f"MFU {self._figures['mfu']:.1%}")
        if "seconds_left" in self._figures:
            parts.append(f"{duration(self._figures['seconds_left'])} left")
        return "  ".join(parts)


def write_summary(folder: RunFolder, plan: Plan, ledger: Ledger, status: str, **facts: Any) -> None:
    """Write the state of a run, and its result once it has one."""
    recipe = plan.recipe
    corpus = plan.data
    # The last validation may be that of a checkpoint which did not charge for the lengths.
    leaves_lengths_out = plan.is_given_lengths and "val_length_nll" not in ledger.validation
    summary = {
        "format_version": FORMAT_VERSION,
        "status": status,
        "name": recipe.name,
        "size": recipe.size,
        "preset": recipe.preset,
        "seed": recipe.seed,
        "length": recipe.model.length,
        "score_frame": recipe.data.score_frame,
        "parameters": plan.parameters,
        "active_parameters": plan.active_parameters,
        "steps": ledger.step,
        "skipped_steps": ledger.step - ledger.updates,
        "skipped_spikes": ledger.spikes,
        "tokens": plan.tokens(ledger.step),
        "flops": ledger.flops,
        "own_flops": ledger.flops - plan.inherited_flops,
        **plan.record.model_dump(exclude={"recipe", "training_data"}),
        "milestones": recipe.checkpoint.milestones,
        "convention": recipe.budget.convention,
        "executed_flops": ledger.executed_flops,
        "seconds": ledger.seconds,
        "val_nll": ledger.val_nll_by_loops.get(str(recipe.loop.max)),
        "val_nll_is_bound": recipe.objective.noise_kind.likelihood_is_bound,
        "val_nll_is_given_length": leaves_lengths_out,
        "val_nll_by_loops": ledger.val_nll_by_loops,
        "val_nll_by_corpus": ledger.val_nll_by_corpus,
        **ledger.validation,
        "overfit": ledger.has_overfit,
        "past_validations": [each.model_dump() for each in ledger.past_validations],
        "inference_flops_by_loops": {
            str(loops): plan.accountant.forward(loops) for loops in plan.validation_loops
        },
        "data": [str(path) for path in corpus.folders],
        "corpus_fingerprints": [manifest.fingerprint for manifest in corpus.manifests],
        "validation_fingerprint": plan.validation_corpus.fingerprint,
        "trained_on_documents": plan.validation_corpus.trained_on_documents,
        "training_data_is_gone": plan.validation_corpus.training_data_is_gone,
        "epochs": max(plan.epochs),
        **(plugin_findings(plan) if status == "finished" else {}),
        **facts,
    }
    write_json(folder.summary_file, finite_or_null(summary))
