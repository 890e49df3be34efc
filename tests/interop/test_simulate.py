"""`tools/dev simulate` as a user runs it. tests/gpu has a test for each of its detectors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAIN = ("zeroshard", "train", "--model", "gpt2-tiny", "--seq-len", "16", "--steps", "2")
TRAIN += ("--data", str(ROOT / "LICENSE"), "--val-fraction", "0")
# With this flag, `train` does not compare its prediction with the GPU's memory.
OVERCOMMITTED = (*TRAIN, "--out", "run", "--memory", "1GiB")


@pytest.fixture
def simulate(tmp_path):
    def simulate(*words):
        env = {name: value for name, value in os.environ.items() if name != "ZEROSHARD_DEVICE"}
        command = [sys.executable, ROOT / "tools/dev", "simulate", *words]
        return subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=900, check=False
        )

    return simulate


def test_counts_are_those_of_rank_zero(simulate, tmp_path):
    done = simulate("--gpus", "2", "--counts", "a b.json", *TRAIN, "-n", "2", "--out", "run")
    assert done.returncode == 0, done.stderr
    assert "Rank 1 of 2 on cuda:1" in done.stdout
    counts = json.loads((tmp_path / "a b.json").read_text())
    assert counts.pop("overlapped_copies") >= 0
    names = ["collectives", "launches", "host_syncs", "peak_bytes", "overlapped_collectives"]
    assert list(counts) == [*names, "peak_pinned_bytes"]
    assert min(counts.values()) > 0
    last_step = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert counts["peak_bytes"] == last_step["peak_memory_bytes"]


def test_a_fault_fails_the_run_even_if_the_command_hides_it(simulate):
    hiding = ("sh", "-c", '"$@" >/dev/null 2>&1; true', "sh")
    done = simulate("--memory", "1.5 MiB", *hiding, *OVERCOMMITTED)
    assert done.returncode == 1
    assert "out of device memory" in done.stderr
    assert "of 1572864 bytes" in done.stderr


def test_running_out_of_memory_gives_the_totals_and_what_to_try(simulate):
    done = simulate("--memory", "3 MiB", *OVERCOMMITTED)
    assert done.returncode == 1
    for part in ("ran out of memory on cuda:0", "model state", "activations", "Try --stage"):
        assert part in done.stderr


def test_other_programs_keep_their_arguments_and_exit_code(simulate):
    script = 'grep -c libtorch /proc/$$/maps; echo "$@"; exit 7'
    done = simulate("sh", "-c", script, "sh", "--gpus", "$(x)")
    assert (done.returncode, done.stdout) == (7, "0\n--gpus $(x)\n")


def test_a_program_that_was_linked_against_the_cpu_build_gets_a_gpu(simulate, tmp_path):
    (tmp_path / "model.json").write_text('{"model_type": "gpt2", "n_layer": 1, "vocab_size": 99}')
    task = {"side": "zeroshard", "work": "step", "model": "model.json", "config": {}}
    task |= {"batch": 1, "length": 4, "steps": 1, "warm_mib": 0}
    done = simulate("--counts", "counts.json", "zeroshard_bench", json.dumps(task))
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "counts.json").read_text())["launches"] > 0


@pytest.mark.parametrize(
    "words, named",
    [
        (("--gpus", "0", "true"), "1 to 64"),
        (("--memory", "lots", "true"), "512MiB"),
        (("--counts", "absent/counts.json", "true"), "absent/counts.json"),
        (("absent-program",), "absent-program"),
        ((), "give a command"),
    ],
)
def test_mistakes_are_named(simulate, words, named):
    done = simulate(*words)
    assert done.returncode != 0
    assert named in done.stderr
