"""The export's tokenizer: training's ids, with the tokens that were added for training."""

import shutil
from pathlib import Path
from typing import Any

from data_pipeline.manifest import TokenizerInfo
from data_pipeline.stored import write_json
from data_pipeline.vocabulary.loading import CONFIG, Vocabulary
from data_pipeline.vocabulary.template_settings import with_template_settings
from pretrain.data.batches import opening_id
from pretrain.model import Model

_TOKENIZATION = "tokenization_dlm"


def special_ids(tokenizer: TokenizerInfo) -> dict[str, int | None]:
    """A batch needs some token to pad with, and a row one to open with."""
    return {
        "bos": opening_id(tokenizer),
        "eos": tokenizer.eos_id,
        "pad": tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id,
        "mask": tokenizer.mask_id,
    }


def adds_bos(model: Model) -> bool:
    """A diffusion model frames its own rows, since their end needs a frame too."""
    return model.config.network.causal and bool(model.config.prompt_layout.opening)


def newline_tokens(vocabulary: Vocabulary, newline: str) -> dict[str, Any]:
    """Return what a model that sees only ids must know to end a prompt with `newline`.

    `ending` has the tokens that end in it, and `joined` maps a token such as "?" to "?\\n".
    Any other token is followed by `ids`.
    """
    texts = {token: vocabulary.decode([token]) for token in vocabulary.backend.pieces.values()}
    ending = sorted(token for token, text in texts.items() if text.endswith(newline))
    joined = {}
    for token in ending:
        stem = vocabulary.encode(texts[token].removesuffix(newline)).tolist()
        if len(stem) == 1 and vocabulary.encode(texts[token]).tolist() == [token]:
            joined[stem[0]] = token
    # SentencePiece starts each text with a space, so the newline is encoded after a word.
    ids = vocabulary.encode("a" + newline)[len(vocabulary.encode("a")) :].tolist()
    return {"ids": ids, "ending": ending, "joined": joined}


def chat_template(vocabulary: Vocabulary) -> str | None:
    """Return the template with the settings that training gave it."""
    return vocabulary.chat_template and with_template_settings(vocabulary, {}).chat_template


def write_tokenizer(
    model: Model, folder: Path, roles: dict[str, int | None], *, add_bos: bool
) -> None:
    vocabulary = model.vocabulary
    spellings = {index: vocabulary.decode([index]) for index in roles.values() if index is not None}
    config: dict[str, Any] = {
        f"{role}_token": None if index is None else spellings[index]
        for role, index in roles.items()
    }
    layout = model.config.prompt_layout
    config |= {
        "model_max_length": layout.length if model.config.network.causal else layout.room,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left" if model.config.network.causal else "right",
        "clean_up_tokenization_spaces": False,
    }
    if template := chat_template(vocabulary):
        config["chat_template"] = template
    is_json = vocabulary.backend.file == "tokenizer.json"
    write = _write_tokenizer_json if is_json else _write_sentencepiece
    config |= write(vocabulary, spellings, folder, add_bos=add_bos)
    write_json(folder / CONFIG, config)


def _write_tokenizer_json(
    vocabulary: Vocabulary, spellings: dict[int, str], folder: Path, *, add_bos: bool
) -> dict[str, Any]:
    from tokenizers import AddedToken, Tokenizer
    from tokenizers.processors import TemplateProcessing

    tokenizer = Tokenizer.from_buffer(vocabulary.backend.content)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    tokenizer.add_special_tokens(
        [AddedToken(spellings[index], normalized=False) for index in sorted(spellings)]
    )
    tokenizer.post_processor = None
    if add_bos:
        bos = opening_id(vocabulary.info)
        tokenizer.post_processor = TemplateProcessing(
            single=[spellings[bos], "$A"],
            pair=[spellings[bos], "$A", "$B:1"],
            special_tokens=[(spellings[bos], bos)],
        )
    tokenizer.save(str(folder / vocabulary.backend.file))
    return {"tokenizer_class": "PreTrainedTokenizerFast"}


def _write_sentencepiece(
    vocabulary: Vocabulary, spellings: dict[int, str], folder: Path, *, add_bos: bool
) -> dict[str, Any]:
    backend = vocabulary.backend
    (folder / backend.file).write_bytes(backend.content)
    shutil.copyfile(Path(__file__).with_name(f"{_TOKENIZATION}.py"), folder / f"{_TOKENIZATION}.py")
    special = {index: piece for piece, index in backend.special.items()} | spellings
    return {
        "tokenizer_class": "DlmSentencePieceTokenizer",
        "auto_map": {"AutoTokenizer": [f"{_TOKENIZATION}.DlmSentencePieceTokenizer", None]},
        "added_tokens_decoder": {
            index: {"content": text, "special": True} for index, text in sorted(special.items())
        },
        "unk_token": next(
            piece for piece, index in backend.pieces.items() if index == vocabulary.info.unk_id
        ),
        "add_bos_token": add_bos,
        "legacy": True,
    }
