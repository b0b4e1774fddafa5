"""Inputs from which a careless reader would take the wrong text, or too little."""

import json
import os
import re
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_pipeline import ReadOptions, UserError, prepare, train_tokenizer, verify
from data_pipeline.cli import main
from data_pipeline.manifest import read_manifest
from data_pipeline.sources import hub
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import Tally
from data_pipeline.sources.streams import zstd
from data_pipeline.vocabulary import backends
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.data_pipeline.test_sources import COMPRESSORS, LINES, TEXTS, arrow, parquet, read, saved
from tests.support import file_contents, from_hub, stored_ids, write_jsonl

ARCHIVES = [suffix for suffix in COMPRESSORS if suffix]


def forms(folder, records):
    yield saved(folder, "a.jsonl", "\n".join(map(json.dumps, records)))
    yield saved(folder, "a.json", json.dumps(records))
    yield saved(folder, "a.parquet", parquet(pa.Table.from_pylist(records)))


@pytest.mark.parametrize(
    ("record", "listing"),
    [
        ({"name": "c", "messages": [{"content": "Hi"}]}, r"name, messages \(nested"),
        ({"title": "t", "content": ["a", "b"]}, r"title, content \(a list of strings"),
        ({"doc_id": "first", "tokens": [1, 2]}, "doc_id"),
        ({"page": {"URL": "x"}, "n": 1}, r"page\.URL"),
        ({"docId": "a1b2c3x", "n": 1}, "docId"),
        ({"source": "www.a.org/x", "n": 1}, "source"),
        ({"schema": "1.0.0-beta", "n": 1}, "schema"),
        ({"document": "doc_001", "sentences": ["Real."]}, "document, sentences"),
        ({"lang": "en", "turns": []}, "lang, turns"),
    ],
)
def test_a_field_is_not_guessed_where_the_text_could_be_elsewhere(tmp_path, record, listing):
    for path in forms(tmp_path, [record]):
        with pytest.raises(UserError, match=f"--text-field with one of: {listing}"):
            read(path)


def test_values_can_show_that_a_field_is_a_label(tmp_path):
    for name, content in [("a.jsonl", '{"release": "1.0"}'), ("a.csv", "from\nhttps://a.b/c\n")]:
        with pytest.raises(UserError, match="cannot tell"):
            read(saved(tmp_path, name, content))
    for path in forms(tmp_path, [{"source": "https://a.b/c"}, {"source": ""}]):
        with pytest.raises(UserError, match="cannot tell"):
            read(path)


def test_nested_numbers_are_no_rival_for_the_text_but_a_later_text_field_is(tmp_path):
    for path in forms(tmp_path, [{"caption": "A cat.", "boxes": [[1, 2], [3, 4]]}]):
        assert read(path) == ["A cat."]
    records = [{"title": "A title"}] * 40 + [{"title": "A title", "text": "The text."}]
    with pytest.raises(UserError, match="line 41 has a field 'text'"):
        read(write_jsonl(tmp_path / "late.jsonl", records), skip_malformed=True)


def test_a_named_list_is_joined_and_a_named_field_may_come_late(tmp_path):
    for path in forms(tmp_path, [{"id": "x", "lines": ["a", "b"]}]):
        assert read(path, text_field="lines") == ["a\nb"]
    path, tally = write_jsonl(tmp_path / "late.jsonl", [{"id": "x"}] * 40 + ["late"]), Tally()
    assert read(path, text_field="text", skip_malformed=True, tally=tally) == ["late"]
    assert tally.skipped["malformed records"] == 40


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_damage_in_a_later_stream_is_not_the_end_of_the_file(tmp_path, suffix):
    stream = COMPRESSORS[suffix](LINES.encode())
    assert read(saved(tmp_path, f"a.jsonl{suffix}", stream * 2)) == TEXTS * 2
    with_an_empty_one = stream + COMPRESSORS[suffix](b"") + stream
    assert read(saved(tmp_path, f"a.jsonl{suffix}", with_an_empty_one)) == TEXTS * 2
    for content, message in [
        (stream + b"?" + stream[1:] + stream, "damaged"),
        (stream + stream[:3], "damaged"),
        (b"", "is empty"),
        (b"<html>404</html>", "not compressed"),
    ]:
        with pytest.raises(UserError, match=message):
            read(saved(tmp_path, f"a.jsonl{suffix}", content))


def test_damage_in_a_columnar_file_is_noticed(tmp_path):
    with pytest.raises(UserError, match="bytes follow the end"):
        read(saved(tmp_path, "a.arrow", arrow(pa.ipc.new_stream) * 2))
    path = tmp_path / "a.parquet"
    plain = {"compression": None, "write_statistics": False}
    pq.write_table(pa.table({"text": ["hello"]}), path, write_page_checksum=True, **plain)
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello"))
    with pytest.raises(UserError, match="cannot read"):
        read(path)


@pytest.mark.parametrize("bad", [b"\xff", b"\0"])
def test_an_encoding_for_other_files_never_garbles_damaged_utf8(tmp_path, bad):
    saved(tmp_path, "a.txt", "café «CAFÉ»".encode("latin-1"))
    saved(tmp_path, "b.txt", "naïve “word”\n".encode() + bad)
    with pytest.raises(UserError, match=r"a\.txt.*--encoding"):
        read(tmp_path)
    found = read(tmp_path, encoding="latin-1", documents="line", skip_malformed=True)
    assert found == ["café «CAFÉ»", "naïve “word”"]


def test_utf16_without_its_mark_asks_for_the_byte_order(tmp_path):
    path = saved(tmp_path, "a.txt", "plain".encode("utf-16-le"))
    with pytest.raises(UserError, match="--encoding utf-16-le"):
        read(path, encoding="utf-16")
    assert read(path, encoding="utf-16-le") == ["plain"]


def test_every_piece_of_a_file_names_its_lines_rightly(tmp_path, monkeypatch):
    monkeypatch.setattr("data_pipeline.sources.streams._COUNTED_AT_ONCE", 37)
    path, tally = saved(tmp_path, "a.jsonl", ('"good"\r\n' * 9 + "bad\r\n") * 10), Tally()
    read(path, task_bytes=100, skip_malformed=True, tally=tally)
    lines = [int(re.search(r"line (\d+)", note)[1]) for note in tally.notes["skipped"]]
    assert lines == list(range(10, 101, 10))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps({"id": 1, "tags": ["a", "b"]}, indent=2), "spans lines"),
        ("a.csv", 'id,text\n1,"He said "hi" and\nwent, on"\n', "a quote opens"),
        ("a.tsv", 'id\ttext\n1\t"open\n\n2\tmid\tmore\n3\tclose"\n', "quotes join"),
    ],
)
def test_skipping_never_makes_documents_of_fragments(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, name, content), skip_malformed=True)


def test_many_warnings_of_one_kind_hide_no_other(tmp_path, tokenizer, caplog):
    for number in range(12):
        saved(tmp_path, f"in/{number}.csv", "stars,review\n3,Fine.\n")
    saved(tmp_path, "in/z.jsonl", '"good"\nbad')
    reading = ReadOptions(skip_malformed=True)
    made = prepare([tmp_path / "in"], tmp_path / "out", tokenizer, reading=reading, task_bytes=30)
    assert made.skipped["rows that were taken as headers"] == 12
    assert (caplog.text.count("its header"), caplog.text.count("z.jsonl, line 2")) == (10, 1)


def test_a_long_zstd_window_is_read(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = compressor.compress(LINES.encode()) + compressor.flush()
    assert read(saved(tmp_path, "a.jsonl.zst", content)) == TEXTS


@pytest.mark.parametrize("bad", [b"\xff", b"\0", b"x" * 5000], ids=["byte", "nul", "long"])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '\n{"text": "é"}\n{"text": "b?"}\n{"text": "c"}'),
        ("a.json", '[\n"é",\n"b?",\n"c"]'),
        ("a.csv", "text\né\nb?\nc"),
        ("a.txt", "\né\nb?\nc"),
    ],
    ids=["jsonl", "json", "csv", "text"],
)
def test_one_bad_line_is_one_bad_record(tmp_path, monkeypatch, name, form, bad):
    monkeypatch.setattr("data_pipeline.sources.streams.BLOCK_CHARACTERS", 300)
    for module in ("streams", "json_records", "delimited", "records"):
        monkeypatch.setattr(f"data_pipeline.sources.{module}.MAX_RECORD_BYTES", 1000)
    path, tally = saved(tmp_path, name, form.encode().replace(b"?", bad)), Tally()
    with pytest.raises(UserError, match="line 3"):
        read(path, documents="line")
    if name != "a.json" or len(bad) == 1:
        assert read(path, documents="line", skip_malformed=True, tally=tally) == ["é", "c"]
        assert f"{name}, line 3" in tally.notes["skipped"][0]


def test_globs_and_folders_leave_out_the_same_files(tmp_path, caplog):
    folder = tmp_path / "crawl [1]"
    for name in ["README.md", "a.jsonl.md5", "metadata.json", "SHA256SUMS.txt"]:
        saved(folder, name, '{"text": "no"}')
    for name in ["README_zh.md", "LICENSE-DATA.txt", "a.sha256.txt", "dataset-metadata.json"]:
        saved(folder, name, '{"text": "no"}')
    for name in ["__MACOSX/a.txt", "tokenizer/merges.txt", "tokenizer/tokenizer_config.json"]:
        saved(folder, name, '{"text": "no"}')
    saved(folder, "a.jsonl", '{"text": "yes"}')
    assert read(folder) == read(folder / "*") == read(folder / "**/*") == ["yes"]
    assert caplog.text.count("left out 8 of") == 3
    assert read(saved(tmp_path, "part-0", "{}")) == ["{}"]
    assert "part-0. --format" in caplog.text


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("One story.\nAnother.\n", ["One story.", "Another."]),
        ("1,it was the best of times\n0,no\n", ["it was the best of times", "no"]),
        ("Excellent\nIt broke in a day.\n", None),
        (",review\n0,Fine by me.\n", ["Fine by me."]),
        ("stars,Review text\n3,Fine\n", ["Fine"]),
        ("stars,review\n1e3,Fine\nN/A,It broke.\n", ["Fine", "It broke."]),
        ("about 3,It is fine.\n3,Fine\n", None),
        ("N/A,Great\n1,It broke in a day.\n", None),
        ("apple\nbanana\n", None),
        ("Great product\nIt broke in a day.\n", None),
        ("5,Great\n1,It broke in a day.\n", None),
    ],
)
def test_a_first_row_is_a_header_or_data_or_asked_about(tmp_path, content, texts):
    path = saved(tmp_path, "a.csv", content)
    rows = [line.split(",") for line in content.splitlines()]
    if texts is None:
        with pytest.raises(UserError, match="--text-field column1"):
            read(path)
    else:
        assert read(path) == texts
    cells = [row[-1] for row in rows]
    assert read(path, text_field=f"column{len(rows[0])}") == cells
    assert read(path, text_field=cells[0]) == cells[1:]


def test_data_beside_a_tokenizer_is_read_and_other_files_are_counted(
    tmp_path, tokenizer, moons, padded
):
    folder = tmp_path / "in"
    for prepared in (moons, padded):
        shutil.copytree(prepared, folder / prepared.name)
    shutil.copytree(tokenizer, folder / "more")
    write_jsonl(folder / "a.jsonl", ["one"])
    write_jsonl(folder / "more/b.jsonl", ["two"])
    saved(folder, "more/page.html", "<p>three</p>")
    assert read(folder) == read(folder / "**/*.jsonl") == ["one", "two"]
    assert read(folder / "more") == ["two"]
    assert prepare([folder], tmp_path / "out", tokenizer).skipped == {"files of unknown formats": 1}


def test_records_under_an_unknown_name_are_not_taken_for_prose(tmp_path, tokenizer, book):
    path = write_jsonl(tmp_path / "part-0", ["one", "two"])
    with pytest.raises(UserError, match="--format jsonl"):
        prepare([path], tmp_path / "out", tokenizer)
    with pytest.raises(UserError, match=r"--exclude: .*starts with a JSON record"):
        prepare([book], tmp_path / "out", tokenizer, exclude=[path])


def test_the_folder_of_a_run_is_not_prepared_into(tmp_path, book, tokenizer):
    for name in (".lock", "tokenizer.json", "recipe.toml"):
        saved(tmp_path, name, "")
    with pytest.raises(UserError, match="holds other files"):
        prepare([book], tmp_path, tokenizer)


def test_doubtful_tables_are_questioned(tmp_path):
    with pytest.raises(UserError, match="separator ','; pass --format csv"):
        read(saved(tmp_path, "a.tsv", "id,text\n1,Rain.\n"))
    quoted = saved(tmp_path, "b.tsv", 'id\ttext\n1\t"Go\n2\thome"\n')
    with pytest.raises(UserError, match=r"line 2: quotes join 2 rows.*tsv-unquoted"):
        read(quoted)
    assert read(quoted, format="tsv-unquoted") == ['"Go', 'home"']
    assert read(quoted, format="tsv") == ["Go\n2\thome"]


def test_an_input_that_changes_during_a_run_is_read_again(tmp_path, tokenizer, monkeypatch):
    from data_pipeline import job

    path = write_jsonl(tmp_path / "a.jsonl", ["old"] * 40)
    write = job.write_shard

    def write_and_replace(*arguments):
        monkeypatch.setattr(job, "write_shard", write)
        write_jsonl(path, ["new"] * 40)
        os.utime(path, ns=(1, 1))
        return write(*arguments)

    monkeypatch.setattr(job, "write_shard", write_and_replace)
    options = {"task_bytes": 200, "val_fraction": 0}
    with pytest.raises(UserError, match="changed while"):
        prepare([path], tmp_path / "out", tokenizer, **options)
    prepare([path], tmp_path / "out", tokenizer, **options)
    new = load_vocabulary(tokenizer).encode("new").tolist()
    assert [ids[:-1] for ids in stored_ids(tmp_path / "out")] == [new] * 40


@pytest.mark.parametrize("next_share", [0, 1])
def test_a_shard_that_is_lost_between_runs_is_made_again(
    tmp_path, book, tokenizer, packed, next_share
):
    def run(share):
        return prepare([book], tmp_path, tokenizer, task_bytes=50_000, task=(share, 2))

    run(0)
    lost = min(tmp_path.glob("train/*"))
    lost.unlink()
    run(next_share)
    run(1)
    assert verify(tmp_path) == []
    assert file_contents(tmp_path, "*/*.arrow") == file_contents(packed, "*/*.arrow")
    lost.unlink()
    with pytest.raises(UserError, match="is missing"):
        run(0)


def test_sentencepiece_is_fast_and_parses_a_spelled_eos_on_request(tmp_path, book, caplog):
    caplog.set_level("INFO")
    vocabulary = train_tokenizer([book], tmp_path / "t", vocab_size=400, kind="sentencepiece")
    path = write_jsonl(tmp_path / "a.jsonl", ["a</s>b", "plain"])
    for parse in (False, True):
        prepare([path], tmp_path / str(parse), tmp_path / "t", val_fraction=0, parse_special=parse)
        assert (vocabulary.info.eos in stored_ids(tmp_path / str(parse))[0][:-1]) == parse
    assert caplog.text.count("--separator '</s>'") == 1
    assert "slower" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loses"), [("bert-base-uncased", 3), ("t5-small", 2), ("gpt2", 0)]
)
def test_a_long_text_in_parts_has_the_ids_of_the_whole(prose, monkeypatch, name, loses):
    monkeypatch.setattr(backends, "PART_BYTES", 3000)
    vocabulary = load_vocabulary(from_hub(name, "tokenizer.json"))
    texts, sizes = [b"short", (prose[:40_000] + "中文。" * 3000).encode()], []

    def encode(parts):
        sizes.extend(map(len, parts))
        return vocabulary.backend.encode(parts)

    in_parts, whole = backends.encode_in_parts(texts, encode), vocabulary.backend.encode(texts)
    assert [each.tolist() for each in in_parts] == [each.tolist() for each in whole]
    assert max(sizes) < len(texts[1]) / 2
    assert len(vocabulary.losses()) == loses


def test_every_task_reads_the_commit_that_the_first_resolved(tmp_path, tokenizer, monkeypatch):
    """The hub is a stand-in here, whose branch moves on between two shares of the job."""
    import datasets
    import huggingface_hub

    for commit in ("first", "second"):
        for part in "ab":
            saved(tmp_path, f"{commit}/train-{part}.jsonl", json.dumps({"text": commit}))
    heads, load = iter(["first", "second"]), datasets.load_dataset

    def dataset_info(repository, revision):
        return huggingface_hub.DatasetInfo(id=repository, sha=next(heads))

    def load_commit(repository, config, revision, **options):
        return load(str(tmp_path / revision), config, **options)

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_commit)
    for share in (0, 1):
        hub._stream.cache_clear()
        prepare(["hf:a/b"], tmp_path / "out", tokenizer, val_fraction=0, task=(share, 2))
    first, second = stored_ids(tmp_path / "out")
    assert first == second
    assert read_manifest(tmp_path / "out").settings["revisions"] == {"hf:a/b": "first"}


def test_reading_options_are_what_receipts_of_version_0_1_hashed():
    assert list(ReadOptions().settings) == [
        *("format", "encoding", "text_field", "prompt_field"),
        *("documents", "separator", "detokenizer", "skip_malformed"),
    ]


@pytest.mark.parametrize("size", range(1, 9))
def test_an_array_is_read_alike_wherever_a_block_ends(tmp_path, monkeypatch, size):
    monkeypatch.setattr("data_pipeline.sources.streams.BLOCK_CHARACTERS", size)
    path = saved(tmp_path, "a.json", ' [ "a]" , 12.5e3, NaN,\n"\\ud800", "b\\"", ] ')
    assert read(path, skip_malformed=True) == ["a]", 'b"']


def test_a_folder_of_code_gets_one_piece_of_advice_that_works(tmp_path, prose, caplog):
    for number in range(6):
        (folder := tmp_path / f"my code/part{number}").mkdir(parents=True)
        (folder / "a.py").write_text(prose[number * 3000 :][:3000])
    (tmp_path / "my code/notes.md").write_text("A note.")
    find_sources([tmp_path / "my code"], ReadOptions())
    (warning,) = caplog.messages
    pattern, _, form = shlex.split(warning.partition("as text, give ")[2])
    assert len(find_sources([pattern], ReadOptions(format=form))) == 6


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.jsonl", ["--documents", "line"]),
        ("a.jsonl", ["--separator", "###"]),
        ("a.txt", ["--text-field", "text"]),
    ],
)
def test_a_reading_flag_that_no_input_needs_is_refused(tmp_path, tokenizer, capsys, name, flags):
    source = saved(tmp_path, name, LINES)
    command = ["prepare", source, "--out", tmp_path / "out", "--tokenizer", tokenizer]
    assert main([*map(str, command), *flags]) == 2
    assert flags[0] in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
