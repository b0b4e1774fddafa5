"""The `data-pipeline` command: parsing and printing only."""

import argparse
import json
import logging
import re
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import data_pipeline
from data_pipeline.console import Assignments, Parser, cores, natural, positive, run_command
from data_pipeline.errors import UserError
from data_pipeline.presets import PRESETS, preset_keywords
from data_pipeline.sources.detokenizers import DETOKENIZERS
from data_pipeline.sources.records import DOCUMENT_RULES, FORMATS, with_reading

logger = logging.getLogger(__name__)

_INPUTS = "files, folders, quoted globs, or hf:NAME[@REVISION][:CONFIG[:SPLIT[:FOLDER]]]"
_TOYS = {
    "moons": "prepare the quantized two-moons toy",
    "markov": "prepare walks on a Markov chain of known likelihood",
    "chains": "prepare little programs whose variables form a chain",
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), arguments)


def build_parser() -> Parser:
    parser = Parser(prog="data-pipeline", description="Turn raw text into Arrow shards of tokens.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(handler=handler)
        return added

    _prepare_flags(command("prepare", _prepare, "tokenize inputs into a folder of shards"))
    _tokenizer_flags(command("train-tokenizer", _train_tokenizer, "train a tokenizer on inputs"))

    sudoku = command("sudoku", _sudoku, "prepare Sudoku puzzles, from a table or generated")
    sudoku.add_argument("table", nargs="?", type=Path, metavar="CSV", help="default: generate them")
    sudoku.add_argument("--clues", type=positive, metavar="N", help="in a generated puzzle (40)")
    _toy_flags(sudoku)

    for toy, summary in _TOYS.items():
        _toy_flags(command(toy, partial(_toy, toy), summary))

    inspect = command("inspect", _inspect, "show a prepared folder's counts and samples")
    inspect.add_argument("folder", type=Path, metavar="DIR")
    inspect.add_argument("--json", action="store_true")

    verify = command("verify", _verify, "check every shard against the manifest")
    verify.add_argument("folder", type=Path, metavar="DIR")

    overlap = command("overlap", _overlap, "measure how much held-out text was trained on")
    overlap.add_argument("folder", type=Path, metavar="DIR")
    overlap.add_argument(
        "--against",
        action="extend",
        nargs="+",
        metavar="INPUT",
        help="raw inputs or prepared folders; default: the validation split",
    )
    overlap.add_argument("--json", action="store_true")
    _reading_flags(overlap)
    return parser


def _prepare_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help=_INPUTS)
    add("--out", required=True, type=Path, metavar="DIR")
    add("--tokenizer", metavar="NAME_OR_PATH", help="a hub name, file or folder")
    add("--preset", metavar="NAME", help=f"defaults for a known corpus: {', '.join(PRESETS)}")
    add("--eos-token", metavar="TOKEN", help="the special token that ends a document")
    add("--mask-token", metavar="TOKEN", help="the special token to use as the mask")
    layouts = ["packed", "padded", "prompted", "chat"]
    add("--layout", choices=layouts, help="how rows are made for training")
    add(
        "--no-eos", dest="append_eos", action="store_const", const=False, help="join documents bare"
    )
    add("--parse-special", action="store_true", help="read '<|endoftext|>' in text as that token")
    add("--template-set", action=Assignments, metavar="KEY=VALUE", help="a chat template's switch")
    add(
        "--ignore-field",
        dest="ignore_fields",
        action="append",
        metavar="F",
        help="a field of prompted or chat records to leave out",
    )
    add("--deduplicate", action="store_true", help="remove exact copies from the training split")
    add(
        "--exclude",
        action="extend",
        nargs="+",
        metavar="INPUT",
        help="remove the training documents that overlap these inputs or prepared folders",
    )
    _reading_flags(parser)
    _validation_flags(parser)
    _split_names_flag(parser)
    _scale_flags(parser)


def _validation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("validation split (one of)").add_argument
    add("--val-fraction", type=float, metavar="X", help="by content (0.05; 0.005 from 100 MB)")
    add("--val-last", type=positive, metavar="N", help="the last N documents")
    add("--validation", action="extend", nargs="+", metavar="INPUT", help="inputs of its own")


def _split_names_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-split-names",
        dest="split_names",
        action="store_false",
        help="read a folder's files such as test.jsonl as ordinary text",
    )


def _scale_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scale").add_argument
    workers = min(cores(), 16)
    add("--workers", type=positive, default=workers, metavar="N", help="default: the cores, to 16")
    add("--task", type=_share, metavar="I/N", help="do share I (from 0) of N, as in a Slurm array")
    add("--task-bytes", type=positive, metavar="N", help="input for one task (default 64 MiB)")
    add("--no-fast", dest="fast", action="store_false", help="use only the reference tokenizer")


def _tokenizer_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=_INPUTS)
    add("--out", required=True, type=Path, metavar="DIR")
    add("--kind", choices=["bpe", "sentencepiece"], default="bpe")
    add("--vocab-size", required=True, type=positive, metavar="N", help="with EOS and the mask")
    add("--sample-bytes", type=positive, metavar="N", help="text to train on (default 256 MiB)")
    _split_names_flag(parser)
    _reading_flags(parser)


def _toy_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR")
    add("--count", type=positive, metavar="N", help="rows to generate")
    add("--val-last", type=positive, metavar="N", help="rows to hold out")
    add("--seed", type=natural, metavar="N")


def _reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--text-field", metavar="F", help="the field with the text; a.b for a nested one")
    add("--prompt-field", metavar="F", help="the field with a prompt, which stays clean")
    add("--format", choices=FORMATS, help="default: by each file's name")
    add("--encoding", metavar="NAME", help="for the files that are not UTF-8, such as latin-1")
    add("--documents", choices=DOCUMENT_RULES, help="what a document of plain text is")
    add("--separator", type=_unescape, metavar="TEXT", help=r"cut plain text here; \n and \t work")
    add("--detokenizer", choices=list(DETOKENIZERS), help="undo a benchmark's word splitting")
    add("--skip-malformed", action="store_true", help="count bad records instead of stopping")


def _share(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N, such as 0/8")
    return int(match[1]), int(match[2])


def _unescape(text: str) -> str:
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], text)


def _given(options: argparse.Namespace, but: str = "") -> dict[str, Any]:
    """Return the flags that have a value. The others are left to the function's own defaults."""
    given = {name: value for name, value in vars(options).items() if value not in (None, [])}
    return {name: given[name] for name in given if name not in ("handler", but)}


def _prepare(options: argparse.Namespace) -> None:
    given = _given(options, but="preset")
    given["typed_flags"] = list(given)
    has_preset = options.preset is not None
    keywords = preset_keywords(options.preset, given) if has_preset else with_reading(given)
    if "inputs" not in keywords or "tokenizer" not in keywords:
        raise UserError("give at least one INPUT and --tokenizer, or a --preset")
    manifest = data_pipeline.prepare(**keywords)
    if manifest is None:
        return
    _print_counts(options.out, manifest.model_dump())
    if not manifest.splits["validation"].documents and options.val_fraction != 0:
        logger.warning("no document was held out, and training needs some; see --val-last")


def _train_tokenizer(options: argparse.Namespace) -> None:
    given = _given(options)
    given["typed_flags"] = list(given)
    vocabulary = data_pipeline.train_tokenizer(**with_reading(given))
    size = vocabulary.info.vocab_size
    if size < options.vocab_size:
        logger.warning("the text supports only %d of the %d tokens", size, options.vocab_size)
    print(f"{options.out}: a {options.kind} tokenizer of {size:,} tokens")


def _sudoku(options: argparse.Namespace) -> None:
    generating = (options.count, options.clues, options.seed)
    if options.table and any(flag is not None for flag in generating):
        raise UserError(
            "--count, --clues and --seed are for generated puzzles; drop them or the file"
        )
    _toy("sudoku", options)


def _toy(name: str, options: argparse.Namespace) -> None:
    from data_pipeline.toys import chains, distributions, sudoku

    toys: dict[str, Callable[..., Any]] = {
        "chains": chains.prepare_chains,
        "markov": distributions.prepare_markov,
        "moons": distributions.prepare_moons,
        "sudoku": sudoku.prepare_sudoku,
    }
    manifest = toys[name](**_given(options))
    _print_counts(options.out, manifest.model_dump())


def _print_counts(folder: Path, facts: dict[str, Any]) -> None:
    from tabulate import tabulate

    tokenizer = facts["tokenizer"]
    special = ", ".join(
        f"{key.removesuffix('_id')} {value}"
        for key, value in tokenizer.items()
        if key.endswith("_id") and value is not None
    )
    print(f"{folder}: {facts['layout']}, vocabulary {tokenizer['vocab_size']:,} ({special})")
    units = {"documents": "documents", "tokens": "tokens", "text_bytes": "bytes of text"}
    if facts["layout"] == "chat":
        units["documents"] = "answers"
    if facts["layout"] == "fixed":
        del units["text_bytes"]
    rows = [
        [name, *(f"{split[key]:,} {unit}" for key, unit in units.items())]
        for name, split in facts["splits"].items()
    ]
    table = tabulate(rows, tablefmt="plain", colalign=["left", *["right"] * len(units)])
    print(textwrap.indent(table, "  "))
    tokens = sum(split["tokens"] for split in facts["splits"].values())
    unknown = facts["unknown_tokens"]
    print(f"  unknown tokens: {unknown:,} ({unknown / max(tokens, 1):.3%})")
    if (copied := facts["copied_share"]) is not None:
        remedy = ", which --deduplicate removes" if copied else ""
        print(f"  exact copies: {copied:.1%} of the training tokens{remedy}")
    if facts["text_fields"]:
        print(f"  text field: {', '.join(map(repr, facts['text_fields']))}")
    skipped = ", ".join(f"{count:,} {what}" for what, count in facts["skipped"].items())
    print(f"  skipped: {skipped or 'nothing'}")


def _inspect(options: argparse.Namespace) -> None:
    facts = data_pipeline.inspect(options.folder)
    if options.json:
        print(json.dumps(facts, indent=2))
        return
    _print_counts(options.folder, facts)
    for name, split in facts["splits"].items():
        if lengths := split["lengths"]:
            print(
                f"\n{name}, {split['shards']:,} shards. "
                f"Tokens a document, over {lengths['of_documents']:,}: "
                f"min {lengths['min']:,}, median {lengths['median']:,}, "
                f"95% {lengths['p95']:,}, max {lengths['max']:,}"
            )
        for sample in split["samples"]:
            print(f"  {sample!r}")


def _overlap(options: argparse.Namespace) -> None:
    from data_pipeline.overlap import overlap

    facts = overlap(**with_reading(_given(options, but="json")))
    if options.json:
        print(json.dumps(facts, indent=2))
        return
    print(
        "{share:.2%} of the held-out windows of {window_tokens} tokens occur in training: "
        "{shared_windows:,} of {windows:,}".format(**facts)
    )
    for example in facts["examples"]:
        print("  {tokens:,} tokens, in row {row:,} of {shard}: {text!r}".format(**example))


def _verify(options: argparse.Namespace) -> None:
    if problems := data_pipeline.verify(options.folder):
        listing = "".join(f"\n  {problem}" for problem in problems)
        raise UserError(f"{options.folder} is damaged; restore it or prepare it again:{listing}")
    print(f"{options.folder}: every shard matches the manifest")
