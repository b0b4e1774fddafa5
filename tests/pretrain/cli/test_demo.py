"""The demo, and the processes that share its work."""

import os
import pickle
import re
import signal
import threading
from functools import partial
from operator import add
from pathlib import Path
from time import sleep

import pytest

from data_pipeline import UserError
from data_pipeline.builtin import small_builtin_corpus
from pretrain.experiments.sweep import read_sweep
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import make_plan
from pretrain.recipe.resolve import resolve
from pretrain.training.launching.process_pool import at_once
from pretrain.training.launching.stopping import STOPPED
from tests.support import output_of, status_of

pytestmark = pytest.mark.slow


def test_the_demo_ends_with_the_figures_of_its_runs(tmp_path, capsys, monkeypatch):
    def in_this_process(works, jobs):
        return max(pickle.loads(pickle.dumps(work))() or 0 for work in works)

    def two_seeds_of_mdlm(points, _):
        return [points[name] for name in points if not re.search("(?<!^mdlm),seed=1|seed=2", name)]

    monkeypatch.setattr("pretrain.experiments.sweep._chosen", two_seeds_of_mdlm)
    monkeypatch.setattr("pretrain.cli.demo.at_once", in_this_process)
    monkeypatch.setattr("pretrain.training.validation.COUNTED_TOKENS", 4096)
    small = ["flops=6e7", "validation.rows=64", "model.width=8", "model.heads=1", "batch.size=2"]
    assert status_of("demo", "--out", tmp_path, *(f"--set={each}" for each in small)) == 0
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 32
    assert printed.endswith(f"The report is {tmp_path / 'report/index.html'}\n")
    runs = [RunFolder(tmp_path / name) for name in ("mdlm", "mdlm,seed=1")]
    nll = sum(run.summary()["val_nll"] for run in runs) / 2
    assert re.search(rf"\(mdlm\) +NLL {nll:.2f}\n", printed)
    assert printed.count("of the values right") == printed.count("(spread)") == 3
    for name, baseline in (("verdict", "mdlm"), ("verdict.2", "chains-plain")):
        table = (tmp_path / f"report/tables/{name}.csv").read_text()
        assert re.search(rf"^\d,{baseline},.*,baseline", table, re.MULTILINE)

    # The manual starts other runs from these, and names no data.
    flags = ["--recipe", "sdtt", "--set", f"init_from={runs[0].path}", "--flops", "1e10", "--json"]
    assert output_of(capsys, "plan", *flags)["steps"] > 0


def test_the_demo_reads_no_text_twice(tmp_path):
    for point in read_sweep("demo-text", tmp_path, data=[str(small_builtin_corpus())]).points:
        assert make_plan(resolve(point.flags)[0]).epochs[0] < 1


def test_a_failure_ends_a_process_and_a_signal_ends_all(tmp_path):
    never = partial(Path.touch, tmp_path / "never")
    assert at_once([partial(add, 1, 2), never], jobs=2) == 3
    with pytest.raises(UserError, match="died of SIGKILL"):
        at_once([partial(signal.raise_signal, signal.SIGKILL)], jobs=1)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    assert at_once([partial(sleep, 60), never], jobs=2) == STOPPED
    assert not (tmp_path / "never").exists()
