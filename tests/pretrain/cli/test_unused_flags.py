"""No flag is accepted and ignored."""

import argparse

import pytest

from pretrain.cli import eval
from pretrain.evaluation.tasks import FLAGS_OF_ALL, TASKS
from tests.support import error_of


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("eval RUN nll", "--sampler ancestral"),
        ("eval RUN nll", "--judge gpt2"),
        ("eval RUN few-step", "--temperatures 0.5"),
        ("eval RUN generation", "--draws 3"),
        ("eval RUN downstream", "--data DIR"),
        ("eval RUN loops", "--steps 3"),
        ("prefetch zero-shot --tokenizer gpt2", "--judge gpt2"),
        ("sweep status isoflop", "--device cpu"),
        ("sweep plan isoflop", "--jobs 2"),
        ("sweep submit isoflop --local", "--sbatch=--qos=low"),
        ("sweep report isoflop", "--target-flops 1e22"),
        ("plan --bench FILE", "--utilisation 0.1"),
        ("sample RUN --html FILE", "--watch"),
    ],
)
def test_a_flag_that_would_change_nothing_is_named(capsys, command, flag):
    message = error_of(capsys, *command.split(), *flag.split())
    assert f"would ignore {flag.replace('=', ' ').split()[0]}" in message


@pytest.mark.slow
def test_a_model_refuses_what_its_kind_cannot_use(trained, capsys):
    assert "ignore the steps" in error_of(capsys, "sample", trained("ar"), "--steps", 4)
    assert "ignore the steps" in error_of(capsys, "eval", trained("ar"), "few-step", "--steps", 4)
    assert "without loops" in error_of(capsys, "sample", trained("mdlm"), "--loops", 2)


def test_each_flag_of_eval_is_read_by_a_task():
    eval.add_flags(parser := argparse.ArgumentParser(add_help=False))
    flags = {action.dest for action in parser._actions if action.option_strings}
    assert flags == {*FLAGS_OF_ALL, *(flag for task in TASKS.values() for flag in task.flags)}
