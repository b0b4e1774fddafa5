"""Downstream tasks through lm-evaluation-harness."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.stored import fingerprint
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.workers import Crash, Failure
from pretrain.objectives.answer_scoring import DRAWS

# The nine of the LoopMDM paper.
PAPER_TASKS = (
    "arc_easy",
    "arc_challenge",
    "boolq",
    "hellaswag",
    "openbookqa",
    "piqa",
    "race",
    "social_iqa",
    "winogrande",
)
_ADVICE = "Check the task's name and the network, or give local task files with --include-path"


def evaluate(context: Context, *, chat: bool = False) -> Result:
    """With `chat`, a model that was not trained on conversations here gets its template too."""
    if context.model.config.layout == "fixed":
        raise UserError("downstream is for models of text")
    _require_lm_eval()
    from pretrain.evaluation.harness_model import HarnessModel

    model = context.model.in_chat if chat else context.model
    step_counts: Sequence[int | None] = context.options.steps or (None,)
    # These come first, so that a mistake in the sampler shows before the tasks are loaded.
    harnessed = {
        (steps, loops): HarnessModel(
            model, context.options, loops=loops, steps=steps, share_out=context.map
        )
        for steps, loops in product(step_counts, context.loops)
    }
    names = context.options.harness_tasks or PAPER_TASKS
    manager = _task_manager(names, local=context.options.include_path)
    results = []
    errors = {}
    for name in names:
        only_scores = False
        for (steps, _), each in harnessed.items():
            # A task that writes no text has the same result for every number of steps.
            if only_scores and steps != step_counts[0]:
                break
            run = partial(_run, context, each, manager, name)
            outcome = context.workers.attempt(run, trace=False)
            if isinstance(outcome, Failure):
                # The harness passes on the errors of `datasets` and the hub.
                advice = f". {_ADVICE}" if isinstance(outcome, Crash) else ""
                errors[name] = f"{outcome}{advice}"
                break
            results += outcome
            only_scores = not has_sampled(outcome)
    return {"results": results, "errors": errors}


def has_sampled(results: Sequence[Result]) -> bool:
    return any("sampler" in result["protocol"] for result in results)


def prefetch(options: Options, tokenizer: str | Path) -> Iterator[str]:
    """Loading a task puts its data into the cache of `datasets`."""
    names = options.harness_tasks or PAPER_TASKS
    manager = _task_manager(names, local=options.include_path)
    for name in names:
        try:
            manager.load([name])
        except Exception as error:
            # The harness passes on the errors of `datasets` and the hub.
            raise UserError(f"cannot load {name} ({error}). {_ADVICE}") from None
        yield f"the task {name} loads"


def _require_lm_eval() -> None:
    try:
        import lm_eval.tasks  # noqa: F401
    except ImportError:
        raise UserError(
            "downstream needs lm-eval; in the project's folder, run: pip install '.[downstream]'"
        ) from None


def _task_manager(names: Sequence[str], local: Path | None) -> Any:
    _require_lm_eval()
    from lm_eval.tasks import TaskManager

    if local is None:
        return TaskManager()
    if not local.is_dir():
        raise UserError(f"--include-path {local} is not a folder")
    # Indexing the harness's own thousands of tasks takes a while, so local ones are tried first.
    manager = TaskManager(include_path=str(local), include_defaults=False)
    if set(names) <= set(manager.all_tasks):
        return manager
    return TaskManager(include_path=str(local))


def _run(context: Context, harnessed: Any, manager: Any, name: str) -> list[Result]:
    from accelerate.utils import patch_environment
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    options = context.options
    # The harness gives its results only to a process that it takes for local rank 0.
    # Its pool of bootstrap workers would wait for ever for one that a stop signal has ended.
    with patch_environment(LOCAL_RANK=0, DISABLE_MULTIPROC=1):
        output = simple_evaluate(
            harnessed,
            tasks=[name],
            task_manager=manager,
            num_fewshot=options.shots,
            limit=options.count,
            log_samples=True,
            apply_chat_template=harnessed.model.config.layout == "chat",
        )
    results = []
    for task in [*output["samples"], *output.get("groups", {})]:
        protocol = _protocol(output, task) | {
            "draws": options.draws or DRAWS,
            "loops": harnessed.settings["loops"],
            "adaptive": options.adaptive,
        }
        if _writes_text(output, task):
            protocol |= harnessed.sampler_protocol
        values = {"data": task, **_metrics(output, task)}
        if group := _scored_group_of(output, task):
            values["group"] = group
        details = json.loads(json.dumps(_details(output, task), default=handle_non_serializable))
        results.append(context.keep("downstream", protocol, values, details))
    return results


def _tasks_under(output: Result, name: str) -> list[str]:
    """List a group's tasks, through any inner groups. A task has only itself."""
    if name in output["samples"]:
        return [name]
    return [task for part in output["group_subtasks"][name] for task in _tasks_under(output, part)]


def _scored_group_of(output: Result, name: str) -> str | None:
    """Find the nearest group whose own score takes this one in."""
    for group, parts in output["group_subtasks"].items():
        if name in parts:
            return group if group in output.get("groups", {}) else _scored_group_of(output, group)
    return None


def _metrics(output: Result, name: str) -> Result:
    """A metric is None if it is not a number, or is not defined for this model."""
    metrics = {}
    for key, value in output["results"][name].items():
        if "," in key:
            is_known = isinstance(value, Real) and not math.isnan(value)
            metrics[key.removesuffix(",none")] = value if is_known else None
    return metrics


def _writes_text(output: Result, name: str) -> bool:
    kinds = {output["configs"][task]["output_type"] for task in _tasks_under(output, name)}
    return "generate_until" in kinds


def _protocol(output: Result, name: str) -> Result:
    tasks = _tasks_under(output, name)
    questions = [
        [sample["prompt_hash"], sample["doc_hash"], sample["target_hash"]]
        for task in tasks
        for sample in output["samples"][task]
    ]
    decodings = [
        [output["configs"][task].get(key) for key in ("generation_kwargs", "repeats")]
        for task in tasks
    ]
    return {
        "harness_task": name,
        "harness_version": version("lm_eval"),
        "data_fingerprint": fingerprint([questions, decodings]),
        "examples": sum(output["n-samples"][task]["effective"] for task in tasks),
        "shots": output["n-shot"].get(name),
    }


def _details(output: Result, name: str) -> Result:
    """Return all that the harness reports, with a question's hashes in place of its text."""
    parts = ("results", "configs", "versions", "higher_is_better", "n-samples", "group_subtasks")
    samples = [
        {key: value for key, value in sample.items() if key not in ("doc", "arguments")}
        for sample in output["samples"].get(name, [])
    ]
    return {part: output[part].get(name) for part in parts} | {"samples": samples}
