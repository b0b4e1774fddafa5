"""The flags that describe a run, shared by every command that takes one."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from pretrain.planning.parent import default_recipe
    from pretrain.recipe.resolve import RunFlags

    recipe = recipe or options.recipe or default_recipe(options.assignments, options.out)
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
