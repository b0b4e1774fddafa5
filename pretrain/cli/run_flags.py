"""The flags that describe a run, shared by every command that takes one."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pretrain.formats.run_folder import RunFolder
    from pretrain.recipe.resolve import RunFlags


def add_run_flags(
    parser: argparse.ArgumentParser, *, recipe: bool = True, ds_config: str = "zero2"
) -> None:
    add = parser.add_argument_group("run flags").add_argument
    if recipe:
        add(
            "--recipe",
            metavar="NAME_OR_FILE",
            help="default: loopmdm, or with continue_from the settings of that run",
        )
    add("--size", help="tiny (the default), 170m, 1b...")
    add(
        "--preset",
        metavar="NAME",
        help="paper (the default); tuned, the best training we know; or finetune, which is the "
        "default after an import",
    )
    add(
        "--data",
        action="append",
        default=[],
        metavar="DIR",
        help="prepared data (tiny has a built-in corpus); repeat as DIR=WEIGHT for a mixture",
    )
    add("--flops", metavar="N", help="the training budget, such as 2e18; default: the size's")
    add("--out", type=Path, metavar="DIR", help="default: a folder under $DLM_RUNS or runs/")
    add(
        "--ds_config",
        "--ds-config",
        "--deepspeed_config",
        default=ds_config,
        metavar="FILE",
        help="a DeepSpeed JSON; zero1, zero2, zero3; or auto, the lowest stage that fits, as in "
        "the Slurm templates; default: %(default)s",
    )
    add(
        "--set",
        action="append",
        default=[],
        dest="assignments",
        metavar="KEY=VALUE",
        help="any recipe key, such as optimizer.lr=1e-3; repeatable",
    )
    # Launchers add these. The rank comes from the environment.
    add("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    add("--deepspeed", action="store_true", help=argparse.SUPPRESS)


def run_flags(options: argparse.Namespace, recipe: str | None = None) -> "RunFlags":
    from pretrain.recipe.resolve import RunFlags

    recipe = recipe or options.recipe or _default_recipe(options)
    return RunFlags(
        recipe,
        size=options.size,
        preset=options.preset,
        data=options.data,
        flops=options.flops,
        ds_config=options.ds_config,
        assignments=options.assignments,
        out=options.out,
    )


def _default_recipe(options: argparse.Namespace) -> str:
    from pretrain.planning.parent import recipe_to_continue
    from pretrain.recipe.precedence import assignment_layer

    source = assignment_layer(options.assignments).get("continue_from")
    if source is None:
        return "loopmdm"
    return str(recipe_to_continue(Path(str(source.value)).expanduser(), options.out))


def default_out(name: str) -> Path:
    return Path(os.environ.get("DLM_RUNS") or "runs", name)


def default_name(name: str, size: str, preset: str) -> str:
    return f"{name}-{size}" if preset == "paper" else f"{name}-{size}-{preset}"


def run_folder(options: argparse.Namespace, ranks: int | None) -> "RunFolder":
    from pretrain.formats.run_folder import RunFolder
    from pretrain.recipe.resolve import resolve

    if options.out:
        return RunFolder(options.out)
    recipe, _ = resolve(run_flags(options), ranks)
    return RunFolder(default_out(default_name(recipe.name, recipe.size, recipe.preset)))
