"""Downstream tasks through lm-evaluation-harness."""

from functools import partial
from importlib.metadata import version
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.continuation import DRAWS
from pretrain.evaluation.processes import Failure
from pretrain.sampling.choice import check_loops

# The nine of the LoopMDM paper.
PAPER_TASKS = (
    *("arc_easy", "arc_challenge", "boolq", "hellaswag", "openbookqa"),
    *("piqa", "race", "social_iqa", "winogrande"),
)
_ADVICE = "Check the task's name and the network, or give local task files with --include-path"


def evaluate(context: Context) -> Result:
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise UserError(
            "downstream needs lm-eval; in the project's folder, run: pip install '.[downstream]'"
        ) from None
    options, config, results, errors = context.options, context.model.config, [], {}
    if config.layout == "fixed":
        raise UserError("downstream is for models of text")
    for loops in context.loops:
        check_loops(config.noise, config.loops, loops, options.adaptive)
    names, local = options.harness_tasks or PAPER_TASKS, options.include_path
    if local is not None and not local.is_dir():
        raise UserError(f"--include-path {local} is not a folder")
    # Indexing the harness's own thousands of tasks takes a while, so local ones are tried first.
    manager = TaskManager(include_path=str(local), include_defaults=False) if local else None
    if manager is None or not set(names) <= set(manager.all_tasks):
        manager = TaskManager(include_path=local and str(local))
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


def _run(context: Context, manager: Any, name: str, loops: int) -> list[Result]:
    from accelerate.utils import patch_environment
    from lm_eval import simple_evaluate

    from pretrain.evaluation.harness_model import HarnessModel

    options, results = context.options, []
    # The harness gives its results only to a process that it takes for local rank 0.
    with patch_environment(LOCAL_RANK=0):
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
        protocol = {
            "harness_task": task,
            "harness_version": version("lm_eval"),
            "data_fingerprint": fingerprint([[d["prompt_hash"], d["doc_hash"]] for d in documents]),
            "examples": len(documents),
            "draws": options.draws or DRAWS,
            "loops": loops,
            "adaptive": options.adaptive,
        }
        results.append(context.keep("downstream", protocol, {"data": task, **metrics}))
    return results
