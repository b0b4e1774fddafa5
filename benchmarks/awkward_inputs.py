"""Time and peak memory of the data commands on inputs that are large in an awkward way.

Usage: python benchmarks/awkward_inputs.py TEXT [CASE...]
TEXT is some prose in UTF-8. BERT's tokenizer comes from the hub.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.manifest import MANIFEST, SplitInfo, read_manifest
from data_pipeline.shards import Documents, offsets_of, read_shard, write_shard
from data_pipeline.stored import write_json

# GPT-2's tokens hold about this many bytes of English.
BYTES_A_TOKEN = 4.1


def measure(label: str, *arguments: object) -> None:
    command = [sys.executable, "-m", "data_pipeline", *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    seconds = usage.ru_utime + usage.ru_stime
    wall = time.perf_counter() - start
    print(f"{label}: {seconds:.1f} s of CPU, {wall:.1f} s in all, {usage.ru_maxrss / 1e6:.2f} GB")


def prepare(label: str, folder: Path, *arguments: object) -> None:
    measure(label, "prepare", *arguments, "--out", tempfile.mkdtemp(dir=folder), "--workers", 1)


def repeated(text: str, size: int) -> str:
    return (text * (size // len(text) + 1))[:size]


def long_document(text: str, folder: Path) -> None:
    (path := folder / "long.txt").write_text(repeated(text, 30 * 10**6))
    flags = ["--documents", "file", "--val-fraction", 0, "--tokenizer", "bert-base-uncased"]
    prepare("one document of 30 MB, with BERT's tokenizer", folder, path, *flags)


def long_rows(text: str, folder: Path) -> None:
    path = folder / "rows.parquet"
    # In a process of its own, since a child's peak memory starts at its parent's.
    if os.fork() == 0:
        rows = [f"{n} {repeated(text, 2 * 10**6)}" for n in range(100)]
        pq.write_table(pa.table({"text": rows}), path)
        os._exit(0)
    os.wait()
    prepare("200 MB of Parquet in one row group", folder, path, "--tokenizer", "gpt2")


def many_files(text: str, folder: Path) -> None:
    for count in (5_000, 10_000):
        inputs, held_out = (folder / f"{name}-{count}" for name in ("train", "validation"))
        for side in (inputs, held_out):
            side.mkdir()
            for number in range(count):
                (side / f"{number}.txt").write_text(text[number : number + 200])
        label = f"{count:,} inputs and as many validation files"
        prepare(label, folder, inputs, "--validation", held_out, "--tokenizer", "gpt2")


def no_spaces(text: str, folder: Path) -> None:
    for size in (50_000, 500_000, 5_000_000):
        (path := folder / "dna.txt").write_text("".join(random.Random(0).choices("ACGT", k=size)))
        flags = ["--documents", "file", "--vocab-size", 2048, "--out", folder / f"dna-{size}"]
        measure(f"train-tokenizer on {size // 1000:,} KB of DNA", "train-tokenizer", path, *flags)


def overlap(text: str, folder: Path) -> None:
    """The training split is the text's own tokens in random order, in place of a real corpus."""
    (path := folder / "held-out.txt").write_text(text)
    data = folder / "data"
    flags = ["--val-fraction", 1, "--tokenizer", "gpt2", "--out", data]
    measure("preparing the held-out side", "prepare", path, *flags)
    manifest = read_manifest(data)
    tokens = read_shard(min(data.glob("validation/*"))).ids
    generator = np.random.default_rng(0)
    lengths = np.full(int(100e6 / BYTES_A_TOKEN) // 1000, 1000)
    shards = []
    for megabytes in (200, 2000):
        while 100 * len(shards) < megabytes:
            ids = np.concatenate([generator.choice(tokens, 10**6) for _ in range(25)])[
                : lengths.sum()
            ]
            documents = Documents(ids, offsets_of(lengths), text_bytes=lengths)
            shards.append(write_shard(data, f"train/{len(shards):05d}.arrow", documents))
        splits = manifest.splits | {"train": SplitInfo.of(shards)}
        write_json(data / MANIFEST, manifest.model_copy(update={"splits": splits}).model_dump())
        measure(f"overlap with the tokens of {megabytes:,} MB", "overlap", data)


CASES: dict[str, Callable[[str, Path], None]] = {
    case.__name__: case for case in (long_document, long_rows, many_files, no_spaces, overlap)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    options = parser.parse_args()
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](options.text.read_text("utf-8"), Path(folder))


if __name__ == "__main__":
    main()
