"""Write a model in the Hugging Face layout, which loads without this package."""

import argparse
from pathlib import Path

from pretrain.cli.sample import add_trust_flag


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run, or any model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    add_trust_flag(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.export.folder import export

    export(options.run, options.out, trust_code=options.trust_code)
    print(f"{options.out}: load it with AutoModel.from_pretrained(..., trust_remote_code=True)")
