"""Train one run, or resume it: alone, or under deepspeed, torchrun or srun."""

import argparse
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from data_pipeline.console import show_messages
from data_pipeline.errors import UserError
from pretrain.cli.job import training_job
from pretrain.cli.run_flags import add_run_flags, run_flags, run_folder
from pretrain.recipe.precedence import flatten
from pretrain.training.launching.stopping import STOPPED

if TYPE_CHECKING:
    from pretrain.formats.run_folder import RunFolder

add_flags = add_run_flags


def train(
    *,
    recipe: str | PathLike[str] | None = None,
    size: str | None = None,
    preset: str | None = None,
    data: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    flops: float | str | None = None,
    out: str | PathLike[str] | None = None,
    ds_config: str | PathLike[str] = "zero2",
    settings: Mapping[str, Any] | None = None,
) -> "RunFolder":
    """`pretrain train` in this process. `settings` has the keys of `--set`, dotted or nested.

    A run that was asked to stop is returned too, and is not `finished`.
    """
    import tomli_w

    from pretrain.training.launching.process_group import restored_afterwards

    assignments = []
    for key, value in flatten(settings or {}).items():
        try:
            plain = fspath(value) if isinstance(value, PathLike) else value
            assignments.append(key + tomli_w.dumps({"v": plain}).removeprefix("v"))
        except TypeError:
            raise UserError(f"the setting {key} cannot be {value!r}") from None
    options = argparse.Namespace(
        recipe=recipe and fspath(recipe),
        size=size,
        preset=preset,
        data=[fspath(each) for each in ([data] if isinstance(data, str | PathLike) else data)],
        flops=None if flops is None else str(flops),
        out=None if out is None else Path(out),
        ds_config=fspath(ds_config),
        assignments=assignments,
    )
    with restored_afterwards():
        show_messages()
        return _train(options, is_command=False).folder


class _Outcome(NamedTuple):
    folder: "RunFolder"
    is_finished: bool
    is_main_rank: bool


def _train(options: argparse.Namespace, *, is_command: bool = True) -> _Outcome:
    with training_job(is_command=is_command) as (place, stop):
        from pretrain.planning.plan import make_plan
        from pretrain.recipe.deepspeed_config import split_batch
        from pretrain.recipe.resolve import resolve
        from pretrain.training import start
        from pretrain.training.launching.process_group import process_group

        folder = run_folder(options, place.world)
        recipe, deepspeed = resolve(run_flags(options), place.world)
        split_batch(recipe, place.world)
        plan = make_plan(recipe, folder)
        with process_group(place, recipe.engine.timeout_minutes, recipe.engine.device) as ranks:
            is_finished = start.train(plan, deepspeed, folder, ranks, stop)
    return _Outcome(folder, is_finished, ranks.main)


def run(options: argparse.Namespace) -> int:
    folder, is_finished, is_main_rank = _train(options)
    if not is_finished:
        return STOPPED
    if is_main_rank:
        summary = folder.summary()
        bound = " (a bound)" if summary["val_nll_is_bound"] else ""
        if summary.get("later_tokens_in_sight"):
            bound = " (given the later turns)"
        controls = f"unigram {summary['unigram_nll']:.3f}"
        if summary["bigram_nll"] is not None:
            controls += f", bigram {summary['bigram_nll']:.3f}"
        spent = f"{summary['steps']:,} steps and {summary['flops']:.4g} FLOPs"
        if inherited := summary["inherited_flops"]:
            spent += f", of which {inherited:.4g} went into the model that it started from"
        print(
            f"{folder.path}: validation NLL {summary['val_nll']:.3f}{bound}, {controls}, "
            f"after {spent}"
        )
    return 0
