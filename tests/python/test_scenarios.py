"""Runs the programs in examples/scenarios."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import families
import pytest
import torch.distributed as dist

import zeroshard as zs

SCENARIOS = Path(__file__).parents[2] / "examples/scenarios"
full = pytest.mark.full


def run(name, *arguments):
    """Returns what the program has printed."""
    sys.modules["deepspeed"] = None
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        kept = runpy.run_path(str(SCENARIOS / name))
    dist.barrier() if dist.is_initialized() else zs.Mesh().any(bool(kept))
    return printed.getvalue()


def save_captioner(folder):
    (model := families.captioner()).save_pretrained(folder)
    return len(list(model.parameters()))


def test_every_parameter_of_nested_scopes_has_an_id(ranks, tmp_path):
    count = 4 + ranks(1, save_captioner, tmp_path)
    assert ranks(2, run, "nested_init.py", tmp_path) == f"{count} parameters have {count} IDs\n"


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_to_fp32_gives_the_master_weights(ranks, tmp_path, stage):
    printed = ranks(2, run, "zero_to_fp32.py", tmp_path, stage)
    assert printed == "The weights are torch.float32, and differ by 0\n"


def test_lightning_starts_its_own_ranks_and_collates_one_file(tmp_path):
    command = [sys.executable, SCENARIOS / "lightning_collate.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "a model of width 7 in torch.float32" in done.stdout


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1", "2 --offload"),
        ("2 --offload", "1"),
        pytest.param("1 --offload", "1 --offload", marks=full),
        pytest.param("2", "2", marks=full),
    ],
)
def test_gpt2_resumes_at_another_size(ranks, tmp_path, first, second):
    def losses(count, folder, settings, until):
        options = ["--until", until, "--stage", *settings.split()]
        printed = ranks(count, run, "resume_gpt2.py", tmp_path / folder, *options)
        return [float(each) for each in re.findall(r"loss (\S+)", printed)]

    expected = losses(1, "whole", "0", 6)
    found = losses(2, "parts", first, 3) + losses(3, "parts", second, 6)
    assert len(expected) == 6 and found == pytest.approx(expected, abs=1e-5)


@pytest.mark.gpu
def test_whole_and_local_state_dicts_load_back(ranks):
    assert ranks(2, run, "state_dicts.py") == "The outputs differ by 0\n"
