#!/usr/bin/env bash
# Tokenize a corpus. Each array task does its share, and the last to finish writes the manifest.
# Usage: sbatch [--array=0-N] slurm/prepare.sh INPUT... --out DIR --tokenizer NAME [MORE FLAGS]
# If a task fails, submit the same command again: finished work is kept.
#SBATCH --job-name=prepare
#SBATCH --array=0-7
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so $0 does not lead to its neighbours.
# shellcheck source=slurm/launch.sh
source "${DLM_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/launch.sh" || exit 2
if ((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "error: --array must be one unbroken range, such as 0-7" >&2
    exit 2
fi
data-pipeline prepare --workers "$SLURM_CPUS_PER_TASK" \
    --task "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT" "$@"
