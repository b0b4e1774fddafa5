"""The `pretrain` command."""

from collections.abc import Sequence

from data_pipeline.console import Parser, run_command
from pretrain.cli import (
    bench,
    check_recipe,
    compare,
    doctor,
    eval,
    export,
    import_,
    plan,
    prefetch,
    report,
    sample,
    should_requeue,
    sweep,
    templates,
    train,
)

COMMANDS = (
    train,
    plan,
    compare,
    sample,
    eval,
    prefetch,
    report,
    import_,
    export,
    sweep,
    bench,
    doctor,
    check_recipe,
    templates,
    should_requeue,
)


def build_parser() -> Parser:
    parser = Parser(
        prog="pretrain", description="Train diffusion language models at equal compute."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2].rstrip("_").replace("_", "-")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_flags(command)
        command.set_defaults(handler=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), arguments)
