"""Data sets on the Hugging Face hub, streamed: hf:NAME[@REVISION][:CONFIG[:SPLIT]]."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.sources.json_records import SAMPLED_RECORDS, to_records
from data_pipeline.sources.records import Malformed, Piece, ReadOptions, Record, Tally

PREFIX = "hf:"


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError:
        raise UserError(f"reading {name} needs the `datasets` package; install it") from None
    except Exception as error:  # `datasets` passes on the errors of a dozen libraries.
        raise UserError(
            f"cannot stream {name} ({type(error).__name__}: {error}); check the name and the "
            "network and run the command again, or download the files and pass those"
        ) from None


@cache
def _stream(name: str) -> Any:
    from datasets import load_dataset

    repository, _, rest = name.removeprefix(PREFIX).partition(":")
    config, _, rest = rest.partition(":")
    split, _, _ = rest.partition(":")
    repository, _, revision = repository.partition("@")
    return load_dataset(
        repository,
        config or None,
        split=split or "train",
        revision=revision or None,
        streaming=True,
    )


def count_shards(name: str) -> int:
    with _hub_errors(name):
        return int(_stream(name).num_shards)


def read_hub(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record | Malformed]:
    name = piece.source.name
    with _hub_errors(name):
        dataset = _stream(name)
        shard = dataset.shard(num_shards=dataset.num_shards, index=piece.start)
        rows = enumerate(shard, start=1)
        head = list(islice(rows, SAMPLED_RECORDS))
        yield from to_records(
            chain(head, rows),
            options,
            tally,
            sample=[row for _, row in head],
            name=name,
            place=lambda row: f"{name}, file {piece.start + 1}, row {row}",
        )
