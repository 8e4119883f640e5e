#!/usr/bin/env bash
# A sweep as a Slurm job array, one GPU a study. Pre-empted and timed-out jobs are queued again, and resume.
# Run it on a login node. OUT and DATA_DIR must be visible from the compute nodes.
# Usage: PARTITION=gpu sweep_slurm.sh OUT DATA_DIR [further flags, which override these]
# To load modules first, add --slurm=setup='module load cuda'; for a node's eight GPUs, --slurm=gpus_per_node=8.
set -euo pipefail
out=${1:?give the output folder} data=${2:?give the folder of corpora}
exec geomjax sweep --out="$out" --flagfile="${FLAGFILE:-tatoeba}" --data_dir="$data" \
  --seeds=16 --nosentences --grid="${GRID:-dropout=0.1,0.2,0.3}" \
  --executor=slurm --slurm=partition="${PARTITION:?set PARTITION}" --slurm=gpus_per_node=1 \
  --slurm=cpus_per_task=8 --slurm=mem=32G --slurm=time=240 "${@:3}"
