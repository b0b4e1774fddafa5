"""Where a run is, whether it is alive and healthy, and when it should end. This only reads."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from data_pipeline.console import duration
from data_pipeline.errors import UserError
from pretrain.formats.results import overfit_warning, read_log
from pretrain.formats.run_folder import RunFolder, step_folders, step_of

# A live run is silent once it has logged nothing for this many usual gaps, and this many seconds.
_SILENT_GAPS = 10
_SILENT_SECONDS = 15 * 60
_MANY_SKIPPED = 0.01


def runs_in(paths: Sequence[Path]) -> list[RunFolder]:
    """Return the runs at these paths, or directly inside them."""
    found = []
    for path in paths:
        inside = [RunFolder(each) for each in (path, *sorted(path.glob("*/")))]
        runs = [run for run in inside if run.has_begun or run.teacher.has_begun or run.in_use]
        if not runs:
            problem = "holds no run that has begun" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}; give the folder of a run (its --out)")
        found += runs[:1] if runs[0].path == path else runs
    return list(dict.fromkeys(found))


def status_of(run: RunFolder) -> dict[str, Any]:
    """A distillation is shown by its teacher until the student begins."""
    is_teacher = run.teacher.has_begun and not run.has_begun
    shown = run.teacher if is_teacher else run
    summary = shown.readable_summary()
    log = read_log(shown)
    last = log.last
    state = "stopped" if is_teacher and shown.finished and not run.in_use else shown.state
    saved = step_folders(shown.checkpoints)
    ends = None
    if state == "running" and "seconds_left" in last:
        ends = last["time"] + last["seconds_left"]
    status = {
        "run": str(shown.path),
        "state": state,
        "alive": run.in_use,
        "step": last.get("step", summary.get("steps")),
        "planned_steps": summary.get("planned_steps"),
        "saved_step": step_of(saved[-1]) if saved else None,
        "loss": last.get("loss_mean"),
        "grad_norm": last.get("grad_norm_max"),
        "val_nll": log.val_nll,
        "overfit": log.has_overfit,
        "skipped_steps": last.get("skipped_steps", summary.get("skipped_steps")),
        "tokens_per_second": last.get("tokens_per_second"),
        "last_logged": last.get("time"),
        "ends": ends,
    }
    problems = list(_problems(status, summary, log.recent))
    unigram = summary.get("unigram_nll")
    if log.has_overfit and log.val_nll is not None:
        problems.append(overfit_warning(shown, val_nll=log.val_nll))
    elif unigram is not None and log.val_nll is not None and log.val_nll > unigram:
        problems.append(f"its last validation NLL is worse than the unigram model's {unigram:.3f}")
    if state == "finished" and not shown.has_model:
        remedy = "with none of it left, its command writes it again" if saved else "restore it"
        problems.append(f"its model/ is gone or incomplete; {remedy}")
    return status | {"healthy": not problems, "problems": problems}


def _problems(
    status: dict[str, Any], summary: dict[str, Any], recent: Sequence[dict[str, Any]]
) -> Iterator[str]:
    state = status["state"]
    if state == "failed":
        yield f"it failed: {summary.get('error')}"
    elif recent and recent[-1].get("healthy") is False and state != "finished":
        yield "its loss is well above its lowest, or is not finite"
    if state == "dead":
        yield "no job holds it, so it was killed or is queued again; its command resumes it"
    if not summary and state != "starting":
        yield "its summary.json is missing or damaged; its command rebuilds it"
    times = [line["time"] for line in recent if "time" in line]
    if state == "running" and times[1:]:
        usual = median(later - earlier for earlier, later in pairwise(times))
        silence = time.time() - times[-1]
        if silence > max(_SILENT_GAPS * usual, _SILENT_SECONDS):
            yield f"it has logged nothing for {duration(silence)}, so it is starting again or hangs"
    if (status["skipped_steps"] or 0) > max(1, _MANY_SKIPPED * (status["step"] or 0)):
        yield f"it has skipped {status['skipped_steps']:,} of its {status['step']:,} steps"
