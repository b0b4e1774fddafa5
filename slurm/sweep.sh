#!/usr/bin/env bash
# One point of a sweep for each array task. `pretrain sweep submit` submits this file, with the
# array's range, the nodes and GPUs of its size, and the arguments: SWEEP_FOLDER POINT...
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so $0 does not lead to its neighbours.
# shellcheck source=slurm/launch.sh
source "${DLM_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/launch.sh" || exit 2
folder=$1
points=("${@:2}")
point=${points[SLURM_ARRAY_TASK_ID]}
# The snapshot names its own data.
DLM_DATA='' dlm_train --recipe "$folder/snapshots/$point.toml" \
    --ds_config "$folder/snapshots/$point.json" --out "$folder/$point"
