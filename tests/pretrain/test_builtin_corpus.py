"""New runs get the built-in corpus without its leak, and a run that has begun keeps its data."""

import random
import shutil

import pytest

from data_pipeline import builtin
from data_pipeline.manifest import read_manifest
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import make_plan
from pretrain.recipe.stored import read_resolved
from tests.support import SMALL, assignments, output_of, status_of, stored_ids

# The bytes of validation text that version 0.2.0 makes of `texts`.
RELEASED_VALIDATION_BYTES = 15262
SHARED = "This paragraph ends many docstrings. " * 8


def texts():
    """Different docstrings, of which some end in the same paragraph."""
    generator = random.Random(0)
    for number in range(1500):
        own = " ".join(f"{generator.randrange(1000):03}" for _ in range(50))
        yield f"{own}\n\n{SHARED}" if number % 24 == 0 else own


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLM_PRETRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(builtin, "_texts", texts)
    monkeypatch.setattr(builtin, "VOCAB_SIZE", 301)
    return tmp_path / "cache"


def set_flags(settings):
    return [f"--set={each}" for each in assignments(settings)]


def held_out_text(folder):
    return "".join(map(load_vocabulary(folder).decode, stored_ids(folder, ["validation"])))


def test_only_the_released_split_holds_out_a_paragraph_that_is_trained_on():
    released = builtin.builtin_corpus("another fingerprint")
    assert read_manifest(released).splits["validation"].text_bytes == RELEASED_VALIDATION_BYTES
    assert SHARED in held_out_text(released)
    assert SHARED not in held_out_text(builtin.builtin_corpus())


@pytest.mark.slow
def test_a_released_run_resumes_evaluates_and_continues_on_its_data(tmp_path, cache, capsys):
    released = builtin.builtin_corpus("another fingerprint")
    fingerprint = read_manifest(released).fingerprint
    run = RunFolder(tmp_path / "run")
    flags = set_flags(SMALL | {"budget.steps": 2})
    with pytest.MonkeyPatch.context() as as_released:
        as_released.setattr(builtin, "_prepared", lambda _: released)
        assert status_of("train", *flags, "--out", run.path) == 0

    shutil.rmtree(cache)
    result = output_of(capsys, "eval", run.path, "nll", "--json")
    assert result["protocol"]["data_fingerprint"] == fingerprint

    longer = RunFolder(tmp_path / "longer")
    changes = set_flags({"continue_from": str(run.path), "budget.steps": 3})
    assert status_of("train", *changes, "--out", longer.path) == 0
    assert longer.summary()["data_fingerprint"] == fingerprint

    # Only the checkpoint names the data now.
    run.summary_file.unlink()
    assert status_of("train", *flags, "--out", run.path) == 0
    assert run.summary()["data_fingerprint"] == fingerprint

    new = make_plan(read_resolved(run.recipe_file), RunFolder(tmp_path / "new"))
    assert new.corpus.fingerprint == read_manifest(builtin.builtin_corpus()).fingerprint
    assert new.corpus.fingerprint != fingerprint
