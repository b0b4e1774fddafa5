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
from pretrain.formats.run_folder import RunFolder

STEPS_PER_KILL = 12
SETTINGS = [
    "model.width=32",
    "model.length=32",
    "model.dropout=0.1",
    "batch.size=8",
    "batch.micro=2",
    "validation.rows=16",
    "validation.count=4",
    "log.every_steps=1",
    "checkpoint.every_steps=3",
]


def log_path(run: RunFolder) -> Path:
    return run.path.with_suffix(".log")


def start(flags: list[str], run: RunFolder) -> list[subprocess.Popen[bytes]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, "-m", "pretrain", "train", *flags, "--out", str(run.path)]
    ranks = []
    with log_path(run).open("a") as log:
        for rank in ("0", "1"):
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return ranks


def finish(flags: list[str], run: RunFolder) -> dict[str, object]:
    """Run to the end. Returns the weights, the optimizer's state and the ledger."""
    statuses = [rank.wait() for rank in start(flags, run)]
    if any(statuses):
        sys.exit(log_path(run).read_text())
    last_checkpoint = max(run.checkpoints.glob("step-*"))
    files = [*last_checkpoint.glob("part-*"), run.model / "model.safetensors"]
    products: dict[str, object] = {file.name: file.read_bytes() for file in files}
    products["ledger"] = [without_times(record) for record in [run.summary(), *run.metrics()]]
    return products


def without_times(record: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in record.items() if "second" not in key and key != "time"}


def kill_once(
    flags: list[str], run: RunFolder, chance: random.Random, *, aim_at_save: bool
) -> bool:
    """Returns whether a checkpoint was half written or half pruned when the ranks died."""

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if ranks[0].poll() is not None:
                sys.exit(f"the run ended early:\n{log_path(run).read_text()}")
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
        if aim_at_save:
            wait_for(saving)
            time.sleep(chance.uniform(0, 0.05))
        else:
            time.sleep(chance.uniform(0, 0.1))
    else:
        time.sleep(chance.uniform(0, 4))  # Somewhere in the start-up.
    chance.shuffle(ranks)
    for rank in ranks:
        rank.kill()
        rank.wait()
    return saving()


def prepare_data(out: Path) -> None:
    text = out / "text.txt"
    text.write_text("\n\n".join(topics.values()), encoding="utf-8")
    data_pipeline.train_tokenizer([text], out=out / "tokenizer", vocab_size=512)
    data_pipeline.prepare([text], out=out / "data", tokenizer=out / "tokenizer")


def run_case(case: str, kills: int, out: Path) -> bool:
    """Returns whether the killed run ends as the unbroken one does."""
    recipe, stage = case.split(":")
    settings = [*SETTINGS, f"budget.steps={STEPS_PER_KILL * (kills + 1)}"]
    flags = ["--recipe", recipe, "--data", str(out / "data"), "--ds_config", f"zero{stage}"]
    flags += [f"--set={setting}" for setting in settings]
    killed = RunFolder(out / f"{recipe}-{stage}-killed")
    chance = random.Random(case)
    in_saves = 0
    for number in range(kills):
        if kill_once(flags, killed, chance, aim_at_save=number % 2 == 0):
            in_saves += 1
    whole = RunFolder(out / f"{recipe}-{stage}-whole")
    same = finish(flags, killed) == finish(flags, whole)
    print(
        f"{recipe} under ZeRO-{stage}: {kills} kills, {in_saves} inside a save; "
        f"weights and ledger are {'identical' if same else 'DIFFERENT'}",
        flush=True,
    )
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--cases", nargs="+", default=["loopmdm:2", "loopmdm:3", "mcdlm:2", "mcdlm:3"]
    )
    parser.add_argument("--out", type=Path, help="default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        prepare_data(out)
        identical = [run_case(case, options.kills, out) for case in options.cases]
    sys.exit(0 if all(identical) else 1)


if __name__ == "__main__":
    main()
