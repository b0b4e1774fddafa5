"""A block model: its start from another run, its honesty, and every command that takes it."""

import numpy as np
import pytest
import torch

import data_pipeline
import pretrain
from pretrain.formats.run_folder import RunFolder
from tests.support import (
    error_of,
    output_of,
    small_flags,
    status_of,
    write_harness_tasks,
    write_jsonl,
)

pytestmark = pytest.mark.slow


def test_blocks_of_one_start_as_the_autoregressive_run_that_they_come_from(
    trained, packed, tmp_path
):
    parent = trained("ar")
    # The one step has a learning rate of zero.
    start = {"init_from": str(parent), "objective.block_length": 1, "budget.steps": 1}
    assert (
        status_of("train", "--recipe", "bd3lm", *small_flags(packed, start), "--out", tmp_path) == 0
    )
    assert pretrain.load(tmp_path).config.network.modulated
    nlls = [RunFolder(run).summary()["val_nll"] for run in (parent, tmp_path)]
    assert nlls[1] == pytest.approx(nlls[0], rel=1e-5)


def test_no_model_scores_random_words_under_their_entropy(tokenizer, tmp_path):
    """Four bytes and EOS are equally likely at each place, so even a document's end is chance."""
    generator = np.random.default_rng(0)
    lengths = generator.geometric(1 / 5, size=6000)
    words = ["".join(map(chr, generator.integers(1, 5, size=length))) for length in lengths]
    source = write_jsonl(tmp_path / "words.jsonl", words)
    data_pipeline.prepare([source], tmp_path / "data", tokenizer, val_last=1500)
    # A word has at least one byte, so no EOS follows another.
    entropy = (np.log(4) + 5 * np.log(5)) / 6
    settings = {"budget.steps": 80, "optimizer.lr": 0.02, "validation.rows": 512}
    settings |= {"validation.count": 1, "model.shift_outputs": True, "data.within_documents": True}
    flags = small_flags(tmp_path / "data", settings | {"preset": "tuned"})
    assert status_of("train", "--recipe", "loopbd3lm", *flags, "--out", tmp_path / "run") == 0
    assert entropy - 0.02 < RunFolder(tmp_path / "run").summary()["val_nll"] < entropy + 0.15


def test_the_tasks_the_page_and_the_export_take_a_block_model(trained, tmp_path, capsys):
    from transformers import AutoModel

    run = trained("loopbd3lm")
    tasks = ["few-step", "generation", "downstream", "--judge", trained("ar"), "--steps", 16]
    flags = [*write_harness_tasks(tmp_path, questions=4), "--count", 4, "--draws", 2, "--json"]
    found = output_of(capsys, "eval", run, *tasks, *flags)
    assert 4 < found["few-step"]["network_calls"] <= 14
    assert {each["data"]: each.get("acc") for each in found["downstream"]["results"]}["choice"] == 1
    assert "a block model must not" in error_of(capsys, "eval", run, "nll", "--adaptive")
    assert "of whole rows" in error_of(capsys, "eval", run, "loops")
    assert "without blocks" in error_of(capsys, "eval", run, "reconstruction")
    page = ["--html", tmp_path / "page.html", "--max-new-tokens", 6, "--json"]
    (shown,) = output_of(capsys, "sample", run, "--steps", 8, *page)
    model = pretrain.load(run)
    assert shown["ids"] == model.generate(steps=8, max_new_tokens=6)[0].ids

    assert status_of("export", run, "--out", tmp_path / "export") == 0
    exported = AutoModel.from_pretrained(tmp_path / "export", trust_remote_code=True)
    # Both have 2 steps for a block of 4.
    settings = {"sampler": "ancestral", "steps": 3, "max_new_tokens": 6, "seed": 0}
    written = exported.generate(torch.zeros(1, 0).long(), **settings)
    assert written[0].tolist() == shown["ids"][1:-1]
    ids = torch.tensor([model.generate()[0].ids] * 64)
    torch.manual_seed(0)
    loss = exported(ids, labels=ids).loss
    assert 2 < loss < 8
    assert status_of("import", tmp_path / "export", "--out", tmp_path / "back") == 0
    assert (
        pretrain.load(tmp_path / "back").generate(steps=8)[0].ids == model.generate(steps=8)[0].ids
    )
