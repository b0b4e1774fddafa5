"""Copy the Slurm templates, DeepSpeed configs and sweep files into a folder, to edit them."""

import argparse
from pathlib import Path

from pretrain.recipe.precedence import copy_shipped_files


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="default: here"
    )


def run(options: argparse.Namespace) -> None:
    for path, is_new in copy_shipped_files(options.folder):
        print(path if is_new else f"{path} is there already, and is kept")
