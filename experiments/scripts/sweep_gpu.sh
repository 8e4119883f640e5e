#!/usr/bin/env bash
# A sweep on this machine's GPUs. The runs of each study are spread over all of them.
# Usage: sweep_gpu.sh OUT DATA_DIR [further flags, which override these]
set -euo pipefail
out=${1:?give the output folder} data=${2:?give the folder of corpora}
exec geomjax sweep --out="$out" --flagfile="${FLAGFILE:-tatoeba}" --data_dir="$data" \
  --seeds=16 --nosentences --grid="${GRID:-dropout=0.1,0.2,0.3}" "${@:3}"
