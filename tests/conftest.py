import gc
import logging
import os
import shutil
import signal
import tempfile
from pydoc_data.topics import topics
from unittest import mock

import pytest
from hypothesis import settings

import data_pipeline
from data_pipeline import ReadOptions
from data_pipeline.toys.chains import prepare_chains
from data_pipeline.toys.distributions import prepare_moons
from data_pipeline.toys.sudoku import prepare_sudoku
from tests.support import IDEAS, ROOT, unavailable, write_jsonl

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# One thread is fastest for networks this small, and makes subprocesses round as this one does.
os.environ["OMP_NUM_THREADS"] = "1"
# The harness's local tasks would otherwise ask the hub for their loader.
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# transformers copies an export's code there, and reads this variable when it is imported.
_modules = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _modules.name


# These take longest, or mostly wait, so they must not be left for the end.
FIRST = ("test_templates.py", "test_two_ranks.py", "test_processes.py", "test_survival.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    os.environ["DLM_PRETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PYTHONPATH"] = str(ROOT)
    return dict(os.environ)


@pytest.fixture(autouse=True)
def _fresh_process_state(clean_environment):
    """Commands run in this process here, and set what they would set for their own."""
    os.environ.clear()
    os.environ.update(clean_environment)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield
    # Each run ends with a collection, which would go through all of torch's objects again.
    gc.freeze()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    os.environ.clear()
    os.environ.update(clean_environment)
    for package in ("data_pipeline", "pretrain"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session", autouse=True)
def _controls_counted_once():
    """Hundreds of runs have the same data, and counting it would take half of their time."""
    from pretrain.training import validation

    count, known = validation.ValidationSet.control_nlls, {}

    def remembered(self):
        corpus = self._corpus
        key = (corpus.fingerprint, corpus.length, corpus.score_frame, corpus.keeps_unscored_rows)
        key += (len(self._numbers), validation.COUNTED_TOKENS)
        if key not in known:
            known[key] = count(self)
        return dict(known[key])

    with mock.patch.object(validation.ValidationSet, "control_nlls", remembered):
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """A short run spends a quarter of its time in this wait. test_record.py checks the flushes."""
    with mock.patch.object(os, "fsync", lambda _: None):  # noqa: PT008 (a mock would keep every call)
        yield


@pytest.fixture(autouse=True)
def _plots_left_blank(request):
    """Turning figures into pixels takes nine tenths of a report's time."""
    if request.node.get_closest_marker("draws") or "browser_page" in request.fixturenames:
        yield
        return
    with mock.patch("matplotlib.figure.Figure.savefig", lambda _, out, **__: out.write(b"blank")):
        yield


@pytest.fixture(scope="session")
def prose():
    return "\n\n".join(topics.values())[:200_000]


@pytest.fixture(scope="session")
def book(tmp_path_factory, prose):
    path = tmp_path_factory.mktemp("book") / "book.txt"
    path.write_text(prose, "utf-8")
    return path


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, book):
    out = tmp_path_factory.mktemp("tokenizer")
    data_pipeline.train_tokenizer([book], out, vocab_size=301)
    return out


@pytest.fixture(scope="session")
def packed(tmp_path_factory, book, tokenizer):
    out = tmp_path_factory.mktemp("packed")
    data_pipeline.prepare([book], out, tokenizer, task_bytes=50_000)
    return out


@pytest.fixture(scope="session")
def padded(tmp_path_factory, prose, tokenizer):
    """Rows of very unequal length: from two tokens to more than a row holds."""
    folder = tmp_path_factory.mktemp("padded")
    lines = [line.strip() for line in prose.splitlines() if line.strip()]
    source = write_jsonl(folder / "in.jsonl", [line[: 1 + i % 37] for i, line in enumerate(lines)])
    data_pipeline.prepare([source], folder / "data", tokenizer, layout="padded")
    return folder / "data"


@pytest.fixture(scope="session")
def prompted(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("prompted")
    sums = [{"q": f"{a}+{b}", "text": str(a + b)} for a in range(30) for b in range(30)]
    source, reading = write_jsonl(folder / "in.jsonl", sums), ReadOptions(prompt_field="q")
    data_pipeline.prepare([source], folder / "data", tokenizer, reading=reading)
    return folder / "data"


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory, tokenizer):
    """Its answers end in a token that is not the EOS."""
    from tokenizers import Tokenizer

    folder = shutil.copytree(tokenizer, tmp_path_factory.mktemp("chat") / "tokenizer")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|turn|>", "<|done|>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|turn|>{{ m.role[0] }}:{{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>a:{% endif %}"
    )
    return folder


@pytest.fixture(scope="session")
def sudoku(tmp_path_factory):
    out = tmp_path_factory.mktemp("sudoku")
    prepare_sudoku(out, count=120, clues=60, val_last=20)
    return out


@pytest.fixture(scope="session")
def moons(tmp_path_factory):
    out = tmp_path_factory.mktemp("moons")
    prepare_moons(out, count=3000, val_last=500)
    return out


@pytest.fixture(scope="session")
def chains(tmp_path_factory):
    out = tmp_path_factory.mktemp("chains")
    prepare_chains(out, count=8000, val_last=200)
    return out


@pytest.fixture(scope="session")
def data_for(sudoku, moons, chains, prompted):
    """A task recipe's own data, and `otherwise` for the rest."""
    tasks = {"sudoku": sudoku, "moons": moons, "chains": chains, "tinygsm": prompted}
    return lambda recipe, otherwise: tasks.get(recipe.partition("-")[0], otherwise)


@pytest.fixture
def browser_page():
    """A page in Chromium, which must show no error and open no dialog."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or unavailable("chromium is not on PATH")
    problems = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield page
    assert problems == []


@pytest.fixture(scope="module")
def ideas_installed():
    """The three example packages can be imported."""
    folders = [str(recipe.parent) for recipe in IDEAS.values()]
    with pytest.MonkeyPatch.context() as patch:
        for folder in folders:
            patch.syspath_prepend(folder)
        yield
