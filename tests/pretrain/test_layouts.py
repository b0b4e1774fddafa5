"""Each layout's rows against rows that are written out, and what is left out of a run."""

import numpy as np
import pytest

import data_pipeline
from pretrain.data.batches import Corpus, Rows
from pretrain.data.layouts import FILLER, FRAME, FREE, GIVEN, LAYOUTS, PADDING, TEXT
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import make_plan
from pretrain.recipe.stored import read_resolved
from tests.pretrain.training.scenarios import as_released
from tests.support import output_of, small_flags, status_of, stored_ids, write_jsonl

BOS, EOS, PAD = 1, 2, 3
ROLES = {"[": FRAME, "g": GIVEN, "t": TEXT, "f": FILLER, "_": PADDING}


@pytest.mark.parametrize(
    ("name", "method", "given", "text", "ids", "roles"),
    [
        ("packed", "row", [], [5, 6, 7, 8], [BOS, 5, 6, 7, 8, EOS], "[tttt["),
        ("packed", "closed_row", [5], [6], [BOS, 5, 6, EOS], "[gt["),
        ("packed", "open_row", [5], None, [BOS, 5, FREE, FREE, FREE, EOS], "[gttt["),
        ("padded", "row", [], [5, EOS], [BOS, 5, EOS, PAD, PAD, PAD], "[tt___"),
        ("padded", "row", [], [5, 6, 7, 8, 9, EOS], [BOS, 5, 6, 7, 8, 9], "[ttttt"),
        ("prompted", "row", [5, 6], [7, EOS], [5, 6, 7, EOS, EOS, EOS], "ggttff"),
        ("prompted", "closed_row", [5, 6], [7], [5, 6, 7, EOS, EOS, EOS], "ggttff"),
        ("prompted", "row", [5] * 7, [7, EOS], [5] * 6, "gggggg"),
        ("prompted", "open_row", [5, 6], None, [5, 6, FREE, FREE, FREE, FREE], "ggtttt"),
        ("fixed", "row", [0, 5, 0, 0, 8, 0], [4, 5, 6, 7, 8, 9], [4, 5, 6, 7, 8, 9], "tgttgt"),
    ],
)
def test_a_row_is_framed_as_its_layout_says(name, method, given, text, ids, roles):
    frame = getattr(LAYOUTS[name](6, bos=BOS, eos=EOS, pad=PAD), method)
    row = frame(given) if text is None else frame(given, text)
    assert (row.ids.tolist(), row.roles.tolist()) == (ids, [ROLES[role] for role in roles])


def test_a_batch_tells_the_answers_from_the_filler(prompted, packed):
    rows = Rows(Corpus([prompted], [], 16, True), "validation", 0)
    batch = rows.read(np.arange(len(rows)))
    kept = sorted(row[~filler].tolist() for row, filler in zip(batch.x0, batch.filler, strict=True))
    assert kept == sorted(stored_ids(prompted, ["validation"]))
    assert (batch.text == batch.corruptible & ~batch.filler).all()
    assert Rows(Corpus([packed], [], 16, True), "train", 0).read(np.arange(2)).filler is None


@pytest.fixture(scope="module")
def some_too_long(tmp_path_factory, tokenizer):
    """Every fifth prompt fills a row of 16 tokens, to the last position or past it."""
    folder = tmp_path_factory.mktemp("some_too_long")
    prompts = ["\1" * (15 + n % 2) if n % 5 == 0 else str(n) for n in range(100)]
    source = write_jsonl(folder / "in.jsonl", [{"q": prompt, "text": "a"} for prompt in prompts])
    reading = data_pipeline.ReadOptions(prompt_field="q")
    data_pipeline.prepare([source], folder / "data", tokenizer, reading=reading, val_last=20)
    return folder / "data"


def test_an_epoch_holds_each_row_with_an_answer_once(some_too_long):
    rows = Rows(Corpus([some_too_long], [], 16, True), "train", 0)
    batch = rows.read(np.arange(len(rows)))
    kept = sorted(row[~filler].tolist() for row, filler in zip(batch.x0, batch.filler, strict=True))
    assert kept == sorted(ids for ids in stored_ids(some_too_long, ["train"]) if len(ids) <= 16)
    assert len(kept) == 64


@pytest.mark.slow
def test_only_a_run_that_began_with_unscored_rows_keeps_them(some_too_long, tmp_path, capsys):
    run = RunFolder(tmp_path / "run")
    flags = small_flags(some_too_long, {"budget.steps": 1})
    assert status_of("train", *flags, "--out", run.path) == 0
    assert output_of(capsys, "eval", run.path, "nll", "--json")["protocol"]["rows"] == 16
    recipe = read_resolved(run.recipe_file)
    assert len(make_plan(recipe, run).training_rows()) == 64

    as_released(run, "0.2.0")
    assert len(make_plan(recipe, run).training_rows()) == 80
    budget = recipe.budget.model_copy(update={"steps": 2})
    longer = recipe.model_copy(update={"continue_from": str(run.path), "budget": budget})
    assert len(make_plan(longer).training_rows()) == 80


def test_a_rows_place_is_its_documents_number_in_the_split(some_too_long):
    rows = Rows(Corpus([some_too_long], [], 16, True), "train", 0)
    numbers = np.array([5000, 3, 70])
    documents = stored_ids(some_too_long, ["train"])
    for row, (_, index) in zip(rows.read(numbers).x0, rows.places(numbers), strict=True):
        assert row[: len(documents[index])].tolist() == documents[index]
