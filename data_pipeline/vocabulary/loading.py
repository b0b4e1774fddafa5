"""Find a tokenizer by path or hub name, and settle its special ids."""

import codecs
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import UserError, first_line, unknown
from data_pipeline.manifest import TokenizerInfo
from data_pipeline.shards import Array
from data_pipeline.stored import fingerprint, read_json, write_bytes, write_json
from data_pipeline.vocabulary.backends import Backend, SentencePieceBackend, TokenizersBackend

CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_USUAL_SPELLINGS = {
    "bos": ("<s>", "[CLS]", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>"),
    "eos": ("<|endoftext|>", "</s>", "[SEP]", "<eos>", "[EOS]", "<|end_of_text|>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
}
ADDED_SPELLINGS = {"eos": "<|endoftext|>", "mask": "<|mask|>"}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, plus an EOS and a mask id after its last id if it lacks its own."""

    backend: Backend
    info: TokenizerInfo
    chat_template: str | None = None
    # The tokens besides EOS at which the source's model stops writing.
    other_stop_ids: tuple[int, ...] = ()

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return (self.info.eos, *self.other_stop_ids)

    def with_stops_beside(self, find: Callable[[str], Path | None]) -> "Vocabulary":
        """Add the stop tokens of the model whose files `find` gives."""
        file = find(GENERATION_CONFIG) or find("config.json")
        theirs = np.ravel(read_json(file).get("eos_token_id", [])).tolist() if file else []
        known = set(self.backend.pieces.values()) - {self.info.eos_id, self.info.mask_id}
        stops = dict.fromkeys(each for each in (*self.other_stop_ids, *theirs) if each in known)
        return replace(self, other_stop_ids=tuple(stops))

    def encode(self, text: str) -> Array:
        return self.backend.encode([text.encode()]).ids

    def decode(self, ids: Iterable[int]) -> str:
        added = self._added_spellings()
        parts = []
        for is_added, run in groupby(map(int, ids), key=lambda index: index in added):
            if is_added:
                parts += [added[index] for index in run]
            else:
                parts.append(self.backend.decode(list(run)))
        return "".join(parts)

    def losses(self) -> list[str]:
        """Return what ordinary text does not get back from its ids."""
        probes = {"newlines": "a\nb", "runs of spaces": "a   b", "capitals": "A"}
        return [what for what, text in probes.items() if text not in self.decode(self.encode(text))]

    @property
    def special_tokens(self) -> dict[str, str | None]:
        """The backend's special tokens, under transformers' names."""
        spellings = {index: piece for piece, index in self.backend.special.items()}
        return {f"{role}_token": spellings.get(self._id_of(role)) for role in _USUAL_SPELLINGS}

    def save(self, folder: Path) -> None:
        config: dict[str, object] = dict(self.special_tokens)
        if self.other_stop_ids:
            config["stop_token_ids"] = self.other_stop_ids
        if self.chat_template is not None:
            config["chat_template"] = self.chat_template
        write_bytes(folder / self.backend.file, self.backend.content)
        write_json(folder / CONFIG, config)

    def _id_of(self, role: str) -> Any:
        return getattr(self.info, f"{role}_id")

    def _added_spellings(self) -> dict[int, str]:
        """Return by id the tokens that the backend does not know."""
        added = {}
        for role, spelling in ADDED_SPELLINGS.items():
            index = self._id_of(role)
            if index not in self.backend.special.values():
                added[index] = spelling
        return added


def load_vocabulary(
    name: str | Path,
    *,
    parse_special: bool = False,
    eos: str | None = None,
    mask: str | None = None,
    for_chat: bool = False,
    most_tokens: int | None = None,
) -> Vocabulary:
    """Load a tokenizer.json, a SentencePiece model, a folder with either, or a hub name.

    With `parse_special`, a special token's spelling in the text yields that token. `eos` and
    `mask` name special tokens for those roles. A model's table has rows for `most_tokens`.
    """
    file, beside = _locate(str(name))

    def read_beside(name: str) -> dict[str, Any]:
        return read_json(path) if (path := beside(name)) else {}

    config = read_beside(CONFIG)
    template = _chat_template(beside(CHAT_TEMPLATE), config.get("chat_template"))
    backend = _load_backend(file, parse_special=parse_special)
    listed = _listed_tokens(read_beside("special_tokens_map.json") | config)
    listed |= read_beside("added_tokens.json").keys()
    place = file.parent if Path(name).expanduser().exists() else str(name)
    if isinstance(backend, SentencePieceBackend):
        # An export lists these, and they get the same ids again below.
        listed -= {*ADDED_SPELLINGS.values(), *backend.pieces}
        if Path(name).expanduser().is_file():
            # The user has asked for this model, and it has no place for added tokens.
            listed = set()
    else:
        listed -= backend.added
    if listed:
        content = _with_listed_tokens(backend, place, most_tokens)
        backend = TokenizersBackend(content, parse_special=parse_special)
    if for_chat and template is not None and isinstance(backend, TokenizersBackend):
        backend = _with_spaces_of_transformers(backend, place)
    chosen = {}
    if eos:
        chosen["eos_token"] = eos
    if mask:
        chosen["mask_token"] = mask
    for spelling in chosen.values():
        if spelling not in backend.special:
            raise unknown("special token", spelling, backend.special)
    stored_stops = tuple(config.get("stop_token_ids", ()))
    vocabulary = describe(backend, config | chosen)
    vocabulary = replace(vocabulary, chat_template=template, other_stop_ids=stored_stops)
    return vocabulary.with_stops_beside(beside)


def _listed_tokens(config: dict[str, Any]) -> set[str]:
    """Return the tokens that transformers adds to a tokenizer whose own file lacks them."""
    tokens = [config.get(f"{role}_token") for role in (*_USUAL_SPELLINGS, "unk", "sep", "cls")]
    for key in ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        tokens += more.values() if isinstance(more, dict) else more
    spellings = (each.get("content") if isinstance(each, dict) else each for each in tokens)
    return {each for each in spellings if each and isinstance(each, str)}


def _as_transformers_builds(place: str | Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    try:
        built = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        return dict(json.loads(built.backend_tokenizer.to_str()))
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        reason = first_line(error)
        raise UserError(
            f"transformers cannot make a tokenizer.json of {place} ({reason}); save the tokenizer "
            "with all its tokens in that one file"
        ) from None


def _with_listed_tokens(backend: Backend, place: str | Path, most_tokens: int | None) -> bytes:
    """Return a tokenizer.json with transformers' ids for them, as far as the model has rows."""
    theirs = _as_transformers_builds(place)
    spec = json.loads(backend.content) if isinstance(backend, TokenizersBackend) else theirs
    spec["added_tokens"] = [
        token
        for token in theirs["added_tokens"]
        if most_tokens is None or token["id"] < most_tokens or token["content"] in backend.pieces
    ]
    return json.dumps(spec).encode()


def _with_spaces_of_transformers(
    backend: TokenizersBackend, place: str | Path
) -> TokenizersBackend:
    """Llama 2's kind of file puts a space after each special token, which transformers may undo."""
    spec = json.loads(backend.content)
    if '"Prepend"' not in json.dumps(spec.get("normalizer")):
        return backend
    theirs = _as_transformers_builds(place)
    spec |= {key: theirs[key] for key in ("normalizer", "pre_tokenizer")}
    return TokenizersBackend(json.dumps(spec).encode())


def _chat_template(file: Path | None, in_config: object) -> str | None:
    """Choose as transformers does: the file's, or else the config's, or its default of several."""
    if file is not None:
        try:
            return file.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if isinstance(in_config, list):
        named = {each.get("name"): each for each in in_config if isinstance(each, dict)}
        in_config = named.get("default", {}).get("template")
    return in_config if isinstance(in_config, str) else None


def _load_backend(file: Path, *, parse_special: bool) -> Backend:
    content = file.read_bytes()
    backend: Backend
    try:
        if file.suffix == ".json" or content.startswith((b"{", codecs.BOM_UTF8)):
            content = content.removeprefix(codecs.BOM_UTF8)
            backend = TokenizersBackend(content, parse_special=parse_special)
        else:
            backend = SentencePieceBackend(content, parse_special=parse_special)
        if not backend.pieces:
            raise ValueError("it has no tokens")
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"{file} is neither a tokenizer.json nor a SentencePiece model: {error}"
        ) from None
    return backend


def describe(backend: Backend, config: dict[str, object]) -> Vocabulary:
    """Settle the backend's special ids, and add new ids for the roles that it must have."""
    ids = _own_special_ids(backend, config)
    size = max(backend.pieces.values()) + 1
    for role in ADDED_SPELLINGS:
        if role not in ids:
            ids[role] = size
            size += 1
    info = TokenizerInfo(
        file=backend.file,
        fingerprint=fingerprint([backend.pieces, ids["eos"], ids["mask"]]),
        vocab_size=size,
        **{f"{role}_id": index for role, index in ids.items()},
    )
    return Vocabulary(backend, info)


def _own_special_ids(backend: Backend, config: dict[str, object]) -> dict[str, int]:
    """Each role goes to the token that the config names, or that the model or custom gives it."""
    ids = dict(backend.declared)
    for role, usual in _USUAL_SPELLINGS.items():
        named = config.get(f"{role}_token")
        if isinstance(named, dict):
            named = named.get("content")
        found = [backend.special[spelling] for spelling in usual if spelling in backend.special]
        if isinstance(named, str) and named in backend.special:
            ids[role] = backend.special[named]
        elif found:
            ids.setdefault(role, found[0])
    # A mask that doubles as another special token would turn up in the data.
    others = [index for role, index in ids.items() if role != "mask"]
    if ids.get("mask") in others:
        del ids["mask"]
    return ids


def _locate(name: str) -> tuple[Path, Callable[[str], Path | None]]:
    """Return the tokenizer's file, and what finds the files that go with it."""
    path = Path(name).expanduser()
    if path.is_file():
        if path.name in _FILES:
            return path, partial(_find_in_folder, path.parent)
        return path, lambda _: None
    find: Callable[[str], Path | None]
    if path.is_dir():
        find = partial(_find_in_folder, path)
    elif _HUB_NAME.fullmatch(name) and path.suffix not in (".json", ".model"):
        find = partial(_download, name)
    else:
        raise UserError(f"the tokenizer {name} does not exist; give a file, a folder or a hub name")
    for file in _FILES:
        if found := find(file):
            return found, find
    raise UserError(f"{name} holds no tokenizer: it has none of {', '.join(_FILES)}")


def _find_in_folder(folder: Path, file: str) -> Path | None:
    path = folder / file
    return path if path.is_file() else None


def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(name, file))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if file not in _FILES and isinstance(error, LocalEntryNotFoundError):
            return None
        reason = first_line(error)
        raise UserError(
            f"the tokenizer {name!r} is not a local path, and the Hugging Face hub did not "
            f"give it ({reason}); check the name, or pass a tokenizer.json"
        ) from None
