#!/usr/bin/env bash
# Checks and measures a GPU bundle on a host with PyTorch's wheel, in under 10 minutes.
#
#   run.sh [STEP...]    The steps, most valuable first: job tests sanitizer rehearsal benchmarks
#
# Each result is printed and added to $OUT/summary.txt as it comes, and each step has its own log
# beside that file. With no GPU, the steps that can run on the CPU do.
#
#   OUT        the folder for the results (default: ./results)
#   FILTER     picks tests, as --gtest_filter does
#   PYTHON     the interpreter that has PyTorch (default: python3)
#   SANITIZER  the path of compute-sanitizer (default: on PATH, or beside nvcc)
#   GPUS       the number of GPUs (default: as many as PyTorch sees)
#   SMALL      if set, uses tiny models and longer time limits, to try this script itself
set -uo pipefail

bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
export out=${OUT:-results} PYTHONUNBUFFERED=1
export PATH="$bundle/bin:$PATH"
scratch=$(mktemp -d)
export scratch
trap 'rm -r "$scratch"' EXIT
mkdir -p "$out"
: >"$out/summary.txt"

found=$("$python" -c 'import pathlib, torch; print(torch.cuda.device_count(), pathlib.Path(torch.__file__).parents[1])') || exit 1
read -r gpus packages <<<"$found"
gpus=${GPUS:-$gpus}
export LD_LIBRARY_PATH="$packages/torch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
for folder in "$packages"/nvidia/*/lib; do LD_LIBRARY_PATH+=":$folder"; done
export ZEROSHARD_DEVICE=cuda
((gpus > 0)) || ZEROSHARD_DEVICE=cpu
[[ -n ${SMALL:-} ]] && patience=10 || patience=1
((gpus > 0)) || SMALL=1

say() { echo "$*" | tee -a "$out/summary.txt"; }

# check LOG NAME SECONDS COMMAND... runs a command under a time limit, and reports how it ended.
check() {
  local log=$out/$1.txt name=$2 seconds=$3 began=$SECONDS result=passed
  shift 3
  echo "== $name" >>"$log"
  timeout --kill-after 5 $((seconds * patience)) "$@" >>"$log" 2>&1 || result=FAILED
  say "$result: $name ($((SECONDS - began)) s)"
}

# train_job RUN RANKS STEPS trains the main job up to a step. With SHARE set, NCCL takes each rank
# for a host of its own, which is the only way in which NCCL lets ranks share a GPU.
train_job() {
  # shellcheck disable=SC2016 # The inner shell expands its variables.
  zeroshard launch -n "$2" sh -c 'exec env ${SHARE:+NCCL_HOSTID=host-$RANK} "$@"' sh \
    zeroshard train --model "$scratch/gpt2.json" --data "$scratch/text.txt" --precision bf16 \
    --batch-size 24 --steps "$3" --out "$scratch/$1" --async-save --resume
}

main_job() {
  train_job "$1" 8 5 && train_job "$1" 3 10 &&
    zeroshard consolidate "$scratch/$1" "$scratch/$1.safetensors" &&
    "$2" "$3" "$scratch/cpu/metrics.jsonl" "$scratch/$1/metrics.jsonl"
}

job() {
  echo '{"model_type": "gpt2", "n_layer": 2, "n_embd": 60, "n_head": 3, "n_positions": 32,
         "vocab_size": 256, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}' >"$scratch/gpt2.json"
  cat "$bundle"/bench/*.py >"$scratch/text.txt"
  local run=(bash -c 'main_job "$@"' bash) compare=("$python" "$bundle/compare_losses.py")
  ZEROSHARD_DEVICE=cpu check job "the main job's twin on the CPU" 15 bash -c 'train_job cpu 1 10'
  check job "the main job in bf16" 40 "${run[@]}" default "${compare[@]}"
  ((gpus > 0 && gpus < 8)) || return 0
  SHARE=1 ZEROSHARD_BACKEND=nccl check job "the main job over NCCL" 40 "${run[@]}" nccl "${compare[@]}"
}

# one_test SUITE TEST
one_test() {
  local log=$scratch/$1-$2.log result=passed
  zeroshard_tests --gtest_brief=1 --gtest_filter="$2" >"$log" 2>&1 || result=FAILED
  say "$result: $2 ($1)"
  [[ $result == passed ]] || cat "$log" >>"$out/tests.txt"
}

# suite NAME PROCESSES FILTER runs each test in a process of its own.
suite() {
  local list=$scratch/$1.list test
  zeroshard_tests --gtest_list_tests --gtest_filter="$3" |
    awk '/^[^ ]/ { suite = $1 } /^ / { print suite $1 }' >"$list"
  [[ -s $list ]] || say "FAILED: no test matches $3"
  timeout $((170 * patience)) xargs -r -P "$2" -n 1 bash -c 'one_test "$@"' bash "$1" <"$list"
  while read -r test; do
    grep -qF ": $test ($1)" "$out/summary.txt" || say "FAILED: $test ($1) did not finish in time"
  done <"$list"
}

tests() {
  # The kill points would spend their time starting CUDA, and test only the file system.
  local cores kills='Crash.None*' left_out='Simulat*'
  cores=$(nproc)
  if ((gpus == 0)); then
    suite cpu "$cores" "${FILTER:-*}:-$left_out"
    return
  fi
  [[ -n ${FILTER:-} ]] || ZEROSHARD_DEVICE=cpu suite kills 1 "$kills" &
  # Ranks use NCCL if each has a GPU of its own, and otherwise talk through the host.
  suite default $((cores * 5 / 8 + 1)) "${FILTER:-*}:-$kills:$left_out" &
  if ((gpus < 4)); then
    local over_nccl='Comm.CollectivesConform:Engine.StageThree*:Engine.Every*:Hybrid.*:Streams.*'
    over_nccl+=':TensorParallel.ThePublic*:Divergence.*:Failure.ARankThatDies*:*Async*'
    ZEROSHARD_BACKEND=nccl ZEROSHARD_TEST_SHARE_GPU=1 suite nccl $((cores / 4 + 1)) "${FILTER:-$over_nccl}" &
  fi
  wait
}

sanitizer() {
  ((gpus > 0)) || return 0
  local tool=${SANITIZER:-$(command -v compute-sanitizer || echo "$(dirname "$(command -v nvcc)")/compute-sanitizer")}
  local run=("$tool" --target-processes all --error-exitcode 1)
  # Without the cache, each tensor is an allocation of its own, and so an overrun leaves it.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 check sanitizer "our kernels under memcheck" 40 \
    "${run[@]}" --tool memcheck zeroshard_tests --gtest_filter='Fill.Every*:Fill.Any*:Logits.*:Update.*:Squares.*:Convert.*:Fused.*'
  check sanitizer "our kernels under racecheck" 15 \
    "${run[@]}" --tool racecheck zeroshard_tests --gtest_filter='Logits.AnOverflow*:Squares.*'
}

rehearsal() {
  local model=(--model llama-8b --seq-len 2048 --data "$scratch/tokens.bin")
  # Any bytes will do as 16-bit tokens of this vocabulary.
  cat "$bundle"/bench/*.py | head -c 20000 >"$scratch/tokens.bin"
  [[ -z ${SMALL:-} ]] || model=(--model llama-tiny --seq-len 32 --data "$bundle/run.sh")
  echo '{"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"},
                               "offload_optimizer": {"device": "cpu"}}}' >"$scratch/offload.json"
  local train=(zeroshard train -n 8 --rehearse 0 "${model[@]}" --precision bf16 --val-fraction 0
    --out "$scratch/rehearsal")
  check rehearsal "rank 0 of 8 rehearsed" 20 "${train[@]}" --steps 5
  check rehearsal "rank 0 of 8 rehearsed with offload" 35 "${train[@]}" --steps 3 --config "$scratch/offload.json"
}

benchmarks() {
  local work
  for work in gpu_init:30 gpu_step:65 gpu_kernels:40 gpu_offload:85; do
    check benchmarks "the benchmark ${work%:*}" "${work#*:}" "$python" "$bundle/bench/compare.py" \
      "$bundle/bin" --ranks $((gpus > 0 ? gpus : 2)) ${SMALL:+--small} --repeats 1 --only "${work%:*}"
  done
}

export -f say train_job main_job one_test
say "GPUs: $gpus"
(($# > 0)) || set -- job tests sanitizer rehearsal benchmarks
for step; do
  case $step in
    job) job ;;
    tests) tests ;;
    sanitizer) sanitizer ;;
    rehearsal) rehearsal ;;
    benchmarks) benchmarks ;;
    *) say "FAILED: there is no step '$step'. See the top of run.sh." ;;
  esac
done
# A caller that keeps only the end of the output still sees every failure.
echo "$(grep -c ^passed "$out/summary.txt") passed. The logs are in $out."
! grep ^FAILED "$out/summary.txt"
