"""No model is scored on text that it is known to have trained on."""

import os
import random
import shutil

import numpy as np
import pytest

from data_pipeline import ReadOptions, prepare
from data_pipeline.overlap import recurring_documents
from data_pipeline.toys.distributions import prepare_moons
from data_pipeline.toys.sudoku import prepare_sudoku
from pretrain.data.batches import Corpus, Rows
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.training_data import TrainingData
from pretrain.training.tools import preflight
from tests.pretrain.training.scenarios import as_released
from tests.support import (
    SMALL,
    assignments,
    error_of,
    output_of,
    small_flags,
    status_of,
    write_jsonl,
)


def text(number, words):
    draws = random.Random(number)
    return " ".join("".join(draws.choices("abcdefghijklmnop", k=5)) for _ in range(words))


def texts(numbers):
    """Some are shorter than a window."""
    return [text(number, words=2 + 9 * (number % 4)) for number in numbers]


@pytest.fixture(scope="module")
def make(tmp_path_factory, tokenizer):
    def prepared(train, validation, **flags):
        folder = tmp_path_factory.mktemp("folder")
        inputs = [write_jsonl(folder / "a.jsonl", train)]
        held_out = [write_jsonl(folder / "b.jsonl", validation)]
        flags |= {"validation": held_out, "task_bytes": 500, "fast": False}
        prepare(inputs, folder / "data", tokenizer, **flags)
        return folder / "data"

    return prepared


@pytest.fixture(scope="module")
def large(make):
    return make(texts(range(60)), texts(range(60, 70)))


@pytest.fixture(scope="module")
def small(make):
    """14 of its 20 validation documents are training text in `large`."""
    return make(texts(range(100, 130)), texts([*range(7), *range(200, 206), *range(7, 14)]))


@pytest.fixture(scope="module")
def honest(make):
    return make(texts(range(100, 130)), texts(range(200, 206)))


def train(out, data, settings=None):
    flags = small_flags(data, {"budget.steps": 2} | (settings or {}))
    return ["train", "--recipe", "ar", *flags, "--out", out]


@pytest.fixture(scope="module")
def run(tmp_path_factory, large):
    out = tmp_path_factory.mktemp("run")
    assert status_of(*train(out, large)) == 0
    return out


def test_documents_are_found_however_the_training_text_was_cut(make):
    long = text(0, words=400)
    training = make([long[:1000], long[1000:], "short one"], ["x"])
    new = text(1, words=100)
    held_out = [long[700:1400], new, long[:90] + new, new[:90] + long, "short one", "short two"]
    assert recurring_documents(make(["y"], held_out), training=training).tolist() == [0, 3, 4]


def test_a_shared_instruction_does_not_make_a_prompt_trained_on(make):
    records = [{"q": f"{text(0, words=80)} {n}", "text": f"answer {n}"} for n in range(3)]
    reading = ReadOptions(prompt_field="q")
    training = make(records[:2], records[2:], reading=reading)
    held_out = make(records[:1], records[1:], reading=reading)
    assert recurring_documents(held_out, training=training).tolist() == [0]


def test_puzzles_recur_but_points_of_the_moons_only_coincide(tmp_path, sudoku, moons):
    prepare_sudoku(tmp_path / "fewer", count=103, clues=60, val_last=5)
    assert recurring_documents(tmp_path / "fewer", training=sudoku).tolist() == [0, 1]
    prepare_moons(tmp_path / "moons", count=200, val_last=100, seed=1)
    assert not len(recurring_documents(tmp_path / "moons", training=moons))


@pytest.mark.parametrize(
    "flags", [{}, {"layout": "padded"}, {"reading": ReadOptions(prompt_field="q")}]
)
def test_the_rows_are_those_of_a_folder_without_the_documents(make, flags):
    def folder(train, validation):
        def records(numbers):
            # Every third prompt fills its row.
            return [{"q": "?" * (1 if n % 3 else 40), "text": text(n, words=7)} for n in numbers]

        return make(records(train), records(validation), **flags)

    def corpus(path):
        return Corpus([path], [], length=32, score_frame=False)

    training = corpus(folder([*range(5, 20), 22], [99]))
    known = TrainingData({training.fingerprint: str(training.folders[0])})
    found = known.new_text_of(corpus(folder([98], range(30))))
    expected = corpus(folder([98], [n for n in range(30) if not (5 <= n < 20 or n == 22)]))
    assert found.row_counts("validation") == expected.row_counts("validation")
    found, expected = (
        Rows(each, "validation", 0).read(np.arange(40)) for each in (found, expected)
    )
    np.testing.assert_array_equal(found.x0, expected.x0)


@pytest.mark.slow
def test_an_evaluation_leaves_them_out_or_is_refused(run, small, honest, make, capsys):
    found, expected = (
        output_of(capsys, "eval", run, "nll", "--json", "--data", data) for data in (small, honest)
    )
    assert (found["nll"], found["trained_on_documents"]) == (expected["nll"], 14)
    assert found["bits_per_byte"] == expected["bits_per_byte"]
    seen = make(texts([300]), texts(range(9)))
    assert "9 of the 9 validation documents" in error_of(capsys, "eval", run, "nll", "--data", seen)


@pytest.mark.slow
def test_a_moved_training_folder_must_be_named_or_given_up(tmp_path, large, small, capsys):
    data = shutil.copytree(large, tmp_path / "data")
    assert status_of(*train(tmp_path / "run", data)) == 0
    moved = data.rename(tmp_path / "moved")
    os.environ["DLM_PRETRAIN_CACHE"] = str(tmp_path / "cache")
    command = ["eval", tmp_path / "run", "nll", "--json", "--data", small]
    assert "--trained-on DIR" in error_of(capsys, *command)
    assert "is not data that the model" in error_of(capsys, *command, "--trained-on", small)
    tuning = train(tmp_path / "tuned", small, {"init_from": str(tmp_path / "run")})
    assert "data.trained_on=DIR" in error_of(capsys, *tuning)

    blind = output_of(capsys, *command, "--trained-on", "gone")
    assert blind["protocol"]["training_data_is_gone"]
    found = output_of(capsys, *command, "--trained-on", moved)
    assert found["trained_on_documents"] == 14
    assert "training_data_is_gone" not in found["protocol"]
    assert status_of(*tuning, "--set", f"data.trained_on={moved}") == 0
    assert RunFolder(tmp_path / "tuned").summary()["trained_on_documents"] == 14


@pytest.mark.slow
def test_a_sweeps_new_data_folder_is_searched_too(tmp_path, large, small):
    data = shutil.copytree(large, tmp_path / "data")
    settings = "\n".join(assignments(SMALL | {"budget.steps": 2}))
    (file := tmp_path / "sweep.toml").write_text(
        f'out = "out"\n[set]\n{settings}\n[grid]\nrecipe = "ar"\neval = ["nll --data {small}"]'
    )
    assert status_of("sweep", "submit", file, "--local", "--data", data) == 0
    moved = data.rename(tmp_path / "moved")
    os.environ["DLM_PRETRAIN_CACHE"] = str(tmp_path / "cache")
    assert status_of("sweep", "report", file, "--data", moved, "--samples", 0) == 0
    (result,) = RunFolder(tmp_path / "out/ar").results()
    assert result["trained_on_documents"] == 14


@pytest.mark.slow
def test_a_mixture_validates_without_them(tmp_path, large, small, honest):
    summaries = []
    for data in (small, honest):
        out = RunFolder(tmp_path / data.parent.name)
        assert status_of(*train(out.path, f"{large}=1"), "--data", f"{data}=1") == 0
        summaries.append(out.summary())
    found, expected = summaries
    assert (found["val_nll"], found["trained_on_documents"]) == (expected["val_nll"], 14)
    assert list(found["val_nll_by_corpus"].values()) == list(expected["val_nll_by_corpus"].values())


@pytest.mark.slow
@pytest.mark.parametrize("stored_by_a_release", [False, True])
def test_a_model_passes_its_data_on(tmp_path, run, small, honest, capsys, stored_by_a_release):
    first = shutil.copytree(run, tmp_path / "first")
    if stored_by_a_release:
        as_released(RunFolder(first), "0.2.0")
    assert status_of(*train(tmp_path / "second", honest, {"init_from": str(first)})) == 0
    shutil.rmtree(first)
    third = RunFolder(tmp_path / "third")
    assert status_of(*train(third.path, small, {"init_from": str(tmp_path / "second")})) == 0
    assert "14 of the 20 validation documents" in capsys.readouterr().err
    assert third.summary()["trained_on_documents"] == 14


def test_doctor_fails_a_plan_that_repeats_any_source_without_end(
    tmp_path, packed, small, monkeypatch, capsys
):
    monkeypatch.setattr(preflight, "_environment", lambda recipe: [])
    doctor = [
        "doctor",
        *small_flags(f"{packed}=1", {"budget.steps": 100_000}),
        "--out",
        tmp_path / "run",
    ]
    assert status_of(*doctor) == 0
    assert status_of(*doctor, "--data", f"{small}=1") == 2
    (failure,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL"))
    assert f"epochs of {small}" in failure
    assert str(packed) not in failure
