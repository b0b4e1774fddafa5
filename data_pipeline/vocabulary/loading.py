"""Find a tokenizer by path or hub name, and settle its special ids."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from data_pipeline.errors import UserError, unknown
from data_pipeline.manifest import TokenizerInfo, fingerprint
from data_pipeline.shards import Array
from data_pipeline.stored import read_json, write_bytes, write_json
from data_pipeline.vocabulary.backends import Backend, SentencePieceBackend, TokenizersBackend

CONFIG = "tokenizer_config.json"
_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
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

    def encode(self, text: str) -> Array:
        return self.backend.encode([text.encode()]).ids

    def decode(self, ids: Iterable[int]) -> str:
        added = {
            getattr(self.info, f"{role}_id"): spelling
            for role, spelling in ADDED_SPELLINGS.items()
            if getattr(self.info, f"{role}_id") not in self.backend.special.values()
        }
        return "".join(
            "".join(added[index] for index in run) if is_added else self.backend.decode(list(run))
            for is_added, run in groupby(map(int, ids), added.__contains__)
        )

    def save(self, folder: Path) -> None:
        spellings = {index: piece for piece, index in self.backend.special.items()}
        roles = {role: getattr(self.info, f"{role}_id") for role in _USUAL_SPELLINGS}
        config = {f"{role}_token": spellings.get(index) for role, index in roles.items()}
        write_bytes(folder / self.backend.file, self.backend.content)
        write_json(folder / CONFIG, config)


def load_vocabulary(
    name: str | Path,
    *,
    parse_special: bool = False,
    eos: str | None = None,
    mask: str | None = None,
) -> Vocabulary:
    """Load a tokenizer.json, a SentencePiece model, a folder with either, or a hub name.

    With `parse_special`, a special token's spelling in the text yields that token. `eos` and
    `mask` name special tokens for those roles.
    """
    file, config = _locate(str(name))
    content = file.read_bytes()
    backend: Backend
    try:
        if file.suffix == ".json" or content.startswith((b"{", b"\xef\xbb\xbf")):
            content = content.removeprefix(b"\xef\xbb\xbf")
            backend = TokenizersBackend(content, parse_special=parse_special)
        else:
            backend = SentencePieceBackend(content)
        if not backend.pieces:
            raise ValueError("it has no tokens")
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"{file} is neither a tokenizer.json nor a SentencePiece model: {error}"
        ) from None
    chosen = {key: name for key, name in (("eos_token", eos), ("mask_token", mask)) if name}
    for spelling in chosen.values():
        if spelling not in backend.special:
            raise unknown("special token", spelling, backend.special)
    return describe(backend, ({} if config is None else read_json(config)) | chosen)


def describe(backend: Backend, config: dict[str, object]) -> Vocabulary:
    """Each role goes to the token that the config names, or that the model or custom gives it."""
    ids = dict(backend.declared)
    for role, usual in _USUAL_SPELLINGS.items():
        named = config.get(f"{role}_token")
        named = named.get("content") if isinstance(named, dict) else named
        found = [backend.special[spelling] for spelling in usual if spelling in backend.special]
        if isinstance(named, str) and named in backend.special:
            ids[role] = backend.special[named]
        elif found:
            ids.setdefault(role, found[0])
    size = max(backend.pieces.values()) + 1
    # A mask that doubles as another special token would turn up in the data.
    if list(ids.values()).count(ids.get("mask", -1)) > 1:
        del ids["mask"]
    for role in ADDED_SPELLINGS:
        if role not in ids:
            ids[role], size = size, size + 1
    info = TokenizerInfo(
        file=backend.file,
        fingerprint=fingerprint([backend.pieces, ids["eos"], ids["mask"]]),
        vocab_size=size,
        **{f"{role}_id": index for role, index in ids.items()},
    )
    return Vocabulary(backend, info)


def _locate(name: str) -> tuple[Path, Path | None]:
    path = Path(name).expanduser()
    find: Callable[[str], Path | None]
    if path.is_file():
        config = path.with_name(CONFIG)
        return path, config if path.name in _FILES and config.is_file() else None
    if path.is_dir():

        def find(file: str) -> Path | None:
            return path / file if (path / file).is_file() else None

    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and path.suffix not in (".json", ".model"):

        def find(file: str) -> Path | None:
            return _download(name, file)

    else:
        raise UserError(f"the tokenizer {name} does not exist; give a file, a folder or a hub name")
    for file in _FILES:
        if found := find(file):
            return found, find(CONFIG)
    raise UserError(f"{name} holds no tokenizer: it has none of {', '.join(_FILES)}")


def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(name, file))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if file == CONFIG and isinstance(error, LocalEntryNotFoundError):
            return None
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"the tokenizer {name!r} is not a local path, and the Hugging Face hub did not "
            f"give it ({reason}); check the name, or pass a tokenizer.json"
        ) from None
