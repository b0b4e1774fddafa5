"""Each preset through the real `datasets` code, on a folder laid out like its hub repository."""

import json

import pyarrow as pa
import pytest

from data_pipeline.cli import main
from data_pipeline.presets import PRESETS
from data_pipeline.sources import hub
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.data_pipeline.test_sources import parquet, saved
from tests.support import stored_ids

pytestmark = pytest.mark.slow

SCIENTIFIC = [
    f"{c}/partial-{s}/0000.parquet" for c in ("arxiv", "pubmed") for s in ("train", "validation")
]
LM1B = ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"]
WIKITEXT = [
    f"wikitext-{n}-raw-v1/{s}-00000-of-00001.parquet"
    for n in (2, 103)
    for s in ("test", "validation")
]
# The files of a repository, those that the preset must read, and its configs' folders.
LAYOUTS = {
    "openwebtext": (["plain_text/train-00000-of-00001.parquet"], [0], {"plain_text": "plain_text"}),
    "fineweb-edu": (
        ["data/CC-MAIN-2024-10/000_00000.parquet", "sample/10BT/000_00000.parquet"],
        [1],
        {"default": "data/*", "sample-10BT": "sample/10BT"},
    ),
    "lm1b": (LM1B, [0, 1], {}),
    "lm1b-test": (LM1B, [1], {}),
    "tinygsm": (LM1B[:1], [0], {}),
    "ptb": ([f"penn_treebank/{split}/0000.parquet" for split in ("train", "validation")], [1], {}),
    "wikitext": (
        WIKITEXT,
        [3],
        {name: name for name in ("wikitext-2-raw-v1", "wikitext-103-raw-v1")},
    ),
    "lambada": (["de/test/de.parquet", "en/test/en.parquet"], [1], {"de": "de", "en": "en"}),
    "ag-news": (LM1B, [1], {}),
    "pubmed": (SCIENTIFIC, [3], {}),
    "arxiv": (SCIENTIFIC, [1], {}),
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_reads_its_own_config_and_split(name, tmp_path, tokenizer, monkeypatch):
    preset, (files, wanted, configs) = PRESETS[name], LAYOUTS[name]
    repository = tmp_path / hub._address(preset["inputs"][0]).repository
    for number, file in enumerate(files):
        rows = {preset["text_field"]: [f"file{number}\nnext"] * 3, "question": ["q"] * 3}
        saved(repository, file, parquet(pa.table(rows)))
    listed = [{"config_name": config, "data_dir": folder} for config, folder in configs.items()]
    saved(
        repository, "README.md", f"---\n{json.dumps({'configs': listed} if listed else {})}\n---\n"
    )
    monkeypatch.chdir(tmp_path)
    hub._stream.cache_clear()
    command = ["prepare", "--preset", name, "--tokenizer", str(tokenizer), "--out", "out"]
    assert main(command + ["--val-last", "1"] * ("val_last" in preset)) == 0
    texts = [load_vocabulary(tokenizer).decode(ids) for ids in stored_ids(tmp_path / "out")]
    found = [n for text in texts for n in range(len(files)) if f"file{n}\nnext" in text]
    assert sorted(found) == sorted(wanted * 3)
