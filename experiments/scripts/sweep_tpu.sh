#!/usr/bin/env bash
# A sweep on every host of a TPU pod, which join into one program. Run it again after a pre-emption.
# Each host needs geomjax, with its tpu and gcs extras, on its PATH.
# Usage: TPU=name ZONE=zone sweep_tpu.sh gs://BUCKET/OUT gs://BUCKET/DATA [further flags, which override these]
set -euo pipefail
out=${1:?give the output folder} data=${2:?give the folder of corpora}
command=$(printf '%q ' geomjax sweep --out="$out" --flagfile="${FLAGFILE:-tatoeba}" --data_dir="$data" \
  --seeds=16 --nosentences --grid="${GRID:-dropout=0.1,0.2,0.3}" --coordinator=auto "${@:3}")
exec gcloud compute tpus tpu-vm ssh "${TPU:?set TPU}" --zone="${ZONE:?set ZONE}" --worker=all --command="$command"
