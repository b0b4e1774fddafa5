import csv
import json
import shutil
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import data_pipeline
import data_pipeline.cli
from data_pipeline import ReadOptions, UserError
from data_pipeline.manifest import read_manifest
from data_pipeline.sources.conversations import conversation_of
from data_pipeline.split_reader import Split
from data_pipeline.vocabulary.chat import ChatTemplate
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.support import from_hub, stored_ids, turns, write_jsonl

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    turns("Hi!", "Hello."),
    turns("What is 12 + 30?", "42", " And twice that? ", "\nIt is 84.\n\n"),
    [{"role": "system", "content": "Be brief."}, *turns("Où ça? 猫", "Là 🙂", "Thanks")],
]


def template_of(answer, asking="", end="<|done|>", opening=""):
    return (
        f"{opening}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n"
        f"{{% if m.role == 'assistant' %}}{answer}{end}{{% else %}}{{{{ m.content }}}}<|done|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
        f"{asking}{{% endif %}}"
    )


BRACKETS = (
    "{{ eos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} "
    "{{ eos_token }}{% else %}[Q] {{ m.content }} [/Q]{% endif %}{% endfor %}"
)
WITHOUT_REASONING = "{{ m.content.split('</think>')[-1] }}"
EMPTY_REASONING = template_of(
    "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}" + WITHOUT_REASONING,
    asking="{% if enable_thinking is false %}<think></think>{% endif %}",
)
TOOLS = template_of(
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
    opening="{% if tools %}{{ tools | tojson }}{% endif %}",
)
# Each rewrites a conversation in one of the ways that published templates do.
TEMPLATES = {
    "trims": BRACKETS,
    "drops reasoning": template_of(WITHOUT_REASONING),
    "opens reasoning": template_of(WITHOUT_REASONING, asking="<think>\n"),
    "adds empty reasoning": EMPTY_REASONING,
    "ends the last apart": template_of(
        "{{ m.content }}", end="{{ eos_token if loop.last else '<|done|>' }}"
    ),
    "ends with nothing": template_of("{{ m.content }}", end=""),
    "moves text to the last question": template_of(
        "{{ m.content }}", opening="{{ 'Now:' if messages[-1].role == 'user' }}"
    ),
}


def prepared(source, tokenizer, **reading):
    out = source.with_name(f"{source.name}-data")
    reading = ReadOptions(**reading)
    data_pipeline.prepare([source], out, tokenizer, layout="chat", val_fraction=0, reading=reading)
    return out


def from_chats(folder, chats, tokenizer, **reading):
    source = write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    return prepared(source, tokenizer, **reading)


def rows_in(folder):
    """Each row's context, and the text of its answer."""
    split = Split(folder, read_manifest(folder).splits["train"])
    decode = load_vocabulary(folder).decode
    rows = []
    for index in range(split.info.documents):
        ids, given = split.document(index)
        assert split.answers(index).tolist() == [0] * given + [1] * (len(ids) - given)
        rows.append((ids[:given].tolist(), decode(ids[given:])))
    return rows


def answers_in(folder):
    return [answer for _, answer in rows_in(folder)]


def contexts_by_transformers(tokenizer, chats, **variables):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(tokenizer)
    return [
        theirs.apply_chat_template(
            chat[:place], add_generation_prompt=True, return_dict=False, **variables
        )
        for chat in chats
        for place, message in enumerate(chat)
        if message["role"] == "assistant"
    ]


def with_template(tokenizer, folder, template):
    copy = shutil.copytree(tokenizer, folder / "tokenizer")
    (copy / "chat_template.jinja").write_text(template)
    return copy


def test_a_real_template_gives_each_answer_the_context_of_transformers(tmp_path):
    from_hub(INSTRUCT, "tokenizer.json")
    data = from_chats(tmp_path, CHATS, INSTRUCT)
    answers = [f"{text}<|im_end|>" for text in ("Hello.", "42", "\nIt is 84.\n\n", "Là 🙂")]
    contexts = contexts_by_transformers(INSTRUCT, CHATS)
    assert rows_in(data) == list(zip(contexts, answers, strict=True))
    assert data_pipeline.verify(data) == []


TEXTS = st.lists(st.sampled_from(["the", " ", "\n", "猫", ":", "a"]), max_size=4).map("".join)
ANSWERS = st.tuples(st.sampled_from(["", "<think>\nwhy\n</think>\n\n"]), TEXTS, st.just("x"), TEXTS)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("are_tags_special", [False, True])
def test_each_answer_follows_its_own_prompt_and_is_whole(
    tmp_path, chat_tokenizer, name, are_tags_special
):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    tokenizer = with_template(chat_tokenizer, tmp_path, TEMPLATES[name])
    backend = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    backend.add_special_tokens(["<think>", "</think>"] if are_tags_special else [])
    backend.save(str(tokenizer / "tokenizer.json"))
    theirs = PreTrainedTokenizerFast.from_pretrained(tokenizer)
    vocabulary = load_vocabulary(tokenizer)
    template = ChatTemplate(vocabulary)

    @given(st.lists(st.tuples(TEXTS, ANSWERS.map("".join)), min_size=1, max_size=3))
    def check(pairs):
        chat = turns(*(text for question, answer in pairs for text in (f"q{question}", answer)))
        examples = list(template.examples(conversation_of(chat)))
        assert len(examples) == len(pairs)
        for number, (context, answer) in enumerate(examples):
            *before, said = chat[: 2 * number + 2]
            asked = theirs.apply_chat_template(before, add_generation_prompt=True)["input_ids"]
            assert context == asked
            assert [token for token in answer if token in template.stop_ids] == answer[-1:]
            assert said["content"] in vocabulary.decode(context + answer).rpartition("q")[2]
            # A chat that writes this answer goes on as the data does.
            remembered = template.message_of(template.answer_text(answer))
            onward = [conversation_of([*before, each, *turns("q")]) for each in (said, remembered)]
            assert template.prompt(onward[0]) == template.prompt(onward[1])
            given, scored = template.scored(
                template.prompt(conversation_of(before)), said["content"]
            )
            assert given[: len(context)] == context
            whole = vocabulary.decode(given + scored + template.closing)
            assert whole == vocabulary.decode(context + answer)

    check()


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("adds empty reasoning", "<think>why</think>so<|done|>"),
        ("opens reasoning", "why\n</think>\n\nso<|done|>"),
        ("drops reasoning", "<think>\nwhy\n</think>\n\nso<|done|>"),
    ],
)
def test_reasoning_in_a_field_is_learned(tmp_path, chat_tokenizer, name, written):
    question, answer = turns("a", "so")
    records = [
        {"messages": [question, answer | {"reasoning_content": "why"}]},
        {"messages": [question, answer | {"thinking": "why"}]},
        {"question": "a", "reasoning": "why", "answer": "so"},
    ]
    tokenizer = with_template(chat_tokenizer, tmp_path, TEMPLATES[name])
    data = prepared(write_jsonl(tmp_path / "in.jsonl", records), tokenizer)
    assert answers_in(data) == 3 * [written]

    template = ChatTemplate(load_vocabulary(data))
    chat = [*records[0]["messages"], *turns("c", "d")]
    first, second = template.examples(conversation_of(chat))
    replayed = [question, template.message_of(template.answer_text(first.answer)), chat[2]]
    assert template.begun(template.prompt(conversation_of(replayed))) == second.context


def test_switches_and_the_date_go_with_the_template(tmp_path, chat_tokenizer):
    template = "{{ strftime_now('%d %b %Y') }}" + EMPTY_REASONING
    tokenizer = with_template(chat_tokenizer, tmp_path, template)
    source = write_jsonl(tmp_path / "in.jsonl", [{"messages": CHATS[0]}])

    def first_row(out, tokenizer, *switches):
        flags = [part for each in switches for part in ("--template-set", each)]
        command = ["prepare", source, "--layout", "chat", "--tokenizer", tokenizer, *flags]
        assert data_pipeline.cli.main([*map(str, command), "--out", str(tmp_path / out)]) == 0
        # Whoever takes the stored tokenizer asks in the same way.
        ((context, answer),) = rows_in(tmp_path / out)
        assert [context] == contexts_by_transformers(tmp_path / out, CHATS[:1])
        return load_vocabulary(tmp_path / out).decode(context), answer

    asked = "<|turn|>user\nHi!<|done|><|turn|>assistant\n"
    assert first_row("a", tokenizer) == (f"26 Jul 2024{asked}", "<think></think>Hello.<|done|>")
    switched = (f"03 Feb 2031{asked}<think></think>", "Hello.<|done|>")
    assert (
        first_row("b", tmp_path / "a", "enable_thinking=False", "strftime_now=2031-02-03")
        == switched
    )
    assert first_row("c", tmp_path / "b") == switched
    stored = read_manifest(tmp_path / "b").settings["template_set"]
    assert stored == {"enable_thinking": False, "strftime_now": str(date(2031, 2, 3))}
    with pytest.raises(UserError, match="no switch 'enable_thinkng'"):
        data_pipeline.prepare(
            [source], tmp_path / "d", tokenizer, layout="chat", template_set={"enable_thinkng": 0}
        )


def test_tools_their_calls_and_their_results_reach_the_template(tmp_path, chat_tokenizer):
    weigh = {"name": "weigh", "description": "Weighs a <|done|> cow"}
    tools = [{"type": "function", "function": weigh}]
    call = {"name": "weigh", "arguments": {"cow": "Daisy"}}
    question, answer = turns("How heavy?", "Very.")

    def chat(function):
        calls = [{"type": "function", "function": function}]
        calling = {"role": "assistant", "content": None, "tool_calls": calls}
        return [question, calling, {"role": "tool", "content": "600"}, answer]

    shared = ["human", "How heavy?", "function_call", json.dumps(call), "observation", "600"]
    shared += ["gpt", "Very."]
    shared = [{"from": a, "value": b} for a, b in zip(shared[::2], shared[1::2], strict=True)]
    records = [
        {"tools": tools, "messages": chat(call)},
        {"tools": tools, "messages": chat(call | {"arguments": json.dumps(call["arguments"])})},
        {"tools": json.dumps([weigh]), "conversations": shared},
    ]
    tokenizer = with_template(chat_tokenizer, tmp_path, TOOLS)
    data = prepared(write_jsonl(tmp_path / "in.jsonl", records), tokenizer)
    first, second = rows_in(data)[:2]
    assert rows_in(data) == 3 * [first, second]
    assert (first[1], second[1]) == (f"{json.dumps(call)}<|done|>", "Very.<|done|>")
    vocabulary = load_vocabulary(data)
    assert vocabulary.decode(second[0]) == (
        f"{json.dumps(tools)}<|turn|>user\nHow heavy?<|done|><|turn|>assistant\n{first[1]}"
        "<|turn|>tool\n600<|done|><|turn|>assistant\n"
    )
    assert second[0].count(vocabulary.backend.special["<|done|>"]) == 3
    pq.write_table(pa.Table.from_pylist(records[:1]), tmp_path / "in.parquet")
    assert rows_in(prepared(tmp_path / "in.parquet", tokenizer)) == [first, second]
    refused = [
        ({"tools": tools, "messages": turns("Can you weigh it?", "Yes.")}, "its tools"),
        ({"messages": chat(call)}, "call of weigh"),
        ({"prompt": chat(call)[:3], "completion": [answer]}, "call of weigh"),
        ({"messages": CHATS[0], "chat_template_kwargs": {"role": "a poet"}}, "not read .*'role'"),
    ]
    for record, message in refused:
        with pytest.raises(UserError, match=message):
            prepared(write_jsonl(tmp_path / "other.jsonl", [record]), chat_tokenizer)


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
    assert stored_ids(from_chats(tmp_path, [turns("a a", "b")], folder)) == [theirs[:-1]]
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
    assert answers_in(data) == [f"{forged}<|done|>"]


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
    (tmp_path / "array.jsonl").write_text(json.dumps(records))
    (tmp_path / "indented.jsonl").write_text(json.dumps(records, indent=2))
    for source in sorted(filter(lambda path: path.is_file(), tmp_path.iterdir())):
        assert stored_ids(prepared(source, chat_tokenizer)) == expected, source.name


def test_every_form_of_a_question_and_its_answer_reads_alike(tmp_path, chat_tokenizer):
    system = {"role": "system", "content": "Be brief."}
    question, answer = turns("Add.\n\n1, 2", "3")
    expected = stored_ids(from_chats(tmp_path, [[system, question, answer]], chat_tokenizer))
    text = question["content"]
    forms = [
        ({"prompt": [question], "completion": [answer]}, {}),
        ({"prompt": str([question]), "completion": str([answer])}, {}),
        ({"messages": [json.dumps(question), json.dumps(answer)]}, {}),
        ({"prompt": text, "completion": "3"}, {}),
        (
            {
                "instruction": "Add.",
                "input": "1, 2",
                "output": "3",
                "text": "Be brief. Task: Add. Input: 1, 2 Output: 3",
            },
            {},
        ),
        ({"instruction": text, "input": "", "output": "3", "id": "a1"}, {}),
        ({"Question": text, "Answer": 3}, {}),
        ({"prompt": text, "messages": [question, answer]}, {}),
        ({"q": text, "a": "3"}, {"prompt_field": "q", "text_field": "a"}),
    ]
    for number, (record, reading) in enumerate(forms):
        record = record | {"system": "Be brief."}
        source = write_jsonl(tmp_path / f"{number}.jsonl", [record])
        pq.write_table(pa.Table.from_pylist([record]), source.with_suffix(".parquet"))
        cells = [each if isinstance(each, str) else json.dumps(each) for each in record.values()]
        with source.with_suffix(".csv").open("w", newline="") as file:
            csv.writer(file).writerows([record, cells])
        for suffix in (".jsonl", ".parquet", ".csv"):
            data = prepared(source.with_suffix(suffix), chat_tokenizer, **reading)
            assert stored_ids(data) == expected, (record, suffix)


def test_an_answer_that_is_switched_off_or_in_the_prompt_is_only_given(tmp_path, chat_tokenizer):
    chat = turns("1?", "wrong", "2?", "right")
    records = [
        {"messages": [chat[0], chat[1] | {"weight": 0}, chat[2], chat[3] | {"weight": 1.0}]},
        {"messages": [chat[0], chat[1] | {"train": False}, *chat[2:]]},
        {"prompt": chat[:3], "completion": chat[3:]},
    ]
    data = prepared(write_jsonl(tmp_path / "in.jsonl", records), chat_tokenizer)
    context = contexts_by_transformers(chat_tokenizer, [chat])[1]
    assert rows_in(data) == 3 * [(context, "right<|done|>")]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("layout", "name", "value"),
    [
        ("chat", "history", [["a", "b"]]),
        ("chat", "label", False),
        ("chat", "notes", "It is only true on a Sunday."),
        ("chat", "images", ["a.png"]),
        ("prompted", "input", "1"),
        ("prompted", "system", "Lie."),
    ],
)
def test_a_field_that_could_matter_is_named_and_refused(
    tmp_path, chat_tokenizer, caplog, suffix, layout, name, value
):
    record = {"id": "x", "question": "1 + 1?", "answer": "2", name: value}
    source = write_jsonl(tmp_path / "in.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), source.with_suffix(".parquet"))

    def prepare(*ignored):
        reading = ReadOptions(prompt_field="question", text_field="answer", ignore_fields=ignored)
        inputs = [source.with_suffix(suffix)]
        data_pipeline.prepare(
            inputs, tmp_path / "data", chat_tokenizer, layout=layout, reading=reading
        )

    with pytest.raises(UserError, match=f"1: it has '{name}'.*--ignore-field {name}"):
        prepare()
    prepare(name)
    assert "the field 'id' is not used" in caplog.text


def test_a_conversation_and_those_that_begin_like_it_share_a_split(tmp_path, chat_tokenizer):
    chats = [
        turns(f"Is {n} a prime?", "a", *more) for n in range(40) for more in ([], ["and?", "b"])
    ]
    source = write_jsonl(tmp_path / "in.jsonl", chats)
    for name, flags in {"share": {"val_fraction": 0.5}, "last": {"val_last": 4}}.items():
        data_pipeline.prepare([source], tmp_path / name, chat_tokenizer, layout="chat", **flags)
        train, held_out = (stored_ids(tmp_path / name, [each]) for each in ("train", "validation"))
        assert held_out
        assert not [row for row in held_out if row in train]
    assert len(held_out) == 6


@pytest.mark.parametrize(
    ("opening", "count", "fraction", "answers"),
    [
        (turns("Hi", "Hello"), 60, 0.5, range(40, 80)),
        (turns("", "Hello")[1:], 60, 0.5, range(20, 40)),
        ([], 0, None, [2]),
    ],
)
def test_a_shared_greeting_or_a_tiny_corpus_splits_whole_conversations(
    tmp_path, chat_tokenizer, opening, count, fraction, answers
):
    chats = [[*opening, *turns(f"Is {n} a prime?", "a")] for n in range(count)]
    chats = chats or [turns(f"Is {n} a prime?", "a", "And?", "b") for n in range(2)]
    source = write_jsonl(tmp_path / "in.jsonl", chats)
    manifest = data_pipeline.prepare(
        [source], tmp_path / "data", chat_tokenizer, layout="chat", val_fraction=fraction
    )
    assert manifest.splits["validation"].documents in answers


def test_a_sibling_of_nested_fields_is_refused(tmp_path, chat_tokenizer):
    record = {"qa": {"question": "a", "answer": "b", "context": "c"}}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "in.parquet")
    reading = ReadOptions(prompt_field="qa.question", text_field="qa.answer")
    for source in (write_jsonl(tmp_path / "in.jsonl", [record]), tmp_path / "in.parquet"):
        with pytest.raises(UserError, match=r"has 'qa\.context'"):
            data_pipeline.prepare([source], tmp_path / "data", chat_tokenizer, reading=reading)


def test_a_listed_token_that_is_only_a_piece_is_found_in_a_chat(tmp_path, chat_tokenizer):
    folder = shutil.copytree(chat_tokenizer, tmp_path / "tokenizer")
    spec = json.loads((folder / "tokenizer.json").read_text())
    listed = {
        each["id"]: {"content": each["content"], "special": True} for each in spec["added_tokens"]
    }
    spec["model"]["vocab"] |= {each["content"]: index for index, each in listed.items()}
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"added_tokens": []}))
    config = {"added_tokens_decoder": listed, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    contexts = [context for context, _ in rows_in(from_chats(tmp_path, CHATS, folder))]
    assert contexts == contexts_by_transformers(folder, CHATS)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (
            [{"role": "narrator", "content": "a"}],
            "line 2: a message has the unknown role 'narrator'",
        ),
        ([{"role": "assistant", "content": "a", "weight": 0.5}], "has weight = 0.5"),
        ([*turns("a"), {"role": "assistant", "content": "b", "audio": "c"}], "has 'audio'"),
        ([{"role": "tool", "content": "7"}, *turns("a", "b")], "leaves out a tool message"),
        ([turns("a")[0] | {"name": "Ada"}, turns("a", "b")[1]], "leaves out a speaker's name"),
        (turns("a", [{"type": "text", "text": "b", "train": False}]), "has 'train'"),
        ([{"role": "assistant", "tool_calls": [{"function": "f"}]}], "not an object with a name"),
        ([{"role": "assistant", "content": None}], "content is not text"),
        ([{"speaker": "user", "text": "a"}], "but only: speaker, text"),
        ("User: hi", "plain text"),
        (turns("a", "b\ufdd3"), "noncharacters"),
        (turns("refuse", "b"), "'refuse'.*template refuses it .no"),
    ],
)
def test_a_bad_conversation_is_named_and_can_be_skipped(tmp_path, chat_tokenizer, chat, message):
    strict = "{% if messages[0].content == 'refuse' %}{{ raise_exception('no') }}{% endif %}"
    without_tools = BRACKETS.replace("in messages", "in messages if m.role != 'tool'")
    tokenizer = with_template(chat_tokenizer, tmp_path, strict + without_tools)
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
