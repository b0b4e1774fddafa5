"""The `pretrain` command."""

from collections.abc import Sequence
from importlib import import_module

from data_pipeline.console import Parser, run_command

# Each is a file of this package.
COMMANDS = (
    "demo",
    "train",
    "plan",
    "status",
    "compare",
    "sample",
    "eval",
    "prefetch",
    "report",
    "import_",
    "export",
    "sweep",
    "bench",
    "doctor",
    "check_recipe",
    "templates",
    "should_requeue",
)


def build_parser() -> Parser:
    parser = Parser(
        prog="pretrain", description="Train diffusion language models at equal compute."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for file in COMMANDS:
        module = import_module(f"{__package__}.{file}")
        name = file.rstrip("_").replace("_", "-")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_flags(command)
        command.set_defaults(handler=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), arguments)
