"""The folder of a report. Only what a report wrote there is ever replaced or removed."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.shards import checksum
from data_pipeline.stored import read_json, write_bytes, write_json

PAGE = "index.html"
MARK = '<meta name="generator" content="dlm-pretrain">'
_TABLE_SUFFIXES = (".md", ".csv", ".tex", ".html")
# The checksums of the tables and plots that a report wrote, by their paths in the folder.
_RECORD = ".report-files.json"


def require_free(out: Path) -> None:
    """An empty page holds nothing to lose."""
    page = _page_in(out)
    if page and MARK.encode() not in page:
        raise UserError(f"{out / PAGE} is not a report's page; choose another --out")


def replace_report(out: Path, page: str, files: Mapping[str, bytes]) -> None:
    """After a kill or a full disk, every file is whole, and the same command completes it."""
    earlier = _earlier_files(out)
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    for name in files.keys() - earlier.keys():
        if (out / name).exists() and checksum(out / name) != sums[name]:
            raise UserError(
                f"{out / name} is not as a report wrote it, and would be replaced; rename or "
                "delete it, or choose another --out"
            )
    for folder in ("tables", "plots"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    _record(out, earlier, sums)
    for name, content in files.items():
        write_bytes(out / name, content)
    write_bytes(out / PAGE, page.encode())
    for name in earlier.keys() - files.keys():
        (out / name).unlink()
    _record(out, sums)


def _page_in(out: Path) -> bytes:
    return (out / PAGE).read_bytes() if (out / PAGE).exists() else b""


def _record(out: Path, *versions: Mapping[str, str]) -> None:
    names = sorted(set().union(*versions))
    content = {name: [sums[name] for sums in versions if name in sums] for name in names}
    write_json(out / _RECORD, content)


def _earlier_files(out: Path) -> dict[str, str]:
    """The checksum of each file that is still as a report wrote it."""
    paths = [path for path in (*out.glob("tables/*"), *out.glob("plots/*")) if path.is_file()]
    names = {path: path.relative_to(out).as_posix() for path in paths}
    if not (out / _RECORD).exists():
        page = _page_in(out)
        return {names[path]: checksum(path) for path in paths if _is_shown(path, page)}
    record = read_json(out / _RECORD)
    sums = {name: checksum(path) for path, name in names.items() if name in record}
    return {name: own for name, own in sums.items() if own in record[name]}


def _is_shown(path: Path, page: bytes) -> bool:
    """Up to version 0.2.0 a report kept no record, but its page holds each plot and table."""
    if path.suffix == ".png":
        return b'base64,%s"' % base64.b64encode(path.read_bytes()) in page
    table = path.with_suffix(".html")
    if path.suffix not in _TABLE_SUFFIXES or not table.is_file():
        return False
    content = table.read_bytes()
    return content.startswith(b"<h3>") and content in page
