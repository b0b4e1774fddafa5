"""Runs that start from another model, and the collapse alarm."""

import json

import numpy as np
import pytest
import torch

import pretrain
from data_pipeline.toys.grids import grid_vocabulary, write_grids
from pretrain.cli.main import main
from pretrain.formats.checkpoint import Checkpoint, verified_index
from pretrain.formats.run_folder import RunFolder, committed
from tests.support import small_flags

pytestmark = pytest.mark.slow


def train(recipe, data, out, settings=None, *more):
    flags = small_flags(data, ({} if more else {"budget.steps": 4}) | (settings or {}))
    return main(["train", "--recipe", recipe, *flags, "--out", str(out), *more])


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, packed):
    out = tmp_path_factory.mktemp("teacher")
    assert train("mdlm", packed, out) == 0
    return out


def test_a_student_is_charged_for_its_teacher_who_changes_only_between_rounds(
    tmp_path, packed, teacher
):
    settings = {
        "init_from": str(teacher),
        "objective.rounds": 2,
        "checkpoint.every_steps": 1,
        "checkpoint.keep": 9,
    }
    assert train("sdtt", packed, tmp_path, settings) == 0
    summary, cost = RunFolder(tmp_path).summary(), RunFolder(teacher).summary()["flops"]
    assert (summary["own_flops"], summary["flops"]) == (cost * 5 // 3, cost + cost * 5 // 3)

    saved = [
        Checkpoint(path, verified_index(path))
        for path in reversed(committed(tmp_path / "checkpoints"))
    ]
    targets = [checkpoint.tensor("target", "output.weight") for checkpoint in saved]
    assert torch.equal(targets[0], pretrain.load(teacher).network.output.weight)
    assert not torch.equal(targets[0], targets[1])
    assert all(
        torch.equal(each, saved[1].tensor("weights", "output.weight")) for each in targets[1:]
    )


def test_any_recipe_can_start_from_a_model_with_its_loop_anywhere(
    tmp_path, packed, teacher, capsys
):
    settings = {"init_from": str(teacher), "budget.steps": 1, "loop.start": 2}
    assert train("loopcdlm", packed, tmp_path / "run", settings) == 0
    # The one step has a learning rate of zero.
    theirs, ours = (pretrain.load(run).network.weights() for run in (teacher, tmp_path / "run"))
    added = {"loop_gate": torch.zeros(16), "loop_norm.weight": torch.ones(16)}
    torch.testing.assert_close(ours, theirs | added)
    assert train("mdlm", packed, tmp_path / "other", {"seed": 1}) == 0
    assert (
        train(
            "loopcdlm", packed, tmp_path / "run", settings | {"init_from": str(tmp_path / "other")}
        )
        == 2
    )
    assert "other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("dcd", {}, "distils uniform diffusion"),
        ("sdtt", {"model.width": 32}, "--set model.width=16"),
        ("sdtt", {"loop.max": 3}, "--set loop.max=1"),
        ("ar", {}, "different tensors"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(
    tmp_path, packed, teacher, capsys, recipe, settings, message
):
    assert train(recipe, packed, tmp_path / "run", settings | {"init_from": str(teacher)}) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_budget_that_the_teacher_has_used_up_is_refused(tmp_path, packed, teacher, capsys):
    spent = str(RunFolder(teacher).summary()["flops"])
    assert train("sdtt", packed, tmp_path, {"init_from": str(teacher)}, "--flops", spent) == 2
    assert "is the total" in capsys.readouterr().err


def test_a_comparison_first_trains_the_teacher_on_two_thirds(tmp_path, packed):
    flags = [*small_flags(packed, {"loop.max": 2}), "--flops", "3e8", "--out", str(tmp_path)]
    assert main(["compare", "--recipes", "udlm", "dcd", *flags]) == 0
    student = RunFolder(tmp_path / "dcd")
    own, taught = student.summary(), student.teacher.summary()
    assert (taught["name"], taught["budget_flops"]) == ("duo", 2 * 10**8)
    assert 2.8e8 < own["flops"] == own["own_flops"] + taught["flops"] <= own["budget_flops"] == 3e8


def test_cdlm_keeps_its_entropy_and_the_alarm_sounds_when_a_jsd_anchor_loses_it(
    tmp_path, packed, capsys
):
    settings = {
        "budget.steps": 120,
        "model.length": 32,
        "validation.count": 1,
        "validation.samples": 16,
    }
    training = {"mcdlm-jsd": {"optimizer.lr": 0.05}, "mcdlm": {"preset": "tuned"}}
    for recipe, collapses in (("mcdlm-jsd", True), ("mcdlm", False)):
        assert train(recipe, packed, tmp_path / recipe, settings | training[recipe]) == 0
        assert ("COLLAPSE" in capsys.readouterr().err) == collapses
        last = RunFolder(tmp_path / recipe).metrics()[-1]
        assert (last["sample_entropy"] < 0.9 * last["data_entropy"]) == collapses
    # Keeping the entropy is easy for a model that has learned nothing.
    assert last["val_nll"] < RunFolder(tmp_path / "mcdlm").summary()["unigram_nll"]


def test_infilling_keeps_the_given_text(teacher, capsys):
    assert main(["sample", str(teacher), "--prompt", "<", "--infill", "a<gap:2>b", "--json"]) == 0
    ids, encode = (
        json.loads(capsys.readouterr().out)[0]["ids"],
        pretrain.load(teacher).vocabulary.encode,
    )
    assert [ids[1], ids[2], ids[5]] == encode("<").tolist() + encode("a").tolist() + encode(
        "b"
    ).tolist()
    assert main(["sample", str(teacher), "--infill", "<gap:15>"]) == 2


def test_sudoku_clues_stay_and_an_autoregressive_model_is_refused(tmp_path, sudoku, capsys):
    assert train("sudoku", sudoku, tmp_path / "run", {"model.length": 81}) == 0
    puzzle = "5.3" + "0" * 77 + "9"
    (sample,) = pretrain.load(tmp_path / "run").generate(prompt=puzzle, sampler="left-to-right")
    assert ([sample.ids[cell] for cell in (0, 2, 80)], sample.network_calls) == ([5, 3, 9], 78)
    assert train("ar", sudoku, tmp_path / "ar", {"model.length": 81}) == 2
    assert "clues" in capsys.readouterr().err
    assert train("mdlm", sudoku, tmp_path / "short") == 2
    assert "model.length=81" in capsys.readouterr().err


def test_a_model_of_padded_rows_is_labelled_and_samples_at_the_datas_lengths(trained, padded):
    model = pretrain.load(trained("loopmdm", padded))
    assert RunFolder(trained("loopmdm", padded)).summary()["val_length_nll"] > 0
    # With many steps, each call reveals one position.
    lengths = [1 + sample.network_calls for sample in model.generate(60, steps=10**6)]
    assert sum(lengths) / 60 == pytest.approx(sum(model.config.row_lengths) / 1024, abs=1.5)
    assert all(
        sample.text.startswith("a b c d e") for sample in model.generate(9, prompt="a b c d e")
    )


def test_one_looped_layer_beats_the_plain_one_at_equal_flops_where_depth_pays(tmp_path):
    """Bits alternate with their running parity, which takes one more step for each hidden link."""
    bits = np.random.default_rng(0).integers(2, size=(4000, 6))
    answers = np.stack([1 + bits, 3 + bits.cumsum(1) % 2], axis=2).reshape(-1, 12)
    puzzles = np.where(answers > 2, 0, answers)
    data = tmp_path / "data"
    vocabulary = grid_vocabulary("01EO")
    write_grids(data, vocabulary, answers=answers, puzzles=puzzles, held_out=512, task="parity")
    settings = {
        "preset": "tuned",
        "model.layers": 1,
        "model.width": 32,
        "model.heads": 4,
        "model.length": 12,
        "loop.start": 0,
        "batch.size": 64,
        "validation.rows": 512,
        "validation.count": 1,
    }
    nlls = {}
    for most in (1, 3):
        out = tmp_path / str(most)
        assert train("loopmdm", data, out, settings | {"loop.max": most}, "--flops=1.4e10") == 0
        nlls[most] = RunFolder(out).summary()["val_nll_by_loops"]
    assert nlls[3]["3"] < 0.8 * min(nlls[1]["1"], nlls[3]["1"], nlls[3]["0"])
