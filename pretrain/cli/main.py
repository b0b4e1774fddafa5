"""The `pretrain` command."""

from collections.abc import Sequence
from inspect import getmodule

from data_pipeline.console import Parser, run_command
from pretrain.cli import checks, demo, eval, models, plan, prefetch, report, sample, sweep, train
from pretrain.cli.flags import add_run_flags

# Each command's flags and handler. Its help is the handler's docstring, or else that of its file.
COMMANDS = {
    "demo": (demo.add_flags, demo.run),
    "train": (add_run_flags, train.train_command),
    "plan": (plan.add_flags, plan.run),
    "status": (report.add_status_flags, report.status_command),
    "compare": (train.add_compare_flags, train.compare_command),
    "sample": (sample.add_flags, sample.run),
    "eval": (eval.add_flags, eval.run),
    "prefetch": (prefetch.add_flags, prefetch.run),
    "report": (report.add_report_flags, report.report_command),
    "import": (models.add_import_flags, models.import_command),
    "export": (models.add_export_flags, models.export_command),
    "sweep": (sweep.add_flags, sweep.run),
    "bench": (checks.add_bench_flags, checks.bench_command),
    "doctor": (checks.add_doctor_flags, checks.doctor_command),
    "check-recipe": (checks.add_check_recipe_flags, checks.check_recipe_command),
    "templates": (sweep.add_templates_flags, sweep.templates_command),
    "should-requeue": (train.add_should_requeue_flags, train.should_requeue_command),
}


def build_parser() -> Parser:
    parser = Parser(
        prog="pretrain", description="Train diffusion language models at equal compute."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_flags, handler) in COMMANDS.items():
        summary = handler.__doc__ or getmodule(handler).__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_flags(command)
        command.set_defaults(handler=handler)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), arguments)
