#!/bin/sh
# Twenty actors, each requeued if it is preempted. `sparrow` must be on the PATH:
#
#     sbatch --array=1-20 examples/fleet/slurm.sh /shared/actor.url [FLAGS OF sparrow actor]
#
#SBATCH --job-name=sparrow-actor
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=7-0
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
# Only the file's name is on a command line, where other users could read it.
url=${1:?give the path of actor.url}
shift
# When a grace time begins, Slurm signals a job's steps and not its script. Hence srun.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    sparrow actor --hub "@$url" --wait-for-hub 3600 --engine vllm \
    --replicas "${SLURM_GPUS_ON_NODE:-1}" --name "$SLURMD_NODENAME-$SLURM_JOB_ID" \
    --region "$SLURM_CLUSTER_NAME" --relay 0.0.0.0:0 "$@"
# The actor has left on a signal. Slurm requeues only a job that it has to end itself,
# so outlast the grace time.
exec sleep 600
