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
    add("--method", choices=["mdlm", "duo"], help="for a checkpoint that does not say")
    add("--block-length", type=positive, metavar="N", help="for a block model that does not say")
    add("--shift-outputs", action="store_true", help="for an a2d model with right_shift_logits")
    add(
        "--length",
        type=positive,
        metavar="N",
        help="of its rows; by default at most 2,048, and for MDLM the file's",
    )


def import_command(options: argparse.Namespace) -> None:
    """Make a model folder from a Llama, Qwen, LLaDA, Dream, SDAR, Nemotron, MDLM and more."""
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
        block_length=options.block_length,
        shift_outputs=options.shift_outputs,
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
    parser.add_argument("--out", type=Path, required=True, metavar="PATH")
    parser.add_argument(
        "--format",
        default="dlm",
        help="dlm, which is our own and the default; native, for the standard layout that fits; "
        "gguf, for llama.cpp; or a layout that `plan` names",
    )
    parser.add_argument("--license", metavar="ID", help="for the card; default: the base model's")
    add_trust_flag(parser)


def export_command(options: argparse.Namespace) -> None:
    """Write a model for transformers or another engine, where it loads without this package."""
    from pretrain.export.folder import export

    family = export(
        options.run,
        options.out,
        layout=options.format,
        licence=options.license,
        trust_code=options.trust_code,
    )
    if family is None:
        print(f"{options.out}: load it with AutoModel.from_pretrained(..., trust_remote_code=True)")
    else:
        print(f"{options.out}: in the layout of {family.name}")
