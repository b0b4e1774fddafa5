"""`data-pipeline prepare` against datatrove, whole process to whole process, on GPT-2 tokens.

Usage: python benchmarks/prepare.py TEXT... [--megabytes 500] [--datatrove-python PATH]

The corpus is drawn from the words of the given texts, by their frequencies. No passage repeats,
and one word in 25 is new (a number, or two words spliced), because repeated text would flatter a
tokenizer's cache of words. datatrove is not a dependency: install it in an environment
of its own, with `pip install "datatrove[processing]==0.10.1" orjson "tokenizers<1"`.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from data_pipeline.manifest import read_manifest
from data_pipeline.vocabulary.loading import load_vocabulary

NEW_WORD_RATE = 0.04
PARAGRAPH_END_RATE = 0.015
FILES = 8
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, out, tokenizer, tasks, workers = sys.argv[1:]
    writer = DocumentTokenizer(
        out, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    steps = [JsonlReader(corpus), writer]
    LocalPipelineExecutor(steps, int(tasks), int(workers), logging_dir=out + "-logs").run()
"""


@dataclass(frozen=True)
class Cost:
    """A command's wall time, and the largest peak resident size among its processes."""

    seconds: float
    peak_gigabytes: float


def write_corpus(texts: list[Path], folder: Path, megabytes: int) -> None:
    counts = Counter[str]()
    for path in texts:
        counts.update(path.read_text(encoding="utf-8", errors="ignore").split())
    words = list(counts)
    pool = np.repeat(np.array(words, dtype=object), list(counts.values()))
    generator = np.random.default_rng(0)
    folder.mkdir()
    for number in range(FILES):
        with (folder / f"{number}.jsonl").open("wb") as file:
            while file.tell() < megabytes * 1e6 / FILES:
                for document in draw_documents(words, pool, generator):
                    line = json.dumps({"text": document}, ensure_ascii=False, separators=(",", ":"))
                    file.write(f"{line}\n".encode())


def draw_documents(
    words: list[str], pool: np.ndarray, generator: np.random.Generator
) -> Iterator[str]:
    """`pool` holds each of the `words` as often as the texts do."""
    drawn = pool[generator.integers(len(pool), size=2**18)]
    places = np.flatnonzero(generator.random(len(drawn)) < NEW_WORD_RATE)
    pairs = generator.integers(len(words), size=(len(places), 2)).tolist()
    drawn[places] = [new_word(words, first, second) for first, second in pairs]
    ends_paragraph = generator.random(len(drawn)) < PARAGRAPH_END_RATE
    drawn[ends_paragraph] += "\n\n"
    cuts = np.sort(generator.integers(len(drawn), size=350))
    for document in np.split(drawn, cuts):
        if len(document):
            yield " ".join(document.tolist())


def new_word(words: list[str], first: int, second: int) -> str:
    if first % 4 == 0:
        return str(first * second)
    return words[first][:4] + words[second][-4:]


def measure(command: list[object]) -> Cost:
    start = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([str(word) for word in command], stdout=log, stderr=log)
        while True:
            try:
                process.wait(timeout=0.25)
                break
            except psutil.TimeoutExpired:
                for member in [process, *process.children(recursive=True)]:
                    peak = max(peak, high_water_mark(member))
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Cost(seconds=time.perf_counter() - start, peak_gigabytes=peak / 1e9)


def high_water_mark(process: psutil.Process) -> int:
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
        kilobytes = status.split("VmHWM:")[1].split()[0]
    except (OSError, IndexError):
        return 0
    return 1024 * int(kilobytes)


def report(who: str, cost: Cost, *, megabytes: float, tokens: int) -> None:
    print(
        f"{who:<16}{megabytes:,.0f} MB in {cost.seconds:.1f} s: "
        f"{megabytes / cost.seconds:.1f} MB/s, {tokens:,} tokens, "
        f"peak {cost.peak_gigabytes:.2f} GB a process",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=5, help="of our own, short run")
    parser.add_argument("--datatrove-python", type=Path, help="without it, only ours is measured")
    parser.add_argument("--exclude", nargs="+", help="also time --deduplicate with these inputs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        corpus = scratch / "corpus"
        write_corpus(options.texts, corpus, options.megabytes)
        megabytes = sum(path.stat().st_size for path in corpus.iterdir()) / 1e6
        load_vocabulary("gpt2").save(scratch)
        tokenizer = scratch / "tokenizer.json"
        os.sync()

        command = [sys.executable, "-m", "data_pipeline", "prepare", corpus]
        command += ["--workers", options.workers, "--tokenizer", tokenizer]
        our_seconds = []
        for repeat in range(options.repeats):
            out = scratch / f"ours-{repeat}"
            cost = measure([*command, "--out", out])
            tokens = sum(split.tokens for split in read_manifest(out).splits.values())
            report("data-pipeline", cost, megabytes=megabytes, tokens=tokens)
            our_seconds.append(cost.seconds)
            shutil.rmtree(out)

        if options.exclude:
            # The corpus has no copies, so text of its own is excluded, and each shard is rewritten.
            own = scratch / "own.jsonl"
            files = sorted(corpus.iterdir())
            own.write_bytes(b"".join(b"".join(f.read_bytes().splitlines(True)[:9]) for f in files))
            for repeat in range(options.repeats):
                flags = ["--deduplicate", "--exclude", own, *options.exclude]
                out = scratch / f"sifted-{repeat}"
                cost = measure([*command, *flags, "--out", out])
                kept = sum(split.tokens for split in read_manifest(out).splits.values())
                report("with both flags", cost, megabytes=megabytes, tokens=kept)

        if options.datatrove_python:
            script = scratch / "peer.py"
            script.write_text(DATATROVE)
            out = scratch / "theirs"
            arguments = [corpus, out, tokenizer, FILES, options.workers]
            cost = measure([options.datatrove_python, script, *arguments])
            stored_bytes = sum(path.stat().st_size for path in out.glob("*.ds"))
            report("datatrove", cost, megabytes=megabytes, tokens=stored_bytes // 2)
            print(f"ratio to our median: {cost.seconds / np.median(our_seconds):.1f}")


if __name__ == "__main__":
    main()
