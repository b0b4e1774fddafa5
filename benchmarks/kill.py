"""Send kill -9 to two-rank runs at random moments, and compare the result with an unbroken run.

Usage: python benchmarks/kill.py [--kills 20] [--cases loopmdm:2 mcdlm:3 ...]
Every other kill is aimed at a checkpoint that is being written.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import data_pipeline
from pretrain.run_folder import RunFolder

STEPS_PER_KILL = 12
SETTINGS = [
    *("model.width=32", "model.length=32", "model.dropout=0.1", "batch.size=8", "batch.micro=2"),
    *("validation.rows=16", "log.every_steps=1", "checkpoint.every_steps=3"),
]


def start(flags: list[str], run: RunFolder) -> list[subprocess.Popen[bytes]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, "-m", "pretrain", "train", *flags, "--out", str(run.path)]
    with run.path.with_suffix(".log").open("a") as log:
        return [
            subprocess.Popen(
                command,
                env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=log,
                stderr=log,
            )
            for rank in "01"
        ]


def finish(flags: list[str], run: RunFolder) -> dict[str, object]:
    """Run to the end. Returns the weights, the optimizer's state and the ledger."""
    if any([rank.wait() for rank in start(flags, run)]):  # noqa: C419
        sys.exit(run.path.with_suffix(".log").read_text())
    files = [*max(run.checkpoints.glob("step-*")).glob("part-*"), run.model / "model.safetensors"]
    records = [run.summary(), *run.metrics()]
    return {file.name: file.read_bytes() for file in files} | {
        "ledger": [{k: v for k, v in record.items() if "second" not in k} for record in records]
    }


def kill_once(flags: list[str], run: RunFolder, aim_at_save: bool, chance: random.Random) -> bool:
    """Returns whether a checkpoint was half written or half pruned when the ranks died."""

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if ranks[0].poll() is not None:
                sys.exit(f"the run ended early:\n{run.path.with_suffix('.log').read_text()}")
            time.sleep(0.001)

    def logged() -> int:
        return max((line["step"] for line in run.metrics()), default=0)

    def hidden_folders() -> set[Path]:
        return set(run.checkpoints.glob(".partial*"))

    def saving() -> bool:
        return bool(hidden_folders() - leftovers)

    leftovers = hidden_folders()
    furthest = logged()
    ranks = start(flags, run)
    if aim_at_save or chance.random() < 0.8:
        goal = furthest + chance.randint(4, 7)
        wait_for(lambda: logged() >= goal)
        wait_for(lambda: saving() or not aim_at_save)
        time.sleep(chance.uniform(0, 0.05 if aim_at_save else 0.1))
    else:
        time.sleep(chance.uniform(0, 4))  # Somewhere in the start-up.
    chance.shuffle(ranks)
    for rank in ranks:
        rank.kill()
        rank.wait()
    return saving()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--cases", nargs="+", default=["loopmdm:2", "loopmdm:3", "mcdlm:2", "mcdlm:3"]
    )
    parser.add_argument("--out", type=Path, help="default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, failed = options.out or Path(scratch), False
        out.mkdir(parents=True, exist_ok=True)
        (text := out / "text.txt").write_text("\n\n".join(topics.values()), "utf-8")
        data_pipeline.train_tokenizer([text], out / "tokenizer", vocab_size=512)
        data_pipeline.prepare([text], out / "data", out / "tokenizer")
        for case in options.cases:
            recipe, stage = case.split(":")
            settings = [*SETTINGS, f"budget.steps={STEPS_PER_KILL * (options.kills + 1)}"]
            flags = ["--recipe", recipe, "--data", str(out / "data"), "--ds_config", f"zero{stage}"]
            flags += [f"--set={setting}" for setting in settings]
            whole, killed = (RunFolder(out / f"{recipe}-{stage}-{n}") for n in ("whole", "killed"))
            chance = random.Random(case)
            in_saves = sum(
                kill_once(flags, killed, n % 2 == 0, chance) for n in range(options.kills)
            )
            same = finish(flags, killed) == finish(flags, whole)
            failed |= not same
            print(
                f"{recipe} under ZeRO-{stage}: {options.kills} kills, {in_saves} inside a save; "
                f"weights and ledger are {'identical' if same else 'DIFFERENT'}",
                flush=True,
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
