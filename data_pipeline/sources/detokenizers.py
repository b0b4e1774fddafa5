"""Undo the word-level tokenization that the older benchmark corpora were published with.

Published perplexities depend on these exact rules in this order, oddities included.
"""

import re
from collections.abc import Callable

Rule = tuple[str, str]


def _literal(old: str, new: str) -> Rule:
    return re.escape(old), new


def _rewriting(*rules: Rule) -> Callable[[str], str]:
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def rewrite(text: str) -> str:
        for pattern, replacement in compiled:
            text = pattern.sub(replacement, text)
        return text

    return rewrite


def _trim_inside(left: str, right: str) -> Rule:
    opening = re.escape(left)
    closing = re.escape(right)
    return rf"{opening}\s*([^{closing}]*?)\s*{closing}", rf"{left}\1{right}"


def _unpad(left: str, right: str) -> Rule:
    opening = re.escape(left)
    closing = re.escape(right)
    return rf"{opening} ([^{opening}{closing}]+) {closing}", rf"{left}\1{right}"


_WIKITEXT = (
    _literal("s '", "s'"),
    *(_literal(f" @{symbol}@ ", symbol) for symbol in "-,."),
    *(_literal(f" {symbol} ", f"{symbol} ") for symbol in ":;.!?,"),
    *(_trim_inside(*pair) for pair in ("()", "[]", "{}", '""', "''")),
    _literal("= = = =", "===="),
    _literal("= = =", "==="),
    _literal("= =", "=="),
    _literal(" ° ", "°"),
    _literal(" \n", "\n"),
    _literal("\n ", "\n"),
    _literal(" N ", " 1 "),
    _literal(" 's", "'s"),
)
_PTB = (
    (r"\A +| +\Z", ""),  # The original files pad each line, and the hub's copy does not.
    _literal(" 's", "'s"),
    _literal("s ' ", "s' "),
    _literal(" n't", "n't"),
    _literal(" \n ", "\n"),
    _literal("\\/", "/"),
    (r"(?<= )N(?= )", "1"),
    _literal("$ 1", "$1"),
    _literal("# 1", "#1"),
    _literal("<unk>", "?"),
)
_LM1B = (
    (r"(https?) : / / ", r"\1://"),
    (r" ('\w+)", r"\1"),
    (r" (\w+) \. ", r" \1. "),
    (r" (\w+) \.$", r" \1."),
    (r" \? ", "? "),
    (r" \?$", "?"),
    (r" ! ", "! "),
    (r" !$", "!"),
    *(_literal(f" {symbol} ", f"{symbol} ") for symbol in ",:;"),
    _literal(" / ", "/"),
    *(_unpad(*pair) for pair in ('""', "''", "()", "[]")),
    *(_literal(f"{symbol} ", symbol) for symbol in "$£"),
)


def _lambada(text: str) -> str:
    return "\n" + re.sub("[“”]", '"', text).strip()


DETOKENIZERS: dict[str, Callable[[str], str]] = {
    "wikitext": _rewriting(*_WIKITEXT),
    "ptb": _rewriting(*_PTB),
    "lm1b": _rewriting(*_LM1B),
    "lambada": _lambada,
    "scientific": _rewriting(*_WIKITEXT, *_LM1B),
}
