#!/usr/bin/env bash
# Runs the tests and benchmarks of a GPU bundle, within 8 minutes, on a host with PyTorch's wheel.
# With no GPU it runs on the CPU. Logs go to $OUT, or else to ./results.
set -uo pipefail

bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
out=${OUT:-results}
mkdir -p "$out"

packages=$("$python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])') || exit 1
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
export LD_LIBRARY_PATH="$packages/torch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
for folder in "$packages"/nvidia/*/lib; do LD_LIBRARY_PATH+=":$folder"; done

# suite NAME SHARDS SECONDS FILTER [VARIABLE=VALUE...] starts the tests in the background.
jobs_started=()
suite() {
  local name=$1 shards=$2 seconds=$3 filter=$4
  shift 4
  for ((shard = 0; shard < shards; shard++)); do
    env "$@" GTEST_TOTAL_SHARDS="$shards" GTEST_SHARD_INDEX="$shard" \
      timeout "$seconds" "$bundle/bin/zeroshard_tests" --gtest_filter="$filter" \
      >"$out/$name-$shard.log" 2>&1 &
    jobs_started+=($!)
  done
}

status=0
finish() {
  for job in "${jobs_started[@]}"; do wait "$job" || status=1; done
  jobs_started=()
}

if ((gpus > 0)); then
  # The 200 kill points would spend their time starting CUDA, and test only the file system.
  suite gloo 8 220 "${FILTER:-*}:-Crash.None*" ZEROSHARD_DEVICE=cuda ZEROSHARD_BACKEND=gloo
  suite kills 1 220 'Crash.None*' ZEROSHARD_DEVICE=cpu
  finish
  # These have a world of one as well, where forcing NCCL makes a real communicator.
  suite nccl 3 60 'Comm.CollectivesConform:Engine.StageThree*:Engine.Stock*' \
    ZEROSHARD_DEVICE=cuda ZEROSHARD_BACKEND=nccl ZEROSHARD_TEST_SHARE_GPU=1
  finish
  size=(--ranks 1)
else
  echo "No GPU here, so this runs on the CPU."
  suite cpu "$(nproc)" 280 "${FILTER:-*}" ZEROSHARD_DEVICE=cpu
  finish
  size=(--ranks 2 --small)
fi
grep -h -A12 -E 'Failure$' "$out"/*-*.log | head -n 80
passed=$(cat "$out"/*-*.log | grep -c '^\[       OK \]')
echo "$passed passed, $(($(cat "$out"/*-*.log | grep -c '^\[ RUN      \]') - passed)) failed"

for work in gpu_init:30 gpu_step:75 gpu_offload:90; do
  timeout "${work#*:}" "$python" "$bundle/bench/compare.py" "$bundle/bin" "${size[@]}" --repeats 1 --only "${work%:*}" |
    tee -a "$out/benchmarks.txt" || status=1
done
exit "$status"
