"""Text that is meant to be held out stays out of training."""

import json
import random
import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline import ReadOptions, UserError, prepare, train_tokenizer, verify
from data_pipeline import preparation as preparing
from data_pipeline.cli import main
from data_pipeline.manifest import SPLITS, read_manifest
from data_pipeline.overlap import overlap
from data_pipeline.paragraphs import LONGEST_PARAGRAPH, SHORTEST_PARAGRAPH, Paragraphs
from tests.data_pipeline.test_preparation import products, texts_in
from tests.data_pipeline.test_sources import saved
from tests.support import write_jsonl


def folder_of(tmp_path, names):
    """Each file's one document is its name."""
    for name in names.split():
        saved(tmp_path / "in", name, json.dumps({"text": name}) if ".json" in name else name)
    return tmp_path / "in"


def names_in(out):
    return [" ".join(texts_in(out, split)) for split in SPLITS]


@pytest.mark.parametrize("pattern", ["", "**/*"])
@pytest.mark.parametrize(
    ("train", "validation", "neither"),
    [
        ("train.jsonl", "test.jsonl", ""),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", ""),
        ("train/a.txt train/test_3.txt", "dev/a.txt", "test/a.txt"),
        ("Corpus_Train.txt", "Corpus_Eval.txt", ""),
        ("corpus.txt the_test_of_time.txt", "valid.txt", ""),
        ("de/train.txt en/train.txt", "de/test.txt en/val.txt", "en/test.txt"),
    ],
)
def test_a_folders_names_decide_its_splits(
    tmp_path, tokenizer, pattern, train, validation, neither
):
    folder = folder_of(tmp_path, f"{train} {validation} {neither}")
    manifest = prepare([folder / pattern], tmp_path / "out", tokenizer, fast=False)
    assert names_in(tmp_path / "out") == [train, validation]
    assert manifest.skipped == ({"files named as held out": 1} if neither else {})


@pytest.mark.parametrize(
    "names",
    [
        "os.py test.py test/test_re.py test_os.py train.py",
        "a.py b.py c.py requirements-dev.txt requirements-test.txt",
        "contest.txt latest.txt testing.md",
    ],
)
def test_source_files_and_other_words_mark_nothing(tmp_path, tokenizer, names):
    flags = {"reading": ReadOptions(format="text"), "val_fraction": 0, "fast": False}
    prepare([folder_of(tmp_path, names)], tmp_path / "out", tokenizer, **flags)
    assert sorted(texts_in(tmp_path / "out", "train")) == sorted(names.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("wiki.test.raw wiki.valid.raw", "nothing to train on"),
        ("a.txt dev_notes.txt", "cannot tell.*dev_notes"),
        ("a.jsonl train_test.jsonl", "cannot tell.*train_test"),
    ],
)
def test_doubtful_names_are_refused_until_a_flag_decides(tmp_path, tokenizer, names, message):
    folder, out = folder_of(tmp_path, names), tmp_path / "out"
    with pytest.raises(UserError, match=message):
        prepare([folder], out, tokenizer)
    with pytest.raises(UserError, match=message):
        train_tokenizer([folder], out, vocab_size=260)
    command = ["prepare", str(folder), "--tokenizer", str(tokenizer), "--no-fast", "--out"]
    assert main([*command, str(out), "--no-split-names", "--val-fraction", "0"]) == 0
    assert names_in(out) == [names, ""]
    assert main([*command, str(tmp_path / "all"), "--val-fraction", "1"]) == 0
    assert names_in(tmp_path / "all") == ["", names]


@pytest.mark.parametrize("names", ["test.txt train.txt", "test/a.txt train/a.txt"])
def test_names_count_when_the_shell_has_expanded_the_folder(tmp_path, tokenizer, names):
    test, train = sorted(folder_of(tmp_path, names).iterdir())
    prepare([test, train], tmp_path / "both", tokenizer)
    assert names_in(tmp_path / "both") == names.split()[::-1]
    prepare([test], tmp_path / "alone", tokenizer)
    assert names_in(tmp_path / "alone") == [names.split()[0], ""]


def test_a_split_flag_divides_the_training_files_alone(tmp_path, tokenizer):
    folder = folder_of(tmp_path, "test.txt train1.txt train2.txt")
    prepare([folder], tmp_path / "out", tokenizer, val_last=1)
    assert names_in(tmp_path / "out") == ["train1.txt", "train2.txt"]


def test_other_inputs_keep_their_share_of_the_validation_split(tmp_path, tokenizer, book, packed):
    folder = folder_of(tmp_path, "test.txt train.txt")
    prepare([folder, book], tmp_path / "out", tokenizer, task_bytes=50_000)
    assert texts_in(tmp_path / "out", "validation") == [*texts_in(packed, "validation"), "test.txt"]


def test_a_tokenizer_learns_nothing_from_a_test_file(tmp_path):
    saved(tmp_path, "in/train.txt", "plain words " * 50)
    saved(tmp_path, "in/test.txt", "zyzzyva " * 500)
    vocabulary = train_tokenizer([tmp_path / "in"], tmp_path / "out", vocab_size=270)
    assert len(vocabulary.encode("zyzzyva")) == 7


PIECES = st.sampled_from([b"\n", b"\n\n", b" ", b"\t", b"a", b"word " * 7, b"long " * 200])


@given(st.lists(st.lists(PIECES, min_size=1, max_size=30).map(b"".join), max_size=4))
def test_paragraphs_are_what_a_plain_loop_finds(passages):
    expected = []
    for number, passage in enumerate(passages):
        for block in map(bytes.strip, re.split(rb"\n\s*\n", passage)):
            parts = block.split(b"\n") if len(block) > LONGEST_PARAGRAPH else [block]
            expected += [(number, p.strip()) for p in parts if len(p.strip()) >= SHORTEST_PARAGRAPH]
    found = Paragraphs.of(passages)
    texts = [found.text[start:end] for start, end in zip(found.starts, found.ends, strict=True)]
    assert list(zip(found.passages, texts, strict=True)) == expected
    assert list(found.hashes()) == [Paragraphs.of([text]).hashes()[0] for text in texts]


def paragraphs(count, lines=1):
    letters = random.Random(0)

    def line():
        return " ".join("".join(letters.choices(string.ascii_letters, k=7)) for _ in range(9))

    return ["\n".join(line() for _ in range(lines)) for _ in range(count)]


def twice_and_shuffled(items):
    return random.Random(1).sample(items * 2, 2 * len(items))


@pytest.mark.parametrize(("gap", "lines"), [("\n\n", 3), ("\n", 1)])
def test_paragraphs_that_all_occur_twice_stay_on_one_side(tmp_path, tokenizer, gap, lines):
    text = gap.join(twice_and_shuffled(paragraphs(1800 // lines, lines)))
    path, out = saved(tmp_path, "a.txt", text), tmp_path / "out"
    for share in (1, 0):
        prepare([path], out, tokenizer, task_bytes=40_000, task=(share, 2))
    train, validation = ("".join(texts_in(out, split)) for split in SPLITS)
    assert set(train.split()).isdisjoint(validation.split())
    assert sorted(train + validation) == sorted(text)
    assert 0.03 < len(validation) / len(text) < 0.07
    assert overlap(out)["share"] < 0.01


def test_a_corpus_too_small_for_a_held_out_passage_is_split_by_paragraph(tmp_path, tokenizer):
    path = saved(tmp_path, "a.txt", "\n\n".join(twice_and_shuffled(paragraphs(40))))
    prepare([path], tmp_path / "out", tokenizer)
    train, validation = ("".join(texts_in(tmp_path / "out", split)) for split in SPLITS)
    assert validation
    assert set(train.split()).isdisjoint(validation.split())


def test_only_the_passages_that_repeat_another_file_return_to_training(tmp_path, tokenizer):
    book = saved(tmp_path, "a.txt", "\n\n".join(paragraphs(1000, lines=4)))
    prepare([book], tmp_path / "alone", tokenizer)
    first, *others = texts_in(tmp_path / "alone", "validation")
    quotation = saved(tmp_path, "b.txt", "As it says:\n\n" + first.split("\n\n")[2])
    prepare([book, quotation], tmp_path / "out", tokenizer, task_bytes=book.stat().st_size)
    assert texts_in(tmp_path / "out", "validation") == others
    expected = [*texts_in(tmp_path / "alone", "train"), first, quotation.read_text()]
    assert texts_in(tmp_path / "out", "train") == expected
    assert verify(tmp_path / "out") == []


def test_a_stop_while_the_text_is_split_again_changes_nothing(tmp_path, tokenizer, monkeypatch):
    path = saved(tmp_path, "a.txt", "\n\n".join(twice_and_shuffled(paragraphs(600, lines=2))))
    run_jobs = preparing.run_jobs

    def stop_after_one(jobs, *arguments):
        if jobs[0].unit == "paragraph":
            run_jobs(jobs[:1], *arguments)
            raise KeyboardInterrupt
        run_jobs(jobs, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(preparing, "run_jobs", stop_after_one)
        prepare([path], tmp_path / "stopped", tokenizer, task_bytes=40_000)
    for name in ("stopped", "whole"):
        prepare([path], tmp_path / name, tokenizer, task_bytes=40_000)
    assert products(tmp_path / "stopped") == products(tmp_path / "whole")


def test_a_folder_that_began_under_earlier_rules_is_not_finished(tmp_path, tokenizer):
    folder, out = folder_of(tmp_path, "a.txt b.txt"), tmp_path / "out"
    prepare([folder], out, tokenizer, val_fraction=0, task_bytes=1, task=(0, 2))
    record = json.loads((out / "preparation.json").read_text())
    del record["split_rules"]
    (out / "preparation.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"earlier rules.*another --out"):
        prepare([folder], out, tokenizer, val_fraction=0, task_bytes=1, task=(1, 2))


def test_two_answers_to_the_last_question_of_a_small_corpus_stay_together(tmp_path, tokenizer):
    records = [{"q": "2+2", "text": "four"}, {"q": "1+1", "text": "2"}, {"q": "2+2", "text": "4"}]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    prepare([source], tmp_path / "out", tokenizer, reading=ReadOptions(prompt_field="q"))
    splits = read_manifest(tmp_path / "out").splits
    assert (splits["train"].documents, splits["validation"].documents) == (1, 2)
