"""Which layouts hold a model exactly, and what stands in the way of the others."""

import json
from dataclasses import dataclass, replace
from typing import Any

from data_pipeline.errors import UserError, unknown
from data_pipeline.vocabulary.loading import Vocabulary
from pretrain.formats.families import FAMILIES, Family, method_of
from pretrain.network.config import NetworkConfig

GGUF = "gguf"
# llama.cpp's architectures, each with as much of its family as it computes.
_GGUF_FAMILIES = (
    replace(FAMILIES["llama"], rope_types=("default", "llama3")),
    replace(FAMILIES["qwen3"], rope_types=("default",), biases=(False,)),
    replace(FAMILIES["llada"], biases=(False,)),
    replace(FAMILIES["dream"], rope_types=("default",), shift_outputs=False),
    replace(FAMILIES["dream"], rope_types=("default",)),
)
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s+(?!\S)|\s+"
# llama.cpp knows only some ways to cut a text into words, each under a name.
_WORD_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (
        rf"{_ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
    ): "qwen2",
    (
        rf"{_ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
    ): "llama-bpe",
    (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}"
        rf"| ?[^\s\p{{L}}\p{{N}}]++[\r\n]*|\s*[\r\n]|{_SPACES}",
    ): "bailingmoe",
}


def word_rule(vocabulary: Vocabulary) -> str | None:
    """Return llama.cpp's name for a byte-level BPE's pre-tokenizer, if it has one."""
    if vocabulary.backend.file != "tokenizer.json":
        return None
    spec = json.loads(vocabulary.backend.content)
    whole: dict[str, Any] = spec.get("pre_tokenizer") or {"type": None}
    steps = whole.get("pretokenizers", [whole])
    is_plain = (
        "merges" in spec["model"]
        and spec.get("normalizer") in (None, {"type": "NFC"})
        and steps[-1]["type"] == "ByteLevel"
        and not any(step.get("add_prefix_space") for step in steps)
        and all(step.get("individual_digits", True) for step in steps)
    )
    cutting = (step for step in steps if step.get("use_regex", True))
    rule = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in cutting)
    return _WORD_RULES.get(rule) if is_plain else None


@dataclass(frozen=True)
class Portability:
    """Without a `vocabulary`, the tokenizer is assumed to fit."""

    network: NetworkConfig
    loops: int
    noise: str
    vocabulary: Vocabulary | None = None

    @property
    def fitting(self) -> list[str]:
        return [name for name in (*FAMILIES, GGUF) if self.problem(name) is None]

    def native(self, preferred: str | None = None, *, with_a2d: bool = True) -> str:
        """Return the first family that fits, or else the one that comes nearest.

        A causal family would lose a network's drafts, and no engine loads those of a2d.
        """
        names = [name for name in FAMILIES if with_a2d or not name.startswith("a2d")]
        names.sort(key=lambda name: name != preferred)
        families = [family for name in names for family in self._candidates(name)]
        if method_of(self.network) == "drafting":
            families = [family for family in families if family.reads_masks]
        return self._nearest(families).name

    def family(self, layout: str) -> Family:
        """Return the family that the layout is written in, or refuse with the reason."""
        if layout not in (*FAMILIES, GGUF):
            raise unknown("format", layout, ["dlm", "native", *FAMILIES, GGUF])
        if problem := self.problem(layout):
            fitting = ", ".join(["dlm", *self.fitting])
            raise UserError(f"{layout} {problem}. This model fits --format {fitting}")
        return self._nearest(self._candidates(layout))

    def problem(self, layout: str) -> str | None:
        if self.noise not in ("masked", "none"):
            return f"has no {self.noise} noise"
        if not (candidates := self._candidates(layout)):
            return "is not for this method"
        if layout == GGUF and self.vocabulary and not word_rule(self.vocabulary):
            return "needs a byte-level BPE like train-tokenizer's, GPT-2's, Llama 3's or Qwen's"
        obstacles = self._obstacles(self._nearest(candidates))
        return f"needs training with {' '.join(obstacles)}" if obstacles else None

    def _candidates(self, layout: str) -> list[Family]:
        families = _GGUF_FAMILIES if layout == GGUF else (FAMILIES[layout],)
        return [family for family in families if method_of(self.network) in family.methods]

    def _nearest(self, families: list[Family]) -> Family:
        """Of those with equally few obstacles, take one whose biases are the network's own."""
        bias = self.network.attention_bias
        return min(families, key=lambda each: (len(self._obstacles(each)), bias not in each.biases))

    def _obstacles(self, family: Family) -> list[str]:
        return family.obstacles(self.network, self.loops)
