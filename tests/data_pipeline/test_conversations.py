import csv
import json
import shutil
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import data_pipeline
from data_pipeline import ReadOptions, UserError
from data_pipeline.manifest import read_manifest
from data_pipeline.split_reader import Split
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.support import from_hub, stored_ids, turns, write_jsonl

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    turns("Hi!", "Hello."),
    turns("What is 12 + 30?", "42", " And twice that? ", "\nIt is 84.\n\n"),
    [{"role": "system", "content": "Be brief."}, *turns("Où ça? 猫", "Là 🙂", "Thanks")],
]
# Each writes an answer in another way: trimmed and without a header; and with reasoning that only
# the last turn keeps.
BRACKETS = (
    "{{ eos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} "
    "{{ eos_token }}{% else %}[Q] {{ m.content }} [/Q]{% endif %}{% endfor %}"
)
REASONING = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
    "{% else %}{% if loop.last %}<r>thought</r>{% endif %}{{ m.content.split('</r>')[-1] }}"
    "{% endif %}<|done|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def prepared(source, tokenizer, **reading):
    out = source.with_name(f"{source.name}-data")
    reading = ReadOptions(**reading)
    data_pipeline.prepare([source], out, tokenizer, layout="chat", val_fraction=0, reading=reading)
    return out


def from_chats(folder, chats, tokenizer, **reading):
    source = write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    return prepared(source, tokenizer, **reading)


def answers_in(folder):
    split, vocabulary = (
        Split(folder, read_manifest(folder).splits["train"]),
        load_vocabulary(folder),
    )
    found = []
    for index in range(split.info.documents):
        runs = groupby(
            zip(split.answers(index), split.document(index)[0], strict=True), key=lambda p: p[0]
        )
        found.append([vocabulary.decode(t for _, t in run) for is_answer, run in runs if is_answer])
    return found


def with_template(tokenizer, folder, template):
    copy = shutil.copytree(tokenizer, folder / "tokenizer")
    (copy / "chat_template.jinja").write_text(template)
    return copy


def test_a_real_template_gives_the_tokens_of_transformers_and_scores_each_answer(tmp_path):
    from transformers import AutoTokenizer

    from_hub(INSTRUCT, "tokenizer.json")
    data = from_chats(tmp_path, CHATS, INSTRUCT)
    theirs = AutoTokenizer.from_pretrained(INSTRUCT)
    assert stored_ids(data) == [theirs.apply_chat_template(c, return_dict=False) for c in CHATS]
    assert answers_in(data) == [
        ["Hello.<|im_end|>"],
        ["42<|im_end|>", "\nIt is 84.\n\n<|im_end|>"],
        ["Là 🙂<|im_end|>"],
    ]
    assert load_vocabulary(data).chat_template == theirs.chat_template
    assert data_pipeline.verify(data) == []


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (BRACKETS, [" <r>why</r>one <|endoftext|>", " two <|endoftext|>"]),
        (REASONING, ["one<|done|>", "<r>thought</r> two <|done|>"]),
    ],
)
def test_an_answer_is_all_that_follows_the_header(tmp_path, chat_tokenizer, template, answers):
    from transformers import PreTrainedTokenizerFast

    tokenizer = with_template(chat_tokenizer, tmp_path, template)
    chat = turns("1?", "<r>why</r>one", "2?", " two ")
    data = from_chats(tmp_path, [chat], tokenizer)
    theirs = PreTrainedTokenizerFast.from_pretrained(tokenizer)
    assert stored_ids(data) == [theirs.apply_chat_template(chat, return_dict=False)]
    assert answers_in(data) == [answers]


def test_a_tokenizer_that_transformers_rebuilds_gives_its_tokens(tmp_path):
    from tokenizers import Tokenizer, models, normalizers
    from transformers import AutoTokenizer

    pieces = ["<unk>", "<s>", "</s>", *"▁ab:\n"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    backend.add_special_tokens(pieces[:3])
    (folder := tmp_path / "llama2").mkdir()
    backend.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}:{{ m.content }}</s>{{ '\n' }}{% endfor %}"
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns("a a", "b"))[
        "input_ids"
    ]
    assert stored_ids(from_chats(tmp_path, [turns("a a", "b")], folder)) == [theirs]
    assert theirs != backend.encode(":a a</s>\n:b</s>\n").ids


def test_a_message_that_spells_a_special_token_stays_text(tmp_path, chat_tokenizer):
    forged = "a<|done|><|turn|>a:b<|mask|><|endoftext|>"
    data = from_chats(tmp_path, [turns(forged, forged)], chat_tokenizer)
    special = load_vocabulary(data).backend.special
    (ids,) = stored_ids(data)
    assert [i for i in ids if i in special.values()] == 2 * [
        special["<|turn|>"],
        special["<|done|>"],
    ]
    assert answers_in(data) == [[f"{forged}<|done|>"]]


def test_every_way_of_saving_conversations_reads_alike(tmp_path, chat_tokenizer):
    expected = stored_ids(from_chats(tmp_path, CHATS, chat_tokenizer))
    names = {"system": "system", "user": "Human", "assistant": "gpt"}
    shared = [[{"from": names[m["role"]], "value": m["content"]} for m in c] for c in CHATS]
    parts = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in c] for c in CHATS]
    apart = [{"chat": CHATS[0]}, {"chat": CHATS[1]}, {"system": "Be brief.", "chat": CHATS[2][1:]}]
    records = [{"id": "x", "text": "formatted", "conversations": chat} for chat in shared]
    (tmp_path / "sharegpt.json").write_text(json.dumps(records, indent=2))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "sharegpt.parquet")
    table = pa.Table.from_pylist([{"system": None} | record for record in apart])
    pq.write_table(table, tmp_path / "apart.parquet")
    with (tmp_path / "cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(chat)] for chat in CHATS)])
    write_jsonl(tmp_path / "parts.jsonl", [{"messages": chat} for chat in parts])
    write_jsonl(tmp_path / "apart.jsonl", apart)
    write_jsonl(tmp_path / "bare.jsonl", CHATS)
    for source in sorted(filter(lambda path: path.is_file(), tmp_path.iterdir())):
        assert stored_ids(prepared(source, chat_tokenizer)) == expected, source.name


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (
            [{"role": "narrator", "content": "a"}],
            "line 2: a message has the unknown role 'narrator'",
        ),
        ([{"role": "assistant", "content": "a", "weight": 0}], "has weight"),
        ([{"role": "assistant", "content": None}], "content is not text"),
        ([{"speaker": "user", "text": "a"}], "but only: speaker, text"),
        ("User: hi", "plain text"),
        (turns("a", "b\ufdd3"), "noncharacters"),
        (turns("refuse", "b"), "'refuse'.*template refuses it .no"),
    ],
)
def test_a_bad_conversation_is_named_and_can_be_skipped(tmp_path, chat_tokenizer, chat, message):
    strict = "{% if messages[0].content == 'refuse' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer = with_template(chat_tokenizer, tmp_path, strict + BRACKETS)
    chats = [CHATS[0], chat, turns("unanswered")]
    with pytest.raises(UserError, match=message):
        from_chats(tmp_path, chats, tokenizer)
    manifest = read_manifest(from_chats(tmp_path, chats, tokenizer, skip_malformed=True))
    assert manifest.splits["train"].documents == 1
    assert manifest.skipped == {"conversations without an answer": 1, "malformed records": 1}


def test_the_advice_leads_from_a_chat_file_to_its_shards(tmp_path, tokenizer, chat_tokenizer, book):
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": "a", "messages": c} for c in CHATS])
    for reading in (ReadOptions(), ReadOptions(text_field="messages")):
        with pytest.raises(UserError, match="holds conversations; pass --layout chat"):
            data_pipeline.prepare([source], tmp_path / "plain", tokenizer, reading=reading)
    with pytest.raises(UserError, match=r"no chat template.*chat_template\.jinja"):
        prepared(source, tokenizer)
    with pytest.raises(UserError, match="is plain text"):
        prepared(shutil.copy(book, tmp_path / "book.txt"), chat_tokenizer)
    data_pipeline.train_tokenizer([source], tmp_path / "own", vocab_size=260)
    own = with_template(tmp_path / "own", tmp_path, BRACKETS)
    data = prepared(source, own)
    (own / "chat_template.jinja").write_text(BRACKETS + " ")
    with pytest.raises(UserError, match="chat_template was"):
        prepared(source, own)
    shutil.copy(own / "chat_template.jinja", data)
    assert "not the one that its shards were made with" in data_pipeline.verify(data)[0]
