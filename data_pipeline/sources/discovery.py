"""Which files the user's inputs name, and in which format."""

import glob
import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.manifest import PREPARATION
from data_pipeline.sources import hub
from data_pipeline.sources.json_records import holds_array
from data_pipeline.sources.records import Piece, ReadOptions, Source, Tally
from data_pipeline.sources.streams import (
    COMPRESSION_SUFFIXES,
    TextStream,
    decompressor,
    open_binary,
)
from data_pipeline.stored import read_json

logger = logging.getLogger(__name__)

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
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|dataset_infos?|checksums?|(md5|sha\d+)sums?|_success)(\.\w+)?"
    r"|(readme|licen[cs]e)[-_.][\w-]+\.(md|txt|rst)"
    r"|_?(common_|dataset[-_])?meta(data)?(\.(json|ya?ml))?|manifest\.json|.*\.meta(data)?\.json"
    r"|.*\.(md5|sha\d*|crc|sig|asc)(sum)?|(.*\.)?(md5|sha\d+)(sum)?\.txt",
    re.IGNORECASE,
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
# What a tokenizer's or a model's folder holds besides any data.
_OF_A_TOKENIZER = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|checkpoint|trainer_state)\.json"
    r"|(.*_)?config\.json|.*\.index\.json|(vocab|merges)\.txt|.*\.(model|safetensors|bin|jinja)"
)
_STARTS_A_RECORD = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:.*\}\s*')
_STARTS_A_CRAWL = re.compile(rb"WARC/\d")
_CLEAN_A_CRAWL = "Clean WARC and WET files first; examples/web in the repository shows how"
_MOST_LISTED = 5


def find_sources(
    inputs: Sequence[str | Path], options: ReadOptions, tally: Tally | None = None
) -> list[Source]:
    """Return the inputs in the order given, with folders and patterns in name order."""
    sources = []
    unknown: list[Path] = []
    for given in map(str, inputs):
        if given.startswith(hub.PREFIX):
            sources.append(Source(given, format="hub"))
            continue
        root = _root(Path(given).expanduser())
        left_out: list[Path] = []
        files = list(_files(given, options, left_out))
        of_unknown_formats = [path for path in left_out if not _is_about_data(path)]
        advice = _how_to_take(of_unknown_formats, given)
        if not files:
            raise UserError(f"{given} holds no data of a known format. {advice}")
        if left_out:
            names = listed([path.relative_to(root) for path in left_out])
            logger.warning(
                "left out %d of the files in %s: %s%s",
                len(left_out),
                given,
                names,
                f". {advice}" if of_unknown_formats else "",
            )
        if tally is not None and of_unknown_formats:
            tally.skipped["files of unknown formats"] += len(of_unknown_formats)
        sources += [_describe(path, root, options) for path in files]
        unknown += [path for path in files if not (options.format or has_known_format(path))]
    if unknown:
        logger.warning(
            "these are read as prose, since their names give no format: %s. --format names one",
            listed(unknown),
        )
    if empty := [source.name for source in sources if source.format != "hub" and not source.size]:
        logger.warning("these files are empty: %s", listed(empty))
    for name, count in Counter(source.name for source in sources).items():
        if count > 1:
            raise UserError(f"the inputs name {name} twice; give each file once")
    return sources


def _how_to_take(left_out: Sequence[Path], given: str) -> str:
    """Advise a pattern for the commonest kind of file, such as source code."""
    if left_out and all(format_suffix(path) in (".warc", ".wet") for path in left_out):
        return _CLEAN_A_CRAWL
    suffixes = Counter(path.suffix for path in left_out if path.suffix and path.suffix != ".pyc")
    if not (suffixes and Path(given).expanduser().is_dir()):
        return "Name a file by itself to read it, or pass --format for files with unknown names"
    ((suffix, count),) = suffixes.most_common(1)
    pattern = shlex.quote(f"{given.rstrip('/')}/**/*{suffix}")
    return f"To read the {count:,} {suffix} files as text, give {pattern} --format text"


def listed(names: Sequence[object]) -> str:
    more = f", and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(str, names[:_MOST_LISTED])) + more


def format_suffix(path: Path) -> str:
    """Return the suffix before that of any compression."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path
    return inner.suffix.lower()


def has_known_format(path: Path) -> bool:
    return format_suffix(path) in _SUFFIXES


def _root(given: Path) -> Path:
    """The folders that exist are no pattern, whatever brackets their names hold."""
    return given if given.exists() else next(parent for parent in given.parents if parent.is_dir())


def _way(root: Path, path: Path) -> tuple[Path, ...]:
    depth = len(path.parts) - len(root.parts)
    return (path, *path.parents)[:depth][::-1]


def _files(given: str, options: ReadOptions, left_out: list[Path]) -> Iterator[Path]:
    """A file that is named by itself is always read."""
    path = Path(given).expanduser()
    if path.exists():
        yield from _folder(path, options, left_out) if path.is_dir() else [path]
        return
    root = _root(path)
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    if not names:
        raise UserError(f"the input {given} does not exist; for a hub data set write hf:{given}")
    for name in sorted(map(Path, names)):
        match = root / name
        if any(map(_is_no_input, _way(root, match))):
            continue
        if match.is_dir():
            if "**" not in given:
                yield from _folder(match, options, left_out)
        elif _is_about_data(match):
            left_out.append(match)
        else:
            yield match


def _folder(folder: Path, options: ReadOptions, left_out: list[Path]) -> Iterator[Path]:
    if (folder / "dataset_dict.json").is_file():
        folder = _only_split(folder)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        # Written by `datasets.save_to_disk`, and perhaps with cache files beside the data.
        for entry in read_json(folder / "state.json")["_data_files"]:
            yield folder / entry["filename"]
        return
    for path in sorted(folder.iterdir()):
        if _is_prepared(path):
            logger.info("left out %s, which holds prepared data", path)
        if path.name.startswith(".") or _is_no_input(path):
            continue
        if path.is_dir():
            yield from _folder(path, options, left_out)
        elif _is_about_data(path) or (options.format is None and not has_known_format(path)):
            left_out.append(path)
        else:
            yield path


def _only_split(folder: Path) -> Path:
    splits = read_json(folder / "dataset_dict.json").get("splits", [])
    if len(splits) != 1:
        choices = ", ".join(str(folder / split) for split in splits)
        raise UserError(f"{folder} holds several splits; name the one to read: {choices}")
    return folder / splits[0]


def _is_prepared(path: Path) -> bool:
    marks = (PREPARATION, "train/000000-00000.arrow")
    return (path / _TOKENIZER_CONFIG).exists() and any((path / mark).exists() for mark in marks)


def _is_no_input(path: Path) -> bool:
    """Recognise a prepared folder, a tokenizer's file, and what a Mac adds to an archive."""
    if _OF_A_TOKENIZER.fullmatch(path.name) and (path.parent / _TOKENIZER_CONFIG).exists():
        return True
    return path.name == "__MACOSX" or _is_prepared(path)


def _is_about_data(path: Path) -> bool:
    """Recognise a README, a licence, a checksum or metadata."""
    name = path.stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.name
    return bool(_NOT_DATA.fullmatch(name))


def _describe(path: Path, root: Path, options: ReadOptions) -> Source:
    if not path.is_file():
        raise UserError(f"the input {path} is not a regular file; save it to one first")
    if format_suffix(path) in _ARCHIVES:
        raise UserError(f"{path} is an archive; unpack it and pass the folder")
    name = os.path.realpath(path)
    status = path.stat()
    if path.suffix.lower() in COMPRESSION_SUFFIXES and decompressor(name) is None:
        problem = "is not compressed, though its name says so" if status.st_size else "is empty"
        raise UserError(f"{path} {problem}; get a whole copy, or rename or remove it")
    with open_binary(name) as file:
        if _STARTS_A_CRAWL.match(file.read(6)):
            raise UserError(f"{path} is a web crawl, with headers in its text. {_CLEAN_A_CRAWL}")
    kind = options.format or _SUFFIXES.get(format_suffix(path), "text")
    way = (root, *_way(root, path))
    source = Source(name, kind, size=status.st_size, modified=status.st_mtime_ns, found_as=way)
    whole = Piece(source, size=source.size)
    if kind in ("json", "jsonl"):
        return replace(source, format="json" if holds_array(whole, options) else "jsonl")
    # JSON Lines under a name such as `part-0` would be trained on with its braces and escapes.
    is_guess = not (options.format or has_known_format(path))
    if is_guess and _STARTS_A_RECORD.fullmatch(next(TextStream(whole, options).split(), b"")):
        raise UserError(
            f"{path} starts with a JSON record, and its name gives no format; "
            "pass --format jsonl, or --format text to read it as prose"
        )
    return source
