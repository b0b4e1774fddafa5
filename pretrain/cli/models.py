"""The commands that read and write other people's model formats."""

import argparse
from pathlib import Path

from data_pipeline.console import positive
from data_pipeline.errors import UserError
from pretrain.cli.sample import add_trust_flag


def add_import_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, a hub name, or a Lightning checkpoint")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--flops", metavar="N", help="what its training cost; default: unknown")
    add("--tokenizer", metavar="NAME_OR_PATH", help="default: the source's own; gpt2 for MDLM")
    add("--method", choices=["mdlm", "duo"], help="for a Lightning checkpoint that does not say")
    add(
        "--length",
        type=positive,
        metavar="N",
        help="of its rows; for a Llama or a Qwen at most 2,048 by default, and for MDLM the file's",
    )


def import_command(options: argparse.Namespace) -> None:
    """Make a model folder from a Llama, Qwen2, Qwen3, GPT-2, MDLM, LoopMDM, DUO or our export."""
    from pretrain.importing.folder import import_model
    from pretrain.recipe.schema import exact_flops

    try:
        flops = None if options.flops is None else exact_flops(options.flops)
    except ValueError as error:
        raise UserError(f"--flops {options.flops}: {error}") from None
    config = import_model(
        options.source,
        options.out,
        flops=flops,
        tokenizer=options.tokenizer,
        method=options.method,
        length=options.length,
    )
    network = config.network
    cost = f"{config.flops:.4g}" if config.flops_are_known else "unknown"
    looped = f"layers {network.loop_start} to {network.loop_end - 1} run {config.loops} times, "
    print(
        f"{options.out}: {config.objective['kind']}, {network.layers} layers of width "
        f"{network.width}, {looped if config.loops > 1 else ''}"
        f"rows of {network.length:,} tokens, {cost} training FLOPs"
    )


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run, or any model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    add_trust_flag(parser)


def export_command(options: argparse.Namespace) -> None:
    """Write a model in the Hugging Face layout, which loads without this package."""
    from pretrain.export.folder import export

    export(options.run, options.out, trust_code=options.trust_code)
    print(f"{options.out}: load it with AutoModel.from_pretrained(..., trust_remote_code=True)")
