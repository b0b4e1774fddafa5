import csv
import io
from html.parser import HTMLParser

from tests.support import status_of


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def tables_in(out):
    return {
        path.stem: list(csv.DictReader(io.StringIO(path.read_text())))
        for path in out.glob("tables/*.csv")
    }


def report(out, *arguments):
    assert status_of("report", *arguments, "--out", out) == 0
    return tables_in(out), Page((out / "index.html").read_text())
