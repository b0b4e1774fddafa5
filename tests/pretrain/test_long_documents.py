"""No text is lost to the row's length unless the user has asked for that."""

import numpy as np
import pytest

import data_pipeline
from pretrain.data.batches import Corpus, Rows
from pretrain.formats.run_folder import RunFolder
from tests.support import (
    SMALL,
    assignments,
    error_of,
    output_of,
    status_of,
    stored_ids,
    write_jsonl,
)


@pytest.fixture(scope="module")
def one_long(tmp_path_factory, tokenizer):
    """Each split has one document that is longer than a row."""
    folder = tmp_path_factory.mktemp("one_long")
    texts = ["long " * 20, *map(str, range(200)), "longer " * 20]
    source = write_jsonl(folder / "in.jsonl", texts)
    data_pipeline.prepare([source], folder / "data", tokenizer, layout="padded", val_last=20)
    return folder / "data"


def train(data, out, **own):
    settings = {key: SMALL[key] for key in SMALL if key != "data.overlong"} | {"budget.steps": 2}
    settings |= {f"data.{key}": value for key, value in own.items()}
    flags = [part for pair in assignments(settings) for part in ("--set", pair)]
    return ["train", "--recipe", "ar", "--data", data, *flags, "--out", out]


def test_skipping_leaves_exactly_the_documents_that_fit(one_long):
    rows = Rows(Corpus([one_long], [], 16, score_frame=True, overlong="skip"), "train", seed=0)
    batch = rows.read(np.arange(len(rows)))
    found = [
        ids[attended][1:].tolist() for ids, attended in zip(batch.x0, batch.attended, strict=True)
    ]
    assert sorted(found) == sorted(ids for ids in stored_ids(one_long, ["train"]) if len(ids) < 16)


@pytest.mark.slow
def test_training_is_refused_until_the_user_has_chosen(one_long, tmp_path, capsys):
    message = error_of(capsys, *train(one_long, tmp_path / "refused"))
    assert "1 of the 182 train documents" in message
    enough = 1 + max(map(len, stored_ids(one_long, ["train"])))
    assert f"model.length={enough} " in message
    longer = ["--set", f"model.length={2 * enough}"]
    assert status_of("plan", *train(one_long, tmp_path / "refused")[1:], *longer) == 0
    assert status_of(*train(one_long, tmp_path / "run", overlong="skip")) == 0
    result = output_of(capsys, "eval", tmp_path / "run", "nll", "--json")
    assert (result["protocol"]["overlong"], result["protocol"]["rows"]) == ("skip", 19)
    assert RunFolder(tmp_path / "run").finished


@pytest.mark.slow
def test_an_evaluation_is_refused_too_and_gives_no_bits_for_lost_bytes(trained, one_long, capsys):
    command = ["eval", trained("ar"), "nll", "--data", one_long, "--json"]
    assert "1 of the 20 validation documents" in error_of(capsys, *command)
    result = output_of(capsys, *command, "--overlong", "cut")
    assert (result["protocol"]["overlong"], result["protocol"]["rows"]) == ("cut", 20)
    assert result.get("bits_per_byte") is None
