import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import pytest

from data_pipeline import UserError
from pretrain.cli.main import main
from pretrain.experiments.sweep import read_sweep
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import SHIPPED
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.stored import read_resolved
from pretrain.report import training
from pretrain.report.runs import find_runs
from pretrain.training.loop import Trainer
from tests.support import ROOT, SMALL, assignments, error_of, output_of, wait_until


@pytest.mark.slow
def test_a_curve_has_all_seeds_of_the_best_rate_however_the_file_is_written(
    tmp_path, packed, capsys
):
    settings = "\n".join(assignments(SMALL))
    (file := tmp_path / "sweep.toml").write_text(f"""
    out = "out"
    data = "{packed}"
    [set]
    flops = 2e8
    {settings}
    [[grid]]
    shape = [{{model.width = 16, optimizer.lr = 1e-6}}, {{model.width = 16, optimizer.lr = 0.02}}]
    seed = 0
    [[grid]]
    model.width = 16
    optimizer.lr = 0.02
    seed = [0, 1]
    """)
    assert main(["sweep", "submit", "--local", str(file)]) == 0
    for run in map(RunFolder, tmp_path.glob("out/loopmdm*")):
        run.summary_file.write_text(json.dumps(run.summary() | {"unigram_nll": 9.0}))
    (fit,) = output_of(capsys, "sweep", "fit", file, "--json")["methods"].values()
    tuned = [run.ranked.nll for run in find_runs(list(tmp_path.glob("out/*lr=0.02,*"))).runs]
    assert (len(tuned), fit["curves"][0]["losses"]) == (2, sorted(tuned))
    assert "lr=1e-06,seed=0 is left out" in fit["notes"][-1]
    assert all(words in str(fit["notes"]) for words in ("too few points", "add larger sizes"))


@pytest.mark.parametrize("file", sorted((ROOT / "sweeps").glob("*.toml")), ids=lambda p: p.stem)
def test_shipped_sweeps_resolve_to_distinct_runs(file, tmp_path):
    points = read_sweep(file.stem, tmp_path, data=["data"]).points
    recipes = [resolve(point.flags, None)[0] for point in points]
    assert len({recipe.model_dump_json() for recipe in recipes}) == len(recipes) > 3


def test_the_ladder_has_the_jobs_recipe_and_a_tenth_of_its_cost(tmp_path):
    recipes = [resolve(point.flags, None)[0] for point in read_sweep("isoflop", tmp_path).points]
    assert {each.model.layers / each.loop.layers for each in recipes if each.loop.max > 1} == {6}
    assert sum(each.budget.flops for each in recipes) == pytest.approx(1e20, rel=0.1)
    job, _ = resolve(RunFlags("mdlm", "1b", preset="tuned"), None)
    assert {each.optimizer.model_copy(update={"lr": job.optimizer.lr}) for each in recipes} == {
        job.optimizer
    }
    for template in ROOT.glob("slurm/*_1b.sh"):
        assert "--size 1b --preset tuned" in template.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mcdlm", "sdtt"])
def test_a_begun_point_resumes_by_its_own_command_after_a_change_to_what_is_shipped(
    recipe, tmp_path, packed, capsys, monkeypatch
):
    presets = shutil.copytree(SHIPPED["preset"], tmp_path / "presets")
    monkeypatch.setitem(SHIPPED, "preset", presets)
    settings = "\n".join(assignments(SMALL | {"recipe": recipe, "budget.steps": 8}))
    text = f'out = "out"\ndata = "{packed}"\n[set]\n{settings}\nema.eval = 0.5\n[grid]\nseed = 0'
    (file := tmp_path / "sweep.toml").write_text(text)
    submit = ["sweep", "submit", "--local", str(file)]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", lambda trainer: False)
        assert main(submit) == 75

    (presets / "paper.toml").write_text("optimizer.warmup_steps = 3")
    file.write_text(text.replace("0.5", "0.25").replace("seed = 0", "seed = [0, 1]"))
    _, *command = shlex.split(re.search(r"pretrain train .*", error_of(capsys, *submit))[0])
    assert main(command) == 0
    assert main([*submit, "--only", "seed=1"]) == 0
    first_trained = "teacher/recipe.toml" if recipe == "sdtt" else "recipe.toml"
    begun, new = map(read_resolved, sorted(tmp_path.glob(f"out/*/{first_trained}")))
    assert (begun.ema.eval, begun.optimizer.warmup_steps) == (0.5, None)
    assert (new.ema.eval, new.optimizer.warmup_steps) == (0.25, 3)
    if recipe != "sdtt":
        assert "cannot share a curve" in error_of(capsys, "sweep", "fit", file)


def sweep_of(folder, text):
    (folder / "sweep.toml").write_text(text)
    return read_sweep(str(folder / "sweep.toml"), folder)


def test_a_methods_own_axis_does_not_multiply_the_baseline(tmp_path):
    sweep = sweep_of(
        tmp_path, '[grid]\nrecipe = ["mdlm", "loopmdm"]\nloop.max = [2, 3]\nflops = 1e15'
    )
    assert {
        point.name: (point.method, resolve(point.flags)[0].loop.max) for point in sweep.points
    } == {
        "mdlm,flops=1e15": ("mdlm", 1),
        "loopmdm,flops=1e15,loop.max=2": ("loopmdm,loop.max=2", 2),
        "loopmdm,flops=1e15,loop.max=3": ("loopmdm,loop.max=3", 3),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grids]\nseed = [1]", "did you mean 'grid'"),
        ("[grid]\nseed = []", "0 points"),
        ("[grid]\n" + "".join(f"k{n} = [1, 2]\n" for n in range(40)), "1 to 10,000"),
        ('[grid]\nrecipe = "mdlmm"', "did you mean 'mdlm'"),
    ],
)
def test_bad_sweep_files_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        sweep_of(tmp_path, text)


@pytest.mark.slow
def test_a_local_sweep_costs_what_was_planned_and_refuses_changed_points(tmp_path, packed, capsys):
    file = tmp_path / "sweep.toml"
    settings = "\n".join(assignments(SMALL))
    file.write_text(
        f'out = "out"\ndata = "{packed}"\n[set]\n{settings}\n[grid]\nflops = 1e8\nseed = [0, 1]'
    )

    def sweep(*arguments):
        return main(["sweep", *arguments, str(file)]), *capsys.readouterr()

    planned = json.loads(sweep("plan", "--json")[1])["points"]
    assert "no point" in sweep("fit")[2]
    assert "2 of 2 points trained" in sweep("submit", "--local")[1]
    assert "0 of 2 points trained" in sweep("submit", "--local")[1]
    status = json.loads(sweep("status", "--json")[1])
    assert [(p["name"], p["steps"]) for p in status] == [(p["name"], p["steps"]) for p in planned]
    assert "no better than the unigram" in sweep("fit")[1]
    whole = (tmp_path / "out/fit.json").read_text()
    assert "fit-seed=0.png" in sweep("fit", "--only", "seed=0")[1]
    assert (tmp_path / "out/fit.json").read_text() == whole
    for run in map(RunFolder, tmp_path.glob("out/loopmdm*seed=0")):
        run.summary_file.write_text(json.dumps(run.summary() | {"tokens": "many"}))
    assert "is damaged (tokens" in sweep("fit", "--only", "seed=0")[1]
    file.write_text(file.read_text().replace("[set]", "[set]\noptimizer.lr = 0.1"))
    assert "holds a different run" in sweep("submit", "--local")[2]


@pytest.mark.slow
def test_two_jobs_train_a_trunk_and_its_branch_as_one_job_does(tmp_path, packed):
    file = tmp_path / "sweep.toml"
    settings = "\n".join(assignments(SMALL | {"optimizer.warmup_steps": 1}))
    grid = '[grid]\nflops = [1e8, 2e8]\neval = ["nll --count 8 --draws 1"]'
    figures = []
    for jobs in ("1", "2"):
        head = f'out = "{jobs}"\ndata = "{packed}"\nshare_trunk = true'
        file.write_text(f"{head}\n[set]\n{settings}\n{grid}")
        assert main(["sweep", "submit", str(file), "--local", "--jobs", jobs]) == 0
        points = read_sweep(str(file), tmp_path).points
        figures.append([point.folder.summary()["val_nll"] for point in points])
    assert figures[1] == pytest.approx(figures[0], abs=1e-4)
    with mock.patch.object(training, "load", wraps=training.load) as load:
        assert main(["sweep", "report", str(file), "--jobs", "2", "--device", "cpu"]) == 0
    assert {call.args[1] for call in load.call_args_list} == {"cpu"}
    assert len(list(tmp_path.glob("2/*/eval/*.json"))) == 2


@pytest.mark.slow
def test_workers_save_and_stop_when_their_parent_is_killed(tmp_path, packed):
    file = tmp_path / "sweep.toml"
    settings = "\n".join(assignments(SMALL | {"budget.steps": 100_000}))
    file.write_text(f'out = "out"\ndata = "{packed}"\n[set]\n{settings}\n[grid]\nseed = [0, 1]')
    command = ["-m", "pretrain", "sweep", "submit", file, "--local", "--jobs", 2]
    parent = subprocess.Popen([sys.executable, *map(str, command)], start_new_session=True)
    try:
        runs = [point.folder for point in read_sweep(str(file), tmp_path).points]
        wait_until(lambda: all(run.metrics_file.exists() for run in runs))
        parent.kill()
        wait_until(lambda: [run.state for run in runs] == ["stopped"] * 2, seconds=60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.wait()


def test_a_table_names_its_point_as_separate_axes_would(tmp_path):
    text = """
    [[grid]]
    recipe = "ar"
    optimizer.lr = 0.5
    [[grid]]
    both = [{ recipe = "ar", optimizer.lr = 0.5 }]
    """
    assert [point.name for point in sweep_of(tmp_path, text).points] == ["ar,optimizer.lr=0.5"]


@pytest.mark.parametrize(
    ("axes", "methods"),
    [
        ("x = [{model = {width = 8, heads = 1}}, {model = {width = 16, heads = 2}}]", [""]),
        ("x = [{model.layers = 4, loop.max = 2}, {model.layers = 8}]", ["", ",loop.max=2"]),
        ("model.width = [8, 16]\nmodel.heads = [1, 2]", [",model.heads=1", ",model.heads=2"]),
    ],
)
def test_only_what_follows_the_scale_shares_a_scaling_curve(tmp_path, axes, methods):
    found = {point.method for point in sweep_of(tmp_path, f"[grid]\n{axes}").points}
    assert sorted(found) == [f"loopmdm{suffix}" for suffix in methods]
