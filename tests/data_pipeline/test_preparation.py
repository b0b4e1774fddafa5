import json
import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

import data_pipeline
from data_pipeline import ReadOptions, UserError, finishing, job
from data_pipeline.cli import main
from data_pipeline.manifest import SplitInfo, read_manifest
from data_pipeline.presets import PRESETS
from data_pipeline.split_reader import Split
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.support import BIN, file_contents, stored_ids, wait_until, write_jsonl

NUMBERED = [f"document {n}" for n in range(300)]


def texts_in(folder, *splits):
    vocabulary = load_vocabulary(folder)
    return [vocabulary.decode(ids[:-1]) for ids in stored_ids(folder, splits)]


def products(folder):
    return file_contents(folder, "*/*.arrow") | file_contents(folder, "manifest.json")


def test_one_book_gives_both_splits_and_loses_nothing(packed, prose):
    train, validation = texts_in(packed, "train"), texts_in(packed, "validation")
    assert 0 < len(validation) < len(train) / 5
    rest = prose
    while rest:
        rest = rest.removeprefix(
            (train if train and rest.startswith(train[0]) else validation).pop(0)
        )
    assert train == validation == []
    assert sum(split.text_bytes for split in read_manifest(packed).splits.values()) == len(
        prose.encode()
    )


@pytest.mark.slow
def test_datasets_opens_the_shards(packed, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets

    files = str(packed / "train/*.arrow")
    loaded = datasets.load_dataset(
        "arrow", data_files=files, split="train", cache_dir=str(tmp_path)
    )
    assert list(loaded["input_ids"]) == stored_ids(packed, ["train"])


def test_shards_are_mapped_and_not_copied(packed):
    ids = Split(packed, read_manifest(packed).splits["train"]).shard(0).ids
    maps = [
        area for area in psutil.Process().memory_maps(grouped=False) if str(packed) in area.path
    ]
    spans = [[int(end, 16) for end in area.addr.split("-")] for area in maps]
    assert any(low <= ids.ctypes.data < high for low, high in spans)


def test_duplicates_never_straddle_the_default_split(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "in.jsonl", NUMBERED * 3)
    data_pipeline.prepare([source], tmp_path / "out", tokenizer, task_bytes=4000)
    train, validation = (
        texts_in(tmp_path / "out", "train"),
        texts_in(tmp_path / "out", "validation"),
    )
    assert 15 < len(validation) < 90
    assert set(train).isdisjoint(validation)
    assert train == [text for text in NUMBERED * 3 if text not in validation]


def test_two_documents_are_enough_for_both_splits(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "in.jsonl", ["b", "a", "b"])
    data_pipeline.prepare([source], tmp_path / "out", tokenizer)
    assert [texts_in(tmp_path / "out", split) for split in ("train", "validation")] == [
        ["a"],
        ["b", "b"],
    ]


@pytest.mark.parametrize("count", [1, 150, 299])
def test_the_last_documents_are_held_out_across_shards(tmp_path, tokenizer, monkeypatch, count):
    monkeypatch.setattr(job, "BATCH_RECORDS", 10)
    monkeypatch.setattr(job, "SHARD_TOKENS", 200)
    source, out = write_jsonl(tmp_path / "in.jsonl", NUMBERED), tmp_path / "out"
    data_pipeline.prepare([source], out, tokenizer, val_last=count, task_bytes=2000)
    assert texts_in(out, "train") == NUMBERED[:-count]
    assert texts_in(out, "validation") == NUMBERED[-count:]
    assert data_pipeline.verify(out) == []


def test_a_stop_in_the_last_step_is_replayed(tmp_path, tokenizer, monkeypatch):
    source, real = write_jsonl(tmp_path / "in.jsonl", NUMBERED), finishing.write_json

    def die_before_the_manifest(path, content):
        if path.name == "manifest.json":
            raise KeyboardInterrupt
        real(path, content)

    def prepare(name):
        data_pipeline.prepare([source], tmp_path / name, tokenizer, val_last=111, task_bytes=2000)
        return products(tmp_path / name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(finishing, "write_json", die_before_the_manifest)
        prepare("stopped")
    assert prepare("stopped") == prepare("whole")


def test_a_validation_file_inside_the_input_folder_is_not_trained_on(tmp_path, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    held_out = write_jsonl(tmp_path / "b.jsonl", ["three"])
    for _ in range(2):  # The second time, the output lies among the inputs.
        data_pipeline.prepare([tmp_path], tmp_path / "out", tokenizer, validation=[held_out])
    assert texts_in(tmp_path / "out", "train") == ["one", "two"]
    assert texts_in(tmp_path / "out", "validation") == ["three"]


@pytest.fixture(scope="module")
def large(tmp_path_factory, prose, tokenizer):
    """A command with 24 tasks, and what it makes with one worker."""
    folder = tmp_path_factory.mktemp("large")
    source = write_jsonl(
        folder / "in.jsonl", (f"{n} {prose[n * 50 :][:1500]}" for n in range(3000))
    )
    flags = ["--tokenizer", tokenizer, "--task-bytes", 200_000, "--no-fast"]
    command = list(map(str, ["prepare", source, *flags]))
    assert main([*command, "--workers", "1", "--out", str(folder / "out")]) == 0
    return command, products(folder / "out")


def start(command, out, *more, **options):
    arguments = [BIN / "data-pipeline", *command, "--out", out, *more]
    return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **options)


def workers_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_workers_array_tasks_and_the_fast_encoder_give_the_same_bytes(tmp_path, large):
    command, expected = large
    assert start(command[:-1], tmp_path / "two", "--workers", "2").wait() == 0
    assert start(command, tmp_path / "array", "--task", "2/3", "--workers", "1").wait() == 0
    with pytest.raises(UserError, match="not finished"):
        read_manifest(tmp_path / "array")
    rest = [
        start(command, tmp_path / "array", "--task", f"{i}/3", "--workers", "1") for i in (0, 1)
    ]
    assert [process.wait() for process in rest] == [0, 0]
    assert products(tmp_path / "two") == products(tmp_path / "array") == expected


@pytest.mark.parametrize("victim", ["parent", "worker"])
@pytest.mark.slow
def test_after_kill_9_a_rerun_redoes_only_unfinished_tasks(tmp_path, large, victim):
    command, expected = large
    process = start(command, tmp_path, "--workers", "2")
    wait_until(lambda: len(list(tmp_path.glob(".work/*.receipt"))) >= 3)
    workers = workers_of(process)
    os.kill(process.pid if victim == "parent" else workers[0].pid, signal.SIGKILL)
    # stderr ends only once the parent and every worker are gone.
    errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert ("a worker died" in errors) == (victim == "worker")
    assert not (tmp_path / "manifest.json").exists()

    done = [receipt.name[:6] for receipt in tmp_path.glob(".work/*.receipt")]
    kept = {path: path.stat().st_mtime_ns for n in done for path in tmp_path.glob(f"train/{n}-*")}
    assert main([*command, "--workers", "1", "--out", str(tmp_path)]) == 0
    assert products(tmp_path) == expected
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert not list(tmp_path.glob("**/*.tmp"))


@pytest.mark.slow
def test_a_failed_write_is_an_error_and_not_a_finished_folder(tmp_path, large):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start(large[0], tmp_path, "--workers", "2", preexec_fn=limit_file_size)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "File too large" in errors
    assert "Traceback" not in errors
    assert not [*tmp_path.glob("manifest.json"), *tmp_path.glob("train/*.arrow")]


def test_other_settings_into_a_used_folder_are_refused(tmp_path, tokenizer, book):
    source, out = write_jsonl(tmp_path / "in.jsonl", NUMBERED), tmp_path / "out"
    for task in ((0, 2), (1, 2)):  # Unfinished, then finished.
        data_pipeline.prepare([source], out, tokenizer, task=task, task_bytes=2000)
        before = file_contents(out)
        with pytest.raises(UserError, match=r"val_fraction was 0\.05, not 0\.5"):
            data_pipeline.prepare([source], out, tokenizer, val_fraction=0.5, task_bytes=2000)
        with pytest.raises(UserError, match="the inputs differ"):
            data_pipeline.prepare([book], out, tokenizer, task_bytes=2000)
        assert file_contents(out) == before
    with pytest.raises(UserError, match="holds other files"):
        data_pipeline.prepare([source], tmp_path, tokenizer)


@pytest.mark.parametrize("remedy", ["skip", "mend"])
def test_after_bad_input_the_remedy_keeps_the_finished_tasks(tmp_path, tokenizer, remedy):
    inputs, out = [write_jsonl(tmp_path / f"{n}.jsonl", NUMBERED) for n in "ab"], tmp_path / "out"
    inputs[1].write_text('{"text": "last"}\n{broken')
    with pytest.raises(UserError, match=r"b\.jsonl, line 2"):
        data_pipeline.prepare(inputs, out, tokenizer, val_fraction=0, task_bytes=1000)
    first = min(out.glob("train/*"))
    written = first.stat().st_mtime_ns
    if remedy == "mend":
        write_jsonl(inputs[1], ["last"])
    reading = ReadOptions(skip_malformed=remedy == "skip")
    data_pipeline.prepare(inputs, out, tokenizer, val_fraction=0, task_bytes=1000, reading=reading)
    assert texts_in(out, "train") == [*NUMBERED, "last"]
    assert first.stat().st_mtime_ns == written
    assert data_pipeline.verify(out) == []


def test_verify_finds_missing_truncated_altered_and_stray_shards(tmp_path, packed, capsys):
    copy = shutil.copytree(packed, tmp_path / "copy")
    assert main(["verify", str(copy)]) == 0
    missing, truncated, altered = sorted(copy.glob("train/*"))[:3]
    missing.rename(copy / "train/stray.arrow")
    os.truncate(truncated, 500)
    with altered.open("r+b") as file:
        file.seek(2000)
        file.write(b"\xff\xff")
    assert main(["verify", str(copy)]) == 2
    errors = capsys.readouterr().err
    for problem in (
        f"{missing} is missing",
        f"{truncated} is truncated",
        f"{altered} is altered",
        "stray",
    ):
        assert problem in errors
    with pytest.raises(UserError, match="is missing"):
        Split(copy, read_manifest(copy).splits["train"])


def test_inspect_shows_counts_lengths_and_samples(packed, prose, capsys):
    assert main(["inspect", str(packed), "--json"]) == 0
    train, ids = (
        json.loads(capsys.readouterr().out)["splits"]["train"],
        stored_ids(packed, ["train"]),
    )
    assert (train["documents"], train["tokens"]) == (len(ids), sum(map(len, ids)))
    assert train["lengths"]["max"] == max(map(len, ids))
    assert train["samples"][0][:40] in prose
    assert main(["inspect", str(packed)]) == 0
    assert f"{train['tokens']:,} tokens" in capsys.readouterr().out


def test_a_newer_manifest_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 7}')
    with pytest.raises(UserError, match="manifest format version 7"):
        read_manifest(tmp_path)


@pytest.mark.slow
def test_ten_thousand_shards_are_read_within_the_usual_limit_of_open_files(tmp_path, packed):
    manifest = read_manifest(packed)
    first = manifest.splits["validation"].shards[0]
    shards = [first.model_copy(update={"file": f"{n}.arrow"}) for n in range(10_000)]
    for shard in shards:
        os.symlink(packed / first.file, tmp_path / shard.file)
    os.symlink(packed / "manifest.json", tmp_path / "manifest.json")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        split, window = Split(tmp_path, SplitInfo.of(shards)), np.empty(4, np.int64)
        for number in range(1, 10_000):
            split.read_into(window, number * first.tokens - 2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert window.tolist() == split.shard(0).ids[[-2, -1, 0, 1]].tolist()


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_takes_local_files(tmp_path, tokenizer, name):
    preset, out = PRESETS[name], tmp_path / "out"
    records = [{"question": "q", preset["text_field"]: text} for text in NUMBERED]
    command = ["prepare", write_jsonl(tmp_path / "in.jsonl", records), "--preset", name]
    command += ["--val-last", 5] * ("val_last" in preset)
    assert main(list(map(str, [*command, "--tokenizer", tokenizer, "--out", out]))) == 0
    manifest, zero_shot = read_manifest(out), preset.get("val_fraction") == 1
    assert manifest.layout == ("prompted" if name == "tinygsm" else "packed")
    assert (manifest.splits["train"].documents == 0) == zero_shot
    assert {ids[-1] == manifest.tokenizer.eos_id for ids in stored_ids(out)} == {not zero_shot}


def test_raw_wikitext_keeps_its_line_ends(tmp_path, tokenizer):
    (tmp_path / "wiki.raw").write_text(" \n = A = \n \n It is 3 @.@ 5 m . \n")
    command = ["prepare", tmp_path / "wiki.raw", "--preset", "wikitext", "--tokenizer", tokenizer]
    assert main(list(map(str, [*command, "--out", tmp_path / "out"]))) == 0
    stream = np.concatenate(stored_ids(tmp_path / "out"))
    assert load_vocabulary(tokenizer).decode(stream) == " = A =\n It is 3.5 m.\n"
