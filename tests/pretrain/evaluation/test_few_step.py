import json
import shutil

import pytest

from pretrain.formats.run_folder import RunFolder
from tests.pretrain.report.pages import report
from tests.support import ROOT, error_of, output_of

pytestmark = pytest.mark.slow


@pytest.fixture
def copy_of(trained, tmp_path):
    skipped = shutil.ignore_patterns("eval")
    return lambda *of, **settings: shutil.copytree(
        trained(*of, **settings), tmp_path / of[0], ignore=skipped
    )


@pytest.mark.parametrize("layout", ["packed", "padded", "prompted"])
@pytest.mark.parametrize("recipe", ["ar", "mdlm"])
def test_with_many_steps_it_is_the_nll_of_the_same_tokens(copy_of, request, capsys, recipe, layout):
    run = copy_of(recipe, request.getfixturevalue(layout))
    flags = ["--count", 32, "--json"]
    steps = [] if recipe == "ar" else ["--steps", 2, 128]
    found = output_of(capsys, "eval", run, "few-step", *flags, *steps)
    plain = output_of(capsys, "eval", run, "nll", *flags, "--draws", 96)
    rows = {each["task"]: each["details"]["row_tokens"] for each in RunFolder(run).results()}
    assert rows["few-step"] == rows["nll"]
    tolerance = 1e-5 if recipe == "ar" else 0.05
    assert found["nll"] == pytest.approx(plain["nll"], abs=tolerance)
    assert found["bound"] == (recipe == "mdlm")


def test_a_users_sampler_and_task_keep_their_settings(copy_of, tmp_path, capsys, monkeypatch):
    run = copy_of("mdlm")
    monkeypatch.syspath_prepend(ROOT / "examples/capped-mdlm")
    mine = ["--sampler", "capped_mdlm.sampler:interleaved", "--count", 4, "--json"]
    (sample, *_) = output_of(capsys, "sample", run, *mine, "--sampler-set", "parts=3")
    assert sample["network_calls"] == 6
    tasks = ["few-step", "capped_mdlm.task:repeats"]
    output_of(capsys, "eval", run, *tasks, *mine)
    changed = ["--sampler-set", "parts=1", "--task-set", "distance=2"]
    found = output_of(capsys, "eval", run, *tasks, *mine, *changed)
    spread = ["--sampler", "spread", "--steps", 2, "--count", 4, "--json"]
    assert found["few-step"]["nll"] == output_of(capsys, "eval", run, "few-step", *spread)["nll"]
    assert "task_settings" not in found["few-step"]["protocol"]
    (repeats,) = found[tasks[1]]["results"]
    assert repeats["protocol"]["task_settings"] == {"distance": 2}
    assert repeats["protocol"]["sampler_settings"] == {"parts": 1}
    assert "did you mean 'distance'" in error_of(
        capsys, "eval", run, *tasks, "--task-set", "distanc=2"
    )

    monkeypatch.setattr("pretrain.noise.kinds.import_plugin", None)
    tables, _ = report(tmp_path / "page", run, "--samples", 0)
    assert {(row["sampler"], row["steps"]) for row in tables["few-step"]} == {
        ("capped_mdlm.sampler:interleaved (parts = 1)", ""),
        ("capped_mdlm.sampler:interleaved (parts = 2)", ""),
        ("spread (order = halving)", "2"),
    }


def test_a_released_result_shares_a_table_with_new_ones(copy_of, trained, tmp_path, capsys):
    run = copy_of("mdlm")
    flags = ["generation", "--judge", trained("ar"), "--count", 2, "--json"]
    output_of(capsys, "eval", run, *flags, "--steps", 2)
    output_of(capsys, "eval", run, *flags, "--sampler", "top-k")
    for path in RunFolder(run).result_files():
        stored = json.loads(path.read_text())
        assert "sampler_settings" not in stored["protocol"]
        del stored["takes_steps"]
        path.write_text(json.dumps(stored))
    output_of(capsys, "eval", run, *flags, "--steps", 2, "--sampler", "remask")
    tables, _ = report(tmp_path / "page", run, "--samples", 0)
    assert [(row["sampler"], row["steps"]) for row in tables["generation"]] == [
        ("ancestral", "2"),
        ("remask (eta = 0.05)", "2"),
        ("top-k", ""),
    ]
