"""Run tasks by name. One that fails does not stop the others."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from data_pipeline.errors import UserError, unknown
from pretrain import plugins
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.tasks import TASKS
from pretrain.evaluation.workers import Failure
from pretrain.formats.model_folder import find_model, is_our_model

logger = logging.getLogger(__name__)


def _function_of(name: str) -> Callable[..., Result]:
    if name in TASKS:
        return resolve_name(f"pretrain.evaluation.{TASKS[name].function}")
    return plugins.import_plugin(name, plugins.TASKS)


def check_task_settings(names: Sequence[str], given: Mapping[str, Any]) -> None:
    """A setting goes to each of the tasks that has it, so one of them must."""
    known = {key for name in names for key in plugins.settings_of(_function_of(name))}
    for key in given.keys() - known:
        if not known:
            raise UserError(f"--task-set {key}: none of these tasks has a setting")
        raise unknown("task setting", key, known)


def _run_task(name: str, context: Context) -> Result:
    function = _function_of(name)
    defaults = plugins.settings_of(function)
    given = context.options.task_settings or {}
    own = {key: value for key, value in given.items() if key in defaults}
    settings = plugins.chosen_settings(defaults, own, owner=f"the task {name}")
    if given:
        # They enter the protocol, in which a default must look like a setting that was left out.
        changed = {key: settings[key] for key in own if settings[key] != defaults[key]}
        context = replace(context, options=replace(context.options, task_settings=changed))
    outcome = function(context, **settings)
    if name not in TASKS and not (
        isinstance(outcome, dict) and isinstance(outcome.get("results"), list)
    ):
        raise UserError('a task must return {"results": [...]}, with what `context.keep` returned')
    return outcome


def run_tasks(context: Context, names: Sequence[str]) -> tuple[dict[str, Result], dict[str, str]]:
    """Return the results, and the error of each task or part of a task that failed."""
    results = {}
    errors = {}
    for name in dict.fromkeys(names):
        logger.info("evaluating %s", name)
        outcome = context.workers.attempt(partial(_run_task, name, context))
        if isinstance(outcome, Failure):
            errors[name] = str(outcome)
            continue
        for part, text in outcome.pop("errors", {}).items():
            errors[f"{name} {part}"] = text
        results[name] = outcome
    return results, errors


def merge_results(earlier: dict[str, Result], later: dict[str, Result]) -> dict[str, Result]:
    """Merge by task. The lists of results add up, and any other figure is the later one's."""
    merged = earlier | later
    for name in earlier.keys() & later.keys():
        if "results" in later[name]:
            merged[name] = later[name] | {
                "results": earlier[name]["results"] + later[name]["results"]
            }
    return merged


def prefetch_task(name: str, options: Options, tokenizer: str) -> Iterator[str]:
    """Fetch what a task needs, and say what it got. The tokenizer may be given as a run."""
    if name not in TASKS:
        raise UserError("only its own package knows what it needs; run it once with a network")
    function = TASKS[name].prefetch
    if function is None:
        yield "it needs nothing from the network"
        return
    folder = find_model(tokenizer)[0] if is_our_model(Path(tokenizer)) else tokenizer
    yield from resolve_name(f"pretrain.evaluation.{function}")(options, folder)
