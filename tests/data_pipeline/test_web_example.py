"""A crawl goes through examples/web to `prepare`, and is refused if it goes there directly."""

import ctypes.util
import io
import re
import subprocess
import sys

import pytest
from tokenizers import Tokenizer
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from data_pipeline import UserError
from data_pipeline.cli import main
from tests.data_pipeline.test_sources import COMPRESSORS, read, saved
from tests.support import ROOT, file_contents, stored_ids, unavailable

BREAD = """\
A loaf of bread begins with flour, water and salt, and with the patience to leave them alone.
The baker mixes them in the evening, so that the yeast can work through the cool of the night.
By morning the dough has doubled, and it smells faintly of apples when the cloth is lifted.
She folds it twice, shapes a tight ball, and lets that rest in a basket while the oven heats.
Steam keeps the crust soft for ten minutes, after which it darkens and starts to crack.
Her café sells every loaf before noon, mostly to neighbours who have ordered one ahead."""
TIDES = """\
Twice a day the sea leaves this harbour, and the boats settle on their keels in the mud.
Fishermen plan their week with a printed table that gives the hour of each high water.
Around a full moon the range is greatest, because sun and moon then pull along one line.
Children walk out to the far rocks on such days, carrying buckets for crabs and mussels.
A bell on the pier warns them to turn back, since the flood comes faster than they expect."""
BEES = """\
In late spring a crowded hive raises a new queen, and the old one departs with half the bees.
The swarm hangs from a branch for some hours while scouts inspect hollow trees nearby.
Each scout reports by dancing, and a better site earns a longer and livelier performance.
Once enough of them agree, the whole cluster rises and flies straight to its chosen home.
Keepers who notice in time can shake it into a box, and so gain a colony for nothing."""
NEAR_COPY = BREAD.replace("one ahead", "one early")
JUNK = [
    "This page has moved, and the link that brought you here is out of date.",
    "Buy the best cheap watches and save with our offer today. " * 40,
    # Only its lack of sentences is wrong with it.
    " ".join(reversed(TIDES.replace(".", "").split())),
]
# The first task writes no file, so the later stages deal the other two to different tasks.
CRAWL = {"a": JUNK, "b": [TIDES, BREAD], "deeper/c": [JUNK[1], NEAR_COPY, BEES]}


def html(text):
    article = "".join(f"<p>{line}</p>" for line in text.splitlines())
    return (
        "<!DOCTYPE html><html><head><script>let visits = 1;</script></head><body>"
        f'<nav><a href="/">Home</a></nav><article>{article}</article>'
        "<footer>All rights reserved.</footer></body></html>"
    )


def archive(pages, *, wet=True, compressed=False):
    """No record names its payload's type, so datatrove must ask libmagic."""
    file = io.BytesIO()
    writer = WARCWriter(file, gzip=compressed)
    writer.write_record(writer.create_warcinfo_record("crawl", {"software": "a test"}))
    response = StatusAndHeaders("200 OK", [("Content-Type", "text/html")], protocol="HTTP/1.1")
    for number, text in enumerate(pages):
        content = (text if wet else html(text)).encode()
        record = writer.create_warc_record(
            f"https://example.org/{number}",
            "conversion" if wet else "response",
            payload=io.BytesIO(content),
            length=len(content),
            warc_content_type="text/plain" if wet else "",
            http_headers=None if wet else response,
        )
        writer.write_record(record)
    return file.getvalue()


def write_crawl(folder):
    """Both kinds in one folder, under names such as Common Crawl gives them."""
    for name, pages in CRAWL.items():
        saved(folder, f"{name}.warc.gz", archive(pages, wet=False, compressed=True))
        saved(folder, f"{name}.warc.wet.gz", archive(pages, compressed=True))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".warc.gz", ".wet.gz"])
def test_only_one_copy_of_each_good_page_is_prepared(tmp_path, tokenizer, suffix):
    if not ctypes.util.find_library("magic"):
        unavailable("libmagic is absent")
    crawl, out, data = write_crawl(tmp_path / "crawl"), tmp_path / "out", tmp_path / "data"

    def clean(tasks, status=0):
        command = [sys.executable, ROOT / "examples/web/clean.py", crawl, "--out", out]
        command += ["--suffix", suffix, "--tasks", str(tasks)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stderr

    clean(tasks=3)
    # As if killed in the last stage. The earlier ones must not run again.
    earlier = file_contents(out, "logs/clean/**/*")
    (out / "logs/keep/completions/00001").unlink()
    (out / "text/00001.jsonl.gz").write_bytes(b"cut short")
    clean(tasks=3)
    assert earlier == file_contents(out, "logs/clean/**/*")
    assert "choose a new --out" in clean(tasks=2, status=2)

    assert list(file_contents(out / "text")) == ["00000.jsonl.gz", "00001.jsonl.gz"]
    flags = ["--out", str(data), "--tokenizer", str(tokenizer), "--workers", "1"]
    assert main(["prepare", str(out / "text"), *flags]) == 0
    decode = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).decode
    kept = sorted(decode(ids) for ids in stored_ids(data))
    assert kept in (sorted([BREAD, TIDES, BEES]), sorted([NEAR_COPY, TIDES, BEES]))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.warc", "a.wet", "a.txt", "a.jsonl", "part-0"])
def test_a_crawl_is_refused_under_any_name(tmp_path, name, compression):
    content = archive([BREAD], wet=name != "a.warc")
    path = saved(tmp_path, name + compression, COMPRESSORS[compression](content))
    refusal = f"{re.escape(str(path))} is a web crawl.*examples/web"
    for given, kind in [(path, None), (tmp_path / "*", None), (path, "text"), (tmp_path, "text")]:
        with pytest.raises(UserError, match=refusal):
            read(given, format=kind)


def test_a_folder_of_crawls_is_not_advised_to_be_read_as_text(tmp_path):
    with pytest.raises(UserError, match="examples/web") as refusal:
        read(write_crawl(tmp_path))
    assert "--format" not in str(refusal.value)


def test_prose_about_the_format_is_read(tmp_path):
    text = "WARC/WET files begin with this line:\nWARC/1.0\n"
    assert read(saved(tmp_path, "a.txt", text)) == [text]
