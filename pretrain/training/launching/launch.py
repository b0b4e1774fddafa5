"""This process's place in the job, from the variables of whichever launcher started it."""

import logging
import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from data_pipeline.errors import UserError

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
# The seconds to wait before each attempt to find rank 0's node.
ADDRESS_PAUSES = (0, 1, 2, 4, 8, 16, 32)
_SCONTROL_SECONDS = 20


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1


def find_place() -> Place:
    """Read the RANK that deepspeed and torchrun set. Under srun, each task is a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        world = int(env["WORLD_SIZE"])
        local_world = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or world)
        return Place(
            rank=int(env["RANK"]),
            world=world,
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_world=local_world,
        )
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have this.
    if "SLURM_STEP_NUM_TASKS" not in env:
        return Place()
    tasks = int(env["SLURM_STEP_NUM_TASKS"])
    if _is_in_interactive_shell():
        if tasks > 1:
            logger.info(
                "this shell is the only live one of %s Slurm tasks, so the command runs as one "
                "rank; put srun or deepspeed before it for more",
                tasks,
            )
        return Place()
    # Slurm gives each task its own cores, so there is nothing to divide among local ranks.
    return Place(rank=int(env["SLURM_PROCID"]), world=tasks, local_rank=int(env["SLURM_LOCALID"]))


def _is_in_interactive_shell() -> bool:
    """Detect `srun --pty bash`. A nested srun passes the variable on, but not the terminal."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" not in os.environ or is_the_task:
        return False
    # With its input redirected, as by nohup, a command still has the shell's terminal.
    with suppress(OSError), open("/dev/tty"):
        return True
    return os.isatty(0)


def export_place(place: Place) -> None:
    """Set the variables that torch and DeepSpeed read. Neither reads Slurm's."""
    env = os.environ
    env.update(RANK=str(place.rank), WORLD_SIZE=str(place.world), LOCAL_RANK=str(place.local_rank))
    if place.world > 1 and "SLURM_STEP_NODELIST" in env:
        if "MASTER_ADDR" not in env and env.get("SLURM_STEP_NUM_NODES") == "1":
            env["MASTER_ADDR"] = LOOPBACK
        if "MASTER_ADDR" not in env:
            env["MASTER_ADDR"] = node_address(first_node(env["SLURM_STEP_NODELIST"]))
        env.setdefault("MASTER_PORT", _job_port())
    if place.world > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise UserError("WORLD_SIZE is above 1, so set MASTER_ADDR and MASTER_PORT as well")
    if is_one_machine(place):
        # Neither library asks who connects, and each would listen on the machine's own address.
        env.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def is_one_machine(place: Place) -> bool:
    env = os.environ
    local_world = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE")
    if place.world == 1:
        return True
    if local_world:
        # torchrun's first node may call itself localhost, though the job has other nodes.
        return int(local_world) == place.world
    return env["MASTER_ADDR"] in (LOOPBACK, "localhost")


def port_in_use() -> Exception:
    """Return the error for a taken MASTER_PORT, which is the user's unless we chose the port."""
    port = os.environ["MASTER_PORT"]
    message = (
        f"port {port} is in use; choose another with --master_port for deepspeed or torchrun, "
        "or with MASTER_PORT"
    )
    if "SLURM_JOB_ID" in os.environ and port == _job_port():
        return ConnectionError(message)
    return UserError(message)


def _job_port() -> str:
    """Return a port below the ephemeral ones, which differs between jobs and between attempts."""
    attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return str(20000 + (int(os.environ["SLURM_JOB_ID"]) + 1009 * attempt) % 9000)


def first_node(nodes: str) -> str:
    """Return the first name of a Slurm host list, such as gpu07 for "gpu[07-09,12],cpu3"."""
    lowest = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes)
    return lowest.partition(",")[0]


def node_address(node: str) -> str:
    """Any of the node's addresses will do, so the ranks need not find the same one."""
    for pause in ADDRESS_PAUSES:
        time.sleep(pause)
        if address := _from_controller(node) or _from_name(node) or _from_launcher(node):
            return address
    # Not a UserError: a controller comes back, so the job should be requeued.
    raise ConnectionError(
        f"neither scontrol nor the name service gives an address for {node}; set MASTER_ADDR"
    )


def _from_controller(node: str) -> str | None:
    """A busy controller does not answer, and one with PrivateData=nodes does not tell."""
    try:
        shown = subprocess.run(
            ["scontrol", "show", "node", node],
            capture_output=True,
            text=True,
            timeout=_SCONTROL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"NodeAddr=(\S+)", shown.stdout)
    return found[1] if found else None


def _from_name(node: str) -> str | None:
    try:
        socket.getaddrinfo(node, None)
    except socket.gaierror:
        return None
    return node


def _from_launcher(node: str) -> str | None:
    """Slurm tells each task where srun runs, and slurm/launch.sh says which node that is."""
    if os.environ.get("DLM_BATCH_NODE") != node:
        return None
    return os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
