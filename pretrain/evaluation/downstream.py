"""Downstream tasks through lm-evaluation-harness."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.continuation import DRAWS
from pretrain.evaluation.processes import Failure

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


def evaluate(context: Context) -> Result:
    if context.model.config.layout == "fixed":
        raise UserError("downstream is for models of text")
    context.check_loops()
    names = context.options.harness_tasks or PAPER_TASKS
    manager = _task_manager(names, local=context.options.include_path)
    results = []
    errors = {}
    for name in names:
        for loops in context.loops:
            run = partial(_run, context, manager, name, loops)
            outcome = context.processes.attempt(run, trace=False)
            if isinstance(outcome, Failure):
                # The harness passes on the errors of `datasets` and the hub.
                errors[name] = outcome.text if outcome.expected else f"{outcome.text}. {_ADVICE}"
                break
            results += outcome
    return {"results": results, "errors": errors}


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


def _task_manager(names: Sequence[str], local: Path | None) -> Any:
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise UserError(
            "downstream needs lm-eval; in the project's folder, run: pip install '.[downstream]'"
        ) from None
    if local is None:
        return TaskManager()
    if not local.is_dir():
        raise UserError(f"--include-path {local} is not a folder")
    # Indexing the harness's own thousands of tasks takes a while, so local ones are tried first.
    manager = TaskManager(include_path=str(local), include_defaults=False)
    if set(names) <= set(manager.all_tasks):
        return manager
    return TaskManager(include_path=str(local))


def _run(context: Context, manager: Any, name: str, loops: int) -> list[Result]:
    from accelerate.utils import patch_environment
    from lm_eval import simple_evaluate

    from pretrain.evaluation.harness_model import HarnessModel

    options = context.options
    results = []
    # The harness gives its results only to a process that it takes for local rank 0.
    # Its pool of bootstrap workers would wait for ever for one that a stop signal has ended.
    with patch_environment(LOCAL_RANK=0, DISABLE_MULTIPROC=1):
        output = simple_evaluate(
            HarnessModel(context, loops),
            tasks=[name],
            task_manager=manager,
            limit=options.count,
            log_samples=True,
        )
    for task, documents in output["samples"].items():
        metrics = {
            key.removesuffix(",none"): value if isinstance(value, int | float) else None
            for key, value in output["results"][task].items()
            if "," in key
        }
        hashes = [[document["prompt_hash"], document["doc_hash"]] for document in documents]
        protocol = {
            "harness_task": task,
            "harness_version": version("lm_eval"),
            "data_fingerprint": fingerprint(hashes),
            "examples": len(documents),
            "draws": options.draws or DRAWS,
            "loops": loops,
            "adaptive": options.adaptive,
        }
        results.append(context.keep("downstream", protocol, {"data": task, **metrics}))
    return results
