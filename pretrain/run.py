"""The launcher's entry: deepspeed pretrain/run.py --ds_config ds_configs/zero2.json [RUN FLAGS]."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python put this folder first, where the package's files would shadow other modules.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from pretrain.cli.main import main

    sys.exit(main(["train", *sys.argv[1:]]))
