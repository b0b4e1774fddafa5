"""Make a model folder from a Llama, Qwen2, Qwen3, GPT-2, MDLM, LoopMDM, DUO or our own export."""

import argparse
from pathlib import Path

from data_pipeline.console import positive
from data_pipeline.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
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


def run(options: argparse.Namespace) -> None:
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
