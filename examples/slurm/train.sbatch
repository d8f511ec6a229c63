#!/usr/bin/env bash
# Trains on all nodes of a job, saves before the time limit, and goes on in a requeued job:
#
#   sbatch --nodes 4 --cpus-per-task 8 train.sbatch --config job.yaml
#
# For other nodes, give --ntasks-per-node and --gpus-per-node the same number. GPUs are asked for by
# node: with --gpus-per-task, Slurm would hide from each rank the others' GPUs, which NCCL needs.
# The lead of --signal has to cover a step and a save.
#
#SBATCH --job-name=trimtab
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# Some versions of srun do not inherit --cpus-per-task. In the background, so that the trap can run.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --distribution=block \
  trimtab train --resume_from_checkpoint true "$@" &
job=$!
wait $job
status=$?
if $out_of_time; then
  wait $job # the signal cut the first wait short
  status=$?
  # 0 is a run that ended just in time; 2 and 3 would fail again.
  case $status in 0 | 2 | 3) ;; *) scontrol requeue "$SLURM_JOB_ID" ;; esac
fi
exit $status
