"""Describe a prepared folder, and check it against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.manifest import SPLITS, Manifest, read_manifest
from data_pipeline.shards import content_problem
from data_pipeline.split_reader import Split
from data_pipeline.stored import fingerprint
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary

MEASURED_SHARDS = 64
SAMPLES = 3
SAMPLE_TOKENS = 60


def inspect(folder: str | Path) -> dict[str, Any]:
    """Return counts, document lengths and the start of a few documents of each split."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    vocabulary = load_vocabulary(folder)
    facts = manifest.model_dump(exclude={"splits"})
    facts["fingerprint"] = manifest.fingerprint
    facts["splits"] = {
        name: _describe(Split(folder, manifest.splits[name]), vocabulary)
        for name in manifest.splits
    }
    return facts


def _spread(count: int, *, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return [count * index // taken for index in range(taken)]


def _describe(split: Split, vocabulary: Vocabulary) -> dict[str, Any]:
    info = split.info
    # Reading every byte is left to `verify`.
    split.sound.update(range(len(info.shards)))
    facts = info.model_dump(exclude={"shards"})
    facts["shards"] = len(info.shards)
    facts["lengths"] = _length_quantiles(split) if info.documents else None
    facts["samples"] = []
    for index in _spread(info.documents, most=SAMPLES):
        ids, _ = split.document(index)
        facts["samples"].append(vocabulary.decode(ids[:SAMPLE_TOKENS]))
    return facts


def _length_quantiles(split: Split) -> dict[str, int]:
    numbers = _spread(len(split.info.shards), most=MEASURED_SHARDS)
    lengths = np.concatenate([split.shard(number).lengths for number in numbers])
    levels = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    quantiles = np.quantile(lengths, list(levels.values()), method="nearest").tolist()
    return dict(zip(levels, quantiles, strict=True), of_documents=len(lengths))


def verify(folder: str | Path) -> list[str]:
    """Return everything that differs from the manifest. A sound folder gives an empty list."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    shards = [shard for split in manifest.splits.values() for shard in split.shards]
    problems = tokenizer_problems(folder, manifest)
    check = partial(content_problem, folder, vocab_size=manifest.tokenizer.vocab_size)
    with ThreadPoolExecutor(max_workers=4) as pool, progress("shards", len(shards)) as update:
        for done, problem in enumerate(pool.map(check, shards), start=1):
            if problem:
                problems.append(problem)
            update(done, "")
    present = {path for split in SPLITS for path in (folder / split).glob("*.arrow")}
    strays = present - {folder / shard.file for shard in shards}
    return problems + [f"{path} is not in the manifest" for path in sorted(strays)]


def tokenizer_problems(folder: Path, manifest: Manifest) -> list[str]:
    try:
        vocabulary = load_vocabulary(folder)
    except UserError as error:
        return [str(error)]
    if vocabulary.info != manifest.tokenizer:
        return [f"{folder / manifest.tokenizer.file} is not the manifest's tokenizer"]
    if manifest.settings.get("chat_template") not in (None, fingerprint(vocabulary.chat_template)):
        return [f"the chat template in {folder} is not the one that its shards were made with"]
    return []
