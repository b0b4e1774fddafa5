"""Planted laws: L = E + 400 / N^0.34 + B / D^0.28, with C = 6 N D."""

import json
import shlex
import shutil
from dataclasses import astuple

import numpy as np
import pytest

import pretrain
from pretrain.experiments.big_job import _sbatch
from pretrain.experiments.scaling_law import (
    Forecast,
    Observation,
    Search,
    best_rate,
    estimate_of,
    gap_between,
    outliers,
)
from pretrain.experiments.sweep import SlurmSettings, read_sweep
from pretrain.formats.model_folder import write_model_config
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import make_plan
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.stored import differences, to_toml
from tests.support import error_of, output_of, status_of


def law(parameters, tokens, floor=1.7, b=410):
    return floor + 400 / parameters**0.34 + b / tokens**0.28


def best_size(flops, b=410):
    return (0.34 * 400 / (0.28 * b)) ** (1 / 0.62) * (flops / 6) ** (0.28 / 0.62)


def planted(seed, noise, **terms):
    generator, runs = np.random.default_rng(seed), []
    for flops in (3e17, 1e18, 3e18, 1e19):
        for size in best_size(flops) * np.array([0.3, 0.65, 1.4, 3]) * generator.uniform(0.8, 1.2):
            loss = law(size, flops / 6 / size, **terms) + noise * generator.normal()
            runs.append(Observation(f"{seed}-{len(runs)}", size, flops / 6 / size, flops, loss))
    return runs


def test_an_exact_law_is_recovered_and_predicts_its_held_out_budget():
    forecast = Forecast(planted(0, noise=0))
    found = [np.median(getattr(forecast.law, term)) for term in ("floor", "alpha", "beta")]
    assert found == pytest.approx([1.7, 0.34, 0.28], rel=0.01)
    assert np.median(forecast.best(1e21).parameters) == pytest.approx(best_size(1e21), rel=0.02)
    assert abs(forecast.held_out.largest_error) < 1e-3


@pytest.mark.slow
def test_intervals_hold_the_best_size_under_noise_and_a_diverged_point():
    held = 0
    for seed in range(16):
        runs = planted(seed, noise=0.01)
        runs[seed] = runs[seed]._replace(loss=runs[seed].loss + 0.3)
        assert list(outliers(runs)) == [runs.pop(seed).name]
        _, low, high = astuple(estimate_of(Forecast(runs).best(1e21).parameters))
        held += low < best_size(1e21) < high < 10 * low
    assert held >= 15


def test_a_law_that_misses_its_largest_budget_gets_wider_intervals_about_the_same_value():
    runs = planted(0, noise=0.001)
    bent = [run._replace(loss=run.loss + 0.03 * (run.flops == 1e19)) for run in runs]
    forecast = Forecast(bent)
    assert forecast.held_out.mean_error == pytest.approx(0.03, abs=0.005)
    value, low, high = astuple(estimate_of(forecast.best(1e21).loss))
    assert high - low > 0.4
    assert value == pytest.approx(np.median(forecast.law.best(1e21).loss), abs=0.01)


def test_a_loss_that_ignores_the_tokens_has_no_best_size():
    assert Forecast(planted(0, noise=0.001)).law.has_best_size(1e21)
    assert not Forecast(planted(0, noise=0, b=0)).law.has_best_size(1e21)


@pytest.mark.parametrize(("gpus_per_node", "nodes", "tasks"), [(8, 4, 8), (6, 8, 4)])
def test_the_jobs_ranks_divide_its_batch_and_it_has_the_sweeps_options(gpus_per_node, nodes, tasks):
    recipe, _ = resolve(RunFlags("mdlm", "1b"), None)
    slurm = SlurmSettings(
        gpus_per_node=gpus_per_node,
        options=["--account=a b", "--gres=gpu:h100:1"],
        by_size={"1b": ["--qos=long"], "30m": ["--qos=short"]},
    )
    assert shlex.split(_sbatch(recipe, [], slurm)) == [
        *("sbatch", "--account=a b", "--qos=long", f"--nodes={nodes}"),
        *(f"--ntasks-per-node={tasks}", f"--gpus-per-node=h100:{tasks}", "slurm/mdlm_1b.sh"),
    ]


def test_a_crossing_is_given_only_where_the_runs_can_tell():
    def best_loss(flops, **terms):
        size = best_size(flops, terms.get("b", 410))
        return law(size, flops / 6 / size, **terms)

    budgets = np.geomspace(1e17, 1e23, 2000)
    true = budgets[np.argmax(best_loss(budgets, floor=1.6, b=490) < best_loss(budgets))]
    baseline = Forecast(planted(0, 0.001))
    gap = gap_between(Forecast(planted(1, 0.001, floor=1.6, b=490)), baseline, target=1e21)
    assert 1e18 < gap.crossing.low < true < gap.crossing.high < 100 * gap.crossing.low
    behind = gap_between(Forecast(planted(1, 0.001, floor=1.9)), baseline, target=1e21)
    assert (behind.crossing, behind.finding) == (None, "it stays behind up to 1e+23 FLOPs")
    assert gap_between(Forecast(planted(1, 0.01)), baseline, target=1e21).crossing is None


def test_the_best_rate_follows_only_a_trend_that_is_resolved():
    def searches(best_rates):
        return [
            Search(flops, {rate: np.log(rate / best) ** 2 for rate in (1e-3, 4e-3, 16e-3, 64e-3)})
            for flops, best in zip([1e17, 1e17, 1e18, 1e18], best_rates, strict=True)
        ]

    falling = best_rate(searches([0.0201, 0.0199, 0.0101, 0.0099]), target=1e20)
    assert falling.value == pytest.approx(0.0025, rel=0.01)
    level = best_rate(searches([0.008, 0.012, 0.007, 0.011]), target=1e20)
    assert level.low < level.value == pytest.approx(0.0093, rel=0.01)
    assert best_rate(searches([0.01, 0.01, 1, 1]), target=1e20) is None


def plant_the_shipped_ladder(out, template):
    """Each point is a finished run with its true recipe, size and tokens."""
    for point in read_sweep("isoflop", out, out=out).points:
        plan = make_plan(resolve(point.flags, None)[0], needs_data=False)
        tokens = plan.tokens(plan.last.number)
        nll = law(plan.parameters, tokens) + 0.02 * np.log(plan.recipe.optimizer.lr / 8e-3) ** 2
        point.folder.model.mkdir(parents=True)
        config = template.config.model_copy(update={"network": plan.network})
        write_model_config(point.folder.model, config)
        point.folder.recipe_file.write_text(to_toml(plan.recipe))
        facts = {"parameters": plan.parameters, "tokens": tokens, "epochs": tokens / 1e10}
        facts["active_parameters"] = plan.parameters
        facts |= {"val_nll": nll, "budget_flops": plan.budget_flops, "unigram_nll": 7.0}
        by_loops = dict.fromkeys(["1", str(plan.recipe.loop.max)], nll)
        facts |= {"val_nll_by_loops": by_loops, "inference_flops_by_loops": by_loops}
        summary = RunFolder(template.folder.parent).summary() | facts | {"bigram_nll": 3.5}
        point.folder.summary_file.write_text(json.dumps(summary))


@pytest.mark.slow
@pytest.mark.draws
def test_the_shipped_ladder_names_bad_points_and_ends_with_the_job(trained, tmp_path, capsys):
    plant_the_shipped_ladder(tmp_path, pretrain.load(trained("mdlm")))
    bad = {"size=50m": 7.2, "size=80m": float("nan"), "size=170m": 6.5}
    for size, nll in bad.items():
        run = RunFolder(tmp_path / f"mdlm,flops=3e18,{size}")
        run.summary_file.write_text(json.dumps(run.summary() | {"val_nll": nll}))
    for run in map(RunFolder, tmp_path.glob("mdlm,flops=3e17,optimizer.lr=0.02,*")):
        failure = {"status": "failed", "error": "the run has diverged: its loss rose. Start again"}
        run.summary_file.write_text(json.dumps(run.summary() | failure | {"diverged": True}))
    shutil.rmtree(tmp_path / "mdlm,flops=1e19,size=80m")
    assert status_of("sweep", "fit", "isoflop", "--out", tmp_path, "--target-flops", "1e21") == 0
    text = capsys.readouterr().out
    content = json.loads((tmp_path / "fit.json").read_text(), parse_constant=pytest.fail)
    plain, looped = content["methods"].values()
    assert set(plain["left_out"]) > {f"mdlm,flops=3e18,{size}" for size in bad}
    assert (
        list(plain["left_out"].values()).count("it failed (the run has diverged: its loss rose)")
        == 2
    )
    assert len(plain["left_out"]) == 5
    assert all(word in text for word in ("unigram", "bigram", "repeat their data", "held out"))
    assert plain["law"]["alpha"]["value"] == pytest.approx(0.34, abs=0.01)
    assert plain["target"]["lr"]["value"] == pytest.approx(8e-3, rel=0.01)
    assert content["gaps"]["loopmdm"]["at_target"]["low"] > 0
    assert text.splitlines()[-1] == plain["job"]["sbatch"]

    words = shlex.split(looped["job"]["sbatch"])
    flags = words[words.index("slurm/loopmdm_1b.sh") + 1 :]
    job = output_of(capsys, "plan", *flags, "--json")
    assert job["parameters"] == pytest.approx(looped["target"]["parameters"]["value"], rel=0.1)
    assert looped["job"]["loss"]["value"] == pytest.approx(
        law(job["parameters"], job["tokens"]), abs=0.005
    )
    sets = [flags[index + 1] for index, word in enumerate(flags) if word == "--set"]
    own, usual = (
        resolve(RunFlags("loopmdm", job["size"], preset="tuned", assignments=each), None)[0]
        for each in (sets, [])
    )
    assert own.model.layers == 6 * own.loop.layers
    assert all(key.startswith(("model.", "loop.")) for key in differences(usual, own))


@pytest.mark.slow
def test_the_law_counts_active_parameters_and_refuses_repeated_data(trained, tmp_path, capsys):
    plant_the_shipped_ladder(tmp_path, pretrain.load(trained("mdlm")))
    runs = list(map(RunFolder, sorted(tmp_path.glob("mdlm,*"))))
    for number, run in enumerate(runs):
        summary = run.summary()
        stored = {"parameters": (2 + number % 3) * summary["parameters"]}
        run.summary_file.write_text(json.dumps(summary | stored))
    command = ["sweep", "fit", "isoflop", "--out", tmp_path]
    assert status_of(*command) == 0
    assert "store 2.00 to 4.00 times as many" in capsys.readouterr().out
    (file,) = tmp_path.glob("fit*.json")
    law = json.loads(file.read_text())["methods"]["mdlm"]["law"]
    assert law["alpha"]["value"] == pytest.approx(0.34, abs=0.01)
    runs[0].summary_file.write_text(json.dumps(runs[0].summary() | {"epochs": 500.0}))
    assert f"{runs[0].path.name} (500 epochs)" in error_of(capsys, *command)
