#!/usr/bin/env bash
# Runs the tests and benchmarks of a GPU bundle, within 8 minutes, on a host with PyTorch's wheel.
# Name `tests` or `benchmarks` to run only those. FILTER picks tests as --gtest_filter does.
# With no GPU it runs on the CPU. Logs go to $OUT, or else to ./results.
set -uo pipefail

bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
out=${OUT:-results}
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT
mkdir -p "$out"

found=$("$python" -c 'import pathlib, torch; print(torch.cuda.device_count(), pathlib.Path(torch.__file__).parents[1])') || exit 1
read -r gpus packages <<<"$found"
export LD_LIBRARY_PATH="$packages/torch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
for folder in "$packages"/nvidia/*/lib; do LD_LIBRARY_PATH+=":$folder"; done
((gpus > 0)) || echo "No GPU here, so this runs on the CPU."
status=0

# suite NAME PROCESSES SECONDS FILTER [VARIABLE=VALUE...] runs each test in a process of its own.
suite() {
  local name=$1 processes=$2 seconds=$3 filter=$4
  shift 4
  # shellcheck disable=SC2016 # The inner shell expands its arguments.
  "$bundle/bin/zeroshard_tests" --gtest_list_tests --gtest_filter="$filter" |
    awk '/^[^ ]/ { suite = $1 } /^ / { print suite $1 }' | tee "$logs/$name.list" |
    env "$@" timeout "$seconds" xargs -P "$processes" -I{} \
      sh -c 'exec "$0" --gtest_brief=1 --gtest_filter="$1" >"$2" 2>&1' \
      "$bundle/bin/zeroshard_tests" {} "$logs/$name-{}.log"
}

tests() {
  if ((gpus > 0)); then
    # The 200 kill points would spend their time starting CUDA, and test only the file system.
    [[ -n ${FILTER:-} ]] || suite kills 1 240 'Crash.None*' ZEROSHARD_DEVICE=cpu &
    suite gloo 10 240 "${FILTER:-*}:-Crash.None*" ZEROSHARD_DEVICE=cuda ZEROSHARD_BACKEND=gloo &
    suite nccl 2 240 'Comm.CollectivesConform:Engine.StageThree*:Engine.Stock*' \
      ZEROSHARD_DEVICE=cuda ZEROSHARD_BACKEND=nccl ZEROSHARD_TEST_SHARE_GPU=1 &
    wait
  else
    suite cpu "$(nproc)" 400 "${FILTER:-*}" ZEROSHARD_DEVICE=cpu
  fi
  local passed=0 failed=0 list name test
  for list in "$logs"/*.list; do
    name=${list%.list}
    while read -r test; do
      if grep -qs '^\[  PASSED  \] 1' "$name-$test.log"; then
        ((++passed))
      else
        echo "Failed or unfinished: $test (${name##*/})"
        ((++failed))
      fi
    done <"$list"
  done
  (cd "$logs" && tail -n +1 -- *.log) >"$out/tests.txt"
  echo "$passed passed and $failed did not. See $out/tests.txt."
  ((passed > 0 && failed == 0)) || status=1
}

benchmarks() {
  local size=(--ranks 1) work
  ((gpus > 0)) || size=(--ranks 2 --small)
  for work in gpu_init:40 gpu_step:75 gpu_offload:110; do
    timeout "${work#*:}" "$python" "$bundle/bench/compare.py" "$bundle/bin" "${size[@]}" --repeats 1 --only "${work%:*}" |
      tee -a "$out/benchmarks.txt" || status=1
  done
}

[[ ${1:-} == benchmarks ]] || tests
[[ ${1:-} == tests ]] || benchmarks
exit "$status"
