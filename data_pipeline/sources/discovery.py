"""Which files the user's inputs name, and in which format."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.manifest import PREPARATION
from data_pipeline.sources import hub
from data_pipeline.sources.json_records import holds_array
from data_pipeline.sources.records import Piece, ReadOptions, Source
from data_pipeline.stored import read_json

logger = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_SUFFIXES = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".raw", ".tokens"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|dataset_infos?)(\.\w+)?", re.IGNORECASE)


def find_sources(inputs: Sequence[str | Path], options: ReadOptions) -> list[Source]:
    """The inputs in the order given, with folders and patterns in name order."""
    sources = []
    for given in map(str, inputs):
        if given.startswith(hub.PREFIX):
            sources.append(Source(given, format="hub"))
            continue
        files = list(_files(given, options))
        if not files:
            raise UserError(
                f"{given} holds no file of a known format; "
                "--format reads files whatever their names"
            )
        sources += [_describe(path, options) for path in files]
    _refuse_repeats(sources)
    return sources


def _refuse_repeats(sources: Sequence[Source]) -> None:
    seen = set()
    for source in sources:
        if source.name in seen:
            raise UserError(f"the inputs name {source.name} twice; give each file once")
        seen.add(source.name)


def _suffix(path: Path) -> str:
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return inner.suffix.lower()


def _files(given: str, options: ReadOptions) -> Iterator[Path]:
    path = Path(given).expanduser()
    if path.exists():
        matches = [path]
    else:
        matches = sorted(Path(name) for name in glob.glob(str(path), recursive=True))
    if not matches:
        raise UserError(f"the input {given} does not exist; for a hub data set write hf:{given}")
    for match in matches:
        if not match.is_dir():
            yield match
        elif path.exists() or "**" not in given:
            yield from _folder(match, options)


def _folder(folder: Path, options: ReadOptions) -> Iterator[Path]:
    if (folder / "dataset_dict.json").is_file():
        folder = _only_split(folder)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        # Written by `datasets.save_to_disk`, and perhaps with cache files beside the data.
        for entry in read_json(folder / "state.json")["_data_files"]:
            yield folder / entry["filename"]
        return
    left_out = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_dir():
            if not _is_output(path):
                yield from _folder(path, options)
        elif _is_data(path, options):
            yield path
        else:
            left_out.append(path.name)
    if left_out:
        names = ", ".join(left_out[:5])
        if len(left_out) > 5:
            names += ", ..."
        logger.warning("left out %d of the files in %s: %s", len(left_out), folder, names)


def _only_split(folder: Path) -> Path:
    splits = read_json(folder / "dataset_dict.json").get("splits", [])
    if len(splits) != 1:
        choices = ", ".join(str(folder / split) for split in splits)
        raise UserError(f"{folder} holds several splits; name the one to read: {choices}")
    return folder / splits[0]


def _is_output(folder: Path) -> bool:
    """A prepared folder among the inputs is an output, as is a tokenizer's."""
    return (folder / PREPARATION).exists() or (folder / "tokenizer_config.json").exists()


def _is_data(path: Path, options: ReadOptions) -> bool:
    if _NOT_DATA.fullmatch(path.name):
        return False
    return options.format is not None or _suffix(path) in _SUFFIXES


def _describe(path: Path, options: ReadOptions) -> Source:
    if not path.is_file():
        raise UserError(f"the input {path} is not a regular file; save it to one first")
    if _suffix(path) in _ARCHIVES:
        raise UserError(f"{path} is an archive; unpack it and pass the folder")
    name = os.path.realpath(path)
    status = path.stat()
    kind = options.format or _SUFFIXES.get(_suffix(path), "text")
    if kind == "json":
        whole = Piece(Source(name, format=kind), size=0)
        if not holds_array(whole, options):
            kind = "jsonl"
    return Source(name, format=kind, size=status.st_size, modified=status.st_mtime_ns)
