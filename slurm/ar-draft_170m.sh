#!/usr/bin/env bash
# Drafting and checking on the papers' network, with the FLOPs of 1,000,000 MDLM steps.
# Usage: sbatch [SBATCH OPTIONS] slurm/ar-draft_170m.sh [RUN FLAGS]
#SBATCH --job-name=ar-draft_170m
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so $0 does not lead to its neighbours.
# shellcheck source=slurm/launch.sh
source "${DLM_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/launch.sh" || exit 2
dlm_train --recipe ar-draft --size 170m "$@"
