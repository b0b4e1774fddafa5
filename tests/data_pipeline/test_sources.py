"""Every ordinary way to store the same documents reads back as those documents."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline import ReadOptions, UserError
from data_pipeline.sources import streams
from data_pipeline.sources.detokenizers import DETOKENIZERS
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import MAX_RECORD_BYTES, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.sources.text import LONGEST_PASSAGE, passages

TEXTS = [f'{n}: "naïve", café;\ttab\n  中文 🙂 \u2028 =1+1 NA' for n in range(40)]
RECORDS = [{"id": n, "url": f"u{n}", "text": text} for n, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(RECORDS)


def read(*inputs, task_bytes=2**26, tally=None, **options):
    reading = ReadOptions(**options)
    tasks = cut_into_tasks(find_sources(inputs, reading), reading, task_bytes)
    return [r.text.decode() for task in tasks for r in read_task(task, reading, tally or Tally())]


def saved(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def delimited(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(
        [RECORDS[0].keys(), *(record.values() for record in RECORDS)]
    )
    return out.getvalue()


def arrow(opener, table=TABLE):
    out = io.BytesIO()
    with opener(out, table.schema) as writer:
        writer.write_table(table, 7)
    return out.getvalue()


def parquet(table=TABLE):
    out = io.BytesIO()
    pq.write_table(table, out, row_group_size=7)
    return out.getvalue()


LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXT_FORMS = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS),
    "a.csv": delimited(","),
    "semicolons.CSV": "sep=;\n" + delimited(";"),
    "a.tsv": delimited("\t"),
}
BINARY_FORMS = {
    "a.parquet": parquet(),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "binary.parquet": parquet(pa.table({"c": pa.array(TEXTS, pa.binary()), "n": range(40)})),
    "nested.parquet": parquet(pa.table({"page": [{"html": text, "n": 1} for text in TEXTS]})),
    "coded.parquet": parquet(pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", TEXT_FORMS | BINARY_FORMS)
def test_each_format_and_compression(tmp_path, name, suffix):
    content = BINARY_FORMS.get(name) or TEXT_FORMS[name].encode()
    path = saved(tmp_path, name + suffix, COMPRESSORS[suffix](content))
    assert read(path) == read(path, task_bytes=300) == TEXTS


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", TEXT_FORMS)
def test_files_as_people_save_them(tmp_path, monkeypatch, name, encoding, line_end):
    monkeypatch.setattr(streams, "BLOCK_CHARACTERS", 37)
    content = f"\n{TEXT_FORMS[name]}\n \n".replace("\n", line_end).encode(encoding)
    assert read(saved(tmp_path, name, content), task_bytes=300) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "file.arrow"])
def test_a_large_file_that_can_seek_becomes_several_tasks(tmp_path, name):
    path, reading = saved(tmp_path, name, BINARY_FORMS.get(name, LINES)), ReadOptions()
    assert len(cut_into_tasks(find_sources([path], reading), reading, 1000)) > 2


WORDS = st.sampled_from(
    ["word", "é中", " ", "\n", "\n\n", "\n \n", "\t", "x" * 3000, "long " * 900]
)


@given(st.lists(WORDS, max_size=60), st.integers(500, 50_000), st.sampled_from(["\n", "\r\n"]))
def test_passages_keep_every_character(tmp_path_factory, parts, task_bytes, line_end):
    text = ("first" + "".join(parts) + "last") * 5
    path = saved(tmp_path_factory.mktemp("text"), "a.txt", text.replace("\n", line_end))
    assert "".join(read(path)) == "".join(read(path, task_bytes=task_bytes)) == text


def test_passages_end_at_blank_lines_and_are_a_few_kilobytes(book, prose):
    documents = read(book)
    assert "".join(documents) == prose
    assert all(
        text.endswith("\n\n") and 2048 <= len(text.encode()) < 8000 for text in documents[:-1]
    )


@pytest.mark.parametrize("text", ["word " * 20_000, "中" * 30_000, "a line\n" * 9000])
def test_text_without_blank_lines_is_still_cut(text):
    documents = [passage.decode() for passage in passages([text.encode()])]
    assert "".join(documents) == text
    assert max(len(document.encode()) for document in documents) <= LONGEST_PASSAGE


@pytest.mark.parametrize("task_bytes", [3, 1000])
def test_other_document_rules(tmp_path, task_bytes):
    path = saved(tmp_path, "a.txt", "one\r\ntwo\r\n<|end|>\r\n\r\nthree")
    for options, expected in [
        ({"documents": "file"}, ["one\ntwo\n<|end|>\n\nthree"]),
        ({"documents": "line"}, ["one", "two", "<|end|>", "three"]),
        ({"separator": "<|end|>"}, ["one\ntwo", "three"]),
        ({"separator": "\n\n"}, ["one\ntwo\n<|end|>", "three"]),
    ]:
        assert read(path, task_bytes=task_bytes, **options) == expected


def test_folders_and_globs_go_in_name_order(tmp_path, caplog):
    for name in ["b/2.txt", "b/1.txt", "a [x].txt", "README.md", ".hidden.txt", "photo.png"]:
        saved(tmp_path, name, name)
    assert read(tmp_path) == ["a [x].txt", "b/1.txt", "b/2.txt"]
    assert "README.md, photo.png" in caplog.text
    assert read(tmp_path / "b/*.txt", tmp_path / "a [x].txt") == ["b/1.txt", "b/2.txt", "a [x].txt"]
    with pytest.raises(UserError, match="twice"):
        read(tmp_path, tmp_path / "b")
    with pytest.raises(UserError, match="does not exist"):
        read(tmp_path / "c*")


@pytest.mark.slow
def test_saved_and_streamed_data_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(
        tmp_path / "saved", num_shards={"train": 3, "test": 1}
    )
    assert read(tmp_path / "saved/train") == TEXTS
    with pytest.raises(UserError, match=r"several splits.*saved/train"):
        read(tmp_path / "saved")

    for name, part in {"train-0": TABLE[:25], "train-1": TABLE[25:], "test-0": TABLE[:2]}.items():
        saved(tmp_path, f"repository/{name}.parquet", parquet(part))
    assert read(f"hf:{tmp_path}/repository") == TEXTS
    assert read(f"hf:{tmp_path}/repository::test") == TEXTS[:2]
    with pytest.raises(UserError, match="cannot stream"):
        read(f"hf:{tmp_path}/repository::absent")


def test_an_unclear_text_field_lists_the_fields(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"question": "q", "meta": {"answer": "a"}, "n": 1}')
    assert read(path, text_field="meta.answer") == ["a"]
    for field, message in [
        (None, r"--text-field with one of: question, meta\.answer"),
        ("text", r"no field 'text'.*question, meta\.answer, n"),
        ("n", "does not hold text"),
    ]:
        with pytest.raises(UserError, match=message):
            read(path, text_field=field)


def test_what_python_writes_beside_the_text_is_read(tmp_path):
    record = {"text": "a", "score": float("nan"), "title": "cut \ud83d", "id": 10**30}
    for name, content in [("a.jsonl", record), ("a.json", [record])]:
        assert read(saved(tmp_path, name, json.dumps(content))) == ["a"]


def test_empty_and_null_text_is_skipped_and_counted(tmp_path):
    lines = ['{"text": null}', "", '{"text": "", "n": NaN}', '\ufeff{"text": " "}', '{"text": "a"}']
    tally = Tally()
    assert read(saved(tmp_path, "a.jsonl", "\n".join(lines)), tally=tally) == ["a"]
    assert tally.skipped == {"empty records": 3, "blank lines": 1}


@pytest.mark.parametrize(
    "line",
    [
        '{"text": "cut',
        '{"text": 5}',
        '{"other": "a"}',
        "[1]",
        '{"text": "\\ud800"}',
        '"a" "b"',
        "[" * 9999,
    ],
)
def test_a_malformed_line_is_named_or_skipped(tmp_path, line):
    path, tally = saved(tmp_path, "a.jsonl", f"{LINES}\n{line}\n{LINES}"), Tally()
    with pytest.raises(UserError, match=r"a\.jsonl, line 42: .*--skip-malformed"):
        read(path, task_bytes=1000)
    assert read(path, skip_malformed=True, tally=tally) == TEXTS + TEXTS
    assert tally.skipped["malformed records"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: 3 cells under 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n3,c\n', "line 2: a quote opens"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.tsv", 'id\ttext\n1\t"Yes," he said\n', "line 2.*tsv-unquoted"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: not a valid JSON array"),
        ("a.json", '[{"text": "a"}', "not a valid JSON array"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', "text follows"),
        ("a.parquet", parquet()[:-9], "cannot read .*a.parquet"),
        ("a.parquet", parquet(pa.table({"text": [b"a", b"caf\xe9"]})), "row 2.*not UTF-8"),
        ("a.arrow", arrow(pa.ipc.new_stream)[:-99], "cannot read"),
        ("a.txt", "plain".encode("utf-16-le"), "a NUL.*--encoding"),
        ("a.zip", b"PK", "archive"),
        *[
            (f"a.txt{s}", COMPRESSORS[s](LINES.encode())[:-20], "cut short")
            for s in COMPRESSORS
            if s
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_broken_files_are_refused_with_their_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, name, content))


def test_another_encoding_is_never_guessed_and_spares_the_utf8_files(tmp_path):
    for encoding in ("latin-1", "utf-8", "utf-16"):
        saved(tmp_path, f"{encoding}.txt", "déjà vu".encode(encoding))
    with pytest.raises(UserError, match=r"latin-1\.txt, line 1.*not UTF-8.*--encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding="latin-1") == ["déjà vu"] * 3


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", "text\n"), ("a.txt", "")],
)
def test_an_oversized_record_is_refused_without_reading_on(tmp_path, name, start):
    # A reader that went on to the end would find the archive cut, and complain of that instead.
    content = gzip.compress(start.encode() + b"x" * (MAX_RECORD_BYTES + 2**23), compresslevel=1)
    path = saved(tmp_path, f"{name}.gz", content[:-9])
    with pytest.raises(UserError, match="limit of 32 MiB"):
        read(path, documents="file")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("wikitext", " = = Bob 's ( 1 @,@ 000 ) = = \n", " == Bob's (1,000) ==\n"),
        ("wikitext", 'a " well @-@ known " fact , 5 ° C', 'a "well-known" fact, 5°C'),
        ("ptb", " it is n't $ N N N <unk> 's 1\\/2 ", "it isn't $1 1 1 ?'s 1/2"),
        ("lm1b", 'He said , " it \'s $ 5 ( net ) " today .', 'He said, "it\'s $5 (net)" today.'),
        ("lm1b", "see http : / / a / b ?", "see http://a/b?"),
        ("lambada", " “Hi” ", '\n"Hi"'),
        ("scientific", "a @-@ b / c .", "a-b/c."),
    ],
)
def test_detokenizers(name, text, expected):
    assert DETOKENIZERS[name](text) == expected
