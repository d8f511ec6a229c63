#!/usr/bin/env bash
# Starts Ray on all nodes of a Slurm job and trains on it. Like ../slurm/train.sbatch, it saves before
# the time limit and goes on in a requeued job:
#
#   sbatch --nodes 4 --cpus-per-task 64 train.sbatch --config job.yaml --nproc_per_node 8
#
# For other nodes, give --gpus-per-node and --nproc_per_node the same number. For CPUs, give sbatch
# --gpus-per-node 0, and this script --device cpu.
#
#SBATCH --job-name=trimtab-ray
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

gpus=${SLURM_GPUS_ON_NODE:-0}
if ((gpus == 0)) && [[ ! " $* " =~ \ --device[\ =]cpu\  ]]; then
  echo "error: the job has no GPUs; give sbatch --gpus-per-node, or this script --device cpu" >&2
  exit 2
fi

# With its statistics off, Ray's head would still report that they are, so it is given no URL.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
# And unless it finds this file, it asks the clouds' metadata addresses where it runs.
[[ -e ~/ray_bootstrap_config.yaml ]] ||
  echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml || exit
ray get-auth-token --generate >/dev/null || exit # all nodes read it from ~/.ray

# A node's own name often points to 127.0.1.1, so another node is asked for its address.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address_of() {
  local asked=${nodes[0]}
  [[ $1 == "$asked" ]] && asked=${nodes[-1]}
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$asked" getent ahostsv4 "$1" | awk 'NR == 1 {print $1}'
}
start_ray() {
  local node=$1 cpus=${SLURM_CPUS_PER_TASK:-1}
  shift
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$cpus" \
    --output="ray-$SLURM_JOB_ID-$node.log" ray start --block \
    --num-cpus="$cpus" --num-gpus="$gpus" "$@" &
}

head=$(address_of "${nodes[0]}") # where this script runs
port=$((6400 + SLURM_JOB_ID % 400))
start_ray "${nodes[0]}" --head --node-ip-address="$head" --port=$port --include-dashboard=false
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$head:$port" --node-ip-address="$(address_of "$node")"
done

# It waits for the head, and for the nodes to join. Slurm ends Ray when this script ends.
trimtab ray --address "$head:$port" --nnodes ${#nodes[@]} --resume_from_checkpoint true \
  --device cuda "$@" &
job=$!
out_of_time=false
trap 'out_of_time=true; kill -USR1 $job' USR1
wait $job
status=$?
if $out_of_time; then
  wait $job # the signal cut the first wait short
  status=$?
  # 0 is a run that ended just in time; 2 and 3 would fail again.
  case $status in 0 | 2 | 3) ;; *) scontrol requeue "$SLURM_JOB_ID" ;; esac
fi
exit $status
