# shellcheck shell=bash
# Everything that differs between clusters. Edit it once, and `source slurm/site.sh` before you
# call sbatch. Each job sources it again on its node.

# sbatch reads these from the environment.
# export SBATCH_PARTITION=gpu
# export SBATCH_ACCOUNT=my-project
# export SBATCH_QOS=normal

# module load cuda

DLM_SLURM_DIR=$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")" && pwd)
export DLM_SLURM_DIR

# The Python environment. Without one here, jobs use the PATH that they were submitted with.
if [[ -f $DLM_SLURM_DIR/../.venv/bin/activate ]]; then
    # shellcheck source=/dev/null
    source "$DLM_SLURM_DIR/../.venv/bin/activate"
fi

# The prepared data of jobs that are given no --data, and where run folders go without --out.
# export DLM_DATA=/scratch/$USER/openwebtext
# export DLM_RUNS=/scratch/$USER/runs

# The network between the nodes. Training uses NCCL, and an evaluation across nodes uses gloo.
# export NCCL_SOCKET_IFNAME=ib0
# export GLOO_SOCKET_IFNAME=ib0
