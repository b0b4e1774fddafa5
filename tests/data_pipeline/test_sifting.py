"""--deduplicate and --exclude, against sets of whole documents and of windows."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from data_pipeline import UserError, finishing, overlap, prepare, sifting, verify
from data_pipeline.cli import main
from data_pipeline.shards import read_shard
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.data_pipeline.test_overlap import windows
from tests.support import stored_ids, write_jsonl

QUESTION = "Natalia sold clips to 48 of her friends in April, and then half as many in May."
SPLITS = [{"val_fraction": 0.2}, {"val_last": 30}, {}]


@pytest.fixture
def inputs(tmp_path):
    generator = np.random.default_rng(0)
    words = [f"{n} " * (1 + n % 7) for n in generator.integers(90, size=250)]
    texts = [f"{text}{QUESTION[:60]}" if text.startswith("1") else text for text in words]
    # The last tasks hold nothing but copies.
    corpus = write_jsonl(tmp_path / "corpus.jsonl", texts + texts[:99])
    return corpus, write_jsonl(tmp_path / "benchmark.jsonl", [QUESTION, "Why?"])


@pytest.mark.parametrize("split", SPLITS)
def test_the_flags_remove_just_those_documents(tmp_path, tokenizer, inputs, split, monkeypatch):
    monkeypatch.setattr("data_pipeline.sifting._SORTED_AT_ONCE", 100)
    corpus, benchmark = inputs
    usual = {"task_bytes": 999, **split}
    plain = prepare([corpus], tmp_path / "plain", tokenizer, **usual)
    everything = stored_ids(tmp_path / "plain", ["train"])
    distinct = list(map(list, dict.fromkeys(map(tuple, everything))))
    assert plain.copied_share == pytest.approx(
        1 - sum(map(len, distinct)) / plain.splits["train"].tokens
    )
    assert plain.copied_share > 0.5

    sought = set(windows([load_vocabulary(tokenizer).encode(QUESTION).tolist()], eos=False))
    for deduplicate, documents in ((False, everything), (True, distinct)):
        out = tmp_path / str(deduplicate)
        made = prepare(
            [corpus], out, tokenizer, deduplicate=deduplicate, exclude=[benchmark], **usual
        )
        clean = [ids for ids in documents if sought.isdisjoint(windows([ids], eos=True))]
        assert stored_ids(out, ["train"]) == clean != documents
        assert sum(made.skipped.values()) == len(everything) - len(clean)
        assert made.splits["validation"] == plain.splits["validation"]
        assert (made.copied_share == 0) == deduplicate
        assert verify(out) == []
        assert overlap.overlap(out, [benchmark])["share"] == 0


def test_both_a_benchmarks_questions_and_its_answers_are_excluded(tmp_path, tokenizer):
    answer = "She sold twenty-four in May, which makes seventy-two clips in all."
    benchmark = write_jsonl(tmp_path / "b.jsonl", [{"question": QUESTION, "answer": answer}])
    corpus = write_jsonl(tmp_path / "c.jsonl", [QUESTION, f"Well. {answer}", "Other text."])
    made = prepare([corpus], tmp_path / "out", tokenizer, val_fraction=0, exclude=[benchmark])
    assert made.splits["train"].documents == 1


def test_overlap_says_where_the_text_lies(tmp_path, tokenizer, inputs):
    corpus, benchmark = inputs
    prepare([corpus], out := tmp_path / "out", tokenizer, task_bytes=300)
    (example,) = overlap.overlap(out, [benchmark])["examples"]
    ids = read_shard(out / example["shard"])[example["row"]]
    assert example["text"] in load_vocabulary(out).decode(ids)


@pytest.mark.slow
def test_any_workers_shares_and_kills_give_the_same_shards(
    tmp_path, tokenizer, inputs, monkeypatch
):
    corpus, benchmark = inputs
    flags = {"deduplicate": True, "exclude": [benchmark], "task_bytes": 999}
    alone = prepare([corpus], tmp_path / "alone", tokenizer, **flags)
    assert prepare([corpus], tmp_path / "workers", tokenizer, workers=2, **flags) == alone
    for share in (2, 0):
        assert prepare([corpus], tmp_path / "shares", tokenizer, task=(share, 3), **flags) is None
    write = finishing.write_json

    def killed(path, content):
        if path.name == "manifest.json":
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(finishing, "write_json", killed)
        prepare([corpus], tmp_path / "shares", tokenizer, task=(1, 3), **flags)
    assert prepare([corpus], tmp_path / "shares", tokenizer, **flags) == alone
    assert verify(tmp_path / "shares") == []


def test_a_shard_that_changes_sides_is_sifted_once_even_after_a_kill(tmp_path, tokenizer, inputs):
    corpus, _ = inputs
    flags = {"deduplicate": True, "val_last": 30}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finishing.shutil, "rmtree", lambda *_, **__: None)
        made = prepare([corpus], out := tmp_path / "out", tokenizer, **flags)
    (out / "manifest.json").unlink()
    assert prepare([corpus], out, tokenizer, **flags) == made
    assert verify(out) == []


def test_the_command_reports_copies_and_refuses_what_it_cannot_do(
    tmp_path, tokenizer, inputs, capsys
):
    corpus, _ = inputs
    command = ["prepare", str(corpus), "--tokenizer", str(tokenizer), "--workers", "1", "--out"]
    assert main([*command, str(tmp_path / "a")]) == 0
    assert "% of the training tokens, which --deduplicate removes" in capsys.readouterr().out
    assert main([*command, str(tmp_path / "a"), "--deduplicate"]) == 2
    assert "deduplicate was None" in capsys.readouterr().err
    short = write_jsonl(tmp_path / "short.jsonl", ["Why?"])
    long = write_jsonl(tmp_path / "long.jsonl", [QUESTION, QUESTION + "!"])
    for source, exclude, message in (
        (corpus, short, "no document of 13 tokens"),
        (corpus, tmp_path / "absent", "--exclude: the input"),
        (long, long, "every training document overlaps"),
    ):
        with pytest.raises(UserError, match=message):
            prepare([source], tmp_path / "b", tokenizer, exclude=[exclude])


def test_the_search_for_copies_takes_under_32_bytes_a_document():
    marks = np.zeros((40, 5000), sifting._MARK)
    marks["hash"] = np.random.default_rng(0).integers(marks.size // 3, size=marks.shape)
    sieve = SimpleNamespace(marks=lambda shard: marks[shard.number])
    shards = [SimpleNamespace(number=number, documents=5000) for number in range(40)]
    parts = [sifting.Part("", shard, chosen=np.ones(5000, bool)) for shard in shards]
    tracemalloc.start()
    sifted = sifting.sift(sieve, parts, deduplicate=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    kept = np.flatnonzero([part.chosen for part in sifted.kept])
    assert kept.tolist() == sorted(np.unique(marks["hash"], return_index=True)[1])
    assert peak < 32 * marks.size
