"""The papers' corpora, as defaults for `prepare`. Every source is plain data files on the hub."""

from typing import Any

from data_pipeline.errors import unknown
from data_pipeline.sources.records import with_reading

_SPLIT_FLAGS = {"val_fraction", "val_last", "validation"}
# A given flag, and the preset's default that does not fit with it.
_CLASHES = {"inputs": "validation", "tokenizer": "mask_token", "separator": "documents"}
_WEB = {"tokenizer": "gpt2", "text_field": "text", "val_last": 100_000}
# The original corpus, which has a newline after each sentence.
_SCIENTIFIC = "hf:armanc/scientific_papers@refs/convert/parquet::validation"


def _zero_shot(source: str, field: str, **more: Any) -> dict[str, Any]:
    """All of it is validation data, joined without EOS."""
    fixed = {"tokenizer": "gpt2", "val_fraction": 1.0, "append_eos": False}
    return {"inputs": [source], "text_field": field, **fixed, **more}


PRESETS: dict[str, dict[str, Any]] = {
    "openwebtext": {"inputs": ["hf:Skylion007/openwebtext"], "documents": "file", **_WEB},
    "fineweb-edu": {"inputs": ["hf:HuggingFaceFW/fineweb-edu:sample-10BT"], **_WEB},
    "lm1b": {
        "inputs": ["hf:dvruette/lm1b::train"],
        "validation": ["hf:dvruette/lm1b::test"],
        "tokenizer": "bert-base-uncased",
        "text_field": "text",
        "documents": "line",
        "detokenizer": "lm1b",
    },
    "tinygsm": {
        "inputs": ["hf:TinyGSM/TinyGSM"],
        "tokenizer": "Qwen/Qwen2-0.5B",
        "mask_token": "<|im_start|>",
        "prompt_field": "question",
        "text_field": "code",
        "val_fraction": 0.02,
    },
    "ptb": _zero_shot(
        "hf:ptb-text-only/ptb_text_only@refs/convert/parquet::validation",
        "sentence",
        documents="line",
        detokenizer="ptb",
    ),
    "wikitext": _zero_shot(
        "hf:Salesforce/wikitext:wikitext-103-raw-v1:validation",
        "text",
        documents="line-with-end",
        detokenizer="wikitext",
    ),
    "lm1b-test": _zero_shot("hf:dvruette/lm1b::test", "text", documents="line", detokenizer="lm1b"),
    "lambada": _zero_shot("hf:EleutherAI/lambada_openai:en:test", "text", detokenizer="lambada"),
    "ag-news": _zero_shot("hf:fancyzhx/ag_news::test", "text"),
    "pubmed": _zero_shot(f"{_SCIENTIFIC}:pubmed", "article", detokenizer="scientific"),
    "arxiv": _zero_shot(f"{_SCIENTIFIC}:arxiv", "article", detokenizer="scientific"),
}


ZERO_SHOT = [name for name, preset in PRESETS.items() if preset.get("val_fraction") == 1]


def preset_keywords(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the given flags over the preset's, less any default that they clash with."""
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    dropped: set[str] = set()
    if not _SPLIT_FLAGS.isdisjoint(given):
        dropped.update(_SPLIT_FLAGS)
    for flag, default in _CLASHES.items():
        if flag in given:
            dropped.add(default)
    kept = {key: value for key, value in PRESETS[name].items() if key not in dropped}
    return with_reading(kept | given)
