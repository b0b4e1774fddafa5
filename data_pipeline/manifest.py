"""manifest.json, which describes a prepared folder. It is written last, so it means "finished"."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from data_pipeline.errors import UserError
from data_pipeline.stored import fingerprint, naming_damage, read_versioned

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PREPARATION = "preparation.json"
SPLITS = ("train", "validation")

Layout = Literal["packed", "padded", "prompted", "chat", "fixed"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TokenizerInfo(_Record):
    """All that training needs to know of a tokenizer. `vocab_size` includes the added ids."""

    file: str
    fingerprint: str
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    mask_id: int | None = None
    unk_id: int | None = None

    @property
    def dtype(self) -> str:
        return "uint16" if self.vocab_size <= 2**16 else "uint32"

    @property
    def eos(self) -> int:
        """`eos_id`, for code that cannot do without one."""
        return self._required("end-of-text", self.eos_id)

    @property
    def mask(self) -> int:
        """`mask_id`, for code that cannot do without one."""
        return self._required("mask", self.mask_id)

    @staticmethod
    def _required(role: str, token: int | None) -> int:
        if token is None:
            raise UserError(f"the data's tokenizer has no {role} token; prepare the data again")
        return token


class ShardInfo(_Record):
    file: str
    documents: int
    tokens: int
    text_bytes: int
    file_bytes: int
    sha256: str


class SplitInfo(_Record):
    documents: int
    tokens: int
    text_bytes: int
    shards: list[ShardInfo]

    @classmethod
    def of(cls, shards: list[ShardInfo]) -> "SplitInfo":
        return cls(
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            text_bytes=sum(shard.text_bytes for shard in shards),
            shards=shards,
        )


class Manifest(_Record):
    format_version: int = FORMAT_VERSION
    layout: Layout
    tokenizer: TokenizerInfo
    splits: dict[str, SplitInfo]
    unknown_tokens: int = 0
    # The share of the training tokens in documents that repeat an earlier one, if it is known.
    copied_share: float | None = None
    skipped: dict[str, int] = {}
    text_fields: list[str] = []
    settings: dict[str, Any] = {}

    @property
    def has_eos(self) -> bool:
        """Whether each document ends in one."""
        return bool(self.settings.get("append_eos"))

    @property
    def fingerprint(self) -> str:
        """Equal for two folders exactly when they hold the same shards for the same use."""
        checksums = []
        for name in SPLITS:
            checksums.append([shard.sha256 for shard in self.splits[name].shards])
        return fingerprint([self.layout, self.tokenizer.fingerprint, checksums])


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / PREPARATION).is_file():
            raise UserError(
                f"{folder} is not finished; run the same `data-pipeline prepare` command again"
            )
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise UserError(
            f"the data folder {folder} {problem}; "
            "make one with `data-pipeline prepare INPUT --out DIR --tokenizer NAME`"
        )
    content = read_versioned(path, "manifest", FORMAT_VERSION)
    with naming_damage(path, "prepare the data again"):
        return Manifest.model_validate(content)
