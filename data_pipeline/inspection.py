"""Describe a prepared folder, and check it against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.manifest import SPLITS, Manifest, ShardInfo, read_manifest
from data_pipeline.shards import content_problem
from data_pipeline.split_reader import Split
from data_pipeline.stored import fingerprint
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary

MEASURED_SHARDS = 64
SAMPLE_TOKENS = 60


def inspect(folder: str | Path, samples: int = 3) -> dict[str, Any]:
    """Counts, document lengths and the start of a few documents of each split."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    vocabulary = load_vocabulary(folder)
    facts = manifest.model_dump(exclude={"splits"})
    facts["fingerprint"] = manifest.fingerprint
    facts["splits"] = {
        name: _describe(Split(folder, info), vocabulary, samples)
        for name, info in manifest.splits.items()
    }
    return facts


def _spread(count: int, *, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return [count * index // taken for index in range(taken)]


def _describe(split: Split, vocabulary: Vocabulary, samples: int) -> dict[str, Any]:
    info = split.info
    facts = info.model_dump(exclude={"shards"})
    facts["shards"] = len(info.shards)
    facts["lengths"] = _length_quantiles(split) if info.documents else None
    facts["samples"] = []
    for index in _spread(info.documents, most=samples):
        ids, _ = split.document(index)
        facts["samples"].append(vocabulary.decode(ids[:SAMPLE_TOKENS]))
    return facts


def _length_quantiles(split: Split) -> dict[str, int]:
    numbers = _spread(len(split.info.shards), most=MEASURED_SHARDS)
    lengths = np.concatenate([split.shard(number).lengths for number in numbers])
    shortest, median, p95, longest = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest")
    return {
        "min": int(shortest),
        "median": int(median),
        "p95": int(p95),
        "max": int(longest),
        "of_documents": len(lengths),
    }


def verify(folder: str | Path) -> list[str]:
    """Return everything that differs from the manifest.

    An empty list means that the folder is sound.
    """
    folder = Path(folder)
    manifest = read_manifest(folder)
    shards = [shard for split in manifest.splits.values() for shard in split.shards]
    problems = tokenizer_problems(folder, manifest)
    problems += _content_problems(folder, shards, manifest.tokenizer.vocab_size)
    problems += _stray_shards(folder, shards)
    return problems


def _content_problems(folder: Path, shards: list[ShardInfo], vocab_size: int) -> list[str]:
    problems = []
    with ThreadPoolExecutor(max_workers=4) as pool, progress("shards", len(shards)) as update:
        found = pool.map(lambda shard: content_problem(folder, shard, vocab_size), shards)
        for done, problem in enumerate(found, start=1):
            if problem:
                problems.append(problem)
            update(done, "")
    return problems


def _stray_shards(folder: Path, shards: list[ShardInfo]) -> list[str]:
    present = {path for split in SPLITS for path in (folder / split).glob("*.arrow")}
    listed = {folder / shard.file for shard in shards}
    return [f"{path} is not in the manifest" for path in sorted(present - listed)]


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
