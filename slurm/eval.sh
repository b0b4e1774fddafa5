#!/usr/bin/env bash
# Evaluate a finished run. An evaluation that outlasts the time limit requeues and resumes.
# Usage: sbatch [SBATCH OPTIONS] slurm/eval.sh RUN TASK... [MORE FLAGS]
#SBATCH --job-name=eval
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
# A stop waits for the batch in hand, which can take minutes with 1,024 sampling steps.
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so $0 does not lead to its neighbours.
# shellcheck source=slurm/launch.sh
source "${DLM_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/launch.sh" || exit 2
dlm_eval "$@"
