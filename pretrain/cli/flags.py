"""The flags that several commands share, and the refusal of a flag that would change nothing."""

import argparse
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.console import at_most, natural, positive
from data_pipeline.errors import UserError
from pretrain.planning.assumptions import Assumptions
from pretrain.sampling.limits import MOST_REPORT_SAMPLES

if TYPE_CHECKING:
    from pretrain.recipe.resolve import RunFlags


def add_run_flags(
    parser: argparse.ArgumentParser, *, recipe: bool = True, ds_config: str = "zero2"
) -> None:
    group = parser.add_argument_group("run flags")
    add = group.add_argument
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
    add_set_flag(group, "any recipe key, such as optimizer.lr=1e-3")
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


def add_set_flag(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="assignments",
        metavar="KEY=VALUE",
        help=f"{meaning}; repeatable",
    )


def add_gpus_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=positive, metavar="N", help="default: engine.gpus")


def add_pricing_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--utilisation",
        "--utilization",
        type=float,
        default=Assumptions.utilisation,
        metavar="X",
        help="default: %(default)g",
    )
    add(
        "--peak-flops",
        type=float,
        default=Assumptions.peak_flops,
        metavar="N",
        help="of a GPU; default: H100",
    )


def add_samples_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--samples",
        type=at_most(MOST_REPORT_SAMPLES, natural),
        default=16,
        metavar="N",
        help="for the report, from each method; 0 skips them (default: %(default)s)",
    )


def between(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not between {low:g} and {high:g}")
        return float(text)

    return number


def given_flags(
    options: argparse.Namespace, add_flags: Callable[[argparse.ArgumentParser], None]
) -> dict[str, str]:
    """Return the spelling of each flag that has another value than its default, by its name."""
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser)
    return {
        action.dest: action.option_strings[0]
        for action in parser._actions
        if action.option_strings and getattr(options, action.dest) != action.default
    }


def refuse_unused(given: dict[str, str], used: Container[str], *, user: str) -> None:
    """Refuse a flag that `user`, a task or an action, ignores. Whoever gave it relies on it."""
    if unused := [flag for name, flag in given.items() if name not in used]:
        those = "it" if len(unused) == 1 else "them"
        raise UserError(f"{user} would ignore {' and '.join(unused)}; leave {those} out")
