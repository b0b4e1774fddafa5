"""Built-in data: Python's language reference with its library's docstrings, and little programs."""

import ast
import json
import logging
import os
import platform
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.locking import lock_on
from data_pipeline.manifest import FORMAT_VERSION, MANIFEST, read_manifest
from data_pipeline.preparation import prepare
from data_pipeline.sources.text import passages
from data_pipeline.toys.chains import prepare_chains
from data_pipeline.vocabulary.training import train_tokenizer

logger = logging.getLogger(__name__)

VOCAB_SIZE = 2048
# Smaller tokens make the same text longer, so that the demo's runs read none of it twice.
SMALL_VOCAB_SIZE = 384
_SMALL = "python-docs-small"
_CHAINS = "chains"
_RELEASED = "python-docs"
_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DLM_PRETRAIN_CACHE") or base / "dlm-pretrain")


def builtin_corpus(fingerprint: str | None = None) -> Path:
    """Return the prepared folder, made on first use. Its text depends on the Python version.

    A run that has begun gives its data's `fingerprint`, and may get the split of version 0.2.0.
    """
    data = _prepared("python-docs-2")
    if fingerprint in (None, read_manifest(data).fingerprint):
        return data
    small = small_builtin_corpus()
    return small if fingerprint == read_manifest(small).fingerprint else _prepared(_RELEASED)


def small_builtin_corpus() -> Path:
    return _prepared(_SMALL)


def builtin_chains() -> Path:
    return _prepared(_CHAINS)


def _prepared(name: str) -> Path:
    home = cache_folder() / f"builtin-{FORMAT_VERSION}-python-{platform.python_version()}"
    data = home / name
    if (data / MANIFEST).exists():
        return data
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot keep the built-in corpus in {home} ({error.strerror}); "
            "set DLM_PRETRAIN_CACHE to a folder that you can write"
        ) from None
    with lock_on(home / "lock"):
        if not (data / MANIFEST).exists():
            _build(data, scratch=home / "scratch")
    return data


def _build(data: Path, scratch: Path) -> None:
    logger.info("preparing the built-in data in %s", data)
    for unfinished in (data, scratch):
        shutil.rmtree(unfinished, ignore_errors=True)
    if data.name == _CHAINS:
        prepare_chains(data)
        return
    scratch.mkdir()
    distinct_texts = dict.fromkeys(_texts())
    text = scratch / "python.txt"
    text.write_text("\n\n".join(distinct_texts), encoding="utf-8", errors="replace")
    tokenizer = scratch / "tokenizer"
    vocab_size = SMALL_VOCAB_SIZE if data.name == _SMALL else VOCAB_SIZE
    train_tokenizer([text], out=tokenizer, vocab_size=vocab_size)
    if data.name == _RELEASED:
        # The same passages as records, whose repeated paragraphs are not kept on one side.
        content = text.read_text(encoding="utf-8").encode()
        documents = [json.dumps(each.decode()) for each in passages([content])]
        text = scratch / "python.jsonl"
        text.write_text("\n".join(documents))
    prepare([text], out=data, tokenizer=tokenizer, fast=False)
    shutil.rmtree(scratch)


def _texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    root = Path(sysconfig.get_path("stdlib"))
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _NOT_PROSE)
        for name in sorted(files):
            if name.endswith(".py"):
                yield from _docstrings(Path(folder, name))


def _docstrings(path: Path) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return
    for node in ast.walk(tree):
        if not isinstance(node, _DOCUMENTED):
            continue
        if docstring := ast.get_docstring(node):
            yield docstring.replace("\0", "")
