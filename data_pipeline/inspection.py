"""Describe a prepared folder, and check it against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.manifest import SPLITS, Manifest, read_manifest
from data_pipeline.shards import Split, content_problem
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary

MEASURED_SHARDS = 64
SAMPLE_TOKENS = 60


def inspect(folder: str | Path, samples: int = 3) -> dict[str, Any]:
    """Counts, document lengths and the start of a few documents of each split."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    vocabulary = load_vocabulary(folder)
    return {
        **manifest.model_dump(exclude={"splits"}),
        "fingerprint": manifest.fingerprint,
        "splits": {
            name: _describe(Split(folder, info), vocabulary, samples)
            for name, info in manifest.splits.items()
        },
    }


def _spread(count: int, most: int) -> list[int]:
    return [count * index // min(count, most) for index in range(min(count, most))]


def _describe(split: Split, vocabulary: Vocabulary, samples: int) -> dict[str, Any]:
    info = split.info
    lengths = None
    if info.documents:
        measured = np.concatenate(
            [split.shard(index).lengths for index in _spread(len(info.shards), MEASURED_SHARDS)]
        )
        quantiles = np.quantile(measured, [0, 0.5, 0.95, 1], method="nearest").tolist()
        lengths = dict(zip(("min", "median", "p95", "max"), quantiles, strict=True))
        lengths["of_documents"] = len(measured)
    return {
        **info.model_dump(exclude={"shards"}),
        "shards": len(info.shards),
        "lengths": lengths,
        "samples": [
            vocabulary.decode(split.document(index)[0][:SAMPLE_TOKENS])
            for index in _spread(info.documents, samples)
        ],
    }


def verify(folder: str | Path) -> list[str]:
    """Everything that differs from the manifest. An empty list means that the folder is sound."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    shards = [shard for split in manifest.splits.values() for shard in split.shards]
    problems = tokenizer_problems(folder, manifest)
    with ThreadPoolExecutor(4) as pool, progress("shards", len(shards)) as update:
        vocab_size = manifest.tokenizer.vocab_size
        found = pool.map(lambda shard: content_problem(folder, shard, vocab_size), shards)
        for done, problem in enumerate(found, 1):
            problems += [problem] if problem else []
            update(done, "")
    present = {path for split in SPLITS for path in (folder / split).glob("*.arrow")}
    strays = sorted(present - {folder / shard.file for shard in shards})
    return problems + [f"{path} is not in the manifest" for path in strays]


def tokenizer_problems(folder: Path, manifest: Manifest) -> list[str]:
    try:
        same = load_vocabulary(folder).info == manifest.tokenizer
    except UserError as error:
        return [str(error)]
    return [] if same else [f"{folder / manifest.tokenizer.file} is not the manifest's tokenizer"]
