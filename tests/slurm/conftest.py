"""A private Slurm on loopback: two emulated nodes with eight fake GPUs each."""

import os
import shutil
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.ranks import free_port
from tests.support import BIN, ROOT, unavailable, wait_until


def configuration(home):
    node = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=64 RealMemory=500000 Gres=gpu:8"
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge.socket",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "StateSaveLocation": f"{home}/state",
        "SlurmdSpoolDir": f"{home}/%n",
        "SlurmctldPidFile": f"{home}/controller.pid",
        "SlurmdPidFile": f"{home}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "ReturnToService": 2,
        "KillWait": 20,
        "GresTypes": "gpu",
        "PartitionName": "main Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
    }
    nodes = [f"NodeName={name} Port={free_port()} {node}" for name in ("n1", "n2")]
    return "\n".join([*nodes, *(f"{key}={value}" for key, value in settings.items()), ""])


class Cluster:
    def __init__(self, environment):
        self.environment = environment

    def run(self, *command, cwd=ROOT, **variables):
        result = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env=self.environment | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def hurried(self, number):
        """The job, without the two minutes for which Slurm holds a requeued one back."""
        job = self.job(number)
        if job["JobState"] == "PENDING" and job["Restarts"] != "0":
            # One that comes back at once can fail with "Job credential revoked".
            time.sleep(3)
            subprocess.run(
                ["scontrol", "update", f"JobId={number}", "StartTime=now"], env=self.environment
            )
        return job

    def wait_for_end(self, number):
        def ended():
            job = self.hurried(number)
            return job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") and job

        return wait_until(ended, seconds=300, pause=0.5)

    def wait_until_idle(self):
        wait_until(lambda: not self.run("squeue", "--noheader"), seconds=400, pause=0.5)


@pytest.fixture(scope="session")
def cluster(clean_environment):
    absent = [
        tool for tool in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(tool)
    ]
    if absent or os.geteuid() != 0:
        unavailable(f"Slurm is absent ({', '.join(absent)})" if absent else "slurmd needs root")
    # munge wants every folder above its socket to be searchable, and pytest's are private.
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        home = Path(name)
        home.chmod(0o755)
        for index in range(8):
            os.mknod(home / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
        (home / "slurm.conf").write_text(configuration(home))
        (home / "key").write_bytes(os.urandom(1024))
        (home / "key").chmod(0o600)
        cluster = Cluster(
            os.environ
            | {"SLURM_CONF": str(home / "slurm.conf"), "PATH": f"{BIN}:{os.environ['PATH']}"}
            # As if left in the submitting shell by an earlier launcher. The jobs must ignore them.
            | {"RANK": "0", "WORLD_SIZE": "1"}
        )

        def start(*command):
            log = running.enter_context((home / f"{command[0]}.log").open("a"))
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log)
            running.callback(daemon.wait, 30)
            running.callback(daemon.terminate)

        files = {
            "key-file": "key",
            "socket": "munge.socket",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        start(
            "munged", "--foreground", *(f"--{flag}={home / file}" for flag, file in files.items())
        )
        wait_until((home / "munge.socket").exists, seconds=20)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_until(
            lambda: cluster.run("sinfo", "--noheader", "--format=%D %t") == "2 idle", 60, 0.5
        )
        yield cluster
        cluster.run("scancel", "--user=root")
        cluster.wait_until_idle()
