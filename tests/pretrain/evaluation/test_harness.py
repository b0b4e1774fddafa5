"""`eval downstream` against lm-eval's own `hf` model and its own command."""

import importlib
import json
import math
import shutil
import subprocess
import sys

import pytest
import torch

import data_pipeline
from pretrain.formats.run_folder import RunFolder
from tests.support import ROOT, error_of, output_of, status_of, write_jsonl

pytestmark = pytest.mark.slow

# The contexts are empty, end in white space, hold rare bytes, spell out EOS and overflow a row.
QUESTIONS = ["", "the value ", "a\nb\n", "café", "<|endoftext|>if", "of the object is " * 9]
WRITTEN = {"output_type": "generate_until", "doc_to_target": "a"}
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "c", "doc_to_target": 0},
    "cloze": {"output_type": "loglikelihood", "doc_to_target": "a"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{q}} the"},
    "short": WRITTEN | {"generation_kwargs": {"until": ["e"], "max_new_tokens": 9}},
    "cold": WRITTEN
    | {"generation_kwargs": {"do_sample": False, "temperature": 50.0, "max_gen_toks": 3}},
    "nucleus": WRITTEN
    | {
        "generation_kwargs": {"temperature": 9.0, "top_p": 0.001, "max_tokens": 4},
        "repeats": 2,
        "filter_list": [
            {"name": name, "filter": [{"function": "take_first"}]} for name in ("one", "two")
        ],
    },
}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)


def write_tasks(folder, tasks, records=None):
    """With the group `all`, in which the group `scored` has an accuracy of its own."""
    folder.mkdir()
    records = records or [{"q": q, "a": " the", "c": ["the", "a b", "of"]} for q in QUESTIONS]
    files = {"test": str(write_jsonl(folder / "q.jsonl", records))}
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder)},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "{{q}}",
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    scored = [name for name in tasks if name in ("choice", "cloze")]
    groups = {
        "scored": {"task": scored, "aggregate_metric_list": [{"metric": "acc"}]},
        "all": {"task": ["scored", *(name for name in tasks if name not in scored)]},
    }
    for name, group in groups.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"group": name, **group}))
    return folder


def downstream(capsys, model, tasks, *flags):
    """What the command has stored, by task."""
    command = ["eval", model, "downstream", "--include-path", tasks, "--json", "--harness-tasks"]
    output_of(capsys, *command, *flags)
    return {result["data"]: result for result in RunFolder(model).results()}


def copy_of(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))


def flat(value):
    return (
        [leaf for part in value for leaf in flat(part)]
        if isinstance(value, list | tuple)
        else [value]
    )


def nearly(values):
    return [pytest.approx(own, rel=1e-4) if isinstance(own, float) else own for own in values]


def harness(model, arguments, tasks, name, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return simple_evaluate(model, arguments, tasks=[name], task_manager=manager, **options)


def assert_as_the_hf_model(ours, folder, tasks, shots):
    arguments = f"pretrained={folder},trust_remote_code=True"
    theirs = harness("hf", arguments, tasks, "all", num_fewshot=shots, device="cpu")
    assert ours.keys() == theirs["results"].keys() - {"all"}
    for name, result in ours.items():
        table = {
            key.removesuffix(",none"): None if value == "N/A" else value
            for key, value in theirs["results"][name].items()
            if "," in key
        }
        assert [result[key] for key in table] == nearly(table.values()), name
        found, expected = (
            flat([sample["resps"] for sample in samples])
            for samples in (result["details"]["samples"], theirs["samples"].get(name, []))
        )
        assert found == nearly(expected), name


@pytest.mark.parametrize(
    ("kind", "layout", "shots"), [("bpe", "packed", 0), ("sentencepiece", "padded", 1)]
)
def test_an_ar_run_scores_as_its_export_does_in_the_hf_model(
    trained, book, packed, prose, tmp_path, capsys, kind, layout, shots
):
    data = packed
    if kind != "bpe":
        data_pipeline.train_tokenizer([book], tmp_path / "pieces", vocab_size=400, kind=kind)
        lines = write_jsonl(tmp_path / "in.jsonl", [line[:20] for line in prose.split("\n\n")])
        data_pipeline.prepare(
            [lines], data := tmp_path / "data", tmp_path / "pieces", layout=layout
        )
    run = copy_of(trained("ar", data, loop__max=2), tmp_path)
    assert status_of("export", run, "--out", tmp_path / "hf") == 0
    tasks = write_tasks(tmp_path / "tasks", TASKS)
    ours = downstream(capsys, run, tasks, "all", "--shots", shots)
    assert_as_the_hf_model(ours, tmp_path / "hf", tasks, shots)
    assert (ours["cloze"]["group"], ours["scored"]["protocol"]["examples"]) == ("scored", 12)
    assert (ours["nucleus"]["protocol"]["examples"], ours["cold"]["protocol"]["shots"]) == (
        6,
        shots,
    )


def test_an_imported_gpt2_scores_as_its_source_does_in_the_hf_model(prose, tmp_path, capsys):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([prose[:9000]], 300, special_tokens=["<|endoftext|>"])
    words = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|endoftext|>")
    words.save_pretrained(source := tmp_path / "gpt2")
    torch.manual_seed(0)
    shape = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = GPT2Config(vocab_size=len(words), eos_token_id=words.eos_token_id, **shape)
    theirs = GPT2LMHeadModel(config)
    theirs.save_pretrained(source)
    assert status_of("import", source, "--out", tmp_path / "model") == 0
    tasks = write_tasks(
        tmp_path / "tasks", TASKS, [{"q": q, "a": " the", "c": ["a", "b"]} for q in QUESTIONS[1:]]
    )
    assert_as_the_hf_model(downstream(capsys, tmp_path / "model", tasks, "all"), source, tasks, 0)


@pytest.mark.parametrize("recipe", ["ar", "udlm"])
def test_repeats_are_draws_of_their_own_and_an_undefined_accuracy_is_missing(
    trained, tmp_path, capsys, recipe
):
    again = {"generation_kwargs": {"do_sample": True, "max_gen_toks": 7}, "repeats": 4}
    beams = {"generation_kwargs": {"num_beams": 4}}
    own = {"again": WRITTEN | again, "choice": TASKS["choice"], "cloze": TASKS["cloze"]}
    tasks = write_tasks(tmp_path / "tasks", own | {"beams": WRITTEN | beams})
    run = copy_of(trained(recipe), tmp_path)
    ours = downstream(capsys, run, tasks, "again", "scored", "--count", 2, "--draws", 2)
    assert len(set(flat([sample["resps"] for sample in ours["again"]["details"]["samples"]]))) == 8
    missing = [ours[name]["acc"] is None for name in ("choice", "cloze", "scored")]
    assert missing == [False, recipe == "udlm", recipe == "udlm"]
    flags = ["--include-path", tasks, "--harness-tasks", "beams"]
    assert "num_beams = 4" in error_of(capsys, "eval", run, "downstream", *flags)


def test_a_model_of_prompts_picks_the_answer_that_it_writes(trained, tokenizer, tmp_path, capsys):
    answers = {"oak": "acorn", "cow": "warm milk", "hen": "egg"}
    pairs = [{"q": f"{n} {q}", "text": a} for n in range(60) for q, a in answers.items()]
    reading = data_pipeline.ReadOptions(prompt_field="q")
    source = write_jsonl(tmp_path / "in.jsonl", pairs)
    data_pipeline.prepare([source], tmp_path / "data", tokenizer, reading=reading, val_last=9)
    settings = {"preset": "tuned", "model__width": 32, "budget__flops": 4e9, "optimizer__lr": 0.01}
    run = trained("mdlm", tmp_path / "data", **settings)
    choices = list(answers.values())
    records = [
        {"q": f"7 {q}", "a": a, "c": choices, "g": choices.index(a)} for q, a in answers.items()
    ]
    choice = TASKS["choice"] | {"doc_to_target": "g"}
    own = {"choice": choice, "line": choice | {"target_delimiter": "\n"}, "written": WRITTEN}
    ours = downstream(capsys, run, write_tasks(tmp_path / "tasks", own, records), "all")
    assert (ours["written"]["exact_match"], ours["choice"]["acc"]) == (1, 1)
    by_space, by_line = (ours[name]["details"]["samples"] for name in ("choice", "line"))
    assert [sample["resps"] for sample in by_space] == [sample["resps"] for sample in by_line]
    # The right answer is nearly certain only in a row as training framed it.
    assert min(sample["resps"][n][0][0] for n, sample in enumerate(by_space)) > -2


def test_the_sampler_and_its_steps_write_the_answers(trained, tmp_path, capsys):
    run = copy_of(trained("mdlm"), tmp_path)
    drawn = {"generation_kwargs": {"do_sample": True, "max_gen_toks": 7}}
    tasks = write_tasks(tmp_path / "tasks", {"drawn": WRITTEN | drawn, "cloze": TASKS["cloze"]})
    downstream(capsys, run, tasks, "drawn", "--sampler", "ancestral", "--steps", 1, 6)
    downstream(capsys, run, tasks, "drawn", "--sampler", "top-k")
    answers = {
        (own["protocol"]["sampler"], own["protocol"].get("steps")): tuple(
            flat([sample["resps"] for sample in own["details"]["samples"]])
        )
        for own in RunFolder(run).results()
    }
    assert answers.keys() == {("ancestral", 1), ("ancestral", 6), ("top-k", None)}
    assert len(set(answers.values())) == 3
    flags = ["--include-path", tasks, "--harness-tasks", "cloze", "--draws", 2, "--steps", 2]
    assert status_of("eval", run, "downstream", *flags) == 2
    assert "only score given answers" in capsys.readouterr().err


START = """
import site, sys
site.addpackage(sys.argv[1], "dlm_pretrain_lm_eval.pth", None)
from lm_eval.api.registry import model_registry
assert "dlm" in model_registry and "hf" in model_registry
"""


def test_lm_evals_own_command_scores_a_diffusion_run(trained, tmp_path, capsys):
    run = copy_of(trained("loopmdm"), tmp_path)
    tasks = write_tasks(tmp_path / "tasks", {"rolling": TASKS["rolling"]})
    ours = downstream(capsys, run, tasks, "rolling", "--loops", 2, "--draws", 4)["rolling"]
    # As the installed file does when Python starts as the command.
    (command := tmp_path / "lm_eval").write_text(START)
    subprocess.run([sys.executable, command, ROOT / "pretrain/evaluation"], check=True)
    importlib.import_module("pretrain.evaluation.harness_registration")
    theirs = harness("dlm", f"pretrained={run},loops=2,draws=4", tasks, "rolling", device="cuda:0")
    assert theirs["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(
        ours["bits_per_byte"]
    )


def test_lm_evals_own_command_stores_no_accuracy_where_it_is_undefined(trained, tmp_path):
    importlib.import_module("pretrain.evaluation.harness_registration")
    tasks = write_tasks(tmp_path / "tasks", {"cloze": TASKS["cloze"]})
    theirs = harness("dlm", f"pretrained={trained('udlm')},draws=2", tasks, "cloze", limit=2)
    assert math.isnan(theirs["results"]["cloze"]["acc,none"])
    assert math.isfinite(theirs["results"]["cloze"]["perplexity,none"])
