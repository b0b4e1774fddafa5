"""Write a model in the Hugging Face layout, which loads without this package."""

import argparse
from pathlib import Path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run, or a checkpoint")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")


def run(options: argparse.Namespace) -> None:
    from pretrain.export.folder import export

    export(options.run, options.out)
    print(f"{options.out}: load it with AutoModel.from_pretrained(..., trust_remote_code=True)")
