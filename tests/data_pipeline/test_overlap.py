import json

import numpy as np
import pytest

from data_pipeline import ReadOptions, overlap, prepare
from data_pipeline.cli import main
from tests.support import stored_ids, write_jsonl


def windows(documents, eos):
    kept = [ids[:-1] if eos else ids for ids in documents]
    return [tuple(ids[at : at + 13]) for ids in kept for at in range(len(ids) - 12)]


@pytest.mark.parametrize("eos", [True, False])
def test_the_share_is_what_counting_every_window_gives(
    tmp_path, tokenizer, monkeypatch, capsys, eos
):
    monkeypatch.setattr("data_pipeline.windows._AT_ONCE", 50)
    generator = np.random.default_rng(0)
    texts = ["".join(generator.choice(list("\1\2"), generator.integers(1, 60))) for _ in range(150)]
    notice = "This notice is in the books on both sides of the split, word for word. " * 2
    train = write_jsonl(tmp_path / "a.jsonl", [*texts[:100], f"\3{notice}"])
    held = write_jsonl(tmp_path / "b.jsonl", [*texts[100:], f"\4{notice}"])
    prepare(
        [train],
        out := tmp_path / "out",
        tokenizer,
        validation=[held],
        append_eos=eos,
        task_bytes=999,
    )
    prepare([held], tmp_path / "other", tokenizer, val_fraction=0.5)
    seen = set(windows(stored_ids(out, ["train"]), eos))
    expected = np.mean([each in seen for each in windows(stored_ids(out, ["validation"]), eos)])
    assert 0.2 < expected < 0.8
    for flags in ([], ["--against", str(held)], ["--against", str(tmp_path / "other")]):
        assert main(["overlap", str(out), *flags, "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert facts["share"] == expected
        assert notice.startswith(facts["examples"][0]["text"])


def test_raw_text_is_detokenized_as_the_training_text_was(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", ["Well , it 's one ( or two ) , and then more ."])
    reading = ReadOptions(detokenizer="lm1b")
    prepare([path], tmp_path / "out", tokenizer, reading=reading, val_fraction=0)
    assert overlap.overlap(tmp_path / "out", against=[path])["share"] == 1
