"""`data-pipeline prepare` against datatrove, whole process to whole process, on GPT-2 tokens.

Usage: python benchmarks/prepare.py TEXT... [--megabytes 500] [--datatrove-python PATH]

The corpus is drawn from the words of the given texts, by their frequencies. No passage repeats,
and one word in 25 is new (a number, or two words spliced), because repeated text would flatter a
tokenizer's cache of words. datatrove is not a dependency: install it in an environment
of its own, with `pip install "datatrove[processing]==0.10.1" orjson "tokenizers<1"`.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import orjson
import psutil

from data_pipeline.manifest import read_manifest
from data_pipeline.vocabulary.loading import load_vocabulary

NEW_WORD_RATE = 0.04
FILES = 8
DATATROVE = """
import shutil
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


def write_corpus(texts: list[Path], folder: Path, megabytes: int) -> None:
    counts = Counter(word for path in texts for word in path.read_text("utf-8", "ignore").split())
    words, generator = list(counts), np.random.default_rng(0)
    pool = np.repeat(np.array(words, object), list(counts.values()))
    folder.mkdir()
    for number in range(FILES):
        with (folder / f"{number}.jsonl").open("wb") as file:
            while file.tell() < megabytes * 1e6 / FILES:
                drawn = pool[generator.integers(len(pool), size=2**18)]
                places = np.flatnonzero(generator.random(len(drawn)) < NEW_WORD_RATE)
                pairs = generator.integers(len(words), size=(len(places), 2)).tolist()
                drawn[places] = [
                    str(a * b) if a % 4 == 0 else words[a][:4] + words[b][-4:] for a, b in pairs
                ]
                drawn[generator.random(len(drawn)) < 0.015] += "\n\n"
                for document in np.split(drawn, np.sort(generator.integers(len(drawn), size=350))):
                    if len(document):
                        file.write(orjson.dumps({"text": " ".join(document.tolist())}) + b"\n")


def measure(command: list[object]) -> tuple[float, float]:
    """Seconds, and the largest peak resident size among its processes, in GB."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while True:
            try:
                process.wait(0.25)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, *map(high_water_mark, [process, *process.children(True)]))
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, peak / 1e9


def high_water_mark(process: psutil.Process) -> int:
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    except (OSError, IndexError):
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=5, help="of our own, short run")
    parser.add_argument("--datatrove-python", type=Path, help="without it, only ours is measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, workers = Path(name), options.workers
        corpus, tokenizer = scratch / "corpus", scratch / "tokenizer.json"
        write_corpus(options.texts, corpus, options.megabytes)
        load_vocabulary("gpt2").save(scratch)
        size = sum(path.stat().st_size for path in corpus.iterdir()) / 1e6
        os.sync()

        def report(who: str, seconds: float, peak: float, tokens: int) -> None:
            print(
                f"{who:<14}{size:,.0f} MB in {seconds:.1f} s: {size / seconds:.1f} MB/s, "
                f"{tokens:,} tokens, peak {peak:.2f} GB a process",
                flush=True,
            )

        command = [sys.executable, "-m", "data_pipeline", "prepare", corpus, "--workers", workers]
        times = []
        for out in (scratch / f"ours-{repeat}" for repeat in range(options.repeats)):
            seconds, peak = measure([*command, "--out", out, "--tokenizer", tokenizer])
            tokens = sum(split.tokens for split in read_manifest(out).splits.values())
            report("data-pipeline", seconds, peak, tokens)
            times.append(seconds)
            shutil.rmtree(out)
        if options.datatrove_python:
            (script := scratch / "peer.py").write_text(DATATROVE)
            arguments = [corpus, scratch / "theirs", tokenizer, FILES, workers]
            theirs, peak = measure([options.datatrove_python, script, *arguments])
            tokens = sum(path.stat().st_size for path in scratch.glob("theirs/*.ds")) // 2
            report("datatrove", theirs, peak, tokens)
            print(f"ratio to our median: {theirs / np.median(times):.1f}")


if __name__ == "__main__":
    main()
