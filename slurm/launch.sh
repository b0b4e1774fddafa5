# shellcheck shell=bash
# What the templates share. They source this file, then call dlm_train or dlm_eval.

# A job that is submitted from inside an allocation inherits that allocation's variables, and srun
# reads them as options. Without them, a step takes the memory and the GPUs of its own job.
unset "${!SLURM_MEM_@}" "${!SLURM_CPU_BIND@}" "${!SLURM_STEP_@}" "${!SLURM_TRES_@}" \
    "${!SLURM_GPUS_PER_@}" SLURM_GPUS SLURM_GRES SLURM_NTASKS_PER_GPU SLURM_CPUS_PER_GPU \
    SLURM_DISTRIBUTION

# shellcheck source=slurm/site.sh
source "$(dirname "${BASH_SOURCE[0]}")/site.sh"

# Some Slurm versions do not pass this option of the job on to srun.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# Left over from the submitting shell, these would make each task a job of its own.
unset RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE LOCAL_SIZE

# If neither scontrol nor the name service knows this node, the ranks take srun's own address.
export DLM_BATCH_NODE=${SLURMD_NODENAME:-}

# One task for each GPU, with no launcher in between: deepspeed and torchrun die of USR1.
dlm_srun() {
    local status
    # A signal may reach only this shell. The ranks need it, and time to save.
    # srun passes it on without the controller, which may be busy.
    trap 'kill -USR1 $!' USR1 TERM
    srun --kill-on-bad-exit=1 --export=ALL "$@" &
    # A signal also ends `wait`, so wait until srun is really gone.
    while kill -0 $! 2>/dev/null; do wait $!; done
    wait $!
    status=$?
    # A late warning must not end the shell before it has requeued the job.
    trap : USR1
    trap - TERM
    return "$status"
}

# Train with these run flags, and requeue the job until the run is finished.
dlm_train() {
    local flags=(--ds_config auto "$@") flag status data=${DLM_DATA:-}
    for flag in "$@"; do
        [[ $flag == --data || $flag == --data=* ]] && data=
    done
    [[ -n $data ]] && flags+=(--data "$data")

    dlm_srun pretrain train "${flags[@]}"
    status=$?
    ((status == 0)) && return 0
    dlm_is_running && pretrain should-requeue --status "$status" "${flags[@]}" || return "$status"
    dlm_scontrol requeue
}

# Evaluate with these arguments, and requeue the job if a signal stops it.
dlm_eval() {
    local status
    dlm_srun pretrain eval "$@"
    status=$?
    ((status == 75)) && dlm_is_running || return "$status"
    dlm_scontrol requeue
}

# A cancelled job is no longer RUNNING. Nor is one that Slurm is already requeueing.
dlm_is_running() {
    [[ $(dlm_scontrol --oneliner show job) == *' JobState=RUNNING '* ]]
}

# scontrol on this job. A busy controller times out, and that must not end a run of weeks.
dlm_scontrol() {
    local pause
    for pause in 1 2 4 8 16 32 64; do
        scontrol "$@" "$(dlm_job)" && return
        sleep "$pause"
    done
    return 1
}

# This job alone. The last task of an array shares its plain id with the whole array.
dlm_job() {
    if [[ ${SLURM_ARRAY_JOB_ID:-} == "$SLURM_JOB_ID" ]]; then
        echo "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        echo "$SLURM_JOB_ID"
    fi
}
