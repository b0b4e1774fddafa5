"""A run's later life on one rank. test_two_ranks.py continues runs on two."""

import shutil

import numpy as np
import pytest

import data_pipeline
import pretrain
from pretrain.data.batches import Rows
from pretrain.formats.run_folder import RunFolder, committed, step_folders, step_of
from pretrain.planning.plan import make_plan
from pretrain.recipe.stored import read_resolved
from tests.pretrain.report.pages import report
from tests.pretrain.training.scenarios import (
    CONSTANT,
    assert_same_training,
    run_scenarios,
    scenario,
)
from tests.support import (
    error_of,
    file_contents,
    output_of,
    small_flags,
    small_plan,
    status_of,
    write_jsonl,
)


def train(out, recipe, data, settings):
    assert status_of("train", "--recipe", recipe, *small_flags(data, settings), "--out", out) == 0
    return RunFolder(out)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["loopmdm", "mcdlm"])
def test_twenty_steps_continued_to_forty_are_forty_unbroken_ones(tmp_path, packed, recipe):
    whole = train(tmp_path / "whole", recipe, packed, CONSTANT | {"budget.steps": 40})
    parent = train(tmp_path / "parent", recipe, packed, CONSTANT | {"budget.steps": 20})
    before = file_contents(parent.path)
    # Without --recipe, all settings are the parent's.
    command = ["train", "--set", f"continue_from={parent.path}", "--set", "budget.steps=40"]
    assert status_of(*command, "--out", tmp_path / "child") == 0
    assert file_contents(parent.path) == before
    assert_same_training(whole, RunFolder(tmp_path / "child"))
    shutil.rmtree(parent.path)
    assert status_of(*command, "--out", tmp_path / "child") == 0
    command[2] = f"continue_from={tmp_path / 'moved/parent'}"
    assert status_of(*command, "--out", tmp_path / "child") == 0


@pytest.mark.slow
def test_a_cooldown_from_a_branch_point_is_the_shorter_run_and_outlives_its_trunk(tmp_path, packed):
    wsd = {"optimizer.warmup_steps": 2, "optimizer.decay": 0.25, "preset": "tuned"}
    wsd["model.mlp_width"] = 40
    kept = {"checkpoint.branch_points": [0.375], "checkpoint.every_steps": 2, "checkpoint.keep": 1}
    kept["checkpoint.milestones"] = [0.375, 1]
    trunk = train(tmp_path / "trunk", "loopmdm", packed, wsd | kept | {"budget.flops": 4e8})
    alone = train(tmp_path / "alone", "loopmdm", packed, wsd | {"budget.flops": 2e8})
    last, point = committed(trunk.checkpoints)
    assert [each.name for each in step_folders(trunk.milestones)] == [point.name, last.name]
    flops = {line["step"]: line["flops"] for line in trunk.metrics()}
    assert flops[step_of(point) - 1] < 1.5e8 <= flops[step_of(point)]
    milestone, checkpoint = (pretrain.load(path) for path in (trunk.milestones / point.name, point))
    assert milestone.generate(steps=2)[0].ids == checkpoint.generate(steps=2)[0].ids
    assert milestone.config.flops == flops[step_of(point)]

    branch = wsd | {"budget.flops": 2e8, "continue_from": str(point)}
    run_scenarios(
        [scenario(tmp_path / "branch", "loopmdm", packed, branch, stop_after=step_of(point) + 1)]
    )
    assert RunFolder(tmp_path / "branch").summary()["status"] == "stopped"
    shutil.rmtree(trunk.path)
    assert_same_training(alone, train(tmp_path / "branch", "loopmdm", packed, branch))


def test_what_cannot_be_continued_is_refused(trained, packed, padded, tmp_path, capsys):
    parent = trained("mdlm")

    def error(*flags, source=parent, out=tmp_path / "out"):
        return error_of(capsys, "train", "--set", f"continue_from={source}", *flags, "--out", out)

    assert "the budget is the total" in error("--flops", "1e8")
    assert "choose a new --out" in error("--flops", "9e8", out=parent)
    assert "model.width was 16, and is now 32" in error("--set", "model.width=32")
    assert "optimizer.kind was adamw" in error("--set", "optimizer.kind=muon")
    assert "preset was paper, and is now tuned" in error("--preset", "tuned")
    assert "has no effect" in error("--set", "scale.optimizer.lr=0.1")
    assert "other data" in error("--data", padded)
    assert "without the optimizer's state" in error(source=parent / "model")
    assert "does not exist" in error(source=tmp_path / "absent")
    assert "noise was masked" in error("--recipe", "ar", *small_flags(packed))
    assert "cannot be continued" in error("--recipe", "sdtt", *small_flags(packed))
    assert "exclude each other" in error("--set", f"init_from={parent}")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_continuation_may_change_its_objective(trained, packed, tmp_path):
    parent = RunFolder(trained("mdlm"))
    settings = {"continue_from": str(parent.path), "budget.flops": 4.5e8}
    child = train(tmp_path, "mcdlm", packed, settings)
    assert child.metrics()[: len(parent.metrics())] == parent.metrics()
    assert child.summary()["val_nll"] == pytest.approx(parent.summary()["val_nll"], abs=0.1)
    tables, _ = report(tmp_path / "page", child.path, "--samples", 0)
    assert "Changed on the way" in [row["warning"] for row in tables["warnings"]]


@pytest.mark.slow
def test_a_run_outlives_its_initial_model_whose_flops_count_in_its_shares(
    trained, packed, tmp_path
):
    source = shutil.copytree(trained("mdlm"), tmp_path / "source")
    settings = {"init_from": str(source), "budget.flops": 5e8, "model.mlp_width": 64}
    settings["checkpoint.milestones"] = [0.5, 0.9]
    whole = train(tmp_path / "whole", "mdlm", packed, settings)
    run_scenarios([scenario(tmp_path / "stopped", "mdlm", packed, settings, stop_after=2)])
    shutil.rmtree(source)
    assert_same_training(whole, train(tmp_path / "stopped", "mdlm", packed, settings))
    (kept,) = (pretrain.load(path).config for path in step_folders(whole.milestones))
    assert (kept.milestone, kept.flops) == (0.9, pytest.approx(4.5e8, rel=0.02))


def test_a_start_from_our_own_causal_run_shifts_its_outputs(trained, packed, tmp_path):
    block = {"model.block": "swiglu", "model.mlp_width": 40}
    source = shutil.copytree(
        trained("ar", model__block="swiglu", model__mlp_width=40), tmp_path / "ar"
    )
    start = block | {"init_from": str(source), "budget.steps": 2}
    assert not small_plan("ar", packed, start)[0].network.shift_outputs
    shifted = train(tmp_path / "shifted", "mdlm", packed, start)
    assert pretrain.load(shifted.path).config.network.shift_outputs
    onward, _ = small_plan("mdlm", packed, start | {"init_from": str(shifted.path)})
    assert onward.network.shift_outputs
    plain = train(tmp_path / "plain", "mdlm", packed, start | {"model.shift_outputs": False})
    assert not pretrain.load(plain.path).config.network.shift_outputs
    # Each is still the same run to the plain command, even without the initial model.
    shutil.rmtree(source)
    for run in (shifted, plain):
        train(run.path, "mdlm", packed, start)


def first_rows(plan):
    return plan.training_rows().read(np.arange(4)).x0.tolist()


def test_a_run_from_a_model_reads_on_where_that_model_stopped(trained, packed, padded):
    parent = RunFolder(trained("mdlm"))
    plan, _ = small_plan(
        "mdlm", packed, {"init_from": str(parent.path), "seed": 5, "model.mlp_width": 64}
    )
    seen = parent.summary()["steps"] * 8
    assert first_rows(plan) == Rows(plan.corpus, "train", 0).read(seen + np.arange(4)).x0.tolist()
    other, _ = small_plan("mdlm", padded, {"init_from": str(parent.path), "model.mlp_width": 64})
    assert other.lineage.position is None
    student, _ = small_plan("sdtt", packed)
    assert student.lineage.position.row == student.teacher.last.number * 8 > 0


@pytest.mark.slow
def test_a_mixture_has_the_nll_that_each_corpus_alone_would(
    packed, prose, tokenizer, tmp_path, capsys
):
    (text := tmp_path / "upper.txt").write_text(prose[:50_000].upper())
    data_pipeline.prepare([text], tmp_path / "upper", tokenizer)
    frozen = {"budget.steps": 1, "model.unit_init": True}
    flags = ["--data", f"{packed}=999", *small_flags(f"{tmp_path / 'upper'}=1", frozen)]
    assert status_of("train", *flags, "--out", tmp_path / "both") == 0
    found = RunFolder(tmp_path / "both").summary()["val_nll_by_corpus"]
    # The first step has a learning rate of zero, so all three runs have the same weights.
    alone = {
        str(data): train(tmp_path / f"run-{n}", "loopmdm", data, frozen).summary()["val_nll"]
        for n, data in enumerate([packed, tmp_path / "upper"])
    }
    assert found == pytest.approx(alone)
    assert len(set(found.values())) == 2
    results = output_of(capsys, "eval", tmp_path / "both", "nll", "--count", 8, "--json")["results"]
    assert [each["data"] for each in results] == [packed.name, "upper", f"{packed.name}, upper"]
    alone = output_of(capsys, "eval", tmp_path / "run-1", "nll", "--count", 8, "--json")
    assert results[1]["nll"] == pytest.approx(alone["nll"])


@pytest.mark.slow
def test_a_new_seed_batch_and_mixture_repeat_no_row(packed, prose, tokenizer, tmp_path):
    (text := tmp_path / "upper.txt").write_text(prose[:50_000].upper())
    data_pipeline.prepare([text], tmp_path / "upper", tokenizer)

    def mixture(weight):
        return ["--data", f"{packed}={weight}", "--data", f"{tmp_path / 'upper'}=1"]

    def after(name, parent, steps, *flags):
        start = ["--set", f"continue_from={parent.path}", "--set", f"budget.steps={steps}"]
        assert status_of("train", *start, *flags, "--out", tmp_path / name) == 0
        return RunFolder(tmp_path / name)

    def places(run, first, last):
        plan = make_plan(read_resolved(run.recipe_file), run)
        size = plan.recipe.batch.size
        return list(map(tuple, plan.training_rows().places(np.arange(first * size, last * size))))

    first = RunFolder(tmp_path / "first")
    flags = [*mixture(9), *small_flags(packed, {"budget.steps": 4, "validation.count": 1})[2:]]
    assert status_of("train", *flags, "--out", first.path) == 0
    larger = after("larger", first, 6, "--set", "batch.size=16")
    assert places(larger, 4, 6) == places(first, 4, 8)
    reseeded = after("reseeded", larger, 8, "--set", "seed=1")
    assert len({*places(reseeded, 6, 8)} & {*places(larger, 6, 8)}) < 4
    last = after("last", reseeded, 10, "--set", "batch.size=4", *mixture(1 / 9))
    read = (
        places(first, 0, 4) + places(larger, 4, 6) + places(reseeded, 6, 8) + places(last, 8, 300)
    )
    assert len(set(read)) == len(read)
    assert np.mean([source for source, _ in read[-1000:]]) == pytest.approx(0.9, abs=0.04)
    summary = last.summary()
    assert (summary["tokens"], summary["skipped_steps"]) == (16 * (32 + 32 + 32 + 8), 0)
    assert summary["parent"]["changed_keys"] == ["batch.size", "data.weights"]


@pytest.mark.slow
def test_cut_rows_and_padding_are_reported_and_nothing_to_score_is_refused(
    tokenizer, tmp_path, capsys
):
    def prepared(name, records, **options):
        source = write_jsonl(tmp_path / f"{name}.jsonl", records)
        data_pipeline.prepare([source], tmp_path / name, tokenizer, val_last=4, **options)
        return tmp_path / name

    # The byte 1 is a token of its own. With BOS and EOS, these need 4 and 20 positions.
    padded = prepared("padded", ["\1" * 2, "\1" * 2, "\1" * 2, "\1" * 18] * 11, layout="padded")
    plan = output_of(capsys, "plan", *small_flags(padded, {"budget.steps": 1}), "--json")
    assert (plan["cut_rows_share"], plan["padding_share"]) == (1 / 4, 9 / 16)
    summary = train(tmp_path / "run", "mdlm", padded, {"budget.steps": 1}).summary()
    assert "--set model.length=20 holds" in capsys.readouterr().err
    assert summary["padding_share"] == 9 / 16

    reading = data_pipeline.ReadOptions(prompt_field="q")
    long = prepared("long", [{"q": "\1" * 20, "text": "a"}] * 20, reading=reading)
    flags = [*small_flags(long, {"budget.steps": 1}), "--out", tmp_path / "out"]
    for command in ("plan", "train"):
        assert "no answer is left to score" in error_of(capsys, command, *flags)
    assert "no answer is left" in error_of(capsys, "eval", tmp_path / "run", "nll", "--data", long)
    assert status_of("doctor", *flags) == 2
    assert "no answer is left" in capsys.readouterr().out
