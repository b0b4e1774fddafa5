import io
import json
import random
import shutil

import numpy as np
import pytest

import data_pipeline
import pretrain
from data_pipeline.manifest import SplitInfo, read_manifest
from data_pipeline.shards import Documents, write_shard
from pretrain.data.batches import Corpus, Rows
from pretrain.data.layouts import FILLER, GIVEN, TEXT, Chat
from pretrain.formats.run_folder import RunFolder
from pretrain.network.config import CAUSAL, FULL, Pattern
from pretrain.planning.training_data import row_use
from tests.pretrain.report.pages import report
from tests.support import (
    SMALL,
    error_of,
    output_of,
    status_of,
    turns,
    write_harness_tasks,
    write_jsonl,
)

LENGTH = 32
LETTERS = "bcdefg"


@pytest.fixture(scope="module")
def chats(tmp_path_factory, chat_tokenizer):
    """The second answer is the letter of the first question."""
    folder, draw = tmp_path_factory.mktemp("chats"), random.Random(0)
    records = []
    for _ in range(600):
        letter, other = draw.choice(LETTERS), draw.choice("0123456789")
        chat = turns(letter + other, "k", "?", letter)
        # The first answer is easy, so few rows are spent on it.
        chat[1]["weight"] = draw.choice([0, 0, 0, 1])
        records.append({"messages": chat})
    source = write_jsonl(folder / "in.jsonl", records)
    data_pipeline.prepare([source], folder / "data", chat_tokenizer, layout="chat", val_last=32)
    return folder / "data"


@pytest.fixture(scope="module")
def runs(chats, tmp_path_factory):
    settings = {"model": {"width": 32, "heads": 2, "length": LENGTH}, "validation.count": 1}
    folder = tmp_path_factory.mktemp("runs")
    return {
        recipe: pretrain.train(
            recipe=recipe,
            preset="tuned",
            data=chats,
            flops=2.5e10,
            out=folder / recipe,
            settings=settings,
        ).path
        for recipe in ("mdlm", "bd3lm", "ar")
    }


def test_only_answers_are_predicted_and_nothing_shows_where_the_last_one_ends(chats):
    layout = Chat(length=9, bos=0, eos=0, pad=0)
    ids, is_answer = np.arange(1, 8), np.array([0, 1, 0, 0, 1, 1, 0])
    row = layout.conversation(ids, is_answer)
    assert row.ids.tolist() == [1, 2, 3, 4, 5, 6, 0, 0, 0]
    assert row.roles.tolist() == [GIVEN, TEXT, GIVEN, GIVEN, TEXT, TEXT, FILLER, FILLER, FILLER]
    cut = Chat(length=4, bos=0, eos=0, pad=0).conversation(ids, is_answer)
    assert cut.roles.tolist() == [GIVEN, TEXT, GIVEN, GIVEN]

    corpus = Corpus([chats], [], LENGTH, score_frame=False)
    batch = Rows(corpus, "train", seed=0).read(np.arange(20))
    assert set(batch.text.sum(1).tolist()) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mdlm", "bd3lm", "ar"])
def test_the_second_turn_is_answered_from_the_first(runs, recipe, tmp_path, capsys, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    assert status_of("export", runs[recipe], "--out", tmp_path / "hf") == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    exported = AutoModel.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    chat = ["sample", runs[recipe], "--chat", "--temperature", 0, "--json"]
    for letter in LETTERS[:3]:
        said = output_of(capsys, *chat, "--prompt", f"{letter}1", "--prompt", "?")
        assert [each["text"] for each in said] == ["k", letter]
        inputs = tokenizer.apply_chat_template(
            turns(f"{letter}1", "k", "?"), add_generation_prompt=True, return_tensors="pt"
        )
        written = exported.generate(**inputs, do_sample=False, max_new_tokens=3)[0]
        assert written.tolist() == said[1]["ids"][: len(written)]
        assert tokenizer.decode(written[inputs["input_ids"].shape[1] :]) == f"{letter}<|done|>"
    if recipe == "ar":
        assert said[1]["network_calls"] == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("g2\n\n?\n"))
    assert [each["text"] for each in output_of(capsys, *chat, "--max-new-tokens", 4)] == ["k", "g"]

    model = pretrain.load(runs[recipe])
    right, wrong = model.nll(["c", "d"], prompt=turns("c1", "k", "?"), draws=8)
    assert right < 1 < wrong
    both = model.generate(prompt=["c1", turns("e1", "k", "?")], temperature=0)
    assert [sample.text for sample in both] == ["k", "e"]


@pytest.mark.slow
def test_the_harness_asks_in_the_template(runs, tmp_path, capsys, monkeypatch):
    from pretrain.objectives.answer_scoring import CausalScorer

    asked = []
    real = CausalScorer.scores
    monkeypatch.setattr(CausalScorer, "scores", lambda s, r: asked.extend(r) or real(s, r))
    flags = write_harness_tasks(tmp_path, questions=1)
    found = output_of(capsys, "eval", runs["ar"], "downstream", *flags, "--json")
    assert len(found["results"]) == 3
    decode = pretrain.load(runs["ar"]).vocabulary.decode
    pairs = {(decode(context), decode(answer)) for context, answer in asked}
    assert ("<|turn|>u:Q0: <|done|><|turn|>a:", "the a") in pairs


@pytest.mark.slow
def test_all_methods_are_scored_on_the_same_answers_and_ranked_together(runs, tmp_path, capsys):
    report(tmp_path / "page", *runs.values(), "--samples", 1)
    assert "Ranked apart" not in capsys.readouterr().out
    assert {RunFolder(run).summary()["later_tokens_in_sight"] for run in runs.values()} == {0}


def test_a_row_with_several_answers_gives_a_diffusion_model_no_bound(chats, tmp_path):
    """Version 0.3.0 stored a conversation as one document."""
    old = shutil.copytree(chats, tmp_path / "old")
    manifest = read_manifest(old)
    is_answer = np.array([0, 1, 0, 1, 0], np.uint8)
    sizes = np.array([1])
    document = Documents(np.arange(5, dtype=np.uint16), np.array([0, 5]), sizes, sizes, is_answer)
    manifest.splits["validation"] = SplitInfo.of([write_shard(old, "validation/0.arrow", document)])
    (old / "manifest.json").write_text(manifest.model_dump_json())
    corpus = Corpus([old], [], LENGTH, score_frame=False)
    patterns = (CAUSAL, Pattern("blocks", 4), FULL)
    assert list(map(corpus.later_tokens_in_sight, patterns)) == [0, 3, LENGTH - 1]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mdlm", "ar"])
def test_a_chat_that_outgrows_the_row_drops_its_oldest_turns(runs, recipe, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("b1\n?\nc2\n?\nd3\n"))
    assert status_of("sample", runs[recipe], "--chat", "--temperature", 0, "--json") == 0
    printed = capsys.readouterr()
    rows = [
        pretrain.load(runs[recipe]).vocabulary.decode(s["ids"]) for s in json.loads(printed.out)
    ]
    assert [row[len("<|turn|>u:") :][:2] for row in rows[:2]] == ["b1", "b1"]
    assert len(rows) == 5
    assert "u:d3" in rows[-1]
    assert "u:b1" not in rows[-1]
    assert "oldest 2 turns are dropped" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mdlm", "ar"])
def test_an_eos_that_closes_a_turn_does_not_hide_the_question(
    chat_tokenizer, book, tmp_path, recipe
):
    from transformers import AutoModel, AutoTokenizer

    data_pipeline.prepare([book], tmp_path / "data", chat_tokenizer, eos_token="<|done|>")
    settings = SMALL | {"data.within_documents": True, "budget.steps": 4, "model.length": 32}
    run = pretrain.train(
        recipe=recipe, data=tmp_path / "data", out=tmp_path / "r", settings=settings
    )
    model = pretrain.load(run)
    first, second = (model.nll("k", prompt=turns(question), draws=2) for question in "bc")
    assert first != second
    assert model.network.config.document_edge is not None
    assert status_of("export", run.path, "--out", tmp_path / "hf") == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    exported = AutoModel.from_pretrained(tmp_path / "hf", trust_remote_code=True)

    def last_logits(text):
        return exported(**tokenizer(text, return_tensors="pt")).logits[0, -1]

    asked = [f"<|turn|>u:{question}<|done|><|turn|>a:" for question in "bc"]
    assert not last_logits(asked[0]).equal(last_logits(asked[1]))
    inputs = tokenizer.apply_chat_template(
        turns("b"), add_generation_prompt=True, return_tensors="pt"
    )
    how = {"do_sample": False} if recipe == "ar" else {"seed": 0, "steps": 32}
    written = exported.generate(**inputs, max_new_tokens=8, **how)[0].tolist()
    (sample,) = model.generate(prompt=turns("b"), temperature=0 if recipe == "ar" else None)
    assert written == sample.ids[: len(written)]
    assert last_logits("b<|done|>a").equal(last_logits("c<|done|>a"))


def test_only_answers_count_as_lost(tmp_path, chat_tokenizer):
    chats = [{"messages": turns(str(n), "k", 50 * "unanswered ")} for n in range(9)]
    source = write_jsonl(tmp_path / "in.jsonl", chats)
    data_pipeline.prepare([source], tmp_path / "data", chat_tokenizer, layout="chat", val_last=1)
    assert row_use(Corpus([tmp_path / "data"], [], 16, score_frame=False)).cut == 0
    with pytest.raises(pretrain.UserError, match=r"lose 50\.0% .*; 10$"):
        Corpus([tmp_path / "data"], [], 9, score_frame=False).require_whole_documents("train", str)


def test_a_chat_needs_a_template(trained, capsys):
    assert "no chat template" in error_of(
        capsys, "sample", trained("ar"), "--chat", "--prompt", "a"
    )
    with pytest.raises(pretrain.UserError, match="no chat template"):
        pretrain.load(trained("ar")).generate(prompt=turns("a"))
