"""Evaluation on two processes, in bf16, and across a stop."""

import json
import os
import shutil
import signal

import pytest

import data_pipeline
from data_pipeline.presets import ZERO_SHOT, preset_keywords
from data_pipeline.toys.distributions import prepare_markov
from pretrain.evaluation.tasks import TASKS
from pretrain.formats.run_folder import RunFolder
from pretrain.model import Model
from tests.pretrain.evaluation.commands import run_on_two_processes
from tests.support import error_of, from_hub, output_of, status_of, write_harness_tasks, write_jsonl

pytestmark = pytest.mark.slow

FAULTS = {
    "before the harness asks": "lm_eval.simple_evaluate",
    "in a batch": "pretrain.objectives.answer_scoring.to_device",
    "before any harness task": "lm_eval.tasks.TaskManager",
    "at the start": "pretrain.model.load",
}


@pytest.fixture(scope="module")
def commands(tmp_path_factory, trained, padded, tokenizer, prose):
    from_hub("distilgpt2", "config.json")
    root = tmp_path_factory.mktemp("evaluations")
    text = write_jsonl(
        root / "in.jsonl", [dict.fromkeys(["text", "sentence", "article"], prose[300:0:-1])]
    )
    corpora = ZERO_SHOT[:2]
    for name in corpora:
        given = {"inputs": [text], "out": root / name, "tokenizer": tokenizer}
        data_pipeline.prepare(**preset_keywords(name, given))
    prepare_markov(root / "markov", count=200, val_last=20)
    sums = write_jsonl(
        root / "sums.jsonl", [{"question": f"{n}+2", "answer": "#### 3"} for n in range(5)]
    )
    harness = write_harness_tasks(root, questions=40)
    looped, on_padded = trained("loopmdm"), trained("loopmdm", padded)
    prompted = trained("tinygsm", model__layers=3, model__mlp_width=16, model__length=64)
    judged = ["--judge", "distilgpt2", "--steps", 2]
    flags = {
        "nll": [on_padded, "--loops", 1, 6, "--adaptive", 0.25],
        "loops": [on_padded, "--adaptive", 0.25],
        "zero-shot": [looped, "--suite", root, "--corpora", *corpora],
        "few-step": [looped, "--steps", 2, 4, "--sampler", "spread"],
        "generation": [looped, *judged],
        "reconstruction": [looped, *judged],
        "gsm8k": [prompted, "--questions", sums, "--run-generated-code", "--loops", 1],
        "sudoku": [trained("sudoku"), "--loops", 2],
        "chains": [trained("chains"), "--loops", 2],
        "moons": [trained("moons"), "--steps", 2],
        "markov": [trained("mdlm", root / "markov", model__length=32), "--steps", 2],
    }
    small = ["--count", 5, "--batch", 2, "--json"]
    made = {task: ["eval", run, task, *more, *small] for task, (run, *more) in flags.items()}
    made["downstream"] = [
        *("eval", looped, "downstream", *harness, "--loops", 1, 2),
        *("--draws", 4, "--batch", 16, "--json"),
    ]
    return made


@pytest.fixture(scope="module")
def shared(commands, tmp_path_factory):
    plain = {task: (command, None) for task, command in commands.items()}
    then_nll = [*commands["downstream"][:3], "nll", *commands["downstream"][3:], "--count", 40]
    then_nll += ["--harness-tasks", "rolling", "choice", "--loops", 2]
    faulty = {name: (then_nll, failing) for name, failing in FAULTS.items()}
    return run_on_two_processes(plain | faulty, tmp_path_factory.mktemp("two"))


def timeless(value):
    if isinstance(value, dict):
        return {key: timeless(inner) for key, inner in value.items() if key != "seconds"}
    return list(map(timeless, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("task", TASKS)
def test_two_processes_give_exactly_the_results_of_one(commands, shared, task, capsys):
    main, other = shared[task]
    assert (main["status"], other["status"], other["out"]) == (0, 0, ""), main["err"]
    assert timeless(json.loads(main["out"])) == timeless(output_of(capsys, *commands[task]))


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_on_one_process_is_agreed_and_spoils_no_other_score(shared, fault):
    main, other = shared[fault]
    assert (main["status"], other["status"]) == (2, 2)
    assert "this node has lost its disk" in main["err"]
    if fault == "at the start":
        assert main["out"] == ""
        return
    results = json.loads(main["out"])
    assert results["nll"]["nll"] > 0
    if fault != "before any harness task":
        (choice,) = results["downstream"]["results"]
        assert choice in json.loads(shared["downstream"][0]["out"])["results"]


def test_the_harness_scores_ignore_the_batch(commands, capsys):
    command = [*commands["downstream"], "--loops", 2, "--count", 6]
    alone, together = (output_of(capsys, *command, "--batch", n)["results"] for n in (1, 999))
    for one, other in zip(alone, together, strict=True):
        for key, value in one.items():
            assert other[key] == (pytest.approx(value, rel=1e-5) if type(value) is float else value)


def test_the_harness_writes_with_adaptive_loops_when_asked(commands, monkeypatch, capsys):
    complete, loops = Model.complete, []

    def watched(*arguments, **options):
        samples = complete(*arguments, **options)
        loops.extend(sample.mean_loops for sample in samples)
        return samples

    monkeypatch.setattr(Model, "complete", watched)
    flags = ["--harness-tasks", "written", "--loops", 6, "--adaptive", 100, "--count", 3]
    output_of(capsys, *commands["downstream"], *flags)
    assert len(loops) == 3
    assert max(loops) < 6


def test_a_stopped_evaluation_resumes_and_repeats_no_finished_batch(
    commands, tmp_path, monkeypatch, capsys
):
    run = RunFolder(shutil.copytree(commands["moons"][1], tmp_path / "run"))
    shutil.rmtree(run.evaluations, ignore_errors=True)
    command = ["eval", run.path, *commands["moons"][2:], "--steps", 1, 2]
    complete, batches = Model.complete, []

    def signalled(model, rows, indices, sampling, seed):
        batches.append((sampling.steps, indices[0]))
        if len(batches) == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return complete(model, rows, indices, sampling, seed)

    monkeypatch.setattr(Model, "complete", signalled)
    assert (status_of(*command), len(run.results())) == (75, 1)
    for journal in run.evaluations.glob(".progress-*/*"):
        with journal.open("a") as file:
            file.write('\n["cut short by a kill", [[1, ')
    resumed = output_of(capsys, *command)
    assert batches == [(steps, first) for steps in (1, 2) for first in (0, 2, 4)]
    assert [path.suffix for path in run.evaluations.iterdir()] == [".json", ".json"]
    assert resumed == output_of(capsys, *command)


@pytest.mark.parametrize("task", TASKS)
def test_bf16_is_recorded_and_stays_close(commands, shared, task, capsys):
    half = output_of(capsys, *commands[task], "--dtype", "bfloat16")
    full = json.loads(shared[task][0]["out"])
    for found, exact in zip(half.get("results", [half]), full.get("results", [full]), strict=True):
        assert found["protocol"] == exact["protocol"] | {"network_precision": "bfloat16"}
        if "nll" in found:
            assert 0 < abs(found["nll"] / exact["nll"] - 1) < 0.01


def test_moved_data_is_asked_for_by_its_flag(trained, packed, tmp_path, capsys):
    run = trained("mdlm", shutil.copytree(packed, tmp_path / "data"))
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert "--data DIR" in error_of(capsys, "eval", run, "nll")
    assert status_of("eval", run, "nll", "--data", moved, "--count", 2) == 0
