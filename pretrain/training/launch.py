"""This process's place in the job, from the variables of whichever launcher started it."""

import os
import re
import subprocess
from dataclasses import dataclass

from data_pipeline.errors import UserError


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1


def find_place() -> Place:
    """deepspeed and torchrun set RANK. Under srun, each task is a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        world = int(env["WORLD_SIZE"])
        local_world = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or world)
        return Place(int(env["RANK"]), world, int(env.get("LOCAL_RANK", 0)), local_world)
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have this.
    if "SLURM_STEP_NUM_TASKS" in env:
        # Slurm gives each task its own cores, so there is nothing to divide among local ranks.
        return Place(
            int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
        )
    return Place()


def export_place(place: Place) -> None:
    """Set the variables that torch and DeepSpeed read. Neither reads Slurm's."""
    env = os.environ
    env.update(RANK=str(place.rank), WORLD_SIZE=str(place.world), LOCAL_RANK=str(place.local_rank))
    if place.world > 1 and "SLURM_STEP_NODELIST" in env:
        if "MASTER_ADDR" not in env:
            env["MASTER_ADDR"] = _first_node_address(env["SLURM_STEP_NODELIST"])
        # Each array task has a job id of its own. The range lies below the ephemeral ports.
        env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 9000))
    if place.world > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise UserError("WORLD_SIZE is above 1, so set MASTER_ADDR and MASTER_PORT as well")


def _first_node_address(nodes: str) -> str:
    def scontrol(*arguments: str) -> str:
        return subprocess.check_output(["scontrol", "show", *arguments], text=True)

    try:
        first = scontrol("hostnames", nodes).split()[0]
        address = re.search(r"NodeAddr=(\S+)", scontrol("node", first))
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"cannot ask Slurm for the first node ({error}); set MASTER_ADDR") from None
    return address[1] if address else first
