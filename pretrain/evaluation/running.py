"""Run tasks by name. One that fails does not stop the others."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from data_pipeline.errors import UserError
from pretrain import plugins
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.processes import Failure
from pretrain.evaluation.tasks import TASKS
from pretrain.formats.model_config import find_model, is_our_model

logger = logging.getLogger(__name__)


def _run_task(name: str, context: Context) -> Result:
    if name in TASKS:
        return resolve_name(f"pretrain.evaluation.{TASKS[name].function}")(context)
    outcome = plugins.import_plugin(name, plugins.TASKS)(context)
    if not (isinstance(outcome, dict) and isinstance(outcome.get("results"), list)):
        raise UserError('a task must return {"results": [...]}, with what `context.keep` returned')
    return outcome


def run_tasks(context: Context, names: Sequence[str]) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and the error of each task or part of a task that failed."""
    results = {}
    errors = {}
    for name in dict.fromkeys(names):
        logger.info("evaluating %s", name)
        outcome = context.processes.attempt(partial(_run_task, name, context))
        if isinstance(outcome, Failure):
            errors[name] = str(outcome)
            continue
        for part, text in outcome.pop("errors", {}).items():
            errors[f"{name} {part}"] = text
        results[name] = outcome
    return results, errors


def merge_results(earlier: dict[str, Result], later: dict[str, Result]) -> dict[str, Result]:
    """By task. The lists of results add up, and any other figure is the later one's."""
    merged = earlier | later
    for name in earlier.keys() & later.keys():
        if "results" in later[name]:
            merged[name] = later[name] | {
                "results": earlier[name]["results"] + later[name]["results"]
            }
    return merged


def prefetch_task(name: str, options: Options, tokenizer: str) -> Iterator[str]:
    """Says what it has got. The tokenizer may be given as a run."""
    if name not in TASKS:
        raise UserError("only its own package knows what it needs; run it once with a network")
    function = TASKS[name].prefetch
    if function is None:
        yield "it needs nothing from the network"
        return
    folder = find_model(tokenizer)[0] if is_our_model(Path(tokenizer)) else tokenizer
    yield from resolve_name(f"pretrain.evaluation.{function}")(options, folder)
