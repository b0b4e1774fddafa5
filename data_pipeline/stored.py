"""Files that are whole or absent, and that say which format version they follow."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, as on a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` once it is complete and on the disk."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with naming(path):
            yield temporary
            flush_to_disk(temporary)
            temporary.replace(path)
            flush_to_disk(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def append_text(path: Path, text: str) -> None:
    with naming(path), path.open("a") as file:
        file.write(text)


def write_json(path: Path, content: object) -> None:
    text = json.dumps(content, indent=2) + "\n"
    write_bytes(path, text.encode())


def fingerprint(content: object) -> str:
    canonical = json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(canonical).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object")
    return content


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    content = read_json(path)
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} is not a dlm-pretrain {kind}: it has no format_version")
    if version > newest:
        raise NewerFormatError(
            f"{path} has {kind} format version {version}, and this release reads up to "
            f"{newest}; upgrade dlm-pretrain"
        )
    return content


@contextmanager
def naming_damage(path: Path, remedy: str) -> Iterator[None]:
    """Report content that fails the checks of its model as damage to its file."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        cause = f"{where}: {reason}" if where else reason
        raise UserError(f"{path} is damaged ({cause}); {remedy}") from None


class NewerFormatError(UserError):
    """The file is sound, but a later release wrote it."""
