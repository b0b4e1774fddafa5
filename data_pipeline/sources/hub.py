"""Data sets on the Hugging Face hub, streamed: hf:NAME[@REVISION][:CONFIG[:SPLIT[:FOLDER]]]."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import without_nulls
from data_pipeline.sources.json_records import to_records
from data_pipeline.sources.records import Piece, ReadOptions, Record, Source, Tally

PREFIX = "hf:"


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on the errors of a dozen libraries.
        raise UserError(
            f"cannot stream {name} ({type(error).__name__}: {error}); check the name and the "
            "network, and set HF_TOKEN for a gated data set, or download the files and pass those"
        ) from None


class _Address(NamedTuple):
    repository: str
    revision: str | None
    config: str | None
    split: str
    folder: str | None


def _address(name: str) -> _Address:
    place, config, split, folder, *_ = [*name.removeprefix(PREFIX).split(":"), "", "", ""]
    repository, _, revision = place.partition("@")
    return _Address(repository, revision or None, config or None, split or "train", folder or None)


def resolve_commits(names: Iterable[str]) -> dict[str, str]:
    """Return each source's commit. Those in one repository share it, and a folder has none."""
    from huggingface_hub import dataset_info

    info = cache(dataset_info)
    commits = {}
    for name in names:
        address = _address(name)
        if not Path(address.repository).is_dir():
            with _hub_errors(name):
                commits[name] = str(info(address.repository, revision=address.revision).sha)
    return commits


@cache
def _stream(source: Source) -> Any:
    from datasets import load_dataset

    address = _address(source.name)
    return load_dataset(
        address.repository,
        address.config,
        data_dir=address.folder,
        split=address.split,
        revision=source.revision or address.revision,
        streaming=True,
    )


def count_shards(source: Source) -> int:
    with _hub_errors(source.name):
        return int(_stream(source).num_shards)


def read_hub(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    name = piece.source.name
    with _hub_errors(name):
        dataset = _stream(piece.source)
        shard = dataset.shard(num_shards=dataset.num_shards, index=piece.start)
        if options.wants_conversations:
            shard = ({key: without_nulls(row[key]) for key in row} for row in shard)
        yield from to_records(
            enumerate(shard, start=1),
            options,
            tally,
            name=name,
            place=lambda row: f"{name}, file {piece.start + 1}, row {row}",
        )
